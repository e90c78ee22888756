"""How sure a score is, and whether two differ, from each row's part in it.

Tallies are [rows, parts, 2]. Their metric is the mean over the parts of one sum over the rows,
divided by the other. So it is quick to find without any one row, which gives its standard error.
"""

import math
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import Array

_Z_95 = 1.959963984540054
_VALUES_AT_ONCE = 2**20


class Difference(NamedTuple):
    """How far one model is ahead of another on the same rows."""

    value: float
    error: float
    rows: int

    @property
    def in_errors(self) -> float:
        return self.value / max(self.error, 1e-12)

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%. It allows for one more row that differs, as equal answers prove no equality."""
        from scipy.special import stdtrit

        half = float(stdtrit(max(self.rows - 1, 1), 0.975)) * math.hypot(self.error, 1 / self.rows)
        return self.value - half, self.value + half


def shares(values: Sequence[float] | Array) -> Array:
    """The tallies of a metric that is the mean of these values."""
    return np.column_stack([values, np.ones(len(values))])[:, None]


def f1_tallies(gold: Iterable[Set[Any]], guessed: Iterable[Set[Any]]) -> Array:
    """The tallies of micro F1, from each row's true and predicted set."""
    pairs = zip(gold, guessed, strict=True)
    return np.array([[[2 * len(a & b), len(a) + len(b)]] for a, b in pairs], float)


def by_group(tallies: Array, groups: Array) -> Array:
    """The tallies with each group of copies as one row, since a copy tells nothing new."""
    _, numbers = np.unique(groups, return_inverse=True)
    if numbers.max() + 1 == len(tallies):
        return tallies
    totals = np.zeros((numbers.max() + 1, *tallies.shape[1:]))
    np.add.at(totals, numbers, tallies)
    return totals


def score_of(tallies: Array) -> float:
    return float(_metric(tallies.sum(0, dtype=np.float64)))


def shortfalls(tallies: Array) -> Array:
    """What each row lacks of a perfect answer."""
    return np.asarray((tallies[..., 1] - tallies[..., 0]).sum(1))


def difference(ours: Array, theirs: Array, groups: Array | None = None) -> Difference:
    """Between two models' tallies of the same rows, among which `groups` are copies."""
    if groups is not None:
        ours, theirs = by_group(ours, groups), by_group(theirs, groups)
    error = _jackknife_error(_without_each(ours) - _without_each(theirs))
    return Difference(score_of(ours) - score_of(theirs), error, len(ours))


def interval(tallies: Array, is_share: bool = True, widening: float = 1.0) -> tuple[float, float]:
    """The 95% interval of the metric. For a share of rows, that is Wilson's.

    Others get its form with their own variance, so that no interval closes where all rows agree.
    """
    score, rows = score_of(tallies), max(int(tallies[..., 1].any(1).sum()), 1)
    variance = _jackknife_error(_without_each(tallies)) ** 2 * (1 - 1 / len(tallies))
    if is_share and tallies[..., 1].sum() > rows:  # each has several answers, which may all be luck
        variance = max(variance, score * (1 - score) / tallies[..., 1].sum())
    square = (widening * _Z_95) ** 2
    centre = (rows * score + square / 2) / (rows + square)
    half = math.sqrt(square * (rows**2 * variance + square / 4)) / (rows + square)
    low, high = min(centre - half, score), min(centre + half, 1.0)
    return max(low, 0.0) if is_share else low, high


def _metric(totals: Array) -> Array:
    """A part that no row has does not count."""
    above, below = totals[..., 0], totals[..., 1]
    counts = below > 1e-12
    ratios = np.divide(above, below, out=np.zeros(above.shape), where=counts)
    return np.asarray(ratios.sum(-1) / np.maximum(counts.sum(-1), 1))


def _without_each(tallies: Array) -> Array:
    totals, parts = tallies.sum(0, dtype=np.float64), tallies.size // _VALUES_AT_ONCE + 1
    return np.concatenate([_metric(totals - rows) for rows in np.array_split(tallies, parts)])


def _jackknife_error(scores: Array) -> float:
    return float(scores.std()) * math.sqrt(len(scores) - 1)
