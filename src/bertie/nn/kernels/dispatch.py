"""Multi-head attention within each packed sequence: softmax(QKᵀ / √d) V, with dropout."""

import os
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from bertie.batch import Array, offsets_of
from bertie.model.config import EncoderConfig
from bertie.nn.kernels.attention import CpuTrainingAttention, flash_attention, portable_attention
from bertie.nn.kernels.grid import Grid, Side
from bertie.nn.kernels.selfcheck import MismatchError, passes, require_close, with_gradients

Kernel = Callable[[Tensor, Tensor, Tensor, Grid, Side, float], Tensor]

_CHECKED_LENGTHS = (130, 1, 7, 300, 64)
_TOLERANCE = 0.03  # bf16 keeps 8 bits
_LONGEST_SAVED = 512  # beyond this, saving a sequence's probabilities takes too much memory


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grid: Grid,
    rows: Array | None,
    rate: float,
    window: int | None = None,
) -> Tensor:
    """Attention for the queries of `rows`, each over the keys up to `window` tokens away."""
    if window is not None and grid.keys.longest > window + 1:
        grid, sources, homes = grid.stretches(window)
        key, value = key.index_select(0, sources), value.index_select(0, sources)
        rows = homes if rows is None else homes[rows]
    return attention(query, key, value, grid, grid.queries(rows), rate)


def attention(
    query: Tensor, key: Tensor, value: Tensor, grid: Grid, queries: Side, rate: float
) -> Tensor:
    """Queries [R, H], laid out by `queries`, over keys and values [T, H]. Returns [R, H]."""
    # FlashAttention's causal mask takes the queries to be a sequence's last tokens.
    if grid.kernel is not None and (queries is grid.keys or not grid.causal):
        return grid.kernel(query, key, value, grid, queries, rate)
    # With dropout, a pass without gradients must draw the masks that one with them would.
    is_training = rate or query.requires_grad or key.requires_grad or value.requires_grad
    is_long = grid.keys.longest > _LONGEST_SAVED and not rate  # torch then saves no scores
    if is_training and query.is_cpu and not (torch.is_autocast_enabled("cpu") or is_long):
        return CpuTrainingAttention.apply(query, key, value, grid, queries, rate, *queries.biases)
    return portable_attention(query, key, value, grid, queries, rate)


def grid_for(
    offsets: Array, config: EncoderConfig, x: Tensor, by_distance: Tensor | None = None
) -> Grid:
    """The layout of a batch whose hidden states are `x`, with the best kernel for them."""
    device, heads = x.device, config.num_attention_heads
    autocasts = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if autocasts else x.dtype
    kernel = None
    if by_distance is None:  # which FlashAttention cannot add
        kernel = _device_kernel(device, dtype, config.hidden_size // heads)
    return Grid(offsets, heads, config.hidden_size, device, config.causal, kernel, by_distance)


@cache
def _device_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel | None:
    fits = (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and dtype in (torch.bfloat16, torch.float16)
        and head_size % 8 == 0
        and head_size <= 128
        and os.environ.get("BERTIE_ATTENTION") != "portable"
    )
    return trusted(flash_attention, device, dtype, head_size) if fits else None


def trusted(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int
) -> Kernel | None:
    """The kernel, if it agrees with the portable one."""
    check = partial(_check, kernel, device, dtype, head_size)
    with torch.autocast(device.type, enabled=False):
        is_sound = passes("Variable-length attention", "the portable kernel", check, device)
    return kernel if is_sound else None


def _check(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    offsets, width = offsets_of(_CHECKED_LENGTHS), 2 * head_size
    tokens = int(offsets[-1])

    def drawn(count: int) -> Tensor:
        return torch.randn(count, width, device=device, dtype=dtype, requires_grad=True)

    # Every row, each [CLS], and a selection that leaves one sequence without a query.
    cases = [(False, None), (True, None), (False, offsets[:-1]), (False, np.arange(3, tokens, 9))]
    for causal, rows in cases:
        grid = Grid(offsets, 2, width, device, causal)
        queries = grid.queries(rows)
        inputs = drawn(int(queries.offsets[-1])), drawn(tokens), drawn(tokens)
        query, key, value = (x.float() for x in inputs)
        plain = with_gradients(portable_attention(query, key, value, grid, queries, 0.0), inputs)
        fast = with_gradients(kernel(*inputs, grid, queries, 0.0), inputs)
        require_close(fast, plain, _TOLERANCE)

    grid = Grid(offsets, 2, width, device)
    query, key, value = drawn(tokens), drawn(tokens), drawn(tokens)
    # With values of 1, a result is the sum of the probabilities that were kept.
    kept = kernel(query, key, torch.ones_like(value), grid, grid.keys, 0.5).detach().float()
    if not (abs(float(kept.mean()) - 1) < 0.05 and float(kept.std()) > 0.05):
        raise MismatchError("its dropout is missing or wrongly scaled")
    # The result is linear in the values, so these agree only if both passes drop the same ones.
    result = kernel(query, key, value, grid, grid.keys, 0.5)
    (gradient,) = torch.autograd.grad(result, value, result.detach())
    require_close([(gradient.float() * value).sum()], [result.float().square().sum()], _TOLERANCE)
