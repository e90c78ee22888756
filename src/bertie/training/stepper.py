"""Optimiser steps, through what may go wrong in one: too little memory, overflow, divergence."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bertie.batch import Example
from bertie.errors import DivergedError, TrainingError
from bertie.nn.device import seeded
from bertie.nn.network import Network
from bertie.notes import note
from bertie.training.group import ALONE, Group
from bertie.training.optimizer import Adam
from bertie.training.plan import Plan
from bertie.training.state import Counters
from bertie.training.step import Step, accumulate

_STEPS_TO_DOUBLE_THE_SCALE = 1000


class Stepper:
    def __init__(
        self,
        network: Network,
        optimizer: Adam,
        plan: Plan,
        counters: Counters,
        group: Group = ALONE,
    ) -> None:
        self._model, self._device = group.wrap(network.train()), network.device
        self._optimizer, self._plan, self._counters, self._group = optimizer, plan, counters, group
        self._scales = plan.precision == "fp16"
        self.token_budget = plan.token_budget

    def pack(self, examples: Sequence[Example]) -> Step:
        return Step(examples, self.token_budget)

    def start(
        self, step: Step, rate: float, on_tokens: Callable[[int], None] = lambda tokens: None
    ) -> Tensor:
        """Queues the whole step, without waiting for a GPU. Its result goes to `finish`."""
        plan, group, number = self._plan, self._group, self._counters.step
        scale = self._counters.loss_scale if self._scales else 1.0
        while True:
            try:
                with seeded(self._device, plan.seed, number, group.rank):
                    loss = accumulate(self._model, step, on_tokens, group, plan.precision, scale)
            except torch.OutOfMemoryError:
                pass  # mended below, once the traceback has let go of the activations
            else:
                return torch.stack([loss, self._optimizer.update(number, rate, scale)])
            step = self._shrunk(step)

    def finish(self, started: Tensor) -> tuple[float, float]:
        """Waits for the step that the counters now include. Gives its loss and gradient norm."""
        (own_loss, norm), counters = started.tolist(), self._counters
        (loss,) = self._group.sum([own_loss])
        if self._scales and math.isfinite(loss) and not math.isfinite(norm):
            # The scale was too high for fp16, and the optimiser has left this step out.
            counters.loss_scale, counters.last_overflow = counters.loss_scale / 2, counters.step
            if counters.loss_scale >= 1:
                note(f"Step {counters.step:,} overflowed fp16, and is skipped.")
                return loss, 0.0
        if not math.isfinite(loss + norm):
            raise DivergedError(
                f"Training diverged at step {counters.step}: the loss is {loss:.3g} and the "
                f"gradient's norm {norm:.3g}. Try a lower --lr than {self._plan.lr:g}."
            )
        calm = counters.step - counters.last_overflow
        if self._scales and calm % _STEPS_TO_DOUBLE_THE_SCALE == 0:
            counters.loss_scale *= 2
        return loss, norm

    def _shrunk(self, step: Step) -> Step:
        largest = max(len(batch.ids) for batch in step.batches)
        if not step.can_shrink:
            raise TrainingError(
                f"The device ran out of memory on one example of {largest:,} tokens. Add "
                "--checkpoint-activations, or use a lower --max-length or a smaller model."
            )
        if self._group.size > 1:
            # The others are already inside this step's reduction, and cannot start it again.
            raise TrainingError(
                f"The device ran out of memory on {largest:,} tokens. Add --resume and "
                f"--token-budget {largest // 2}."
            )
        self._optimizer.clear()
        torch.cuda.empty_cache()
        self.token_budget //= 2
        while self.token_budget >= largest:
            self.token_budget //= 2
        note(f"Out of memory: going on with at most {self.token_budget:,} tokens at a time.")
        return self.pack(step.examples)
