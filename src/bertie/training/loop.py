"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from bertie.errors import TrainingError
from bertie.nn.network import Network
from bertie.notes import note
from bertie.training.group import ALONE, Group
from bertie.training.monitor import Monitor
from bertie.training.optimizer import Adam
from bertie.training.plan import Plan
from bertie.training.signals import StopRequest
from bertie.training.state import Checkpoints, State
from bertie.training.step import accumulate, weightless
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
) -> Outcome:
    """Trains in place, from any checkpoint, and leaves the weights that the plan keeps."""
    network.freeze_unused()
    state = State(Adam(network, plan), stream)
    if checkpoints:
        checkpoints.restore(state)
    model, count = group.wrap(network.train()), state.counters
    started, stopping = time.perf_counter() - count.seconds, 0.0

    def on_tokens(tokens: int) -> None:
        # One step of a large model can take minutes, and has changed nothing until its end.
        if stop.received and group.size == 1:
            raise _AbandonedStepError
        monitor.tokens(tokens * group.size)

    def is_stalled() -> bool:
        return 0 < plan.patience <= count.stalled

    with StopRequest(insistent=group.size == 1) as stop, monitor.running(plan, stream, count):
        progress = plan.progress(count.step, count.tokens, count.seconds)
        while progress < 1 and not is_stalled() and not stopping:
            step, rate = count.step, plan.rate(count.step, progress)
            examples = stream.examples(step, progress, group.share)
            tokens = sum(example.tokens for example in examples)
            examples = examples or [weightless(stream.examples(step, progress, slice(1))[0])]
            try:
                with seeded(network.device, plan.seed, step, group.rank):
                    loss = accumulate(
                        model, examples, plan.token_budget, on_tokens, group, plan.precision
                    )
            except _AbandonedStepError:
                stopping = True
                break
            norm = state.optimizer.update(step, rate)

            # Every process must see the same clock and the same signals, or they would part ways.
            clock = (time.perf_counter() - started) * group.is_main
            loss, all_tokens, seconds, stopping = group.sum(
                [loss, tokens, clock, bool(stop.received)]
            )
            if not math.isfinite(loss + norm):
                raise TrainingError(
                    f"Training diverged at step {step + 1}: the loss is {loss:.3g} and the "
                    f"gradient's norm {norm:.3g}. Try a lower --lr than {plan.lr:g}."
                )
            count.step, count.tokens, count.seconds = (
                step + 1,
                count.tokens + int(all_tokens),
                seconds,
            )
            before, progress = progress, plan.progress(count.step, count.tokens, count.seconds)
            monitor.step(loss, rate, norm, is_last=progress == 1)

            if validate and plan.validates_after(count.step, before, progress):
                with monitor.paused():
                    merit, metrics, has_learnt = validate()
                network.train()
                monitor.validation(metrics)
                if plan.keep_best:
                    state.offer(merit, has_learnt, warming_up=step < plan.warmup_steps)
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


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Randomness that depends on `keys` alone, leaving the caller's generators as they were."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        # Not torch.manual_seed, which would also reseed devices that are not forked.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield
