"""A list of steps with their weights, and running it on a batch."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bertie.batch import Array, Batch
from bertie.runtimes.native.library import Buffer, Call, Kind, Library, Step

_LINE = 16  # floats in a line of the cache, and in the widest vector


@dataclass(frozen=True)
class Rows:
    """A matrix in the scratch memory: a row for each token, or if `pruned` each that is read."""

    start: int = 0
    stride: int = 0
    width: int = 0
    pruned: bool = False

    def columns(self, first: int, count: int) -> Self:
        return replace(self, start=self.start + first, width=count)


NO_ROWS = Rows()


class Program:
    """One call runs all of its steps, so that Python's other threads never hold it up."""

    def __init__(self, library: Library, part_tokens: int, longest: int) -> None:
        """It runs up to `part_tokens` at a time, or one sequence of at most `longest`."""
        self.library, self._part_tokens, self._longest = library, part_tokens, longest
        self.steps: list[Step] = []
        self.output_widths: list[int] = []
        self.table_sizes = (0, 0, 0)  # of words, segments and positions
        self._arrays: list[Array] = []  # which the steps point to
        self._places: dict[Hashable, Rows] = {}
        self.scratch_size = self._widest = 0
        self._spare: list[Array] = []  # scratch memory that no batch is using
        self._table: ctypes.Array[Step] = (Step * 0)()

    def rows(self, name: str, width: int, pruned: bool) -> Rows:
        """The place of this name and width. Later layers use it again."""
        if (key := (name, width, pruned)) not in self._places:
            # An odd number of lines spreads the rows over the cache's sets.
            lines = rounded_up(width, max(self.library.panel, _LINE)) // _LINE | 1
            self._places[key] = Rows(self.scratch_size, lines * _LINE, width, pruned)
            self.scratch_size += lines * _LINE * max(self._part_tokens, self._longest)
        return self._places[key]

    def add(self, kind: Kind, source: Rows, out: Rows, other: Rows = NO_ROWS, **data: Any) -> Rows:
        """Appends a step, with a copy of each array in `data`."""
        for name, value in data.items():
            if isinstance(value, np.ndarray):
                self._arrays.append(_aligned(value.size, value.dtype))
                self._arrays[-1].reshape(value.shape)[:] = value
                data[name] = self._arrays[-1].ctypes.data
        if kind == Kind.ATTEND:
            self._widest = max(self._widest, out.width)
        buffers = [Buffer(rows.start, rows.stride, rows.width) for rows in (source, out, other)]
        self.steps.append(Step(kind, out.pruned, *buffers, **data))
        return out

    def emit(self, x: Rows) -> None:
        self.add(Kind.EMIT, x, x, output=len(self.output_widths))
        self.output_widths.append(x.width)

    def run(
        self, batch: Batch, rows: Array, share: Callable[[Callable[[], None]], None] | None = None
    ) -> list[Array]:
        """Each output, for the ascending `rows`. `share` may hand the work to more threads."""
        if len(self._table) != len(self.steps):
            self._table = (Step * len(self.steps))(*self.steps)
        try:
            scratch = self._spare.pop()
        except IndexError:
            scratch = self.new_scratch()
        outputs = [np.empty((len(rows), width), np.float32) for width in self.output_widths]
        work = self.prepared(self._table, batch, rows, scratch, outputs)
        if share:
            share(work)
        work()
        self._spare.append(scratch)
        return outputs

    def new_scratch(self) -> Array:
        return _aligned(self.scratch_size, np.float32)

    def prepared(
        self,
        steps: ctypes.Array[Step],
        batch: Batch,
        rows: Array,
        scratch: Array,
        outputs: Sequence[Array] = (),
    ) -> Callable[[], None]:
        """A function that runs the steps. Each thread that calls it takes a part of the work."""
        for ids, size in zip(
            (batch.ids, batch.segments, batch.positions), self.table_sizes, strict=True
        ):
            if ids.astype(np.uint64).max() >= size:  # C would read past the table
                raise IndexError(f"A token is outside its table of {size:,} embeddings.")
        row_offsets = np.searchsorted(rows, batch.offsets)
        given = (batch.ids, batch.segments, batch.positions, batch.offsets, rows, row_offsets)
        arrays = [np.ascontiguousarray(array, np.int64) for array in given]
        arrays += [scratch, np.array([output.ctypes.data for output in outputs], np.uintp)]
        sizes = (len(steps), self._part_tokens, len(batch.offsets) - 1)
        job = Call(ctypes.addressof(steps), *sizes, *(array.ctypes.data for array in arrays))
        job.held = (steps, arrays, outputs)  # a thread may join in after the caller has left

        def work() -> None:
            own = _aligned(_LINE * (self._longest + self._widest), np.float32)
            self.library.run(job, own.ctypes.data)

        return work


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _aligned(count: int, dtype: Any) -> Array:
    """Zeros that start on a line of the cache. The system supplies their memory as it is used."""
    size = count * np.dtype(dtype).itemsize
    memory = np.zeros(size + 4 * _LINE, np.uint8)
    start = -memory.ctypes.data % (4 * _LINE)
    return memory[start : start + size].view(dtype)
