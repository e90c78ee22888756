"""First weights with which each attention head already looks at one of a token's neighbours.

A small BERT spends its first millions of tokens finding out that neighbours matter. Here some
dimensions of the embeddings hold only waves of the position, and a head's query is its key turned
by an offset, so the score is highest there. Only the first weights differ: it is still BERT.
"""

import math

import torch
from torch import Tensor

from bertie.model.config import POSITION_DIMENSIONS
from bertie.nn.encoder import Encoder

_AMPLITUDE = 0.06  # weaker waves are drowned by the first steps, and stronger ones drown the words
_SHARPNESS = 5.0  # the score at the offset, for waves as strong as the other dimensions


@torch.no_grad()
def start_on_neighbours(encoder: Encoder) -> None:
    config, kept, pairs = encoder.config, POSITION_DIMENSIONS, POSITION_DIMENSIONS // 2
    # Evenly spaced frequencies would all meet again 32 tokens on.
    frequencies = math.pi * ((torch.arange(pairs) + 0.5) / pairs) ** 1.2
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    for table in ("words", "segments"):
        encoder.embeddings.get_parameter(f"{table}.weight")[:, :kept] = 0
    waves = torch.cat([angles.cos(), angles.sin()], 1)
    waves[0] = 0  # [CLS] stands for the whole text, and without a wave it looks at all of it
    encoder.embeddings.get_parameter("positions.weight")[:, :kept] = _AMPLITUDE * waves

    size = config.hidden_size // config.num_attention_heads
    gain = math.sqrt(_SHARPNESS * math.sqrt(size) / kept)
    for layer in encoder.layers:
        query, key = (layer.get_parameter(f"{name}.weight") for name in ("query", "key"))
        for head in range(config.num_attention_heads):
            # A left-to-right model can look only back.
            offset = -(head + 1) if config.causal else (head // 2 + 1) * (1 if head % 2 else -1)
            rows = slice(head * size, head * size + kept)
            key[rows, :kept] = gain * torch.eye(kept)
            query[rows, :kept] = gain * _rotation(offset * frequencies)


def _rotation(angles: Tensor) -> Tensor:
    cos, sin = angles.cos().diag(), angles.sin().diag()
    return torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
