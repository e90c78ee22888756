"""Everything that changes in a run, and the checkpoints that hold it."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bertie.errors import InputError, TrainingError
from bertie.staging import staged_folder
from bertie.training.optimizer import Adam
from bertie.training.run import Run, require_same_run
from bertie.training.stream import Stream

FORMAT_VERSION = 1
_SAVE_EVERY_SECONDS = 600


@dataclass
class Counters:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_merit: float | None = None  # the best validation score, under its stored name
    best_has_learnt: bool = False
    stalled: int = 0  # validations since the last gain
    loss_scale: float = 2.0**16  # for fp16, in which small gradients would round to 0
    last_overflow: int = 0


class State:
    def __init__(self, optimizer: Adam, stream: Stream) -> None:
        self.optimizer, self.stream = optimizer, stream
        self.counters = Counters()
        self.best: dict[str, Tensor] = {}

    def offer(self, score: float, has_learnt: bool, warming_up: bool) -> None:
        """Keeps the weights if they are the best so far, and counts how long that has not been."""
        counters = self.counters
        gained = counters.best_merit is None or score > counters.best_merit
        # The flat stretch before a model starts to learn is no stall.
        patient = gained or warming_up or not counters.best_has_learnt
        counters.stalled = 0 if patient else counters.stalled + 1
        # A small validation set ties often, and the longer-trained of two equals is the safer.
        if gained or score == counters.best_merit:
            counters.best_step, counters.best_merit = counters.step, score
            counters.best_has_learnt = has_learnt
            self.best.clear()
            for name, parameter in self.optimizer.parameters.items():
                self.best[name] = parameter.detach().to("cpu", copy=True)

    @torch.no_grad()
    def restore_best(self) -> None:
        for name, weight in self.best.items():
            self.optimizer.parameters[name].copy_(weight)

    def tensors(self) -> dict[str, Mapping[str, Tensor]]:
        adam = self.optimizer
        return {
            "weight": adam.parameters,
            "mean": adam.means,
            "square": adam.squares,
            "best": self.best,
        }


class Checkpoints:
    """One file, replaced only by a whole successor: never more than two are on disk."""

    def __init__(self, run: Run) -> None:
        self.path, self._identity = run.checkpoint, run.identity
        self._every_steps = run.options.save_every
        self._last_saved = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._every_steps:
            return step % self._every_steps == 0
        return time.monotonic() - self._last_saved >= _SAVE_EVERY_SECONDS

    def save(self, state: State) -> None:
        tensors = {
            f"{role}/{name}": tensor.detach().cpu().contiguous()
            for role, named in state.tensors().items()
            for name, tensor in named.items()
        }
        facts = {
            "format": FORMAT_VERSION,
            "identity": self._identity,
            "counters": asdict(state.counters),
            "stream": state.stream.position(),
        }
        try:
            with staged_folder(self.path.parent, self.path.name) as staging:
                save_file(tensors, staging / self.path.name, {"bertie": json.dumps(facts)})
        except InputError as error:
            raise TrainingError(
                f"Cannot write the checkpoint {self.path}: {error.__cause__}. Any earlier one is "
                "whole: free some space, and add --resume."
            ) from error
        self._last_saved = time.monotonic()

    @torch.no_grad()
    def restore(self, state: State) -> None:
        if not self.path.exists():
            return
        try:
            with safe_open(self.path, "pt") as file:
                facts = json.loads(file.metadata()["bertie"])
                if facts["format"] > FORMAT_VERSION:
                    raise InputError(f"{self.path} is from a newer bertie. Upgrade to resume it.")
                require_same_run(facts["identity"], self._identity, self.path)
                for role, named in state.tensors().items():
                    for name, tensor in named.items():
                        tensor.copy_(file.get_tensor(f"{role}/{name}"))
                if facts["counters"]["best_step"]:
                    for name in state.optimizer.parameters:
                        state.best[name] = file.get_tensor(f"best/{name}").clone()
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.path} cannot be read ({error}). Start again with --overwrite."
            ) from error
        state.counters = Counters(**facts["counters"])
        state.stream.seek(facts["stream"])
