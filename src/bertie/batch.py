"""Sequences, training examples, and the packed batch that holds them without padding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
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
    added: Array | None = None  # to its logits, by a part of the model that is not being trained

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
    added: Array | None = None

    @classmethod
    def of_sequences(cls, sequences: Sequence[TokenSequence]) -> Self:
        ids = np.concatenate([sequence.ids for sequence in sequences])
        batch = cls.of_ids(ids, list(map(len, sequences)), [s.second_start for s in sequences])
        for name in sequences[0].rows:
            local = [sequence.rows[name] for sequence in sequences]
            counts = [len(part) for part in local]
            starts = np.repeat(batch.offsets[:-1], counts)
            batch.rows[name] = np.concatenate(local).astype(np.int64) + starts
            batch.row_offsets[name] = offsets_of(counts)
        return batch

    @classmethod
    def of_ids(
        cls, ids: Array, lengths: Sequence[int] | Array, second_starts: Sequence[int] | Array
    ) -> Self:
        """Sequences that no output reads yet."""
        counts = np.array(lengths, np.int64)
        offsets = offsets_of(counts)
        positions = np.arange(offsets[-1]) - offsets[:-1].repeat(counts)
        segments = (positions >= np.array(second_starts).repeat(counts)).astype(np.int64)
        return cls(ids.astype(np.int64, copy=False), segments, positions, offsets, {}, {})

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        ids = np.concatenate([batch.ids for batch in batches])
        segments = np.concatenate([batch.segments for batch in batches])
        positions = np.concatenate([batch.positions for batch in batches])
        whole = cls(ids, segments, positions, _end_to_end([b.offsets for b in batches]), {}, {})
        starts = offsets_of([len(batch.ids) for batch in batches]).tolist()
        for name in batches[0].rows:
            moved = [b.rows[name] + start for b, start in zip(batches, starts, strict=False)]
            whole.rows[name] = np.concatenate(moved)
            whole.row_offsets[name] = _end_to_end([b.row_offsets[name] for b in batches])
        return whole

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def reading(self, names: Iterable[str], first: int = 0, most: int | None = None) -> Self:
        """The batch with outputs that read each sequence from position `first`, or `most` rows."""
        skipped = np.minimum(first, self.lengths - 1)
        counts = np.minimum(self.lengths - skipped, most or len(self.ids))
        rows, row_offsets = ranges(self.offsets[:-1] + skipped, counts)
        return replace(
            self, rows=dict.fromkeys(names, rows), row_offsets=dict.fromkeys(names, row_offsets)
        )

    def take(self, members: Array) -> "Batch":
        """A batch of these sequences."""
        starts = self.offsets[members]
        tokens, offsets = ranges(starts, self.offsets[members + 1] - starts)
        part = Batch(
            self.ids[tokens], self.segments[tokens], self.positions[tokens], offsets, {}, {}
        )
        for name, edges in self.row_offsets.items():
            counts = edges[members + 1] - edges[members]
            rows, part.row_offsets[name] = ranges(edges[members], counts)
            part.rows[name] = self.rows[name][rows] + (offsets[:-1] - starts).repeat(counts)
            if name in self.targets:  # which then has one for each row
                part.targets[name], part.weights[name] = (
                    self.targets[name][rows],
                    self.weights[name][rows],
                )
        part.rivals = self.rivals
        return part

    def sequences(self) -> Iterator[TokenSequence]:
        ids, edges = self.ids.astype(np.int32), self.offsets.tolist()
        second_starts = np.diff(offsets_of(1 - self.segments)[self.offsets]).tolist()
        local = {name: self.positions[rows] for name, rows in self.rows.items()}
        row_edges = {name: offsets.tolist() for name, offsets in self.row_offsets.items()}
        for n, second_start in enumerate(second_starts):
            rows = {name: local[name][at[n] : at[n + 1]] for name, at in row_edges.items()}
            yield TokenSequence(ids[edges[n] : edges[n + 1]], second_start, rows)

    @classmethod
    def of_examples(cls, examples: Sequence[Example]) -> Self:
        batch = cls.of_sequences([s for example in examples for s in example.sequences])
        first_sequences = offsets_of([len(example.sequences) for example in examples])
        for name in examples[0].targets:
            batch.targets[name] = np.concatenate([example.targets[name] for example in examples])
            batch.weights[name] = np.concatenate([example.weights[name] for example in examples])
            batch.groups[name] = batch.row_offsets[name][first_sequences]
        batch.rivals = examples[0].rivals or {}
        if added := [example.added for example in examples if example.added is not None]:
            batch.added = np.concatenate(added)
        return batch


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """Examples of one sequence each, already packed. Each row that an output reads has a target."""

    batch: Batch

    def __len__(self) -> int:
        return len(self.batch.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return self._each[index]

    @cached_property
    def _each(self) -> list[Example]:
        batch, examples = self.batch, []
        for n, sequence in enumerate(batch.sequences()):
            own = {name: slice(*batch.row_offsets[name][n : n + 2]) for name in batch.targets}
            targets, weights = (
                {k: x[k][own[k]] for k in own} for x in (batch.targets, batch.weights)
            )
            examples.append(Example([sequence], targets, weights, batch.rivals or None))
        return examples


def sizes_of(examples: Sequence[Example]) -> list[int]:
    """The tokens of each."""
    if isinstance(examples, Examples):
        return list(examples.batch.lengths.tolist())
    return [example.tokens for example in examples]


def packed(examples: Sequence[Example], members: Sequence[int]) -> Batch:
    if isinstance(examples, Examples):
        return examples.batch.take(np.array(members))
    return Batch.of_examples([examples[member] for member in members])


def offsets_of(lengths: Sequence[int] | Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(np.asarray(lengths, np.int64), out=offsets[1:])
    return offsets


def ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """The indices of several ranges end to end, and where each range begins among them."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts), offsets


def reduced(rows: Array, offsets: Array, how: Callable[..., Array] = np.mean) -> Array:
    """One row for each run of `rows`. Neighbouring runs of one length are reduced together."""
    counts = offsets[1:] - offsets[:-1]
    if len(rows) == len(counts):
        return rows
    edges = [0, *(np.flatnonzero(counts[1:] != counts[:-1]) + 1).tolist(), len(counts)]
    blocks = (
        rows[offsets[a] : offsets[b]].reshape(b - a, counts[a], -1) for a, b in pairwise(edges)
    )
    return np.concatenate([how(block, 1) for block in blocks])


def objects(values: Iterable[Any]) -> Array:
    """An array with an element for each value, even where those are lists or arrays."""
    return np.fromiter(values, object)


def _end_to_end(offsets: Sequence[Array]) -> Array:
    return offsets_of(np.concatenate([each[1:] - each[:-1] for each in offsets]))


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
