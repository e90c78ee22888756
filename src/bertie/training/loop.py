"""The one training loop, and the whole of one update: read `train`, then `Stepper`."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertie.batch import Example, packed, sizes_of, within_budget
from bertie.errors import DivergedError, TrainingError
from bertie.group import ALONE, Group
from bertie.nn.compiled import compiled_layers
from bertie.nn.device import free_cached_memory, is_out_of_memory, needs_trial, seeded, token_budget
from bertie.nn.kernels.selfcheck import passes
from bertie.nn.network import Network
from bertie.nn.precision import autocast
from bertie.notes import note
from bertie.training.contrastive import accumulate_compared
from bertie.training.losses import summed_loss
from bertie.training.monitor import Monitor
from bertie.training.optimizer import Adam
from bertie.training.plan import Plan
from bertie.training.signals import StopRequest
from bertie.training.state import Checkpoints, Counters, State
from bertie.training.stream import Stream

_STEPS_TO_DOUBLE_THE_SCALE = 1000
_TIME_TO_CATCH_UP = 0.6  # of the budget


class Validation(NamedTuple):
    score: float  # the higher the better
    metrics: Mapping[str, Any]
    has_learnt: bool = True  # beats the trivial baseline
    is_behind: bool = False  # a cheaper model, which it has to beat


@dataclass(frozen=True)
class Outcome:
    steps: int
    kept_step: int
    tokens: int
    seconds: float
    tokens_per_second: float


class _AbandonedStepError(Exception):
    pass


class Step:
    """One process's examples for an optimiser step, packed before their turn comes."""

    def __init__(self, examples: Sequence[Example], budget: int) -> None:
        self.examples, self._parts = examples, micro_batches(sizes_of(examples), budget)
        self.batches = [packed(examples, part) for part in self._parts]

    @property
    def in_order(self) -> list[Example]:
        """The examples as the batches hold them."""
        return [self.examples[member] for part in self._parts for member in part]

    @property
    def can_shrink(self) -> bool:
        return len(self.batches) < len(self.examples)


def train(
    network: Network,
    stream: Stream,
    plan: Plan,
    monitor: Monitor,
    validate: Callable[[], Validation] | None = None,
    checkpoints: Checkpoints | None = None,
    group: Group = ALONE,
    after_step: Callable[[float, float], None] = lambda before, after: None,
) -> Outcome:
    """Trains in place, from any checkpoint, and leaves the weights that the plan keeps.

    `after_step` is given the share of the budget that was spent before the step, and after it.
    """
    network.freeze_unused()
    if needs_trial(network.device) and group.size == 1:
        plan = _after_a_trial_step(network, stream, plan)
    state = State(Adam(network, plan), stream)
    if checkpoints:
        checkpoints.restore(state)
    count = state.counters
    stepper = Stepper(network, state.optimizer, plan, count, group)
    started, stopping = time.perf_counter() - count.seconds, 0.0

    def on_tokens(tokens: int) -> None:
        # One step of a large model can take minutes, and has changed nothing until its end.
        if stop.received and group.size == 1:
            raise _AbandonedStepError
        monitor.tokens(tokens * group.size)

    def is_stalled() -> bool:
        return 0 < plan.patience <= count.stalled

    def draw(progress: float) -> tuple[Step, int] | None:
        if progress == 1:
            return None
        share = stream.examples(count.step, progress, group.share)
        examples = share or [weightless(stream.examples(count.step, progress, slice(1))[0])]
        return stepper.pack(examples), sum(sizes_of(share))

    with (
        compiled_layers(network.encoder, plan.precision) if plan.compile else nullcontext(),
        StopRequest(insistent=group.size == 1) as stop,
        monitor.running(plan, stream, count),
    ):
        progress = plan.progress(count.step, count.tokens, count.seconds)
        upcoming = draw(progress)
        while upcoming and not is_stalled() and not stopping:
            (step, tokens), rate = upcoming, plan.rate(count.step, progress)
            try:
                result = stepper.start(step, rate, on_tokens)
            except _AbandonedStepError:
                stopping = True
                break

            # Every process must see the same clock and the same signals, or they would part ways.
            clock = time.perf_counter() - started if group.is_main else 0.0
            all_tokens, count.seconds, stopping = group.sum([tokens, clock, bool(stop.received)])
            count.step += 1
            count.tokens += int(all_tokens)
            before, progress = progress, plan.progress(count.step, count.tokens, count.seconds)
            upcoming = draw(progress)  # while a GPU is still at work on this step
            loss, norm = stepper.finish(result)
            monitor.step(loss, rate, norm, is_last=progress == 1)
            with monitor.paused():
                after_step(before, progress)

            if validate and plan.validates_after(count.step, before, progress):
                with monitor.paused():
                    score, metrics, has_learnt, is_behind = validate()
                network.train()
                monitor.validation(metrics)
                if plan.keep_best:
                    state.offer(score, has_learnt, warming_up=count.step <= plan.warmup_steps)
                if is_behind and progress >= _TIME_TO_CATCH_UP:
                    count.stalled = plan.patience
            if checkpoints and group.is_main and checkpoints.is_due(count.step):
                with monitor.paused():
                    checkpoints.save(state)

        if stopping:
            if checkpoints:
                group.on_main(lambda: checkpoints.save(state))
                note(f"Stopped after step {count.step:,}. To go on, add --resume to the command.")
            raise TrainingError("The run was told to stop.")

    if is_stalled() and progress < 1:
        note(f"Validation has stalled: stopped at step {count.step:,}, {1 - progress:.0%} early.")
    state.restore_best()
    network.eval()
    seconds = time.perf_counter() - started
    return Outcome(
        count.step, count.best_step or count.step, count.tokens, seconds, monitor.tokens_per_second
    )


