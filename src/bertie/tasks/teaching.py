"""What distillation needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from bertie.batch import Array, Example
from bertie.tasks.columns import Arrays, Encoded

# Beside its logits, a teacher gives a text's pooled vector, or the places of its words or pieces.
VECTOR, OFFSETS = "vector", "offsets"
SOFT_TEMPERATURE = 2.0  # which brings out what a teacher thinks of the wrong answers
_LABEL_SHARE = 0.3  # of a student's target, where the row has a label


class Teachable(ABC):
    """A task that one model can teach to another."""

    @abstractmethod
    def soft_targets(self, item: Encoded, results: Sequence[Arrays]) -> Arrays:
        """What a teacher says of a text, in a form that does not depend on its vocabulary."""

    @abstractmethod
    def soft_examples(self, item: Encoded, taught: Arrays) -> list[Example]:
        """What a student learns from a teacher's soft targets, and from any label."""


def mixed_target(taught: Array, gold: Array | None) -> Array:
    """A student's target: the teacher's answer, and a share of any label."""
    mix = taught if gold is None else (1 - _LABEL_SHARE) * taught + _LABEL_SHARE * gold
    return mix.astype(np.float32)
