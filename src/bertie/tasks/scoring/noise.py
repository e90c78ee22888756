"""The chance that a label is wrong, given a model's held-out answers.

A model's own doubt is not that chance: on a clean file, the rows that it disputes are its own
mistakes. So each label is taken to be either the text's true class, or noise. The
share of noise is fitted to the whole file, and Bayes' rule then weighs the two for each row.
"""

from functools import cache

import numpy as np

from bertie.batch import Array

_MOST_NOISE = 0.3
# Sharper logits and more label noise explain a weak model equally well, so sharpening has a cost.
_SHARPENING_COST = 10


def chances_of_wrong_labels(logits: Array, targets: Array, least_share: float) -> Array:
    """That chance for each row of calibrated logits, given the number of its label."""
    from scipy.optimize import minimize

    below_best = logits - logits.max(1, keepdims=True)

    @cache
    def chances(log_sharpness: float) -> Array:
        odds = np.exp(below_best * np.exp(log_sharpness))
        return odds[np.arange(len(targets)), targets] / odds.sum(1)

    def likelihoods(log_sharpness: float, log_share: float) -> tuple[Array, Array]:
        """Of each label: as the true class, and as noise."""
        chance = chances(log_sharpness)
        share = np.exp(log_share)
        return (1 - share) * chance, share * (1 - chance) / (logits.shape[1] - 1)

    def loss(guess: Array) -> float:
        true, noise = likelihoods(*guess)
        return float(_SHARPENING_COST * guess[0] ** 2 - np.log(true + noise).sum())

    limits = [(-1, 1.5), np.log([least_share, _MOST_NOISE])]
    true, noise = likelihoods(*minimize(loss, [0, np.log(2 * least_share)], bounds=limits).x)
    return noise / (true + noise)
