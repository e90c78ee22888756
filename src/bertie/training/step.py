"""The gradient of one optimiser step, summed exactly over micro-batches and processes."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from bertie.batch import Batch, Example, within_budget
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


def accumulate(
    model: Any,
    examples: Sequence[Example],
    budget: int,
    on_tokens: Callable[[int], None] = lambda tokens: None,
    group: Group = ALONE,
    precision: str = "fp32",
) -> float:
    """Adds the step's gradient to the parameters, and returns this process's part of the loss.

    `model` is a network, or what `group.wrap` made of one. Each output's loss is divided by its
    own total weight in the whole step, so how the step is split changes nothing.
    """
    network = getattr(model, "module", model)
    outputs, device = network.outputs, network.device
    totals = group.sum([sum(float(e.weights[o.name].sum()) for e in examples) for o in outputs])
    step_loss = torch.zeros((), device=device)
    parts = micro_batches(examples, budget)
    for part in parts:
        batch = Batch.of_examples(part)
        # Gradients cross the network once, during the last backward pass.
        with nullcontext() if part is parts[-1] or model is network else model.no_sync():
            with (
                torch.autocast(device.type, torch.bfloat16)
                if precision == "bf16"
                else nullcontext()
            ):
                values = model(batch)
            losses = [
                summed_loss(output, values.pop(output.name), batch) / (total or 1.0)
                for output, total in zip(outputs, totals, strict=True)
            ]
            loss = torch.stack(losses).sum()
            (loss * group.size).backward()  # the group takes the mean, and we want the sum
        step_loss += loss.detach()
        on_tokens(len(batch.ids))
    return float(step_loss)
