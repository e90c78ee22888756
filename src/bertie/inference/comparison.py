"""Whether one model should replace another: their difference on the same rows, and its interval."""

from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError, WorseModelError, counted
from bertie.formats.sheets import TABLE_SUFFIXES, write_rows
from bertie.formats.sources import JSON_SUFFIXES, Source
from bertie.formats.tables.labels import label_key
from bertie.formats.writing import check_destination, require_no_corrections
from bertie.inference.evaluation import Judged
from bertie.notes import note
from bertie.settings import ComparisonSettings
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.tallies import difference, shortfalls
from bertie.tasks.scoring.wording import is_of_a_label, title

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
        metric, ahead = new.metric, difference(new.tallies, old.tallies, new.groups)
        gain, (low, high) = new.metrics[metric] - old.metrics[metric], ahead.interval
        if metric != "r2":  # a very few rows would allow more than is possible
            low, high = max(low, min(gain, -1.0)), min(high, max(gain, 1.0))
        verdict = "better" if low > 0 else "worse" if high < 0 else "same"
        gains = shortfalls(old.tallies) - shortfalls(new.tallies)
        found = {
            "metric": metric,
            "against": {key: value for key, value in old.metrics.items() if not is_of_a_label(key)},
            "difference": gain,
            "difference_low": low,
            "difference_high": high,
            "fixed": int((gains > 0).sum()),
            "broken": int((gains < 0).sum()),
            "worse_labels": _worse_labels(new.metrics, old.metrics),
            "verdict": verdict,
        }
        report = new.metrics | found | {"explanation": _in_words(new, old, found)}
        if self._out is not None:
            _write_changes(self._out, new, old, gains)
        if self._max_loss is not None and -gain > self._max_loss + _ROUNDING:
            raise WorseModelError(
                f"The {title(metric)} of {new.name} is {-gain:.4f} below that of {old.name}, "
                f"and --max-loss is {self._max_loss:g}.",
                report,
            )
        return report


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


def _write_changes(out: Path, new: Judged, old: Judged, gains: Array) -> None:
    """The rows whose answer has changed, with those that got worse first."""
    ours, theirs, rows = new.rows(), old.rows(), []
    names = [*ours[0][0], "before", "after", "change"]
    for row in np.argsort(gains, kind="stable"):
        (_, before), (given, after) = theirs[row], ours[row]
        if gains[row] or label_key(str(before)) != label_key(str(after)):
            change = "fixed" if gains[row] > 0 else "broken" if gains[row] < 0 else "changed"
            rows.append([*given.values(), before, after, change])
    write_rows(out, names, rows)
    note(f"Wrote the {counted(len(rows), 'row')} that changed to {out}.")
