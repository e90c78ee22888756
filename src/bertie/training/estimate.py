"""From held-out scores to what a model will score on new rows, and how sure that is."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Record
from bertie.inference.predictor import Scored, decode_all
from bertie.tasks.base import Encoded, Prediction, Results
from bertie.training.calibration import HeldOut

_RESAMPLES, _PARTS = 30, 10
_ROWS_BEYOND_FLATTERY = 2500
_T_95 = 2.262  # for the nine degrees of freedom of ten parts


def optimism(kept: HeldOut, candidates: Sequence[HeldOut], seed: int) -> float:
    """How far the score of the candidate that was kept is flattered by having been chosen.

    The choice is made again on resamples of the rows. Each resample's winner is then compared with
    the one that was kept, on the rows that the resample left out (Tsamardinos et al. 2018).
    """
    rows = min(len(candidate.items) for candidate in candidates)
    losses = np.array([np.asarray(candidate.row_losses)[:rows] for candidate in candidates])
    generator, total = np.random.default_rng(seed), 0.0
    for _ in range(_RESAMPLES):
        drawn = generator.integers(rows, size=rows)
        winner = candidates[int(losses[:, drawn].sum(1).argmin())]
        left_out = np.setdiff1d(np.arange(rows), drawn)
        if winner is not kept and len(left_out) > 1:
            total += kept.scored.score_on(left_out) - winner.scored.score_on(left_out)
    return max(total / _RESAMPLES, 0.0)


def threshold_optimism(held: HeldOut) -> float:
    """How far the score is flattered by thresholds that were set on the same rows."""
    task, owners = held.scored.task, np.arange(len(held.items)) % _PARTS
    if not held.has_thresholds or not _PARTS <= len(owners) <= _ROWS_BEYOND_FLATTERY:
        return 0.0

    def rows(chosen: Array) -> tuple[list[Encoded], Results]:
        return list(compress(held.items, chosen)), list(compress(held.results, chosen))

    records: list[Record] = []
    predictions: list[Prediction] = []
    for part in range(_PARTS):
        items, results = rows(owners == part)
        records += [item.record for item in items]
        predictions += decode_all(task.with_thresholds(*rows(owners != part)), items, results)
    return max(held.score - float(task.score(records, predictions)[task.metric]), 0.0)


def gain_from_more_rows(curve: Sequence[Mapping[str, float]], rows: int) -> float:
    """What a learning curve of two doublings promises from its last point up to so many rows."""
    if not curve:
        return 0.0
    first, last = curve[0], curve[-1]
    # If the error that rows can mend falls with their root, then two doublings have halved it, and
    # as much is left as they gained.
    share = 1 - (last["rows"] / rows) ** 0.5
    return max(share * (last["score"] - first["score"]), 0.0)


def interval(scored: Scored) -> tuple[float, float]:
    """The 95% interval of a task's metric: the task's own, or else the jackknife's."""
    task, metrics, rows = scored.task, scored.metrics, len(scored.records)
    score, parts = metrics[task.metric], min(rows, _PARTS)
    if f"{task.metric}_low" in metrics:
        below, above = score - metrics[f"{task.metric}_low"], metrics[f"{task.metric}_high"] - score
    elif parts > 1:
        owners = np.arange(rows) % parts
        without = [scored.score_on(np.flatnonzero(owners != part)) for part in range(parts)]
        below = above = _T_95 * float(np.std(without)) * (parts - 1) ** 0.5
    else:
        below = above = 1.0
    widening = (rows / distinct_rows(scored)) ** 0.5  # a copy of a row tells nothing new
    return max(score - widening * below, task.lowest_score), min(score + widening * above, 1.0)


def distinct_rows(scored: Scored) -> int:
    return len({record.content for record in scored.records})
