"""The steps of a layer, with their weights laid out as the C kernels read them."""

import numpy as np

from bertie.batch import Array, Batch
from bertie.runtimes.native.library import ACTIVATION_CODES, BYTES_AT, Kind, Step
from bertie.runtimes.native.program import NO_ROWS, Program, Rows
from bertie.runtimes.quantising import byte_range, outliers_of, quantised


class Kernels:
    """Writes steps into a program. Each takes the name of the place where its result goes."""

    def __init__(self, program: Program, sample: Batch) -> None:
        """The `sample` runs as the steps are written, and shows which channels are huge."""
        self.program, self._sample = program, sample
        self._sample_scratch, self._steps_run = program.new_scratch(), 0

    def embed(self, words: Array, segments: Array, positions: Array) -> Rows:
        out = self.program.rows("states", words.shape[1], pruned=False)
        tables = {"words": words, "segments": segments, "positions": positions}
        self.program.table_sizes = (len(words), len(segments), len(positions))
        return self.program.add(Kind.EMBED, NO_ROWS, out, NO_ROWS, **tables)

    def norm(self, x: Rows, gain: Array, bias: Array, epsilon: float) -> Rows:
        """In place."""
        return self.program.add(Kind.NORM, x, x, gain=gain, bias=bias, epsilon=epsilon)

    def linear(
        self,
        name: str,
        x: Rows,
        weight: Array,
        bias: Array,
        *,
        int8: bool = False,
        one_sided: bool = False,
        activation: str = "linear",
        skip: Rows = NO_ROWS,
    ) -> Rows:
        """x Wᵀ + b, with an activation or a skip connection. `one_sided` x is from GELU or ReLU."""
        program, panel = self.program, self.program.library.panel
        out = program.rows(name, len(weight), x.pruned)
        exact, data = weight, {}
        if int8:
            outliers = outliers_of(self._channel_sizes(x))
            zero, least_scale = byte_range(one_sided)
            x = self._quantise(x, outliers, zero, least_scale)
            whole, scales = quantised(weight, outliers, program.library.largest_weight)
            whole = _padded(whole, panel, 4)
            exact, data = (
                weight[:, outliers],
                {
                    "zero": zero,
                    "fours": whole.shape[1] // 4,
                    "weights": _in_panels(whole.view(np.int32), panel),
                    "scales": _padded(scales, panel),
                    "sums": whole.sum(1, dtype=np.int32),
                },
            )
        return program.add(
            Kind.LINEAR,
            x,
            out,
            skip,
            exact=exact.shape[1],
            exact_weights=_in_panels(_padded(exact, panel, 1), panel),
            bias=_padded(bias, panel),
            activation=ACTIVATION_CODES.index(activation),
            **data,
        )

    def attend(self, queries: Rows, keys_and_values: Rows, heads: int) -> Rows:
        out = self.program.rows("attended", queries.width, queries.pruned)
        return self.program.add(Kind.ATTEND, queries, out, keys_and_values, heads=heads)

    def average(self, x: Rows) -> Rows:
        """For each row that is read, the mean of its sequence."""
        out = self.program.rows("attended", x.width, pruned=True)
        return self.program.add(Kind.AVERAGE, x, out, heads=1)

    def take(self, x: Rows, out: Rows, share: float = 1.0, adds: bool = False) -> Rows:
        """Puts a share of the rows that are read in `out`, or adds it to them."""
        other = out if adds else NO_ROWS
        return self.program.add(Kind.TAKE, x, out, other, share=share, rows_are_tokens=not x.pruned)

    def _quantise(self, x: Rows, outliers: Array, zero: int, least_scale: float) -> Rows:
        usual = _padded(np.ones(x.width, np.float32), BYTES_AT)
        usual[outliers] = 0
        return self.program.add(
            Kind.QUANTISE,
            x,
            self.program.rows("bytes", BYTES_AT + len(usual) // 4, x.pruned),
            usual=usual,
            outliers=outliers.astype(np.int32),
            exact=len(outliers),
            zero=zero,
            least_scale=least_scale,
        )

    def _channel_sizes(self, x: Rows) -> Array:
        scratch, tokens = self._sample_scratch, len(self._sample.ids)
        if len(scratch) < self.program.scratch_size:
            self._sample_scratch = self.program.new_scratch()
            self._sample_scratch[: len(scratch)] = scratch
            scratch = self._sample_scratch
        steps = self.program.steps[self._steps_run :]
        self._steps_run += len(steps)
        table = (Step * len(steps))(*steps)
        self.program.prepared(table, self._sample, np.arange(tokens), scratch)()
        rows = scratch[x.start : x.start + tokens * x.stride].reshape(tokens, -1)
        return np.abs(rows[:, : x.width]).max(0)


def _padded(array: Array, *multiples: int) -> Array:
    """With zeros after it, up to a multiple along each axis."""
    missing = [-size % multiple for size, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, [(0, count) for count in missing]) if any(missing) else array


def _in_panels(weight: Array, panel: int) -> Array:
    """[outputs, inputs] as [panels, inputs, outputs of a panel]."""
    return weight.reshape(len(weight) // panel, panel, weight.shape[1]).transpose(0, 2, 1)
