"""Losses that compare a step's examples with one another, in memory that the step does not grow.

Every vector is computed first, and the loss gives the gradient of each. A micro-batch is then run
again, with the same dropout, to carry that gradient into the weights (Gao et al. 2021).

An example's sequences are an anchor, its positive and any negatives, or for CoSENT the two texts.
Its targets are one number for each sequence, equal for equal texts, and then the numbers of all
texts that are right for the anchor. For CoSENT they are the pair's score.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertie.batch import Array, Batch, Example, offsets_of
from bertie.group import Group
from bertie.nn.device import seeded
from bertie.nn.packed import to_device
from bertie.nn.precision import autocast
from bertie.outputs import Output

_SCALE = 20  # cosines become logits

# For each example: how many sequences it has, and its targets.
Described = Sequence[tuple[int, Array]]


def accumulate_compared(
    model: Any,
    batches: Sequence[Batch],
    examples: Sequence[Example],
    on_tokens: Callable[[int], None],
    group: Group,
    precision: str,
    loss_scale: float,
) -> Tensor:
    """As `accumulate` in the loop. `examples` are in the order of the `batches`."""
    network = getattr(model, "module", model)
    (output,), device = network.outputs, network.device
    seeds = torch.randint(2**31, (len(batches),)).tolist()

    def run(module: Any, number: int) -> Tensor:
        with seeded(device, seeds[number]), autocast(device, precision):
            return module(batches[number])[output.name].float()

    # A step that fits in one pass keeps its activations, and is not run again.
    is_whole = len(batches) == 1
    if is_whole:
        parts = [run(model, 0)]
    else:
        # MPS has no attention with dropout that runs without gradients.
        with torch.set_grad_enabled(device.type == "mps"):
            parts = [run(network, number).detach() for number in range(len(batches))]
    vectors_here = torch.cat(parts).detach().requires_grad_()

    # A process without rows runs a weightless example, which must be nobody's negative.
    counts = bool(examples[0].weights[output.name].any())
    described = [(len(e.sequences), e.targets[output.name]) for e in examples if counts]
    vectors = vectors_here[: len(vectors_here) * counts]
    if group.size > 1:
        shares = group.gather((vectors.detach().cpu().numpy(), described))
        all_vectors = [to_device(theirs, device) for theirs, _ in shares]
        all_vectors[group.rank] = vectors
        vectors, described = torch.cat(all_vectors), [e for _, theirs in shares for e in theirs]
    loss = compared_loss(output, vectors, described)
    # The group takes the mean, and we want the sum.
    (gradient,) = torch.autograd.grad(loss * (group.size * loss_scale), vectors_here)

    for number, upstream in enumerate(gradient.split([len(part) for part in parts])):
        is_last = number == len(batches) - 1
        with nullcontext() if is_last or model is network else model.no_sync():
            (parts[0] if is_whole else run(model, number)).backward(upstream)
        on_tokens(len(batches[number].ids))
    return loss.detach() / group.size


def compared_loss(output: Output, vectors: Tensor, described: Described) -> Tensor:
    """The loss of the whole vectors, plus that of each shorter one."""
    firsts = offsets_of([count for count, _ in described])[:-1]
    loss_of = _in_batch_loss if output.loss == "contrastive" else _cosent_loss
    losses = [
        loss_of(functional.normalize(vectors[:, :width]), firsts, described)
        for width in (vectors.shape[1], *output.widths)
    ]
    return torch.stack(losses).sum()


def _in_batch_loss(units: Tensor, anchors: Array, described: Described) -> Tensor:
    """Each anchor picks its positive from among every positive and negative of the step."""
    device, others = units.device, np.delete(np.arange(len(units)), anchors)
    texts = np.concatenate([targets[1:count] for count, targets in described])
    positives = anchors - np.arange(len(anchors))  # among the others
    also_right = np.stack([np.isin(texts, targets[count:]) for count, targets in described])
    also_right[np.arange(len(anchors)), positives] = False
    logits = _SCALE * units[to_device(anchors, device)] @ units[to_device(others, device)].T
    logits = logits.masked_fill(to_device(also_right, device), -torch.inf)
    return functional.cross_entropy(logits, to_device(positives, device))


def _cosent_loss(units: Tensor, firsts: Array, described: Described) -> Tensor:
    """A pair with a lower score should have a lower cosine (Su 2022)."""
    scores = np.concatenate([targets for _, targets in described])  # float64, which MPS lacks
    cosines = _SCALE * (units[0::2] * units[1::2]).sum(1)
    excess = (cosines[:, None] - cosines)[to_device(scores[:, None] < scores, units.device)]
    return torch.cat([excess.new_zeros(1), excess]).logsumexp(0)
