"""The loss of each row's logits, in NumPy."""

import numpy as np

from bertie.batch import Array
from bertie.outputs import Loss

HeadLoss = Loss | tuple[int, ...]  # the latter for softmaxes of these sizes, side by side


def losses_and_slopes(logits: Array, targets: Array, loss: HeadLoss) -> tuple[Array, Array]:
    """Each row's loss, and its gradient with respect to the logits.

    One softmax has the number of each row's class as its target, or -1 for a class that it lacks.
    """
    if isinstance(loss, tuple):
        losses, slopes = np.zeros(len(logits)), []
        for own, wanted in zip(split_parts(logits, loss), split_parts(targets, loss), strict=True):
            loss_of_part, slope = losses_and_slopes(own, wanted.argmax(1), "softmax")
            losses += loss_of_part * wanted.sum(1)
            slopes.append(slope * wanted.sum(1, keepdims=True))
        return losses, np.hstack(slopes)
    if loss == "squared":
        return np.square(logits - targets).sum(1) / 2, logits - targets
    if loss == "sigmoid":
        odds = np.exp(logits.clip(-40, 40))
        losses = np.log1p(odds) + (logits - 40).clip(min=0) - targets * logits
        return losses.sum(1), odds / (1 + odds) - targets
    slopes = logits - logits.max(1, keepdims=True)
    known = np.flatnonzero(targets >= 0)
    losses = np.zeros(len(logits))
    losses[known] = -slopes[known, targets[known]]
    np.exp(np.maximum(slopes, -40, out=slopes), out=slopes)  # products of denormal numbers are slow
    totals = slopes.sum(1)
    slopes *= 1 / totals[:, None]
    slopes[known, targets[known]] -= 1
    return losses + np.log(totals), slopes


def one_hot(targets: Array, classes: int) -> Array:
    """Targets as a matrix, if they are the numbers of classes."""
    if targets.ndim > 1:
        return targets
    return np.asarray(targets[:, None] == np.arange(classes), np.float32)


def split_parts(values: Array, sizes: tuple[int, ...]) -> list[Array]:
    return np.split(values, np.cumsum(sizes)[:-1], axis=-1)
