"""Where packed rows sit while attention runs.

Attention is the one step that needs rectangles. Sequences of similar length share a block of
shape [sequences * heads, width, head size], and all blocks lie in one flat buffer, so a single
gather both pads the rows and splits their heads.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertie.batch import Array, offsets_of
from bertie.nn.packed import to_device

# What one more block costs on a CPU, in the units of `_cost` (about nanoseconds).
_BLOCK_OVERHEAD = 400_000
_MOST_CUDA_HEADS = 65_535  # over all sequences of one launch


class _Indices(NamedTuple):
    sources: Tensor  # for each slot, its row of the packed [rows * heads, head size] view
    slots: Tensor  # the inverse: for each such row, its slot
    padding: Tensor  # slots that only repeat a real row


class Sight(NamedTuple):
    """Which keys a query sees, and how it favours them."""

    causal: bool
    by_distance: Tensor | None  # [distances, heads] added to the scores, with 0 in the middle
    window: int | None  # the greatest distance


class Stretches(NamedTuple):
    """A batch in short overlapping stretches, over which local attention takes linear time."""

    grid: "Grid"
    sources: Tensor  # for each of its rows, the row of the batch
    homes: Array  # for each row of the batch, the copy of it that has its whole window


class Grid:
    """The blocks of one batch, shared by all layers. Only what a kernel asks for is built."""

    def __init__(
        self,
        offsets: Array,
        heads: int,
        hidden_size: int,
        device: torch.device,
        causal: bool = False,
        kernel: Callable[..., Tensor] | None = None,
        by_distance: Tensor | None = None,
        window: int | None = None,
    ) -> None:
        """`kernel` reads packed rows as they lie, on a device that has one."""
        self.heads, self.device, self.causal, self.kernel = heads, device, causal, kernel
        self._hidden_size, self._sight = hidden_size, Sight(causal, by_distance, window)
        lengths = np.diff(offsets)
        on_cpu = device.type == "cpu"
        self.members = _group(lengths, hidden_size) if on_cpu else gpu_blocks(lengths, heads)
        self.keys = self._side(offsets, None)
        self._stretches: dict[int, Stretches] = {}
        if by_distance is not None:
            # Built now, since a layer that is run twice to save memory must do the same both times.
            _ = self.keys.biases

    def queries(self, rows: Array | None) -> "Side":
        """The layout when only `rows`, ascending, ask."""
        return self.keys if rows is None else self._side(self.keys.offsets, rows)

    @cached_property
    def positions(self) -> Tensor:
        offsets = self.keys.offsets
        starts = offsets[:-1].repeat(np.diff(offsets))
        return to_device(np.arange(offsets[-1]) - starts, self.device)

    def stretches(self, window: int) -> Stretches:
        if window not in self._stretches:
            sources, homes, used = [], [], 0
            for start, end in pairwise(self.keys.offsets.tolist()):
                step = end - start if end - start <= 4 * window else max(window, 1)
                for first in range(start, end, step):
                    low, high = max(first - window, start), min(first + step + window, end)
                    sources.append(np.arange(low, high))
                    homes.append(np.arange(first, min(first + step, end)) - low + used)
                    used += high - low
            offsets = offsets_of([len(stretch) for stretch in sources])
            self._stretches[window] = Stretches(
                Grid(offsets, self.heads, self._hidden_size, self.device, window=window),
                to_device(np.concatenate(sources), self.device),
                np.concatenate(homes),
            )
        return self._stretches[window]

    def _side(self, offsets: Array, rows: Array | None) -> "Side":
        return Side(offsets, rows, self.members, self.heads, self.device, self._sight)


class Side:
    """The layout of the queries, or of the keys and values."""

    def __init__(
        self,
        token_offsets: Array,
        rows: Array | None,
        members: list[Array],
        heads: int,
        device: torch.device,
        sight: Sight,
    ) -> None:
        self._token_offsets, self._rows, self._members = token_offsets, rows, members
        self.heads, self._device, self._sight = heads, device, sight
        self.offsets = token_offsets if rows is None else np.searchsorted(rows, token_offsets)
        counts = np.diff(self.offsets)
        self.longest = int(counts.max())
        # Each block's sequences * heads, and its width.
        self._shapes = [(len(block) * heads, max(int(counts[block].max()), 1)) for block in members]

    def gather(self, packed: Tensor) -> Tensor:
        by_head = packed.reshape(-1, packed.shape[1] // self.heads)
        return by_head.index_select(0, self.indices.sources)

    def scatter(self, flat: Tensor) -> Tensor:
        return flat.index_select(0, self.indices.slots).view(-1, flat.shape[1] * self.heads)

    def blocks(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([count * width for count, width in self._shapes])
        return [part.view(*shape, -1) for part, shape in zip(parts, self._shapes, strict=True)]

    @cached_property
    def device_offsets(self) -> Tensor:
        return to_device(self.offsets.astype(np.int32), self._device)

    @cached_property
    def indices(self) -> _Indices:
        heads, source_parts, real_parts = self.heads, [], []
        for rows, real in self._cells:
            real_parts.append(real.repeat(heads, axis=0).ravel())
            source_parts.append((rows[:, None] * heads + np.arange(heads)[:, None]).ravel())
        sources, real = np.concatenate(source_parts), np.concatenate(real_parts)
        slots = np.empty(self.offsets[-1] * heads, dtype=np.int64)
        slots[sources[real]] = np.flatnonzero(real)
        indices = (sources, slots, np.flatnonzero(~real))
        return _Indices(*(to_device(index, self._device) for index in indices))

    @cached_property
    def biases(self) -> list[Tensor]:
        """For each block [sequences * heads, 1 or width, keys]: -inf where a query may not look."""
        (causal, by_distance, window), biases = self._sight, []
        for members, (rows, _) in zip(self._members, self._cells, strict=True):
            starts = self._token_offsets[members, None]
            lengths = self._token_offsets[members + 1, None] - starts
            keys = torch.arange(int(lengths.max()), device=self._device)
            hidden = keys >= to_device(lengths, self._device)[..., None]  # [sequences, 1, keys]
            if causal or by_distance is not None or window is not None:
                tokens = rows if self._rows is None else self._rows[rows]
                places = to_device(np.clip(tokens - starts, 0, lengths - 1), self._device)
                distances = keys - places[..., None]  # [sequences, width, keys]
                hidden = hidden | (distances > 0) if causal else hidden
                hidden = hidden if window is None else hidden | (distances.abs() > window)
            bias = torch.where(hidden, -torch.inf, 0.0)[:, None]
            if by_distance is not None:
                if self._rows is None:  # every sequence has the same distances
                    distances = (keys - keys[:, None])[None]
                reach = len(by_distance) // 2
                favour = functional.embedding(distances.clamp(-reach, reach) + reach, by_distance)
                bias = bias + favour.permute(0, 3, 1, 2).contiguous()
            biases.append(bias.expand(-1, self.heads, -1, -1).flatten(0, 1))
        return biases

    @cached_property
    def _cells(self) -> list[tuple[Array, Array]]:
        """For each block [sequences, width]: the row in each cell, and whether it belongs there."""
        cells = []
        for members, (_, width) in zip(self._members, self._shapes, strict=True):
            ends = self.offsets[members + 1, None]
            rows = self.offsets[members, None] + np.arange(width)
            cells.append((np.minimum(rows, ends - 1).clip(0, self.offsets[-1] - 1), rows < ends))
        return cells


def _group(lengths: Array, hidden_size: int) -> list[Array]:
    """From the longest down, opens a new block wherever the padding saved pays for it."""
    order = np.argsort(-lengths, kind="stable")
    costs = _cost(lengths[order], hidden_size).tolist()
    starts = [0]
    for index, cost in enumerate(costs):
        if (costs[starts[-1]] - cost) * (len(costs) - index) > 2 * _BLOCK_OVERHEAD:
            starts.append(index)
    return np.split(order, starts[1:])


def gpu_blocks(lengths: Array, heads: int) -> list[Array]:
    """Few blocks, since each is a launch: one for each halving of the length."""
    octaves, most = np.log2(lengths.max() / lengths).astype(int), _MOST_CUDA_HEADS // heads
    alike = (np.flatnonzero(octaves == octave) for octave in np.unique(octaves))
    return [group[start : start + most] for group in alike for start in range(0, len(group), most)]


def _cost(width: Array, hidden_size: int) -> Array:
    """A sequence's time in a block: copies grow with the width, and scores with its square."""
    return hidden_size * width * (6 + 0.2 * width)
