"""Dropout. On a CPU, drawing torch's masks costs more than using them, so we draw our own."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 2**16


def keep_mask(shape: torch.Size, rate: float) -> tuple[Tensor, float]:
    """A 0/1 CPU mask from 16 random bits an element, and the scale that keeps the mean."""
    count = math.prod(shape)
    threshold = min(round(rate * _LEVELS), _LEVELS - 1)
    # Seeded from torch's generator, so torch.manual_seed and activation checkpointing hold.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    bits = generator.random_raw((count + 3) // 4).view(np.uint16)[:count]
    keep = torch.from_numpy((bits >= threshold).view(np.uint8))
    return keep.view(shape), _LEVELS / (_LEVELS - threshold)


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    if not _draws_its_own(x):
        return functional.dropout(x, rate)
    keep, scale = keep_mask(x.shape, rate)
    return (x * keep).mul_(scale)


def add_dropped(residual: Tensor, x: Tensor, rate: float) -> Tensor:
    """`residual + dropout(x)`, in one pass."""
    if not rate or not _draws_its_own(x):
        return residual + dropout(x, rate)
    keep, scale = keep_mask(x.shape, rate)
    return torch.addcmul(residual, x, keep, value=scale)


def _draws_its_own(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()
