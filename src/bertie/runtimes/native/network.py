"""The encoder and its heads, as steps for the C kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.model.config import ACTIVATIONS, MEAN_GAIN, EncoderConfig
from bertie.model.names import POOLER
from bertie.outputs import Output
from bertie.runtimes.native.kernels import Kernels
from bertie.runtimes.native.library import ACTIVATION_CODES
from bertie.runtimes.native.program import Rows
from bertie.runtimes.quantising import has_one_sided_activation, is_exact_layer
from bertie.runtimes.shapes import is_tied


def covers(config: EncoderConfig, outputs: Sequence[Output]) -> bool:
    """Whether the model's layers are BERT's own, as those of most of its relatives are."""
    departures = (
        *(config.causal, config.pre_norm, config.gated_feed_forward, config.sinusoidal_positions),
        *(config.relative_buckets, config.rotary_bases, config.local_layers),
        config.distinct_layers < config.num_hidden_layers,
        *(output.has_bilstm for output in outputs),
        *(config.takes_mean(output) and not config.adds_mean for output in outputs),
    )
    activations = (config.hidden_act, config.pooler_act)
    return not any(departures) and all(ACTIVATIONS[a] in ACTIVATION_CODES for a in activations)


class NetworkWriter:
    def __init__(
        self, kernels: Kernels, config: EncoderConfig, tensors: Mapping[str, Array], int8: bool
    ) -> None:
        self._kernels, self._config, self._tensors, self._int8 = kernels, config, tensors, int8
        self._pooled: dict[Rows, Rows] = {}  # since heads may share the pooler

    def write(self, outputs: Sequence[Output]) -> None:
        """No layer above those that the heads read is written."""
        depths = {self._config.depth(layer) for output in outputs for layer in output.layers}
        x, states, takes_mean = self._embeddings(), {}, any(map(self._config.takes_mean, outputs))
        for depth in range(max(depths) + 1):
            if depth:
                x = self._layer(depth - 1, x, pruned=depth == max(depths) and not takes_mean)
            if depth in depths:
                states[depth] = x if x.pruned else self._read_rows(f"layer {depth}", x)
        with_mean = self._with_mean(x) if takes_mean else None
        for output in outputs:
            layers = [states[self._config.depth(layer)] for layer in output.layers]
            if with_mean and self._config.takes_mean(output):
                layers = [with_mean]
            self._kernels.program.emit(self._head(output, self._combined(output, layers)))

    def _with_mean(self, x: Rows) -> Rows:
        """What a probe's pooler reads of the last hidden states."""
        kernels, ones = self._kernels, np.ones(x.width, np.float32)
        out = kernels.take(
            kernels.average(x), self._read_rows("with mean", x), MEAN_GAIN, adds=True
        )
        return kernels.norm(out, ones, 0 * ones, self._config.layer_norm_eps)

    def _embeddings(self) -> Rows:
        config, name = self._config, "encoder.embeddings."
        no_segments = np.zeros((2, config.embedding_width), np.float32)
        x = self._kernels.embed(
            self._weight(name + "words"),
            self._tensors.get(name + "segments.weight", no_segments),
            self._weight(name + "positions")[config.position_offset :],
        )
        x = self._norm(x, name + "norm")
        return self._linear("widened", x, name + "widen") if config.embedding_size else x

    def _layer(self, number: int, x: Rows, pruned: bool) -> Rows:
        """If `pruned`, all after the keys and values runs only on the rows that are read."""
        config, layer = self._config, f"encoder.layers.{number}."
        int8 = self._int8 and not is_exact_layer(config, number)
        asking = self._read_rows("states", x) if pruned else x
        attended = self._attention(layer, x, asking, int8)
        x = self._linear("states", attended, layer + "attention_out", int8=int8, skip=asking)
        x = self._norm(x, layer + "attention_norm")

        activation, one_sided = ACTIVATIONS[config.hidden_act], has_one_sided_activation(config)
        inner = self._linear("inner", x, layer + "expand", int8=int8, activation=activation)
        x = self._linear(
            "states", inner, layer + "contract", int8=int8, one_sided=one_sided, skip=x
        )
        return self._norm(x, layer + "output_norm")

    def _attention(self, layer: str, x: Rows, asking: Rows, int8: bool) -> Rows:
        query, key, value = (layer + name for name in ("query", "key", "value"))
        if asking.pruned:
            keys_and_values = self._linear("keys and values", x, key, value, int8=int8)
            queries = self._linear("queries", asking, query, int8=int8)
        else:
            joined = self._linear("queries, keys and values", x, query, key, value, int8=int8)
            queries, keys_and_values = (
                joined.columns(0, x.width),
                joined.columns(x.width, 2 * x.width),
            )
        return self._kernels.attend(queries, keys_and_values, self._config.num_attention_heads)

    def _combined(self, output: Output, layers: Sequence[Rows]) -> Rows:
        kernels, width = self._kernels, self._config.hidden_size
        if len(layers) == 1:
            return layers[0]
        if output.combine == "join":
            out = kernels.program.rows(f"{output.name} layers", width * len(layers), pruned=True)
            for place, layer in enumerate(layers):
                kernels.take(layer, out.columns(place * width, width))
            return out
        shares = np.ones(len(layers))
        if output.combine == "weighted":
            shares = np.exp(self._weight(f"heads.{output.name}.blend"))
            shares /= shares.sum()
        out = kernels.program.rows(f"{output.name} layers", width, pruned=True)
        for place, layer in enumerate(layers):
            kernels.take(layer, out, float(shares[place]), adds=place > 0)
        return out

    def _head(self, output: Output, x: Rows) -> Rows:
        config, name = self._config, f"heads.{output.name}."
        if config.uses_pooler(output):
            if x not in self._pooled:
                activation = ACTIVATIONS[config.pooler_act]
                pooled = self._linear(name + "pooled", x, POOLER[:-1], activation=activation)
                self._pooled[x] = self._norm(pooled, POOLER + "norm")
            x = self._pooled[x]
        elif config.has_transform(output):
            activation = ACTIVATIONS[config.family.transform_act or config.hidden_act]
            x = self._linear(name + "mixed", x, name + "mixer.dense", activation=activation)
            x = self._norm(x, name + "mixer.norm")
        if not output.size:
            return x
        table = "encoder.embeddings.words" if is_tied(output, config) else name + "projection"
        return self._kernels.linear(
            name, x, self._weight(table), self._tensors[name + "projection.bias"]
        )

    def _linear(self, place: str, x: Rows, *names: str, int8: bool = False, **more: Any) -> Rows:
        """One product for all of the named layers, side by side."""
        weights = list(map(self._weight, names))
        weight = weights[0] if len(weights) == 1 else np.concatenate(weights)
        bias = np.concatenate(list(map(self._bias, names)))
        return self._kernels.linear(place, x, weight, bias, int8=int8, **more)

    def _norm(self, x: Rows, name: str) -> Rows:
        """Where the model has no such norm, `x` itself."""
        if name + ".weight" not in self._tensors:
            return x
        return self._kernels.norm(
            x, self._weight(name), self._bias(name), self._config.layer_norm_eps
        )

    def _read_rows(self, place: str, x: Rows) -> Rows:
        return self._kernels.take(x, self._kernels.program.rows(place, x.width, pruned=True))

    def _weight(self, name: str) -> Array:
        return self._tensors[name + ".weight"]

    def _bias(self, name: str) -> Array:
        return self._tensors.get(name + ".bias", np.zeros(len(self._weight(name)), np.float32))
