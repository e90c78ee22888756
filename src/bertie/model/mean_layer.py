"""Making a classifier read the mean of all tokens, in a form that transformers computes too.

transformers' classifiers read only `[CLS]`. With one more ordinary layer on top, whose `[CLS]` row
is the mean, a head on the mean is still a plain folder of its family. Where no such layer can be
built, the pooler takes the mean itself, which of transformers' models only ModernBERT can.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bertie.batch import Array
from bertie.model.config import EncoderConfig
from bertie.model.names import POOLER, Tensors

POOLER_GAIN = 0.05  # where tanh is nearly linear
_MEAN_GAIN = 64  # so that the mean drowns the skip connection
_LINEAR_FROM = 6  # above this, GELU is the identity to float32's precision


def takes_mean_layer(config: EncoderConfig) -> bool:
    """Whether a probe can be built on this model."""
    return not config.variations


def _takes_a_layer(config: EncoderConfig) -> bool:
    """A bias by distance would make its attention uneven, and shared layers leave it no weights."""
    return not (config.relative_buckets or config.layer_groups or config.rotary_bases)


def with_mean_layer(config: EncoderConfig, tensors: Tensors) -> tuple[EncoderConfig, Tensors]:
    """The encoder with the layer on top, and a pooler that passes its result on."""
    tensors = {n: x for n, x in tensors.items() if n.startswith("encoder.") and POOLER not in n}
    width, inner = config.hidden_size, config.intermediate_size
    identity, prefix = np.eye(width), f"encoder.layers.{config.num_hidden_layers}."
    if _takes_a_layer(config):
        weights = {
            # With no queries or keys, attention is uniform.
            prefix + "query": np.zeros((width, width)),
            prefix + "key": np.zeros((width, width)),
            prefix + "value": identity,
            prefix + "attention_out": _MEAN_GAIN * identity,
            prefix + "attention_norm": np.ones(width),
            prefix + "expand": np.zeros((inner, width)),
            prefix + "contract": np.zeros((width, inner)),
            prefix + "output_norm": np.ones(width),
            POOLER[:-1]: POOLER_GAIN * identity,
        }
        pooler_act = "tanh" if config.pooler_act == "tanh" else "linear"
        layers = config.num_hidden_layers + 1
        config = replace(config, num_hidden_layers=layers, pooler_act=pooler_act)
    else:
        weights = {POOLER[:-1]: identity, POOLER + "norm": np.full(width, POOLER_GAIN)}
        config = replace(config, pooling="mean", pooler_act="linear", pooler_norm=True)
    for name, weight in weights.items():
        tensors[f"{name}.weight"] = weight.astype(np.float32)
        if config.norm_biases if name.endswith("norm") else config.pooler_bias:
            tensors[f"{name}.bias"] = np.zeros(len(weight), np.float32)
    return config, tensors


def without_mean_layer(config: EncoderConfig) -> EncoderConfig:
    """The config that `with_mean_layer` was given, with its family's usual pooler."""
    family = config.family
    usual = {
        name: {**family.defaults, **family.fixed}.get(name, getattr(EncoderConfig, name))
        for name in ("pooler_act", "pooler_norm", *(() if family.shared_head else ("pooling",)))
    }
    depth = config.num_hidden_layers - _takes_a_layer(config)
    return replace(config, num_hidden_layers=depth, **usual)


def pooled_mean(states: Array, config: EncoderConfig) -> Array:
    """What `with_mean_layer` makes of one sequence's last hidden states [T, H]."""
    if not _takes_a_layer(config):
        x = states.mean(0)
        return POOLER_GAIN * (x - x.mean()) / np.sqrt(x.var() + config.layer_norm_eps)
    x = states[0] + _MEAN_GAIN * states.mean(0)
    x = POOLER_GAIN * (x - x.mean()) / x.std()
    return np.tanh(x) if config.pooler_act == "tanh" else x


def is_lifted(config: EncoderConfig) -> bool:
    """Whether the family's pooler ends in ReLU or GELU, which would cut a probe's vector."""
    return "pooler_act" in config.family.fixed


def lifted(config: EncoderConfig, tensors: Tensors, direction: int) -> Tensors:
    """Moves a probe's vector up to where ReLU and GELU change nothing, or with -1 back down.

    The heads take the move out again. We compute without it, as dropout would not bear it.
    """
    height = config.hidden_size**0.5 + _LINEAR_FROM  # a normalised vector is never below -√H
    gain = POOLER_GAIN**direction
    moved = {
        POOLER + "weight": tensors[POOLER + "weight"] / gain,
        POOLER + "bias": np.full(config.hidden_size, height if direction > 0 else 0),
    }
    for name in [n for n in tensors if n.startswith("heads.") and n.endswith("projection.weight")]:
        moved[name], bias = tensors[name] * gain, name.replace("weight", "bias")
        stored = moved[name] if direction > 0 else tensors[name]
        moved[bias] = tensors[bias] - direction * height * stored.sum(1, dtype=np.float64)
    return tensors | {name: x.astype(np.float32) for name, x in moved.items()}


def only_averages(tensors: Mapping[str, Array], layer: str) -> bool:
    """True of a mean layer's attention: no query, and values that are the states themselves."""
    value = tensors[layer + "value.weight"]
    biases = [tensors.get(f"{layer}{name}.bias") for name in ("query", "value")]
    is_plain = is_zero(tensors[layer + "query.weight"]) and only_scales(value)
    return is_plain and value[0, 0] == 1 and not any(b is not None and b.any() for b in biases)


def only_scales(weight: Array) -> bool:
    """True in a mean layer, whose products then cost nothing, and stay exact in int8."""
    if weight.shape[0] != weight.shape[1] or weight[0, 1:].any():
        return False
    return np.array_equal(weight, weight[0, 0] * np.eye(len(weight), dtype=weight.dtype))


def is_zero(weight: Array) -> bool:
    return not (weight[0].any() or weight.any())  # the first row spares reading the rest
