"""From held-out scores to what a model will score on new rows, and how sure that is."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from bertie.batch import Array
from bertie.inference.predictor import decode_all
from bertie.inference.scored import Scored
from bertie.tasks.columns import Encoded, Results, Stacked
from bertie.tasks.scoring.tallies import by_group, score_of
from bertie.training.calibration import HeldOut

_RESAMPLES, _PARTS = 30, 10
_ROWS_BEYOND_OPTIMISM = 2500
# The saved model is not one that was judged, so its score varies more than the rows alone show.
_WIDENING = 1.25


def estimate(held: Scored, change: float) -> dict[str, float]:
    """The score to expect on new rows, and its interval. A group of copies counts as one row."""
    tallies = held.tallies / np.bincount(held.groups)[held.groups, None, None]
    score, (low, high) = score_of(by_group(tallies, held.groups)), held.interval(tallies, _WIDENING)
    scores = {"estimate": score, "estimate_low": low, "estimate_high": high}
    floor = 0.0 if held.has_share else -np.inf
    return {name: min(max(value + change, floor), 1.0) for name, value in scores.items()}


def optimism(kept: HeldOut, candidates: Sequence[HeldOut], seed: int) -> float:
    """The selection bias in the score of the candidate that was kept.

    The choice is made again on resamples of the rows. Each resample's winner is then compared with
    the one that was kept, on the rows that the resample left out (Tsamardinos et al. 2018).
    """
    rows = min(len(candidate.items) for candidate in candidates)
    losses = np.array([candidate.row_losses[:rows] for candidate in candidates])
    generator, total = np.random.default_rng(seed), 0.0
    for _ in range(_RESAMPLES):
        drawn = generator.integers(rows, size=rows)
        winner = candidates[int(losses[:, drawn].sum(1).argmin())]
        left_out = np.setdiff1d(np.arange(rows), drawn)
        if winner is not kept and len(left_out) > 1:
            total += score_of(kept.tallies[left_out]) - score_of(winner.tallies[left_out])
    return max(total / _RESAMPLES, 0.0)


def with_fair_thresholds(held: HeldOut) -> Scored:
    """The rows, each answered under thresholds that the others have set, if that scores less."""
    task, owners = held.task, np.arange(len(held.items)) % _PARTS
    if not held.has_thresholds or not _PARTS <= len(owners) <= _ROWS_BEYOND_OPTIMISM:
        return held

    def rows(chosen: Array) -> tuple[list[Encoded], Results]:
        items = list(compress(held.items, chosen))
        if isinstance(held.results, Stacked):
            return items, held.results.take(np.flatnonzero(chosen))
        return items, list(compress(held.results, chosen))

    parts = [
        iter(decode_all(task.with_thresholds(*rows(owners != part)), *rows(owners == part)))
        for part in range(_PARTS)
    ]
    fair = Scored(task, held.records, [next(parts[owner]) for owner in owners])
    return fair if fair.score < held.score else held


def gain_from_more_rows(curve: Sequence[Mapping[str, float]], rows: int) -> float:
    """What a learning curve of two doublings promises from its last point up to so many rows."""
    if not curve:
        return 0.0
    first, last = curve[0], curve[-1]
    # If the error that rows can mend falls with their root, then two doublings have halved it, and
    # as much is left as they gained.
    share = 1 - (last["rows"] / rows) ** 0.5
    return max(share * (last["score"] - first["score"]), 0.0)
