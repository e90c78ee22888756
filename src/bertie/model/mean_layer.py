"""Storing a probe's pooler in a form that transformers computes too.

transformers' classifiers read only `[CLS]`. With one more ordinary layer on top, whose `[CLS]` row
is the mean, a head on the mean is still a plain folder of its family. That layer is added on
saving, and removed on loading.
"""

from dataclasses import replace

import numpy as np

from bertie.model.config import MEAN_GAIN, EncoderConfig
from bertie.model.names import POOLER, Tensors
from bertie.model.probe_pooler import POOLER_GAIN, with_zero_biases

_LINEAR_FROM = 6  # above this, GELU is the identity to float32's precision


def with_mean_layer(config: EncoderConfig, tensors: Tensors) -> tuple[EncoderConfig, Tensors]:
    """A model as it is stored, but for any lifting. Most models need no such layer."""
    if not config.adds_mean:
        return config, tensors
    width, inner, depth = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    weights = {
        # With no queries or keys, attention is uniform.
        "query": np.zeros((width, width)),
        "key": np.zeros((width, width)),
        "value": np.eye(width),
        "attention_out": MEAN_GAIN * np.eye(width),
        "attention_norm": np.ones(width),
        "expand": np.zeros((inner, width)),
        "contract": np.zeros((width, inner)),
        "output_norm": np.ones(width),
    }
    layer = with_zero_biases(config, {f"encoder.layers.{depth}.{n}": x for n, x in weights.items()})
    return replace(config, num_hidden_layers=depth + 1, probe_pooler=False), tensors | layer


def without_mean_layer(stored: EncoderConfig) -> EncoderConfig:
    """The config of a probe that was stored with this one."""
    config = replace(stored, probe_pooler=True)
    config = replace(config, num_hidden_layers=stored.num_hidden_layers - config.adds_mean)
    return replace(config, pooler_act="linear") if is_lifted(config) else config


def is_lifted(config: EncoderConfig) -> bool:
    """Whether it is a probe of a family whose pooler ends in ReLU or GELU, which would cut it."""
    return config.probe_pooler and "pooler_act" in config.family.fixed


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
