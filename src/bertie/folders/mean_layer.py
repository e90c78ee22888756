"""One more ordinary BERT layer, whose `[CLS]` row is the mean of all tokens.

transformers' classifier reads only `[CLS]`. With this layer on top, a head on the mean of the
tokens is still a plain BERT folder, which every program computes alike.
"""

from dataclasses import replace

import numpy as np

from bertie.batch import Array
from bertie.folders.config import EncoderConfig
from bertie.folders.weights import POOLER, Tensors

POOLER_GAIN = 0.05  # where tanh is nearly linear
_MEAN_GAIN = 64  # so that the mean drowns the skip connection


def takes_mean_layer(config: EncoderConfig) -> bool:
    """Whether the layer can be built from this model's kind of layer."""
    return not config.variations


def with_mean_layer(config: EncoderConfig, tensors: Tensors) -> tuple[EncoderConfig, Tensors]:
    """The encoder with the layer on top, and a pooler that passes its result on."""
    width, inner = config.hidden_size, config.intermediate_size
    identity, prefix = np.eye(width), f"encoder.layers.{config.num_hidden_layers}."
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
    tensors = {name: tensor for name, tensor in tensors.items() if name.startswith("encoder.")}
    for name, weight in weights.items():
        tensors[f"{name}.weight"] = weight.astype(np.float32)
        tensors[f"{name}.bias"] = np.zeros(len(weight), np.float32)
    return replace(config, num_hidden_layers=config.num_hidden_layers + 1), tensors


def pooled_mean(states: Array) -> Array:
    """What the layer and the pooler make of one sequence's last hidden states [T, H]."""
    x = states[0] + _MEAN_GAIN * states.mean(0)
    return np.tanh(POOLER_GAIN * (x - x.mean()) / x.std())
