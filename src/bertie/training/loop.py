"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bertie.errors import TrainingError
from bertie.nn.network import Network
from bertie.notes import note
from bertie.training.best import BestWeights
from bertie.training.monitor import Monitor
from bertie.training.optimizer import Adam
from bertie.training.plan import Plan
from bertie.training.step import accumulate
from bertie.training.stream import Stream

# Returns the figure to maximise, and the metrics to log.
Validate = Callable[[], tuple[float, Mapping[str, Any]]]


@dataclass(frozen=True)
class Outcome:
    steps: int
    kept_step: int
    seconds: float
    tokens_per_second: float


def train(
    network: Network, stream: Stream, plan: Plan, monitor: Monitor, validate: Validate | None = None
) -> Outcome:
    """Trains in place, and leaves the network with the weights that the plan keeps."""
    network.freeze_unused()
    optimizer = Adam(network, plan)
    best = BestWeights(optimizer.parameters)
    started, done = time.perf_counter(), 0
    network.train()
    with monitor.running(plan.steps, stream.tokens(plan.steps)):
        for step in range(plan.steps):
            rate, done = plan.rate(step), step + 1
            with seeded(network.device, plan.seed, step):
                loss = accumulate(network, stream.examples(step), plan.token_budget, monitor.tokens)
            norm = optimizer.update(step, rate)
            if not math.isfinite(loss + norm):
                raise TrainingError(
                    f"Training diverged at step {done}: the loss is {loss:.3g} and the gradient's "
                    f"norm {norm:.3g}. Try a lower --lr than {plan.lr:g}."
                )
            monitor.step(done, loss, rate, norm)

            if validate and plan.validates_after(done):
                with monitor.paused():
                    merit, metrics = validate()
                network.train()
                monitor.validation(done, metrics)
                if plan.keep_best:
                    best.offer(done, merit)
                if plan.stops_after(done, best.stalled):
                    note(f"Validation has stalled: stopping at step {done:,} of {plan.steps:,}.")
                    break
    best.restore()
    network.eval()
    seconds = time.perf_counter() - started
    return Outcome(done, best.step or done, seconds, monitor.tokens_per_second)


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
