"""The gradient of one optimiser step, summed exactly over micro-batches and processes."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bertie.batch import Batch, Example, within_budget
from bertie.nn.precision import autocast
from bertie.training.group import ALONE, Group
from bertie.training.losses import summed_loss


def micro_batches(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """As few as fit the budget, of about equal size, with similar lengths together."""
    ordered = sorted(examples, key=lambda example: -example.tokens)
    total = sum(example.tokens for example in ordered)
    even = total // math.ceil(total / budget) + ordered[0].tokens
    return list(within_budget(ordered, lambda example: example.tokens, min(even, budget)))


def weightless(example: Example) -> Example:
    """What a process with no rows runs, so that it still joins the reduction."""
    return replace(example, weights={name: 0 * weight for name, weight in example.weights.items()})


class Step:
    """One process's examples for an optimiser step, packed before their turn comes."""

    def __init__(self, examples: Sequence[Example], budget: int) -> None:
        self.examples = examples
        self.batches = [Batch.of_examples(part) for part in micro_batches(examples, budget)]

    @property
    def can_shrink(self) -> bool:
        return len(self.batches) < len(self.examples)


def accumulate(
    model: Any,
    step: Step,
    on_tokens: Callable[[int], None] = lambda tokens: None,
    group: Group = ALONE,
    precision: str = "fp32",
    loss_scale: float = 1.0,
) -> Tensor:
    """Adds the step's gradient to the parameters, and returns this process's part of the loss.

    `model` is a network, or what `group.wrap` made of one. Each output's loss is divided by its
    own total weight in the whole step, so how the step is split changes nothing.
    """
    network, batches = getattr(model, "module", model), step.batches
    outputs, device = network.outputs, network.device
    totals = group.sum([sum(float(b.weights[o.name].sum()) for b in batches) for o in outputs])
    step_loss = torch.zeros((), device=device)
    for batch in batches:
        # Gradients cross the network once, during the last backward pass.
        with nullcontext() if batch is batches[-1] or model is network else model.no_sync():
            with autocast(device, precision):
                values = model(batch)
            losses = [
                summed_loss(output, values.pop(output.name), batch) / (total or 1.0)
                for output, total in zip(outputs, totals, strict=True)
            ]
            loss = torch.stack(losses).sum()
            # The group takes the mean, and we want the sum.
            (loss * (group.size * loss_scale)).backward()
        step_loss += loss.detach()
        on_tokens(len(batch.ids))
    return step_loss
