"""The hidden states of frozen layers, computed once and kept in a file for every later epoch."""

from collections.abc import Sequence
from copy import copy
from typing import IO, Self

import numpy as np
import torch
from torch import Tensor

from bertie.batch import Array, Batch, TokenSequence, within_budget
from bertie.nn.encoder import Encoder
from bertie.nn.packed import Packed, to_device
from bertie.progress import Bar


class FrozenStates:
    """The stored states, looked up by a sequence's tokens, so equal ones are stored once."""

    def __init__(
        self,
        encoder: Encoder,
        depths: Sequence[int],
        sequences: Sequence[TokenSequence],
        budget: int,
        file: IO[bytes],
    ) -> None:
        # In one fixed order, so that a resumed run gets the same roundings.
        distinct = {(s.ids.tobytes(), s.second_start): s for s in sequences}
        ordered = sorted(distinct.values(), key=len, reverse=True)
        total, stored = sum(map(len, ordered)), 0
        self._columns = {depth: column for column, depth in enumerate(depths)}
        self._starts: dict[bytes, int] = {}
        device = encoder.pooler.weight.device
        with torch.no_grad(), Bar("Running the frozen layers") as bar:
            for part in within_budget(ordered, len, budget):
                batch = Batch.of_sequences(part)
                states = encoder.eval().hidden_states(Packed.of_batch(batch).to(device), depths)
                file.write(torch.stack(states, 1).cpu().numpy().tobytes())
                starts = (stored + batch.offsets[:-1]).tolist()
                self._starts.update(zip(_keys(batch), starts, strict=True))
                stored += len(batch.ids)
                bar.show(stored / total, f"{stored:,} of {total:,} tokens")
        file.flush()
        shape = (total, len(depths), encoder.config.hidden_size)
        self._states: Array = np.asarray(np.memmap(file, np.float32, "r", shape=shape))

    def only(self, depths: Sequence[int]) -> Self:
        """The same store, from which just these depths are read."""
        narrowed = copy(self)
        narrowed._columns = {depth: self._columns[depth] for depth in depths}
        return narrowed

    def of(self, batch: Batch, device: torch.device) -> dict[int, Tensor]:
        starts = [self._starts[key] for key in _keys(batch)]
        rows = np.repeat(starts, np.diff(batch.offsets)) + batch.positions
        return {
            depth: to_device(self._states[rows, column], device)
            for depth, column in self._columns.items()
        }


def _keys(batch: Batch) -> list[bytes]:
    tokens = (2 * batch.ids + batch.segments).astype(np.int32)
    return [part.tobytes() for part in np.split(tokens, batch.offsets[1:-1])]
