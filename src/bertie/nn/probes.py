"""Looking inside an encoder: one sequence, layer by layer, with parts of it switched off."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from bertie.nn.encoder import Encoder, Layer
from bertie.nn.packed import Packed


class Trace(NamedTuple):
    states: list[Tensor]  # [T, H] after the embeddings and after each layer
    attention: list[Tensor]  # [heads, T, T] in each layer


@torch.no_grad()
def trace(encoder: Encoder, sequence: Packed, without: Collection[str] = ()) -> Trace:
    """`without` may hold "skips" and "feed-forward". A sublayer goes with its norm."""
    config, skip = encoder.config, float("skips" not in without)
    found = Trace([encoder.embeddings(sequence)], [])
    for depth in range(1, config.num_hidden_layers + 1):
        layer, x = encoder.layer(depth), found.states[-1]
        seen = layer.attention_norm(x) if config.pre_norm else x
        attended, probabilities = _attention(layer, seen, config.num_attention_heads, config.causal)
        x = skip * x + layer.attention_out(attended)
        x = x if config.pre_norm else layer.attention_norm(x)
        if "feed-forward" not in without and config.pre_norm:
            x = skip * x + layer.feed_forward(layer.output_norm(x))
        elif "feed-forward" not in without:
            x = layer.output_norm(skip * x + layer.feed_forward(x))
        found.states.append(encoder.final_norm(x) if depth == config.num_hidden_layers else x)
        found.attention.append(probabilities)
    return found


def residual(states: Tensor) -> float:
    """How far tokens are from all being the same, from 0 for rank collapse (Dong et al. 2021)."""

    def norm(matrix: Tensor) -> Tensor:
        return (
            torch.linalg.matrix_norm(matrix, 1) * torch.linalg.matrix_norm(matrix, torch.inf)
        ).sqrt()

    states = states.double()
    return float(norm(states - states.mean(0)) / norm(states))


def _attention(layer: Layer, x: Tensor, heads: int, causal: bool) -> tuple[Tensor, Tensor]:
    """Written out, since no fast kernel gives its probabilities."""
    query, key, value = (
        part(x).unflatten(1, (heads, -1)).transpose(0, 1)
        for part in (layer.query, layer.key, layer.value)
    )
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(1)
    probabilities = scores.softmax(-1)
    return (probabilities @ value).transpose(0, 1).flatten(1), probabilities
