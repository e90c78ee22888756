"""The loss of each row's logits, in NumPy."""

import numpy as np

from bertie.batch import Array
from bertie.outputs import Loss
from bertie.tasks.scoring.calibration import sigmoid

HeadLoss = Loss | tuple[int, ...]  # the latter for softmaxes of these sizes, side by side


def losses_and_slopes(logits: Array, targets: Array, loss: HeadLoss) -> tuple[Array, Array]:
    """Each row's loss, and its gradient with respect to the logits."""
    if isinstance(loss, tuple):
        losses, slopes = np.zeros(len(logits)), []
        for own, wanted in zip(split_parts(logits, loss), split_parts(targets, loss), strict=True):
            loss_of_part, slope = losses_and_slopes(own, wanted, "softmax")
            losses += loss_of_part * wanted.sum(1)
            slopes.append(slope * wanted.sum(1, keepdims=True))
        return losses, np.hstack(slopes)
    if loss == "squared":
        return np.square(logits - targets).sum(1) / 2, logits - targets
    if loss == "sigmoid":
        return (np.logaddexp(0, logits) - targets * logits).sum(1), sigmoid(logits) - targets
    logits = logits - logits.max(1, keepdims=True)
    exponentials = np.exp(logits.clip(min=-40))  # products of denormal numbers are slow
    totals = exponentials.sum(1, keepdims=True)
    return np.log(totals[:, 0]) - (targets * logits).sum(1), exponentials / totals - targets


def split_parts(values: Array, sizes: tuple[int, ...]) -> list[Array]:
    return np.split(values, np.cumsum(sizes)[:-1], axis=-1)
