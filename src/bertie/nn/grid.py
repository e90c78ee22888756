"""Where packed rows sit while attention runs.

Attention is the one step that needs rectangles. Sequences of similar length share a block of
shape [sequences * heads, width, head size], and all blocks lie in one flat buffer, so a single
gather both pads the rows and splits their heads.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertie.batch import Array

# What one more block costs on a CPU, in the units of `_cost` (about nanoseconds).
_BLOCK_OVERHEAD = 400_000


@dataclass(frozen=True)
class Side:
    """The layout of the queries, or of the keys and values."""

    heads: int
    sources: Tensor  # for each slot, its row of the packed [rows * heads, head size] view
    slots: Tensor  # the inverse: for each such row, its slot
    padding: Tensor  # slots that only repeat a real row
    shapes: list[tuple[int, int]]  # each block's sequences * heads, and its width

    def gather(self, packed: Tensor) -> Tensor:
        return packed.reshape(-1, packed.shape[1] // self.heads).index_select(0, self.sources)

    def scatter(self, flat: Tensor) -> Tensor:
        return flat.index_select(0, self.slots).view(-1, flat.shape[1] * self.heads)

    def blocks(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([count * width for count, width in self.shapes])
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]


class Grid:
    """The blocks of one batch, shared by all layers."""

    def __init__(self, offsets: Array, heads: int, hidden_size: int, device: torch.device) -> None:
        self._offsets, self._heads, self._device = offsets, heads, device
        lengths = np.diff(offsets)
        on_cpu = device.type == "cpu"
        self._members = _group(lengths, hidden_size) if on_cpu else [np.arange(len(lengths))]
        self.keys = self._side(offsets)
        self.biases = []  # for each block [sequences * heads, 1, width]: -inf on padded keys
        for members in self._members:
            real = np.arange(lengths[members].max()) < lengths[members, None]
            bias = np.where(real, np.float32(0), np.float32(-np.inf)).repeat(heads, axis=0)
            self.biases.append(torch.from_numpy(bias[:, None]).to(device))

    def queries(self, rows: Array) -> Side:
        """The layout when only `rows`, ascending, ask."""
        return self._side(np.searchsorted(rows, self._offsets))

    def _side(self, offsets: Array) -> Side:
        heads, last_row = self._heads, offsets[-1] - 1
        source_parts, real_parts, shapes = [], [], []
        for members in self._members:
            starts, ends = offsets[members, None], offsets[members + 1, None]
            width = max(int((ends - starts).max()), 1)
            rows = starts + np.arange(width)  # [sequences, width]
            real_parts.append((rows < ends).repeat(heads, axis=0).ravel())
            rows = np.minimum(rows, ends - 1).clip(0, last_row)
            source_parts.append((rows[:, None] * heads + np.arange(heads)[:, None]).ravel())
            shapes.append((len(members) * heads, width))
        sources, real = np.concatenate(source_parts), np.concatenate(real_parts)
        slots = np.empty(offsets[-1] * heads, dtype=np.int64)
        slots[sources[real]] = np.flatnonzero(real)
        indices = (sources, slots, np.flatnonzero(~real))
        on_device = [torch.from_numpy(index).to(self._device) for index in indices]
        return Side(heads, on_device[0], on_device[1], on_device[2], shapes)


def _group(lengths: Array, hidden_size: int) -> list[Array]:
    """From the longest down, opens a new block wherever the padding saved pays for it."""
    order = np.argsort(-lengths, kind="stable")
    costs = _cost(lengths[order], hidden_size).tolist()
    starts = [0]
    for index, cost in enumerate(costs):
        if (costs[starts[-1]] - cost) * (len(costs) - index) > 2 * _BLOCK_OVERHEAD:
            starts.append(index)
    return np.split(order, starts[1:])


def _cost(width: Array, hidden_size: int) -> Array:
    """A sequence's time in a block: copies grow with the width, and scores with its square."""
    return hidden_size * width * (6 + 0.2 * width)
