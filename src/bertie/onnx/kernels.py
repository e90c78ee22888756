"""The steps of a layer, in standard ONNX or in ONNX Runtime's fused operators.

A product leaves its bias to the step after it, where adding it costs no pass of its own.
"""

import math
from collections.abc import Sequence

import numpy as np

from bertie.batch import Array
from bertie.folders.config import ACTIVATIONS, EncoderConfig
from bertie.onnx.graph import Graph

_MASKED = -1e9


class Standard:
    """Only operators that every ONNX engine has."""

    def __init__(self, graph: Graph, config: EncoderConfig) -> None:
        self.graph, self.config = graph, config

    def lookup(self, table: Array, ids: str) -> str:
        return self.graph("Gather", table, ids)

    def project(self, site: str, x: str, weights: Sequence[Array]) -> list[str]:
        """x Wᵀ for each weight. `site` names the place in the network where x arises."""
        return [self.graph("Gemm", x, weight, transB=1) for weight in weights]

    def norm(self, x: str, gain: Array, shift: Array) -> str:
        return self.graph("LayerNormalization", x, gain, shift, epsilon=self.config.layer_norm_eps)

    def add_and_norm(self, x: str, bias: Array, residual: str, gain: Array, shift: Array) -> str:
        return self.norm(self.graph("Add", self.graph("Add", x, bias), residual), gain, shift)

    def activate(self, x: str, bias: Array) -> str:
        op, name = self.graph, ACTIVATIONS[self.config.hidden_act]
        x = op("Add", x, bias)
        if name == "relu":
            return op("Relu", x)
        if name == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if name == "gelu":
            gate = op("Erf", op("Div", x, math.sqrt(2)))
        else:
            cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
            gate = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", x, op("Add", gate, 1.0)), 0.5)

    def attend(self, grids: Sequence[str], biases: Sequence[Array], mask: str) -> str:
        """Queries [S, query_side, H] over keys and values [S, width, H], where `mask` is 1."""
        op, heads = self.graph, self.config.num_attention_heads
        size = self.config.hidden_size // heads
        orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        query, key, value = (
            op("Transpose", op("Reshape", op("Add", grid, bias), [0, 0, heads, size]), perm=order)
            for grid, bias, order in zip(grids, biases, orders, strict=True)
        )
        penalty = op("Mul", op("Sub", 1.0, op("Cast", mask, to=np.float32)), _MASKED)
        scores = op("Mul", op("MatMul", query, key), size**-0.5)
        weights = op("Softmax", op("Add", scores, op("Unsqueeze", penalty, [1, 2])), axis=-1)
        return op("Transpose", op("MatMul", weights, value), perm=orders[0])


class Fused(Standard):
    """Not SkipLayerNormalization, which on a CPU takes twice as long as its parts."""

    def activate(self, x: str, bias: Array) -> str:
        if ACTIVATIONS[self.config.hidden_act] != "gelu":
            return super().activate(x, bias)
        return self.graph("BiasGelu", x, bias)

    def attend(self, grids: Sequence[str], biases: Sequence[Array], mask: str) -> str:
        heads, bias = self.config.num_attention_heads, np.concatenate(biases)
        return self.graph(
            "MultiHeadAttention", *grids, bias, mask, num_heads=heads, mask_filter_value=_MASKED
        )
