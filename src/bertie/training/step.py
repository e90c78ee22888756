"""The gradient of one optimiser step, summed exactly over micro-batches."""

import math
from collections.abc import Callable, Sequence

import torch

from bertie.batch import Batch, Example, within_budget
from bertie.nn.network import Network
from bertie.training.losses import summed_loss


def micro_batches(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """As few as fit the budget, of about equal size, with similar lengths together."""
    ordered = sorted(examples, key=lambda example: -example.tokens)
    if not ordered:
        return []
    total = sum(example.tokens for example in ordered)
    even = total // math.ceil(total / budget) + ordered[0].tokens
    return list(within_budget(ordered, lambda example: example.tokens, min(even, budget)))


def accumulate(
    network: Network,
    examples: Sequence[Example],
    budget: int,
    on_tokens: Callable[[int], None] = lambda tokens: None,
) -> float:
    """Adds the gradient of the examples' loss to the parameters, and returns that loss.

    Each output's loss is divided by its own total weight in the whole step, so the split into
    micro-batches changes nothing.
    """
    totals = {
        output.name: sum(float(example.weights[output.name].sum()) for example in examples) or 1.0
        for output in network.outputs
    }
    step_loss = torch.zeros((), device=network.device)
    for part in micro_batches(examples, budget):
        batch = Batch.of_examples(part)
        values = network(batch)
        losses = [summed_loss(o, values[o.name], batch) / totals[o.name] for o in network.outputs]
        loss = torch.stack(losses).sum()
        loss.backward()
        step_loss += loss.detach()
        on_tokens(len(batch.ids))
    return float(step_loss)
