"""Each output's loss, as a weighted sum over its targets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertie.batch import Array, Batch
from bertie.nn.packed import to_device
from bertie.outputs import Output


def summed_loss(output: Output, values: Tensor, batch: Batch) -> Tensor:
    wanted, rivals = batch.targets[output.name], batch.rivals.get(output.name)
    targets = to_device(rivals.columns(wanted) if rivals else wanted, values.device)
    weights = to_device(batch.weights[output.name], values.device)
    values = values.float() if output.temperature == 1 else values.float() / output.temperature
    if batch.added is not None:
        values = values + to_device(batch.added, values.device)
    match output.loss:
        case "softmax" if output.mixer == "transform" and values.is_cpu:
            losses = VocabularyLoss.apply(values, targets)
        case "softmax":
            losses = functional.cross_entropy(values, targets, reduction="none")
        case "softmaxes":  # a part whose targets are all 0 has no label, and no loss
            logs = torch.cat([part.log_softmax(1) for part in values.split(output.parts, 1)], 1)
            losses = -(logs * targets).sum(1)
        case "sigmoid":
            each = functional.binary_cross_entropy_with_logits(values, targets, reduction="none")
            losses = each.mean(1)
        case "squared":
            losses = ((values - targets) / output.scale).square().mean(1)
        case "cosine":
            losses = 1 - functional.cosine_similarity(values, targets)
        case "group":
            losses = _group_softmax(values, targets, batch.groups[output.name])
        case _:
            raise AssertionError(f"{output.name} has no loss for each example alone")
    return losses @ weights * output.share


def _group_softmax(values: Tensor, targets: Tensor, offsets: Array) -> Tensor:
    """For each column, a softmax over each group's rows; then the mean over the columns.

    The targets are each group's right rows, or else a probability for every row.
    """
    rows = offsets[:-1, None] + np.arange(np.diff(offsets).max())  # [groups, widest]
    outside = to_device(rows >= offsets[1:, None], values.device)
    cells = to_device(rows.clip(max=len(values) - 1), values.device)
    grid = values[cells].masked_fill(outside[..., None], -torch.inf)  # [groups, widest, columns]
    if targets.is_floating_point():
        surprise = -grid.log_softmax(1).masked_fill(outside[..., None], 0)
        return (surprise * targets[cells]).sum(1).mean(1)
    return functional.cross_entropy(grid, targets, reduction="none").mean(1)


class VocabularyLoss(torch.autograd.Function):
    """Cross-entropy for very many classes.

    torch's backward pass fills a matrix with zeros and takes every exponential again. This one
    keeps the probabilities, which are the gradient but for one entry a row.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        ctx.save_for_backward(probabilities, targets)
        losses = -probabilities.gather(1, targets[:, None])[:, 0].log()
        underflowed = losses > 80
        losses[underflowed] = functional.cross_entropy(
            logits[underflowed], targets[underflowed], reduction="none"
        )
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient, targets = ctx.saved_tensors
        gradient[torch.arange(len(targets)), targets] -= 1
        return gradient.mul_(upstream[:, None]), None
