"""The steps of a layer, in standard ONNX or in ONNX Runtime's fused operators."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from bertie.batch import Array
from bertie.model.config import ACTIVATIONS, EncoderConfig
from bertie.runtimes.onnx.graph import Graph
from bertie.runtimes.onnx.layout import MASKED, View

Bias = Array | None
Linear = tuple[Array, Bias]  # a weight [out, in] and its bias
_SHORTEST_IN_TILES = 40  # tokens


class Standard:
    """A layer's steps, in operators that every ONNX engine has."""

    def __init__(self, graph: Graph, config: EncoderConfig) -> None:
        self.graph, self.config = graph, config

    def lookup(self, table: Array, ids: str) -> str:
        return self.graph("Gather", table, ids)

    def project(self, site: str, x: str, linears: Sequence[Linear]) -> list[str]:
        """x Wᵀ + b for each. `site` names the place in the network where x arises."""
        return [self.graph("Gemm", x, weight, bias, transB=1) for weight, bias in linears]

    def add_bias(self, x: str, bias: Bias) -> str:
        return x if bias is None else self.graph("Add", x, bias)

    def norm(self, x: str, gain: Array, shift: Bias) -> str:
        return self.graph("LayerNormalization", x, gain, shift, epsilon=self.config.layer_norm_eps)

    def rotated(self, x: str, positions: str, base: float) -> str:
        op, heads = self.graph, self.config.num_attention_heads
        half = self.config.hidden_size // heads // 2
        paces = 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)
        places = op("Reshape", op("Cast", positions, to=np.float32), [-1, 1, 1, 1])
        angles = op("Mul", places, paces)
        x = op("Reshape", x, [-1, heads, 2, half])
        sines = op("Mul", op("Sin", angles), np.array([[-1], [1]], np.float32))
        turned = op("Mul", op("Gather", x, [1, 0], axis=2), sines)
        return op("Flatten", op("Add", op("Mul", x, op("Cos", angles)), turned))

    def activate(self, x: str, activation: str) -> str:
        op, name = self.graph, ACTIVATIONS[activation]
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

    def attend(self, grids: Sequence[str], view: View) -> str:
        """Queries [S, query_side, H] over the keys and values [S, width, H] that they see."""
        op, heads = self.graph, self.config.num_attention_heads
        size = self.config.hidden_size // heads
        orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        query, key, value = (
            op("Transpose", op("Reshape", grid, [0, 0, heads, size]), perm=order)
            for grid, order in zip(grids, orders, strict=True)
        )
        penalty = op("Mul", op("Sub", 1.0, op("Cast", view.mask, to=np.float32)), MASKED)
        penalty = op("Unsqueeze", penalty, [1, 2])
        scores = op("Mul", op("MatMul", query, key), size**-0.5)
        scores = op("Add", scores, op("Add", penalty, view.bias) if view.bias else penalty)
        attended = op("MatMul", op("Softmax", scores, axis=-1), value)
        return op("Reshape", op("Transpose", attended, perm=orders[0]), [0, 0, heads * size])


class Fused(Standard):
    """The fused operators that are quicker on a CPU. BiasGelu and SkipLayerNormalization aren't."""

    def activate(self, x: str, activation: str) -> str:
        fused = {"gelu": "Gelu", "gelu_tanh": "FastGelu"}.get(ACTIVATIONS[activation])
        return self.graph(fused, x) if fused else super().activate(x, activation)

    def attend(self, grids: Sequence[str], view: View) -> str:
        """Without a mask the fused kernel works in tiles, and never holds a long text's scores."""
        op, heads = self.graph, self.config.num_attention_heads
        plain = partial(super().attend, grids, view)
        if view.bias:
            return plain()
        is_full = op("Cast", op("ReduceMin", view.mask, keepdims=0), to=bool)
        is_long = op("GreaterOrEqual", op("Gather", op("Shape", grids[0]), 1), _SHORTEST_IN_TILES)
        tiled = partial(op, "MultiHeadAttention", *grids, num_heads=heads)
        return op.either(op("And", is_full, is_long), tiled, plain)
