"""Which examples each optimiser step gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from bertie.batch import Array, Example


class Stream(Protocol):
    def examples(self, step: int, progress: float, share: slice = ...) -> Sequence[Example]:
        """A `share` of the step's examples. They depend on the seed and the step alone."""

    def tokens(self, steps: int) -> float:
        """About how many tokens a run of so many steps holds."""

    def passes(self, steps: int) -> float:
        """About how many times a run of so many steps reads its data."""

    def position(self) -> Any:
        """Plain data for a checkpoint, from which `seek` goes on without a replay."""

    def seek(self, position: Any) -> None: ...


class ShuffledEpochs:
    """A new order in each epoch. Batches are always full, and cross the epochs' edges."""

    def __init__(self, examples: Sequence[Example], batch_size: float, seed: int) -> None:
        """A `batch_size` that is not whole is the mean over the steps."""
        self._examples, self._batch_size, self._seed = examples, batch_size, seed
        self._mean_tokens = sum(example.tokens for example in examples) / len(examples)
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def examples(self, step: int, progress: float = 0, share: slice = slice(None)) -> list[Example]:
        draws = range(int(step * self._batch_size), int((step + 1) * self._batch_size))
        places = (divmod(draw, len(self._examples)) for draw in draws[share])
        return [self._examples[self._order(epoch)[index]] for epoch, index in places]

    def tokens(self, steps: int) -> float:
        return steps * self._batch_size * self._mean_tokens

    def passes(self, steps: int) -> float:
        return steps * self._batch_size / len(self._examples)

    def position(self) -> None:
        """The step says it all."""

    def seek(self, position: None) -> None:
        pass

    def _shuffle(self, epoch: int) -> Array:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._examples))


@dataclass(frozen=True)
class TwoStages:
    """One order of examples for the `first_share` of the budget, and another for the rest."""

    first: ShuffledEpochs
    second: ShuffledEpochs
    first_share: float

    def examples(self, step: int, progress: float, share: slice = slice(None)) -> list[Example]:
        stage = self.first if progress < self.first_share else self.second
        return stage.examples(step, progress, share)

    def tokens(self, steps: int) -> float:
        return self.first_share * self.first.tokens(steps) + (
            1 - self.first_share
        ) * self.second.tokens(steps)

    def passes(self, steps: int) -> float:
        return self.second.passes(steps)

    def position(self) -> None:
        """The step says it all."""

    def seek(self, position: None) -> None:
        pass
