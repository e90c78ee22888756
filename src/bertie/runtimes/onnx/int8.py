"""int8 products that keep BERT's answers.

Each token has its own scale, so a row never depends on its neighbours. The few channels that are
huge in every BERT would set that scale and leave the rest no precision, so they stay in fp32.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from bertie.batch import Array, Batch
from bertie.model.config import ACTIVATIONS, EncoderConfig
from bertie.model.tokenizer import Tokenizer
from bertie.outputs import Output
from bertie.runtimes.onnx.graph import Graph
from bertie.runtimes.onnx.kernels import Fused, Linear
from bertie.runtimes.onnx.network import NetworkWriter
from bertie.runtimes.onnx.packed import packed_feeds, write_packed
from bertie.runtimes.onnx.session import Session

# Without VNNI, two products of a byte and a weight are summed in 16 bits: 2 * 255 * 64 fits.
LARGEST_WEIGHT = 64
_OUTLIERS = 8
# GELU and ReLU are never far below zero, so most of a byte can go to their positive side.
_ONE_SIDED_ZERO, _LEAST_ACTIVATION = 32, -0.171
# Which channels are huge depends on the weights, and hardly on the text.
_PROBES = (
    ("Could you tell me why my card was declined at the station yesterday?", None),
    ("thanks, that's all", None),
    (
        "In 1912 the Lisbon Observatory reported 3.5 million stars (most of them faint).",
        "Who counted them, and how long did it take? Nobody knows; the records were lost.",
    ),
)


class Int8(Fused):
    def __init__(self, graph: Graph, config: EncoderConfig, sizes: Mapping[str, Array]) -> None:
        """`sizes` holds each site's `channel_sizes`."""
        super().__init__(graph, config)
        self._sizes = sizes
        self._rounded: dict[tuple[str, int], tuple[Array, Array, Array]] = {}  # for shared layers
        activation = ACTIVATIONS[config.hidden_act]
        self._is_one_sided = "elu" in activation and not config.gated_feed_forward

    def lookup(self, table: Array, ids: str) -> str:
        return self.graph("Cast", super().lookup(table.astype(np.float16), ids), to=np.float32)

    def _stays_exact(self, site: str) -> bool:
        config, layer = self.config, int(site.split(".")[2])
        # A shared layer makes the same errors at every depth, and most of them in its last product.
        is_shared = config.distinct_layers < config.num_hidden_layers and site.endswith("contract")
        return is_shared or layer < round(config.family.exact_share * config.num_hidden_layers)

    def project(self, site: str, x: str, linears: Sequence[Linear]) -> list[str]:
        if self._stays_exact(site):
            return super().project(site, x, linears)
        op, sizes = self.graph, self._sizes[site]
        outliers = np.sort(np.argsort(-sizes)[: min(_OUTLIERS, len(sizes) // 8)])
        usual = np.ones(len(sizes), np.float32)
        usual[outliers] = 0
        rest, apart = op("Mul", x, usual), op("Gather", x, outliers, axis=1)
        # A column of ones carries the bias, which then costs no pass of its own.
        apart = op("Pad", apart, [0, 0, 0, 1], 1.0)

        highest = op("ReduceMax", rest, axes=[1])
        if site.endswith("contract") and self._is_one_sided:
            zero, least_step = _ONE_SIDED_ZERO, -_LEAST_ACTIVATION / _ONE_SIDED_ZERO
        else:
            zero, least_step = 128, 1e-12
            highest = op("Max", highest, op("Neg", op("ReduceMin", rest, axes=[1])))
        steps = op("Max", op("Div", highest, 255.0 - zero), least_step)  # [rows, 1]
        flat_steps = op("Reshape", steps, [-1])
        zeros = op("Expand", np.uint8(zero), op("Shape", flat_steps))
        as_bytes = op("QuantizeLinear", rest, flat_steps, zeros, axis=0)

        results = []
        for weight, bias in linears:
            if (key := (site, weight.ctypes.data)) not in self._rounded:
                rounded, weight_steps = quantised(weight * usual)
                bias = np.zeros_like(weight_steps) if bias is None else bias
                exact = np.column_stack([weight[:, outliers], bias])
                self._rounded[key] = rounded.T, weight_steps, exact
            rounded, weight_steps, exact = self._rounded[key]
            whole = op(
                "MatMulIntegerToFloat", as_bytes, rounded, steps, weight_steps, np.uint8(zero)
            )
            results.append(op("Gemm", apart, exact, whole, transB=1))
        return results


def quantised(weight: Array) -> tuple[Array, Array]:
    """Whole numbers [out, in], and the step of each output channel."""
    steps = np.maximum(np.abs(weight).max(1) / LARGEST_WEIGHT, np.float32(1e-12))
    return np.rint(weight / steps[:, None]).astype(np.int8), steps


def channel_sizes(
    config: EncoderConfig, tensors: Mapping[str, Array], tokenizer: Tokenizer
) -> dict[str, Array]:
    """For each product's input, how large each channel gets on a few texts."""
    kernels = _Watched(Graph(), config)
    outputs = [Output(name="states")]
    write_packed(NetworkWriter(kernels, tensors), outputs)
    sequences, room = [], config.max_position_embeddings // 2 - 2
    for first, second in _PROBES:
        ids = [pieces[:room] for pieces in tokenizer.ids([first, second or ""])]
        paired = second is not None and config.type_vocab_size > 1
        sequence = tokenizer.sequence(ids[0], ids[1] if paired else None, {})
        sequence.rows = {"states": np.arange(len(sequence))}
        sequences.append(sequence)
    feeds = packed_feeds(Batch.of_sequences(sequences), config, outputs)
    inputs = Session(kernels.graph, None).run(list(kernels.sites), feeds)
    sizes: dict[str, Array] = {}
    for site, x in zip(kernels.sites.values(), inputs, strict=True):
        sizes[site] = np.maximum(sizes.get(site, 0), np.abs(x).max(0))
    return sizes


class _Watched(Fused):
    def __init__(self, graph: Graph, config: EncoderConfig) -> None:
        super().__init__(graph, config)
        self.sites: dict[str, str] = {}  # by output, since a shared layer runs several times

    def project(self, site: str, x: str, linears: Sequence[Linear]) -> list[str]:
        name = f"site_{len(self.sites)}"
        self.sites[name] = site
        self.graph.output(name, x, f"{name}_rows", linears[0][0].shape[1])
        return super().project(site, x, linears)
