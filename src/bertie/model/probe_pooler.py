"""The pooler of a probe, which gives its heads the normalised mean of the tokens."""

from dataclasses import replace

import numpy as np

from bertie.batch import Array
from bertie.model.config import MEAN_GAIN, EncoderConfig
from bertie.model.names import POOLER, Tensors

POOLER_GAIN = 0.05  # where tanh is nearly linear


def with_probe_pooler(config: EncoderConfig, tensors: Tensors) -> tuple[EncoderConfig, Tensors]:
    """The encoder with that pooler in place of its own, and without any head."""
    tensors = {n: x for n, x in tensors.items() if n.startswith("encoder.") and POOLER not in n}
    width, config = config.hidden_size, replace(config, probe_pooler=True)
    if _can_average_by_attention(config):
        weights = {POOLER[:-1]: POOLER_GAIN * np.eye(width)}
        config = replace(config, pooler_act="tanh" if config.pooler_act == "tanh" else "linear")
    else:
        weights = {POOLER[:-1]: np.eye(width), POOLER + "norm": np.full(width, POOLER_GAIN)}
        config = replace(config, pooling="mean", pooler_act="linear", pooler_norm=True)
    return config, tensors | with_zero_biases(config, weights)


def without_probe_pooler(config: EncoderConfig) -> EncoderConfig:
    """The config with its family's usual pooler."""
    family = config.family
    usual = {
        name: {**family.defaults, **family.fixed}.get(name, getattr(EncoderConfig, name))
        for name in ("pooler_act", "pooler_norm", *(() if family.shared_head else ("pooling",)))
    }
    return replace(config, probe_pooler=False, **usual)


def pooled_mean(firsts: Array, means: Array, config: EncoderConfig) -> Array:
    """What that pooler makes of sequences, from the first of their last states and the mean."""
    by_attention = _can_average_by_attention(config)
    x = firsts + MEAN_GAIN * means if by_attention else means
    variance = x.var(-1, keepdims=True) + (0 if by_attention else config.layer_norm_eps)
    x = POOLER_GAIN * (x - x.mean(-1, keepdims=True)) / np.sqrt(variance)
    return np.tanh(x) if by_attention and config.pooler_act == "tanh" else x


def with_zero_biases(config: EncoderConfig, weights: Tensors) -> Tensors:
    """The tensors of some modules, from their weights."""
    tensors = {}
    for name, weight in weights.items():
        tensors[f"{name}.weight"] = weight.astype(np.float32)
        if config.norm_biases if name.endswith("norm") else config.pooler_bias:
            tensors[f"{name}.bias"] = np.zeros(len(weight), np.float32)
    return tensors


def _can_average_by_attention(config: EncoderConfig) -> bool:
    """Whether one more layer could take the mean, which is how transformers is given it.

    A bias by distance would make its attention uneven, and shared layers leave it no weights.
    """
    return not (config.relative_buckets or config.layer_groups or config.rotary_bases)
