"""The one training loop."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from bertie.errors import TrainingError
from bertie.nn.compiled import compiled_layers
from bertie.nn.network import Network
from bertie.notes import note
from bertie.training.group import ALONE, Group
from bertie.training.monitor import Monitor
from bertie.training.optimizer import Adam
from bertie.training.plan import Plan
from bertie.training.signals import StopRequest
from bertie.training.state import Checkpoints, State
from bertie.training.step import Step, weightless
from bertie.training.stepper import Stepper
from bertie.training.stream import Stream


class Validation(NamedTuple):
    merit: float  # the higher the better
    metrics: Mapping[str, Any]
    has_learnt: bool = True  # beats the trivial baseline


@dataclass(frozen=True)
class Outcome:
    steps: int
    kept_step: int
    tokens: int
    seconds: float
    tokens_per_second: float


class _AbandonedStepError(Exception):
    pass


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
        own = stream.examples(count.step, progress, group.share)
        examples = own or [weightless(stream.examples(count.step, progress, slice(1))[0])]
        return stepper.pack(examples), sum(example.tokens for example in own)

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
            clock = (time.perf_counter() - started) * group.is_main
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
                    merit, metrics, has_learnt = validate()
                network.train()
                monitor.validation(metrics)
                if plan.keep_best:
                    state.offer(merit, has_learnt, warming_up=count.step <= plan.warmup_steps)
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
