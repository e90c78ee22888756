"""Classes so rare that accuracy would hide them, and the score at which to name one."""

from collections import Counter

import numpy as np

from bertie.batch import Array
from bertie.tasks.scoring.calibration import fit_platt, log_odds, sigmoid

_GAP, _MOST_SHARE = 4, 0.15
FEWEST_RARE_ROWS = 5


def rare_among(counts: Counter[str]) -> tuple[str, ...]:
    """Classes that are each far smaller than all the others, and small together. The rarest first.

    Beside several common classes, one of a few rows is only a stray, and too small to judge.
    """
    names = sorted(counts, key=lambda name: (counts[name], name))
    for size in range(len(names) - 1, 0, -1):
        rare, next_count = names[:size], counts[names[size]]
        is_small = sum(counts[name] for name in rare) <= _MOST_SHARE * counts.total()
        if is_small and next_count >= _GAP * counts[rare[-1]]:
            fewest = min(FEWEST_RARE_ROWS, counts[rare[-1]]) if size == len(names) - 1 else 0
            return tuple(name for name in rare if counts[name] >= (fewest or FEWEST_RARE_ROWS))
    return ()


def rare_threshold(scores: Array, right: Array) -> float | None:
    """The score from which naming a rare class gives the best F1. None if no row shows it.

    The few rows that have the class give too ragged a curve to take its peak. But among true
    chances the best threshold is half of the best F1 that they promise (Lipton et al. 2014).
    """
    if not right.any():
        return None
    slope, shift = fit_platt(scores, right)
    chances = np.sort(sigmoid(slope * log_odds(scores) + shift))[::-1]
    half = np.max(np.cumsum(chances) / (np.arange(1, len(chances) + 1) + chances.sum()))
    threshold = sigmoid((log_odds(half) - shift) / slope)
    return float(np.clip(threshold, scores.min(), scores[right].max()))
