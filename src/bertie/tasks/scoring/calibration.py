"""How far a classifier's scores can be trusted: calibration and thresholds."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bertie.batch import Array

BINS = 15
FEWEST_TO_CALIBRATE, _FEWEST_TO_SHOW = 20, 10
_TEMPERATURES = (0.1, 10.0)
_SURE = 1e-6  # nearer to 0 or 1, a chance is mostly rounding


def reliability(scores: Array, right: Array) -> tuple[Array, Array, Array]:
    """For each filled bin of equal width: its rows, their mean score, and the share right."""
    bins = np.clip(np.ceil(scores * BINS).astype(int) - 1, 0, BINS - 1)
    rows, claimed, delivered = (np.bincount(bins, w, BINS) for w in (None, scores, right))
    filled = rows > 0
    return rows[filled], claimed[filled] / rows[filled], delivered[filled] / rows[filled]


def calibration_error(scores: Array, right: Array) -> float:
    rows, claimed, delivered = reliability(scores, right)
    return float(rows @ np.abs(claimed - delivered) / len(scores))


def fit_temperature(logits: Array, gold: Array) -> float:
    """The divisor of the logits with the least cross-entropy."""
    if len(gold) < FEWEST_TO_CALIBRATE:
        return 1.0
    # As if one more row had been a guess. Without it, a perfect score would ask for certainty.
    smoothing, logits = 1 / (len(gold) + 1), logits - logits.max(1, keepdims=True)
    wanted = (1 - smoothing) * logits[np.arange(len(gold)), gold].mean() + smoothing * logits.mean()
    return best_temperature(lambda t: float(np.log(np.exp(logits / t).sum(1)).mean() - wanted / t))


def best_temperature(loss: Callable[[float], float]) -> float:
    from scipy.optimize import minimize_scalar

    limits = np.log(_TEMPERATURES)
    return math.exp(minimize_scalar(lambda x: loss(math.exp(x)), bounds=limits, method="bounded").x)


def fit_platt(scores: Array, right: Array) -> tuple[float, float]:
    """The slope and the shift of the log-odds by which scores become chances (Platt 1999)."""
    from scipy.optimize import minimize

    # As if there had been one more row on each side, so that a perfect run promises no certainty.
    odds, hits = log_odds(scores), right.sum()
    wanted = np.where(right, (hits + 1) / (hits + 2), 1 / (len(right) - hits + 2))

    def loss(line: Array) -> float:
        logits = line[0] * odds + line[1]
        return float(np.mean(np.logaddexp(0, logits) - wanted * logits))

    slope, shift = minimize(loss, [0.5, 0.0], bounds=[(0.01, 10), (None, None)]).x
    return float(slope), float(shift)


def closeness(chances: Array) -> Array:
    """For each row, one minus the gap between the two likeliest labels."""
    second, first = np.sort(chances, axis=1)[:, -2:].T
    return 1 - (first - second)


def log_odds_of(logits: Array, chosen: int) -> float:
    """Of one class. They still move where its probability is stuck near 1."""
    return float(logits[chosen] - np.logaddexp.reduce(np.delete(logits, chosen)))


def log_odds(chances: Array) -> Array:
    chances = chances.clip(_SURE, 1 - _SURE)
    return np.log(chances / (1 - chances))


def threshold_for(precision: float, scores: Array, right: Array) -> float:
    """The lowest score above which that share of rows is right; 1 where there is none."""
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order], 0.0)
    # Allowing for one more mistake keeps a short run of luck from making the promise.
    delivered = np.cumsum(right[order]) / np.arange(2, len(order) + 2)
    fitting = np.flatnonzero((delivered >= precision) & (ranked[:-1] > ranked[1:]))
    if not len(fitting):
        return 1.0
    last = fitting[-1]
    # Nothing is known of scores under the lowest that was seen.
    below = ranked[last + 1] if last + 1 < len(order) else ranked[last] * 0.999
    return float(ranked[last] + below) / 2


def thresholds_by_label(
    precision: float, scores: Array, right: Array, answers: Array, labels: Sequence[str]
) -> tuple[float, dict[str, float]]:
    """The threshold of all answers together, and that of each label which needs a higher one.

    A label has few answers, so the number that is right counts as one standard error less. Where
    they are too few to show the precision, their calibrated scores have to reach it too.
    """
    shared, own = threshold_for(precision, scores, right), {}
    for label in labels:
        rows = np.flatnonzero((answers == label) & (scores > shared))
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        ranked, hits, count = scores[rows], np.cumsum(right[rows]), np.arange(1, len(rows) + 1)
        sure = hits - np.sqrt(hits * (1 - hits / count))
        claimed = np.minimum((sure + ranked) / (count + 1), np.cumsum(ranked) / count)
        shown = np.where(count >= _FEWEST_TO_SHOW, sure / count, 0)
        holds = np.maximum(claimed, shown) >= precision
        if not len(rows):
            own[label] = precision
        elif not holds.any():
            own[label] = max(precision, float(ranked[0]))
        elif not holds[-1]:
            own[label] = float(ranked[np.flatnonzero(holds)[-1] + 1])
    return shared, {label: below for label, below in own.items() if below > shared}


def softmax(logits: Array) -> Array:
    exponentials = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))
