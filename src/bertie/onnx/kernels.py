"""The steps of a layer, in standard ONNX or in ONNX Runtime's fused operators.

A product leaves its bias to the step after it, where adding it costs no pass of its own.
"""

import math
from collections.abc import Sequence

import numpy as np

from bertie.batch import Array
from bertie.folders.config import ACTIVATIONS, EncoderConfig
from bertie.onnx.graph import Graph
from bertie.onnx.layout import MASKED, View

Bias = Array | None
_LONGEST_MASKED = 512


class Standard:
    """Only operators that every ONNX engine has."""

    def __init__(self, graph: Graph, config: EncoderConfig) -> None:
        self.graph, self.config = graph, config

    def lookup(self, table: Array, ids: str) -> str:
        return self.graph("Gather", table, ids)

    def project(self, site: str, x: str, weights: Sequence[Array]) -> list[str]:
        """x Wᵀ for each weight. `site` names the place in the network where x arises."""
        return [self.graph("Gemm", x, weight, transB=1) for weight in weights]

    def add_bias(self, x: str, bias: Bias) -> str:
        return x if bias is None else self.graph("Add", x, bias)

    def norm(self, x: str, gain: Array, shift: Bias) -> str:
        return self.graph("LayerNormalization", x, gain, shift, epsilon=self.config.layer_norm_eps)

    def rotated(self, x: str, positions: str, base: float) -> str:
        op, heads = self.graph, self.config.num_attention_heads
        half = self.config.hidden_size // heads // 2
        paces = 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)
        angles = op(
            "Mul", op("Reshape", op("Cast", positions, to=np.float32), [-1, 1, 1, 1]), paces
        )
        x = op("Reshape", x, [-1, heads, 2, half])
        sines = op("Mul", op("Sin", angles), np.array([[-1], [1]], np.float32))
        turned = op("Mul", op("Gather", x, [1, 0], axis=2), sines)
        return op("Flatten", op("Add", op("Mul", x, op("Cos", angles)), turned))

    def activate(self, x: str, bias: Bias, activation: str) -> str:
        op, name, x = self.graph, ACTIVATIONS[activation], self.add_bias(x, bias)
        if name == "linear":
            return x
        if name in ("relu", "tanh"):
            return op(name.title(), x)
        if name == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if name == "gelu":
            gate = op("Erf", op("Div", x, math.sqrt(2)))
        else:
            cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
            gate = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", x, op("Add", gate, 1.0)), 0.5)

    def attend(self, grids: Sequence[str], biases: Sequence[Bias], view: View) -> str:
        """Queries [S, query_side, H] over the keys and values [S, width, H] that they see."""
        op, heads = self.graph, self.config.num_attention_heads
        size = self.config.hidden_size // heads
        orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        query, key, value = (
            op(
                "Transpose",
                op("Reshape", self.add_bias(grid, bias), [0, 0, heads, size]),
                perm=order,
            )
            for grid, bias, order in zip(grids, biases, orders, strict=True)
        )
        penalty = op("Mul", op("Sub", 1.0, op("Cast", view.mask, to=np.float32)), MASKED)
        scores = op("Mul", op("MatMul", query, key), size**-0.5)
        scores = op("Add", scores, view.bias) if view.bias else scores
        weights = op("Softmax", op("Add", scores, op("Unsqueeze", penalty, [1, 2])), axis=-1)
        return op("Transpose", op("MatMul", weights, value), perm=orders[0])


class Fused(Standard):
    """Not SkipLayerNormalization, which on a CPU takes twice as long as its parts."""

    def activate(self, x: str, bias: Bias, activation: str) -> str:
        if ACTIVATIONS[activation] == "gelu_tanh":
            return self.graph("FastGelu", x, bias)
        if ACTIVATIONS[activation] == "gelu":
            return self.graph("Gelu", x) if bias is None else self.graph("BiasGelu", x, bias)
        return super().activate(x, bias, activation)

    def attend(self, grids: Sequence[str], biases: Sequence[Bias], view: View) -> str:
        op, given = self.graph, [bias for bias in biases if bias is not None]
        inputs = (*grids, np.concatenate(given) if given else None)
        options = {"num_heads": self.config.num_attention_heads, "mask_filter_value": MASKED}

        def masked() -> str:
            return op("MultiHeadAttention", *inputs, view.mask, view.bias, **options)

        if view.bias or self.config.max_position_embeddings <= _LONGEST_MASKED:
            return masked()
        # Without a mask the kernel works in tiles, and never holds a long text's scores.
        is_full = op("Cast", op("ReduceMin", view.mask, keepdims=0), to=bool)
        return op.either(is_full, lambda: op("MultiHeadAttention", *inputs, **options), masked)
