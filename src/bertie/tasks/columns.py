"""Many records at each stage of a prediction, as arrays. A row's object is made on request."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np

from bertie.batch import Array, Batch, TokenSequence, objects, offsets_of, ranges, reduced
from bertie.formats.tables.records import Record

Prediction = dict[str, Any]
Arrays = Mapping[str, Array]  # one sequence's outputs, by name
Results = Sequence[Sequence[Arrays]]  # for each record, those of each of its sequences

ABSENT: Any = object()  # in a column of answers, where a row lacks the key
_CELLS_AT_ONCE = 2**17


@dataclass(slots=True)
class Encoded:
    """A record as the encoder sees it: one sequence, or one for each window or choice."""

    record: Record
    sequences: list[TokenSequence]
    truncated: bool = False
    empty: bool = False
    layout: Any = None  # whatever else the task needs to set targets and to decode


class Chunk(Sequence[Encoded]):
    """Encoded records. It is made from either its `batch` or its `items`, and gives the other."""

    def __init__(
        self,
        records: Sequence[Record],
        counts: Sequence[int],
        truncated: Sequence[bool],
        empty: Sequence[bool],
        batch: Batch | None = None,
    ) -> None:
        """`counts` are of each record's sequences."""
        self.records, self.truncated, self.empty = records, truncated, empty
        self.starts = offsets_of(counts)
        if batch is not None:
            self.batch = batch

    @classmethod
    def of(cls, items: Sequence[Encoded]) -> "Chunk":
        if isinstance(items, Chunk):
            return items
        records, counts = [item.record for item in items], [len(i.sequences) for i in items]
        chunk = cls(records, counts, [i.truncated for i in items], [i.empty for i in items])
        chunk.items = items
        return chunk

    @classmethod
    def joined(cls, chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) == 1:
            return chunks[0]
        if any("items" in vars(chunk) for chunk in chunks):  # whose layouts a batch would lose
            return cls.of([item for chunk in chunks for item in chunk])
        return cls(
            [record for chunk in chunks for record in chunk.records],
            [b - a for chunk in chunks for a, b in pairwise(chunk.starts.tolist())],
            [flag for chunk in chunks for flag in chunk.truncated],
            [flag for chunk in chunks for flag in chunk.empty],
            Batch.joined([chunk.batch for chunk in chunks]),
        )

    @cached_property
    def batch(self) -> Batch:
        sequences = [sequence for item in self.items for sequence in item.sequences]
        return Batch.of_sequences(sequences) if sequences else Batch.of_ids(np.zeros(0), [], [])

    @cached_property
    def items(self) -> Sequence[Encoded]:
        sequences, counts = self.batch.sequences(), np.diff(self.starts).tolist()
        own = (list(islice(sequences, count)) for count in counts)
        return list(map(Encoded, self.records, own, self.truncated, self.empty))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]


@dataclass(frozen=True, eq=False)
class Stacked(Results):
    """The outputs for records. Each array has an entry for each sequence, which holds its rows."""

    arrays: Arrays
    starts: Array  # of each record's sequences

    @classmethod
    def of(cls, results: Results) -> "Stacked":
        """From the results of a task that reads one row of each sequence."""
        if isinstance(results, Stacked):
            return results
        every = [arrays for windows in results for arrays in windows]
        stacked = {name: np.array([arrays[name] for arrays in every]) for name in every[0]}
        return cls(stacked, offsets_of(list(map(len, results))))

    @classmethod
    def of_rows(cls, outputs: Arrays) -> Self:
        """From matrices with a row for each record."""
        rows = len(next(iter(outputs.values())))
        return cls({name: x[:, None] for name, x in outputs.items()}, np.arange(rows + 1))

    def means(self, name: str) -> Array:
        """[records, width]: an output, averaged over each record's windows."""
        return reduced(self.arrays[name][:, 0].astype(np.float64), self.starts)

    def take(self, records: Array) -> "Stacked":
        sequences, starts = ranges(self.starts[records], np.diff(self.starts)[records])
        return Stacked({name: x[sequences] for name, x in self.arrays.items()}, starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            first, end, _ = index.indices(len(self))
            starts = self.starts[first : end + 1]
            arrays = {name: x[starts[0] : starts[-1]] for name, x in self.arrays.items()}
            return Stacked(arrays, starts - starts[0])
        index = range(len(self))[index]
        own = range(self.starts[index], self.starts[index + 1])
        return [{name: x[sequence] for name, x in self.arrays.items()} for sequence in own]


@dataclass(frozen=True, eq=False)
class Answers(Sequence[Prediction]):
    """Predictions, as a column for each of their keys."""

    columns: Mapping[str, Array]
    # How the rows of a matrix become the cells of its column, where they are not just that.
    shown: Mapping[str, Callable[["Answers"], list[Any]]] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Sequence[Prediction]) -> "Answers":
        if isinstance(rows, Answers):
            return rows
        keys = dict.fromkeys(key for row in rows for key in row)
        return cls({key: objects(row.get(key, ABSENT) for row in rows) for key in keys})

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        keys = dict.fromkeys(key for part in parts for key in part.columns)
        columns = {
            key: np.concatenate(
                [p.columns[key] if key in p.columns else np.full(len(p), ABSENT) for p in parts]
            )
            for key in keys
        }
        return cls(columns, parts[0].shown if parts else {})

    def column(self, key: str, absent: Any = None) -> list[Any]:
        """Each row's value, or `absent` where it has none."""
        if key in self.shown:
            return self.shown[key](self)
        if (values := self.columns.get(key)) is None:
            return [absent] * len(self)
        if values.dtype == object:
            return [absent if value is ABSENT else value for value in values.tolist()]
        return values.tolist() if values.ndim == 1 else list(values)

    def take(self, rows: Any) -> Self:
        return type(self)({key: values[rows] for key, values in self.columns.items()}, self.shown)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, index: Any) -> Any:
        return self.take(index) if isinstance(index, slice) else next(iter(self.take([index])))

    def __iter__(self) -> Iterator[Prediction]:
        keys, cells = list(self.columns), sum(x.size for x in self.columns.values())
        step = max(_CELLS_AT_ONCE * len(self) // max(cells, 1), 1)
        for start, end in pairwise(range(0, len(self) + step, step)):
            part = self if step >= len(self) else self[start:end]
            for row in zip(*(part.column(key, ABSENT) for key in keys), strict=True):
                yield {k: v for k, v in zip(keys, row, strict=True) if v is not ABSENT}