def _after_a_trial_step(network: Network, stream: Stream, plan: Plan) -> Plan:
    """Runs the job's first step without keeping it. If that fails, the network moves to the CPU."""
    position, device = stream.position(), network.device
    step = Step(stream.examples(0, 0.0, slice(None)), plan.token_budget)
    stream.seek(position)

    def trial() -> None:
        try:
            loss = float(accumulate(network.train(), step, precision=plan.precision))
        except RuntimeError as error:
            if not is_out_of_memory(error):  # which the real step mends
                raise
        else:
            if not math.isfinite(loss):
                raise ArithmeticError("its loss is not finite")

    works = passes("A first step of this job", "the CPU", trial, device)
    network.zero_grad()
    if works:
        return plan
    network.to("cpu")
    budget = min(plan.token_budget, token_budget(network.encoder.config, network.device))
    return replace(plan, precision="fp32", compile=False, token_budget=budget)


class Stepper:
    """One update, with what may go wrong in it: too little memory, overflow, divergence."""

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
            except RuntimeError as error:
                # Mended below, once the traceback has let go of the activations.
                if not is_out_of_memory(error):
                    raise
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
        free_cached_memory(self._device)
        self.token_budget //= 2
        while self.token_budget >= largest:
            self.token_budget //= 2
        note(f"Out of memory: going on with at most {self.token_budget:,} tokens at a time.")
        return self.pack(step.examples)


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
    if outputs[0].compares_examples:
        arguments = (on_tokens, group, precision, loss_scale)
        return accumulate_compared(model, batches, step.in_order, *arguments)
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


def micro_batches(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Which examples share each: as few as fit, of about equal size, with like lengths together."""
    ordered, total = sorted(range(len(sizes)), key=lambda n: -sizes[n]), sum(sizes)
    even = total // math.ceil(total / budget) + max(sizes)
    return list(within_budget(ordered, sizes.__getitem__, min(even, budget)))


def weightless(example: Example) -> Example:
    """What a process with no rows runs, so that it still joins the reduction."""
    return replace(example, weights={name: 0 * weight for name, weight in example.weights.items()})
