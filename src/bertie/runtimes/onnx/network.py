"""The encoder and its heads on packed rows: the same function as `nn`, as an ONNX graph."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from bertie.batch import Array
from bertie.model.config import MEAN_GAIN, relative_buckets
from bertie.model.names import POOLER
from bertie.outputs import Output
from bertie.runtimes.onnx.kernels import Standard
from bertie.runtimes.onnx.layout import (
    GraphBatch,
    View,
    first_rows,
    local_view,
    sequence_means,
    whole_view,
)
from bertie.runtimes.shapes import is_tied


def covers(outputs: Sequence[Output]) -> bool:
    return not any(output.has_bilstm for output in outputs)


class NetworkWriter:
    def __init__(self, kernels: Standard, tensors: Mapping[str, Array]) -> None:
        self.graph, self.config = kernels.graph, kernels.config
        self._kernels, self._tensors = kernels, tensors

    def hidden_states(self, batch: GraphBatch, layers: Sequence[int]) -> dict[int, str]:
        """The rows that are read, of each of `layers`. Nothing above them is written."""
        config, depths = self.config, {layer: self.config.depth(layer) for layer in layers}
        table = self._tensors.get("encoder.relative_bias.weight")
        by_distance = None if table is None else table[relative_buckets()]

        @cache
        def view(window: int | None, pruned: bool) -> View:
            if window is not None:
                return local_view(self.graph, batch, window)
            return whole_view(self.graph, batch, pruned, config.causal, by_distance)

        top, x = max(depths.values()), self._embeddings(batch)
        states = [x]
        for depth in range(1, top + 1):
            number, rows = config.weights_at(depth), batch.rows if depth == top else None
            x = self._layer(number, x, batch, view(config.window_of(number), bool(rows)), rows)
            if config.pre_norm and depth == config.num_hidden_layers:
                x = self._norm(x, "encoder.final_norm")
            states.append(x)
        return {
            layer: states[depth] if depth == top > 0 else self._rows(states[depth], batch.rows)
            for layer, depth in depths.items()
        }

    def head(self, output: Output, layers: Sequence[str], batch: GraphBatch) -> str:
        op, config, name, x = self.graph, self.config, f"heads.{output.name}.", layers[0]
        if output.combine == "weighted":
            shares = np.exp(self._tensors[name + "blend.weight"])
            weighted = zip(layers, shares / shares.sum(), strict=True)
            x = op("Sum", *(op("Mul", layer, share) for layer, share in weighted))
        elif len(layers) > 1:
            x = op("Concat", *layers, axis=1) if output.combine == "join" else op("Sum", *layers)

        if config.takes_mean(output) and config.adds_mean:
            x = op(
                "Add",
                first_rows(op, x, batch),
                op("Mul", sequence_means(op, x, batch), float(MEAN_GAIN)),
            )
            ones = np.ones(config.hidden_size, np.float32)
            x = self._kernels.norm(x, ones, 0 * ones)
        elif config.takes_mean(output):
            x = sequence_means(op, x, batch)
        if config.uses_pooler(output):
            x = self._activated(x, POOLER[:-1], config.pooler_act)
            x = self._norm(x, POOLER + "norm")
        elif config.has_transform(output):
            activation = config.family.transform_act or config.hidden_act
            x = self._activated(x, name + "mixer.dense", activation)
            x = self._norm(x, name + "mixer.norm")
        if not output.size:
            return x
        table = "encoder.embeddings.words" if is_tied(output, config) else name + "projection"
        return op("Gemm", x, self._weight(table), self._bias(name + "projection"), transB=1)

    def _embeddings(self, batch: GraphBatch) -> str:
        op, config, name = self.graph, self.config, "encoder.embeddings."
        x = self._kernels.lookup(self._weight(name + "words"), batch.ids)
        if config.type_vocab_size:
            x = op("Add", x, op("Gather", self._weight(name + "segments"), batch.segments))
        if not config.rotary_bases:
            x = op("Add", x, op("Gather", self._position_table(), batch.positions))
        x = self._norm(x, name + "norm")
        return self._activated(x, name + "widen", "linear") if config.embedding_size else x

    def _position_table(self) -> Array:
        config, name = self.config, "encoder.embeddings.positions"
        if not config.sinusoidal_positions:
            return self._weight(name)[config.position_offset :]
        width = config.embedding_width
        paces = 10_000 ** -(np.arange(0, width, 2) / width)
        angles = np.arange(config.max_position_embeddings)[:, None] * paces
        waves = np.stack([np.sin(angles), np.cos(angles)], 2).reshape(len(angles), -1)
        return self._tensors[name + ".scale"] * waves[:, :width].astype(np.float32)

    def _layer(self, number: int, x: str, batch: GraphBatch, view: View, rows: str | None) -> str:
        prefix, pre_norm = f"encoder.layers.{number}.", self.config.pre_norm

        def add_and_norm(x: str, dense: str, residual: str, norm: str) -> str:
            x = self.graph("Add", self._project(x, prefix, dense)[0], residual)
            return x if pre_norm else self._norm(x, prefix + norm)

        seen = self._norm(x, prefix + "attention_norm") if pre_norm else x
        if self.config.window_of(number) is None:
            attended = self._attention(number, seen, batch, view, rows)
        else:  # its stretches are laid out for every row
            attended = self._rows(self._attention(number, seen, batch, view, None), rows)
        x = add_and_norm(attended, "attention_out", self._rows(x, rows), "attention_norm")

        seen = self._norm(x, prefix + "output_norm") if pre_norm else x
        return add_and_norm(self._expanded(seen, prefix), "contract", x, "output_norm")

    def _attention(
        self, number: int, x: str, batch: GraphBatch, view: View, rows: str | None
    ) -> str:
        op, kernels, prefix = self.graph, self._kernels, f"encoder.layers.{number}."
        if rows is None:
            query, key, value = self._project(x, prefix, "input", "query", "key", "value")
        else:
            key, value = self._project(x, prefix, "input", "key", "value")
            (query,) = self._project(self._rows(x, rows), prefix, "input", "query")
        if base := self.config.rotary_base_of(number):
            query = kernels.rotated(query, self._rows(batch.positions, rows), base)
            key = kernels.rotated(key, batch.positions, base)
        grids = [
            op("Gather", query, view.queries.grid),
            op("Gather", key, view.key_grid),
            op("Gather", value, view.key_grid),
        ]
        attended = op("Reshape", kernels.attend(grids, view), [-1, self.config.hidden_size])
        return op("Gather", attended, view.queries.cells)

    def _expanded(self, x: str, prefix: str) -> str:
        kernels, config = self._kernels, self.config
        if not config.gated_feed_forward:
            return kernels.activate(self._project(x, prefix, "expand")[0], config.hidden_act)
        weight, bias = self._weight(prefix + "expand"), self._bias(prefix + "expand")
        biases = [None, None] if bias is None else np.split(bias, 2)
        halves = list(zip(np.split(weight, 2), biases, strict=True))
        values, gates = kernels.project(prefix + "expand", x, halves)
        return self.graph("Mul", values, kernels.activate(gates, config.hidden_act))

    def _project(self, x: str, prefix: str, site: str, *names: str) -> list[str]:
        linears = [(self._weight(prefix + n), self._bias(prefix + n)) for n in names or [site]]
        return self._kernels.project(prefix + site, x, linears)

    def _activated(self, x: str, dense: str, activation: str) -> str:
        x = self.graph("Gemm", x, self._weight(dense), self._bias(dense), transB=1)
        return self._kernels.activate(x, activation)

    def _norm(self, x: str, name: str) -> str:
        """Where the model has no such norm, `x` itself."""
        if name + ".weight" not in self._tensors:
            return x
        return self._kernels.norm(x, self._weight(name), self._bias(name))

    def _rows(self, x: str, rows: str | None) -> str:
        return x if rows is None else self.graph("Gather", x, rows)

    def _weight(self, name: str) -> Array:
        return self._tensors[name + ".weight"]

    def _bias(self, name: str) -> Array | None:
        return self._tensors.get(name + ".bias")
