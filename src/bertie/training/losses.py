"""Each output's loss, as a weighted sum over its targets."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertie.batch import Array, Batch
from bertie.outputs import Output


def summed_loss(output: Output, values: Tensor, batch: Batch) -> Tensor:
    targets = torch.from_numpy(batch.targets[output.name]).to(values.device)
    weights = torch.from_numpy(batch.weights[output.name]).to(values.device)
    values = values.float()
    match output.loss:
        case "softmax":
            losses = functional.cross_entropy(values, targets, reduction="none")
        case "sigmoid":
            each = functional.binary_cross_entropy_with_logits(values, targets, reduction="none")
            losses = each.mean(1)
        case "squared":
            losses = ((values - targets) / output.scale).square().mean(1)
        case "group":
            losses = _group_softmax(values, targets, batch.groups[output.name])
        case None:
            raise AssertionError(f"{output.name} has no loss")
    return losses @ weights


def _group_softmax(values: Tensor, targets: Tensor, offsets: Array) -> Tensor:
    """For each column, a softmax over each group's rows; then the mean over the columns."""
    rows = offsets[:-1, None] + np.arange(np.diff(offsets).max())  # [groups, widest]
    outside = torch.from_numpy(rows >= offsets[1:, None]).to(values.device)
    grid = values[torch.from_numpy(rows.clip(max=len(values) - 1)).to(values.device)]
    grid = grid.masked_fill(outside[..., None], -torch.inf)  # [groups, widest, columns]
    return functional.cross_entropy(grid, targets, reduction="none").mean(1)
