"""The loss of each row's logits, in NumPy."""

import numpy as np

from bertie.batch import Array
from bertie.outputs import Loss
from bertie.tasks.scoring.calibration import sigmoid


def losses_and_slopes(logits: Array, targets: Array, loss: Loss) -> tuple[Array, Array]:
    """Each row's loss, and its gradient with respect to the logits."""
    if loss == "squared":
        return np.square(logits - targets).sum(1) / 2, logits - targets
    if loss == "sigmoid":
        return (np.logaddexp(0, logits) - targets * logits).sum(1), sigmoid(logits) - targets
    logits = logits - logits.max(1, keepdims=True)
    exponentials = np.exp(logits.clip(min=-40))  # products of denormal numbers are slow
    totals = exponentials.sum(1, keepdims=True)
    return np.log(totals[:, 0]) - (targets * logits).sum(1), exponentials / totals - targets
