"""Sequences, training examples, and the packed batch that holds them without padding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Item = TypeVar("Item")

FIRST_ROW = np.zeros(1, dtype=np.int64)
UNIT_WEIGHT = np.ones(1, dtype=np.float32)


@dataclass(slots=True)
class TokenSequence:
    """One input of the encoder, special tokens included."""

    ids: Array
    second_start: int  # where segment 1 begins; the length when there is none
    rows: Mapping[str, Array]  # for each output, the positions that it reads, ascending

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Rivals:
    """A sample of an output's classes, which stands for all of them in one step's softmax."""

    classes: Array  # ascending
    log_chances: Array  # of each to be in the sample

    def columns(self, targets: Array) -> Array:
        """Where each target's score goes: its own place in the sample, or else one past the end."""
        places = np.searchsorted(self.classes, targets)
        is_drawn = self.classes[places.clip(max=len(self.classes) - 1)] == targets
        return np.where(is_drawn, places, len(self.classes))


@dataclass(slots=True)
class Example:
    """Sequences that share targets, and so are never split across micro-batches."""

    sequences: Sequence[TokenSequence]
    targets: Mapping[str, Array]
    weights: Mapping[str, Array]  # one a target
    rivals: Mapping[str, Rivals] | None = None  # the same for all examples of a step

    @property
    def tokens(self) -> int:
        return sum(len(sequence) for sequence in self.sequences)


@dataclass
class Batch:
    """S sequences laid end to end, T tokens in all."""

    ids: Array  # [T]
    segments: Array  # [T]
    positions: Array  # [T]
    offsets: Array  # [S + 1] where each sequence starts
    rows: dict[str, Array]  # for each output, indices into T
    row_offsets: dict[str, Array]  # [S + 1] where each sequence's rows start
    targets: dict[str, Array] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    groups: dict[str, Array] = field(default_factory=dict)  # where each example's rows start
    rivals: Mapping[str, Rivals] = field(default_factory=dict)

    @classmethod
    def of_sequences(cls, sequences: Sequence[TokenSequence]) -> Self:
        lengths = [len(sequence.ids) for sequence in sequences]
        offsets = offsets_of(lengths)
        positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        second_starts = np.repeat([sequence.second_start for sequence in sequences], lengths)
        rows, row_offsets = {}, {}
        for name in sequences[0].rows:
            local = [sequence.rows[name] for sequence in sequences]
            counts = [len(part) for part in local]
            rows[name] = np.concatenate(local).astype(np.int64) + np.repeat(offsets[:-1], counts)
            row_offsets[name] = offsets_of(counts)
        return cls(
            ids=np.concatenate([sequence.ids for sequence in sequences]).astype(np.int64),
            segments=(positions >= second_starts).astype(np.int64),
            positions=positions,
            offsets=offsets,
            rows=rows,
            row_offsets=row_offsets,
        )

    @classmethod
    def of_examples(cls, examples: Sequence[Example]) -> Self:
        batch = cls.of_sequences([s for example in examples for s in example.sequences])
        first_sequences = offsets_of([len(example.sequences) for example in examples])
        for name in examples[0].targets:
            batch.targets[name] = np.concatenate([example.targets[name] for example in examples])
            batch.weights[name] = np.concatenate([example.weights[name] for example in examples])
            batch.groups[name] = batch.row_offsets[name][first_sequences]
        batch.rivals = examples[0].rivals or {}
        return batch


def offsets_of(lengths: Sequence[int] | Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    """At most so many of the items, evenly spaced."""
    return items[:: len(items) // most + 1]


def within_budget(
    items: Iterable[Item], size: Callable[[Item], int], budget: int
) -> Iterator[list[Item]]:
    """Consecutive runs whose sizes sum to at most `budget`. A larger item goes alone."""
    run: list[Item] = []
    used = 0
    for item in items:
        needed = size(item)
        if run and used + needed > budget:
            yield run
            run, used = [], 0
        run.append(item)
        used += needed
    if run:
        yield run


def pair_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """What is left after taking tokens from the longer side, and from the second on a tie."""
    kept_first = min(first, max(room - second, (room + 1) // 2))
    return kept_first, min(second, room - kept_first)
