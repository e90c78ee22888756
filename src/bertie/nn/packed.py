"""The encoder's input: sequences end to end, without padding."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bertie.batch import Array, Batch, offsets_of
from bertie.errors import InputError


@dataclass(frozen=True)
class Packed:
    """S sequences of T tokens in all. Sequence i is rows `offsets[i]:offsets[i + 1]`."""

    ids: Tensor  # [T]
    segments: Tensor  # [T]
    positions: Tensor  # [T]
    offsets: Array  # [S + 1], in NumPy so that laying out attention never waits for a device

    @classmethod
    def of_batch(cls, batch: Batch) -> Self:
        arrays = (batch.ids, batch.segments, batch.positions)
        ids, segments, positions = map(torch.from_numpy, arrays)
        return cls(ids, segments, positions, batch.offsets)

    @property
    def first_rows(self) -> Array:
        """The row of each sequence's `[CLS]`."""
        return self.offsets[:-1]

    @property
    def last_rows(self) -> Array:
        """The row of each sequence's last `[SEP]`, which a causal model pools instead."""
        return self.offsets[1:] - 1

    def to(self, device: torch.device | str) -> Self:
        device = torch.device(device)
        return replace(
            self,
            ids=to_device(self.ids, device),
            segments=to_device(self.segments, device),
            positions=to_device(self.positions, device),
        )


def to_device(values: Array | Tensor, device: torch.device) -> Tensor:
    """The values on a device. A copy from pinned memory is queued, so the host does not wait."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def pack(
    input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
) -> Packed:
    """Packs a padded [S, length] batch. The rows come in the order of `input_ids[mask]`."""
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    segments = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
    if input_ids.ndim != 2 or not input_ids.shape == mask.shape == segments.shape:
        raise InputError("pack() takes tensors that all have one shape, [sequences, length].")
    real = mask.bool()
    lengths = real.sum(1).cpu().numpy()
    if not len(lengths) or not np.all(lengths):
        raise InputError("pack() needs at least one unmasked token in every sequence.")
    return Packed(input_ids[real], segments[real], real.nonzero()[:, 1], offsets_of(lengths))
