"""Three ways to compute attention. `attention` chooses between them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bertie.nn.kernels.dropout import keep_mask
from bertie.nn.kernels.grid import Grid, Side


def portable_attention(
    query: Tensor, key: Tensor, value: Tensor, grid: Grid, queries: Side, rate: float
) -> Tensor:
    """torch's own kernel on each block. It runs on every device."""
    blocks = zip(
        queries.blocks(queries.gather(query)),
        grid.keys.blocks(grid.keys.gather(key)),
        grid.keys.blocks(grid.keys.gather(value)),
        queries.biases,
        strict=True,
    )
    results = [
        functional.scaled_dot_product_attention(
            q[None], k[None], v[None], bias[None].to(q.dtype), dropout_p=rate
        ).flatten(0, 2)
        for q, k, v, bias in blocks
    ]
    return queries.scatter(torch.cat(results) if len(results) > 1 else results[0])


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, grid: Grid, queries: Side, rate: float
) -> Tensor:
    """FlashAttention on the packed rows. torch's public `varlen_attn` has no dropout."""
    keys = grid.keys
    result, *_ = torch.ops.aten._flash_attention_forward(
        *(x.unflatten(1, (grid.heads, -1)) for x in (query, key, value)),
        queries.device_offsets,
        keys.device_offsets,
        queries.longest,
        keys.longest,
        float(rate),
        grid.causal,
        False,  # no debugging mask
    )
    return result.flatten(1)


class CpuTrainingAttention(torch.autograd.Function):
    """The same function with its gradient written out.

    With dropout, torch's CPU kernel falls back to a slow form that saves several copies of the
    scores. This one saves the probabilities and a byte mask, and moves each row once each way.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        grid: Grid,
        queries: Side,
        rate: float,
        *biases: Tensor,
    ) -> Tensor:
        keys = grid.keys
        query, key, value = queries.gather(query), keys.gather(key), keys.gather(value)
        result = torch.empty_like(query)
        ctx.layout, ctx.scale, ctx.boost = (keys, queries), query.shape[1] ** -0.5, 1.0
        saved: list[Tensor | None] = []
        inputs = (queries.blocks(query), keys.blocks(key), keys.blocks(value), biases)
        for q, k, v, bias, out in zip(*inputs, queries.blocks(result), strict=True):
            probabilities = torch.baddbmm(bias.to(q.dtype), q, k.mT, alpha=ctx.scale).softmax(-1)
            keep = None
            if rate:
                keep, ctx.boost = keep_mask(probabilities.shape, rate)
            kept = probabilities if keep is None else probabilities * keep
            out.baddbmm_(kept, v, beta=0, alpha=ctx.boost)
            saved += [probabilities, keep]
        ctx.save_for_backward(query, key, value, *saved)
        return queries.scatter(result)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        keys, queries = ctx.layout
        query, key, value, *saved = ctx.saved_tensors
        upstream = queries.gather(upstream).index_fill_(0, queries.indices.padding, 0)
        d_query, d_key, d_value = map(torch.empty_like, (query, key, value))
        d_biases = []
        blocks = zip(
            *map(queries.blocks, (upstream, query, d_query)),
            *map(keys.blocks, (key, d_key, value, d_value)),
            saved[0::2],
            saved[1::2],
            strict=True,
        )
        for d_out, q, d_q, k, d_k, v, d_v, probabilities, keep in blocks:
            kept = probabilities if keep is None else probabilities * keep
            d_v.baddbmm_(kept.mT, d_out, beta=0, alpha=ctx.boost)
            # Through the softmax: p * g - p * sum(p * g), where p * g is kept * (d_out Vᵀ).
            d_scores = torch.bmm(d_out, v.mT).mul_(kept)
            d_scores.addcmul_(probabilities, d_scores.sum(-1, keepdim=True), value=-1)
            d_q.baddbmm_(d_scores, k, beta=0, alpha=ctx.scale * ctx.boost)
            d_k.baddbmm_(d_scores.mT, q, beta=0, alpha=ctx.scale * ctx.boost)
            d_biases.append(d_scores.mul_(ctx.boost) if ctx.needs_input_grad[-1] else None)
        gradients = queries.scatter(d_query), keys.scatter(d_key), keys.scatter(d_value)
        return *gradients, None, None, None, *d_biases
