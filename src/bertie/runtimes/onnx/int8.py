"""int8 products in ONNX Runtime's operators."""

from collections.abc import Mapping, Sequence

import numpy as np

from bertie.batch import Array
from bertie.model.config import EncoderConfig
from bertie.model.tokenizer import Tokenizer
from bertie.outputs import Output
from bertie.runtimes.onnx.graph import Graph
from bertie.runtimes.onnx.kernels import Fused, Linear
from bertie.runtimes.onnx.network import NetworkWriter
from bertie.runtimes.onnx.packed import packed_feeds, write_packed
from bertie.runtimes.onnx.session import Session
from bertie.runtimes.quantising import (
    byte_range,
    has_one_sided_activation,
    is_exact_layer,
    outliers_of,
    quantised,
    sample_batch,
)

# Without VNNI, two products of a byte and a weight are summed in 16 bits: 2 * 255 * 64 fits.
LARGEST_WEIGHT = 64


class Int8(Fused):
    def __init__(self, graph: Graph, config: EncoderConfig, sizes: Mapping[str, Array]) -> None:
        """`sizes` holds each site's `channel_sizes`."""
        super().__init__(graph, config)
        self._sizes = sizes
        self._rounded: dict[tuple[str, int], tuple[Array, Array, Array]] = {}  # for shared layers

    def lookup(self, table: Array, ids: str) -> str:
        return self.graph("Cast", super().lookup(table.astype(np.float16), ids), to=np.float32)

    def _stays_exact(self, site: str) -> bool:
        config, layer = self.config, int(site.split(".")[2])
        # A shared layer makes the same errors at every depth, and most of them in its last product.
        is_shared = config.distinct_layers < config.num_hidden_layers and site.endswith("contract")
        return is_shared or is_exact_layer(config, layer)

    def project(self, site: str, x: str, linears: Sequence[Linear]) -> list[str]:
        if self._stays_exact(site):
            return super().project(site, x, linears)
        op, sizes = self.graph, self._sizes[site]
        outliers = outliers_of(sizes)
        usual = np.ones(len(sizes), np.float32)
        usual[outliers] = 0
        rest, apart = op("Mul", x, usual), op("Gather", x, outliers, axis=1)
        # A column of ones carries the bias, which then costs no pass of its own.
        apart = op("Pad", apart, [0, 0, 0, 1], 1.0)

        highest = op("ReduceMax", rest, axes=[1])
        one_sided = site.endswith("contract") and has_one_sided_activation(self.config)
        zero, least_step = byte_range(one_sided)
        if not one_sided:
            highest = op("Max", highest, op("Neg", op("ReduceMin", rest, axes=[1])))
        steps = op("Max", op("Div", highest, 255.0 - zero), least_step)  # [rows, 1]
        flat_steps = op("Reshape", steps, [-1])
        zeros = op("Expand", np.uint8(zero), op("Shape", flat_steps))
        as_bytes = op("QuantizeLinear", rest, flat_steps, zeros, axis=0)

        results = []
        for weight, bias in linears:
            if (key := (site, weight.ctypes.data)) not in self._rounded:
                rounded, weight_steps = quantised(weight, outliers, LARGEST_WEIGHT)
                bias = np.zeros_like(weight_steps) if bias is None else bias
                exact = np.column_stack([weight[:, outliers], bias])
                self._rounded[key] = rounded.T, weight_steps, exact
            rounded, weight_steps, exact = self._rounded[key]
            whole = op(
                "MatMulIntegerToFloat", as_bytes, rounded, steps, weight_steps, np.uint8(zero)
            )
            results.append(op("Gemm", apart, exact, whole, transB=1))
        return results


def channel_sizes(
    config: EncoderConfig, tensors: Mapping[str, Array], tokenizer: Tokenizer
) -> dict[str, Array]:
    """For each product's input, how large each channel gets on a few texts."""
    kernels = _Watched(Graph(), config)
    outputs = [Output(name="states")]
    write_packed(NetworkWriter(kernels, tensors), outputs)
    feeds = packed_feeds(sample_batch(config, tokenizer), config, outputs)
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
