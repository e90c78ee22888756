"""The encoder and its heads on packed rows: the same function as `nn`, as an ONNX graph."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.folders.config import EncoderConfig
from bertie.folders.weights import POOLER
from bertie.onnx.kernels import Standard
from bertie.outputs import Output


class Side(NamedTuple):
    """How packed rows are laid out as a rectangle while attention runs."""

    grid: str  # [S, width] the row in each cell
    cells: str  # [rows] the cell of each row


class Layout(NamedTuple):
    """The names of a batch's values in the graph."""

    ids: str
    segments: str
    positions: str
    keys: Side
    mask: str  # [S, width] 1 for a real token
    rows: str | None = None  # those that the heads read; None for all
    queries: Side | None = None  # of those rows


def covers(config: EncoderConfig, outputs: Sequence[Output]) -> bool:
    return not config.variations and not any(output.has_bilstm for output in outputs)


def expected_shapes(config: EncoderConfig, outputs: Sequence[Output]) -> dict[str, tuple[int, ...]]:
    width, inner = config.hidden_size, config.intermediate_size
    weights: dict[str, tuple[int, ...]] = {
        "encoder.embeddings.norm": (width,),
        POOLER[:-1]: (width, width),
    }
    for number in range(config.num_hidden_layers):
        own = dict.fromkeys(("query", "key", "value", "attention_out"), weights[POOLER[:-1]])
        own |= {"expand": (inner, width), "contract": (width, inner)}
        own |= {"attention_norm": (width,), "output_norm": (width,)}
        weights |= {f"encoder.layers.{number}.{name}": shape for name, shape in own.items()}
    for output in outputs:
        head, joined = (
            f"heads.{output.name}.",
            len(output.layers) if output.combine == "join" else 1,
        )
        if output.mixer == "transform":
            weights |= {head + "mixer.dense": (width, width), head + "mixer.norm": (width,)}
        if output.size:
            weights[head + "projection"] = (output.size, width * joined)
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    for output in outputs:
        if output.combine == "weighted":
            shapes[f"heads.{output.name}.blend.weight"] = (len(output.layers),)
        if _is_tied(output, config):
            del shapes[f"heads.{output.name}.projection.weight"]
    tables = {
        "words": config.vocab_size,
        "positions": config.max_position_embeddings,
        "segments": config.type_vocab_size,
    }
    return shapes | {f"encoder.embeddings.{name}.weight": (n, width) for name, n in tables.items()}


class NetworkWriter:
    def __init__(self, kernels: Standard, tensors: Mapping[str, Array]) -> None:
        self.graph, self.config = kernels.graph, kernels.config
        self._kernels, self._tensors = kernels, tensors

    def hidden_states(self, batch: Layout, layers: Sequence[int]) -> dict[int, str]:
        """The rows that are read, of each of `layers`. Nothing above them is written."""
        depths = {layer: range(self.config.num_hidden_layers + 1)[layer] for layer in layers}
        top, x = max(depths.values()), self._embeddings(batch)
        states = [x]
        for number in range(top):
            x = self._layer(f"encoder.layers.{number}.", x, batch, is_top=number + 1 == top)
            states.append(x)
        return {
            layer: states[depth] if depth == top > 0 else self._rows(states[depth], batch.rows)
            for layer, depth in depths.items()
        }

    def head(self, output: Output, layers: Sequence[str]) -> str:
        op, name, x = self.graph, f"heads.{output.name}.", layers[0]
        if output.combine == "weighted":
            shares = np.exp(self._tensors[name + "blend.weight"])
            x = op(
                "Sum",
                *(op("Mul", *pair) for pair in zip(layers, shares / shares.sum(), strict=True)),
            )
        elif len(layers) > 1:
            x = op("Concat", *layers, axis=1) if output.combine == "join" else op("Sum", *layers)

        if output.mixer == "pooler":
            x = op("Tanh", op("Gemm", x, *self._pair(POOLER[:-1]), transB=1))
        elif output.mixer == "transform":
            weight, bias = self._pair(name + "mixer.dense")
            x = self._kernels.activate(op("Gemm", x, weight, transB=1), bias)
            x = self._kernels.norm(x, *self._pair(name + "mixer.norm"))
        if not output.size:
            return x
        table = "encoder.embeddings.words" if _is_tied(output, self.config) else name + "projection"
        return op(
            "Gemm",
            x,
            self._tensors[table + ".weight"],
            self._tensors[name + "projection.bias"],
            transB=1,
        )

    def _embeddings(self, batch: Layout) -> str:
        op, tensors = self.graph, self._tensors
        words = self._kernels.lookup(tensors["encoder.embeddings.words.weight"], batch.ids)
        segments = op("Gather", tensors["encoder.embeddings.segments.weight"], batch.segments)
        positions = op("Gather", tensors["encoder.embeddings.positions.weight"], batch.positions)
        x = op("Add", op("Add", words, segments), positions)
        return self._kernels.norm(x, *self._pair("encoder.embeddings.norm"))

    def _layer(self, prefix: str, x: str, batch: Layout, is_top: bool) -> str:
        op, kernels = self.graph, self._kernels

        def project(x: str, site: str, *names: str) -> list[str]:
            weights = [self._tensors[f"{prefix}{name}.weight"] for name in names or [site]]
            if all(map(_only_scales, weights)):
                return [op("Mul", x, weight[0, 0]) for weight in weights]
            return kernels.project(prefix + site, x, weights)

        def bias(name: str) -> Array:
            return self._tensors[f"{prefix}{name}.bias"]

        def add_and_norm(x: str, dense: str, residual: str, norm: str) -> str:
            (x,) = project(x, dense)
            return kernels.add_and_norm(x, bias(dense), residual, *self._pair(prefix + norm))

        if is_top and batch.queries is not None:
            key, value = project(x, "input", "key", "value")
            x, query_side = self._rows(x, batch.rows), batch.queries
            (query,) = project(x, "input", "query")
        else:
            (query, key, value), query_side = (
                project(x, "input", "query", "key", "value"),
                batch.keys,
            )
        grids = [
            op("Gather", query, query_side.grid),
            *(op("Gather", rows, batch.keys.grid) for rows in (key, value)),
        ]
        attended = kernels.attend(grids, [bias("query"), bias("key"), bias("value")], batch.mask)
        attended = op(
            "Gather", op("Reshape", attended, [-1, self.config.hidden_size]), query_side.cells
        )
        x = add_and_norm(attended, "attention_out", x, "attention_norm")

        if _is_zero(self._tensors[f"{prefix}contract.weight"]):
            return kernels.norm(op("Add", x, bias("contract")), *self._pair(prefix + "output_norm"))
        expanded = kernels.activate(project(x, "expand")[0], bias("expand"))
        return add_and_norm(expanded, "contract", x, "output_norm")

    def _rows(self, x: str, rows: str | None) -> str:
        return x if rows is None else self.graph("Gather", x, rows)

    def _pair(self, name: str) -> tuple[Array, Array]:
        return self._tensors[name + ".weight"], self._tensors[name + ".bias"]


def _is_tied(output: Output, config: EncoderConfig) -> bool:
    return output.mixer == "transform" and config.tie_word_embeddings


def _only_scales(weight: Array) -> bool:
    """True in a mean layer, whose products then cost nothing, and stay exact in int8."""
    if weight.shape[0] != weight.shape[1] or weight[0, 1:].any():
        return False
    return np.array_equal(weight, weight[0, 0] * np.eye(len(weight), dtype=weight.dtype))


def _is_zero(weight: Array) -> bool:
    return not (weight[0].any() or weight.any())  # the first row spares reading the rest
