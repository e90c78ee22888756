"""Whether one model should replace another: their difference on the same rows, and its interval."""

from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError, WorseModelError, counted
from bertie.formats.sheets import TABLE_SUFFIXES, Survey, write_rows
from bertie.formats.sources import JSON_SUFFIXES, Source
from bertie.formats.tables.labels import label_key
from bertie.formats.writing import check_destination, require_no_corrections
from bertie.inference.evaluation import Judged, JudgedRows
from bertie.notes import note
from bertie.settings import ComparisonSettings
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.wording import is_of_a_label, title

_RESAMPLES, _DRAWS_AT_ONCE = 5000, 2**22
_ROUNDING = 1e-9


class Comparison:
    def __init__(
        self, options: ComparisonSettings, out: Path | None, data: Source, has_rival: bool
    ) -> None:
        """Refuses what could not be done, before any model runs."""
        self._max_loss, self._out = options.max_loss, out
        if not has_rival and (out is not None or options.max_loss is not None):
            raise InputError("--out and --max-loss are for a comparison. Add --against.")
        if out is not None:
            check_destination(out, (*TABLE_SUFFIXES, *JSON_SUFFIXES), data)
            require_no_corrections(out, options.overwrite)

    def of(self, new: Judged, old: Judged) -> Metrics:
        """The new model's metrics, and all that is said of the two."""
        metric, ours, theirs = new.metric, new.rows(), old.rows()
        difference = new.metrics[metric] - old.metrics[metric]
        low, high = paired_interval(ours.tallies, theirs.tallies)
        verdict = "better" if low > _ROUNDING else "worse" if high < -_ROUNDING else "same"
        gains = ours.scores - theirs.scores
        found = {
            "metric": metric,
            "against": {key: value for key, value in old.metrics.items() if not is_of_a_label(key)},
            "difference": difference,
            "difference_low": low,
            "difference_high": high,
            "fixed": int((gains > 0).sum()),
            "broken": int((gains < 0).sum()),
            "worse_labels": _worse_labels(new.metrics, old.metrics),
            "verdict": verdict,
        }
        report = new.metrics | found | {"explanation": _in_words(new, old, found)}
        if self._out is not None:
            _write_changes(self._out, ours, theirs)
        if self._max_loss is not None and -difference > self._max_loss + _ROUNDING:
            raise WorseModelError(
                f"The {title(metric)} of {new.name} is {-difference:.4f} below that of {old.name}, "
                f"and --max-loss is {self._max_loss:g}.",
                report,
            )
        return report


def paired_interval(ours: Array, theirs: Array) -> tuple[float, float]:
    """The 95% percentile bootstrap of the difference in a metric, from two models' tallies."""
    rows, generator, differences = len(ours), np.random.default_rng(0), []
    at_once = max(_DRAWS_AT_ONCE // rows, 1)
    for done in range(0, _RESAMPLES, at_once):
        draws = generator.integers(rows, size=(min(at_once, _RESAMPLES - done), rows))
        counts = np.stack([np.bincount(drawn, minlength=rows) for drawn in draws]).astype(float)
        differences.append(_metric(counts, ours) - _metric(counts, theirs))
    low, high = np.quantile(np.concatenate(differences), [0.025, 0.975])
    return float(low), float(high)


def _metric(counts: Array, tallies: Array) -> Array:
    """For each resample, from how often it has each row. A part that it lacks does not count."""
    above, below = counts @ tallies[..., 0], counts @ tallies[..., 1]
    ratios = np.divide(above, below, out=np.zeros(above.shape), where=below > 0)
    return ratios.sum(1) / (below > 0).sum(1).clip(min=1)


def _worse_labels(new: Metrics, old: Metrics) -> list[dict[str, Any]]:
    """Those whose F1 has fallen, the farthest first."""
    before = {label_key(key[3:]): value for key, value in old.items() if key.startswith("f1/")}
    labels = [
        {
            "label": key[3:],
            "before": before.get(label_key(key[3:]), 0),
            "after": value,
            "support": new[f"support/{key[3:]}"],
        }
        for key, value in new.items()
        if key.startswith("f1/")
    ]
    worse = [label for label in labels if label["after"] < label["before"] - _ROUNDING]
    return sorted(worse, key=lambda label: label["after"] - label["before"])


def _in_words(new: Judged, old: Judged, found: dict[str, Any]) -> str:
    opening = {
        "better": f"{new.name} is better than {old.name}.",
        "worse": f"{new.name} is worse than {old.name}.",
        "same": f"These rows cannot tell {new.name} and {old.name} apart.",
    }
    return (
        f"{opening[found['verdict']]} The {title(new.metric)} is {new.metrics[new.metric]:.3f} "
        f"against {old.metrics[new.metric]:.3f}, and on more rows like these expect a difference "
        f"of {found['difference_low']:+.3f} to {found['difference_high']:+.3f}. {new.name} does "
        f"better on {counted(found['fixed'], 'row')}, and worse on {found['broken']:,}."
    )


def _write_changes(out: Path, ours: JudgedRows, theirs: JudgedRows) -> None:
    """The rows whose answer has changed, with those that got worse first."""
    names, gains, rows = (
        [*ours.inputs[0], "before", "after", "change"],
        ours.scores - theirs.scores,
        [],
    )
    survey = Survey(len(names))
    for row in np.argsort(gains, kind="stable"):
        before, after = theirs.answers[row], ours.answers[row]
        if gains[row] or label_key(str(before)) != label_key(str(after)):
            change = "fixed" if gains[row] > 0 else "broken" if gains[row] < 0 else "changed"
            rows.append([*ours.inputs[row].values(), before, after, change])
            survey.add(rows[-1])
    survey.check_fits(out)
    write_rows(out, names, rows, survey.kinds(), None)
    note(f"Wrote the {counted(len(rows), 'row')} that changed to {out}.")
