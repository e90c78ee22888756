"""The encoder's small parts. Each is BERT's own unless the config asks for a variant."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertie.model.config import ACTIVATIONS, EncoderConfig
from bertie.nn.kernels.linear import Dense, linear

Activation = Callable[[Tensor], Tensor]

_FUNCTIONS: dict[str, Activation] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "linear": torch.positive,
}


def activation(name: str) -> Activation:
    return _FUNCTIONS[ACTIVATIONS[name]]


def feed_forward_activation(config: EncoderConfig) -> Activation:
    plain = activation(config.hidden_act)
    return partial(_gated, plain) if config.gated_feed_forward else plain


def _gated(function: Activation, x: Tensor) -> Tensor:
    values, gates = x.chunk(2, dim=-1)
    return values * function(gates)


def dense(config: EncoderConfig, inputs: int, outputs: int) -> nn.Linear:
    return Dense(inputs, outputs, bias=config.linear_biases)


def feed_forward_dense(config: EncoderConfig, inputs: int, outputs: int) -> nn.Linear:
    return Dense(inputs, outputs, bias=config.has_feed_forward_biases)


def layer_norm(config: EncoderConfig, width: int | None = None) -> nn.LayerNorm:
    width = width or config.hidden_size
    return nn.LayerNorm(width, eps=config.layer_norm_eps, bias=config.norm_biases)


def attention_norm(config: EncoderConfig, layer: int) -> nn.Module:
    """ModernBERT's first layer relies on the embeddings' norm."""
    return layer_norm(config) if layer or config.family.first_norm else nn.Identity()


class Pooler(nn.Linear):
    """A dense layer, with what follows it in the model's family. In BERT that is tanh."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config.hidden_size, config.hidden_size, config.pooler_bias)
        self.activation = activation(config.pooler_act)
        self.norm = layer_norm(config) if config.pooler_norm else nn.Identity()

    def pool(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(linear(x, self.weight, self.bias)))


def relative_bias(config: EncoderConfig) -> nn.Embedding | None:
    """MPNet adds a learned number to each head's scores, by how far the key is from the query."""
    if not config.relative_buckets:
        return None
    return nn.Embedding(config.relative_buckets, config.num_attention_heads)


def rotated(x: Tensor, positions: Tensor, heads: int, base: float) -> Tensor:
    """Rotary positions (Su et al. 2021): each pair of a head's channels turns at its own pace."""
    first, second = x.unflatten(1, (heads, 2, -1)).unbind(2)
    half = first.shape[-1]
    paces = 1 / base ** (torch.arange(half, device=x.device) / half)
    angles = (positions[:, None] * paces)[:, None]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], 2).flatten(1)


def final_norm(config: EncoderConfig) -> nn.Module:
    """Pre-norm layers leave their sum unnormalised."""
    return layer_norm(config) if config.pre_norm else nn.Identity()


def widening(config: EncoderConfig) -> nn.Module:
    """From factorised embeddings to the hidden size."""
    if config.embedding_size is None:
        return nn.Identity()
    return dense(config, config.embedding_size, config.hidden_size)


def table(rows: int, config: EncoderConfig) -> nn.Embedding:
    # From a given tensor, to skip a default initialisation that `initialise` would replace.
    return nn.Embedding.from_pretrained(torch.empty(rows, config.embedding_width), freeze=False)


def segment_table(config: EncoderConfig) -> nn.Module | None:
    return table(config.type_vocab_size, config) if config.type_vocab_size else None


def position_table(config: EncoderConfig) -> nn.Module | None:
    if config.rotary_bases:
        return None
    if config.sinusoidal_positions:
        return ScaledSinusoids(config.embedding_width)
    return table(config.position_offset + config.max_position_embeddings, config)


class ScaledSinusoids(nn.Module):
    """The fixed sines and cosines of Vaswani et al. 2017, times one learned number."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.scale = nn.Parameter(torch.full((1,), width**-0.5))

    def forward(self, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, self.width, 2, device=positions.device) / self.width
        angles = positions[:, None] * 10_000**-exponents
        waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        return self.scale * waves[:, : self.width]


def initialise(root: nn.Module, sigma: float, seed: int | None = None) -> None:
    """Normal weights cut off at two deviations, and zero biases.

    With a `seed`, a weight depends only on it and on the weight's name and shape, so that two
    variants start alike in all that they share.
    """
    for name, module in root.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding) and not module.weight.is_meta:
            generator = None
            if seed is not None:
                keys = np.random.SeedSequence([seed, zlib.crc32(name.encode())])
                generator = torch.Generator().manual_seed(int(keys.generate_state(1)[0]))
            nn.init.trunc_normal_(module.weight, 0, sigma, -2 * sigma, 2 * sigma, generator)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
