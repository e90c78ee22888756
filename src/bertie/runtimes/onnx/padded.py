"""The exported graph: transformers' inputs and outputs around the packed network."""

from collections.abc import Mapping, Sequence

import numpy as np

from bertie.batch import Array, Batch
from bertie.model.config import EncoderConfig
from bertie.model.families import BERT
from bertie.model.sentence import DenseModule
from bertie.outputs import Output
from bertie.runtimes.onnx.graph import Graph
from bertie.runtimes.onnx.layout import GraphBatch, Side
from bertie.runtimes.onnx.network import NetworkWriter
from bertie.runtimes.onnx.packed import grid_of

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_NAMES = {
    "span": ("start_logits", "end_logits"),
    "states": ("last_hidden_state",),
    "scope": ("label_cosines",),
}
_AT_PADDING = -1e4  # so that no answer starts or ends there


def input_names(config: EncoderConfig) -> tuple[str, ...]:
    """The inputs that the family's own tokeniser makes."""
    return _INPUTS if config.family is BERT or config.type_vocab_size > 1 else _INPUTS[:2]


def output_names(output: Output) -> tuple[str, ...]:
    return _NAMES.get(output.name, (output.exported_name,))


def write_padded(
    writer: NetworkWriter,
    outputs: Sequence[Output],
    pooling: str = "",
    normalize: bool = False,
    dimensions: int | None = None,
    dense: Sequence[DenseModule] = (),
    offset: float = 0,
) -> None:
    """Only pooled outputs come several at once. With `pooling`, there is a `sentence_embedding`.

    An `offset` is added to a pooled output in float64, as float32 would lose its smaller digits.
    """
    output, config = outputs[0], writer.config
    op, size = writer.graph, output.size or config.hidden_size
    inputs = {name: op.input(name, np.int64, "batch", "length") for name in input_names(config)}
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    shape, flat_mask = op("Shape", mask), op("Reshape", mask, [-1])
    cells = op("Reshape", op("NonZero", flat_mask), [-1])
    grid = op("Reshape", op("Mul", op("CumSum", flat_mask, 0, exclusive=1), flat_mask), shape)

    def packed(padded: str) -> str:
        return op("Gather", op("Reshape", padded, [-1]), cells)

    # BERT's positions count padding on the left, and RoBERTa's do not.
    positions = op("Mod", cells, op("Gather", shape, 1))
    layout = GraphBatch(
        packed(ids),
        packed(inputs.get("token_type_ids") or op("Mul", mask, 0)),
        packed(op("CumSum", mask, 1, exclusive=1)) if config.position_offset else positions,
        Side(grid, cells),
        op("Cast", mask, to=np.int32),
    )
    if output.mixer == "pooler" and not config.takes_mean(output):
        lengths = op("ReduceSum", mask, [1], keepdims=0)
        ends = op("CumSum", lengths, 0)
        numbers = op("Range", 0, op("Gather", shape, 0), 1)
        layout = layout._replace(
            rows=op("Sub", ends, 1 if config.causal else lengths),
            queries=Side(op("Unsqueeze", numbers, [1]), numbers),
        )
    states = writer.hidden_states(layout, output.layers)
    layers, names = [states[layer] for layer in output.layers], output_names(output)
    if offset:
        values = op("Cast", writer.head(output, layers, layout), to=np.float64)
        op.output(names[0], op("Add", values, np.float64(offset)), "batch", size, dtype=np.float64)
        return
    if output.mixer == "pooler":
        for each in outputs:
            op.output(output_names(each)[0], writer.head(each, layers, layout), "batch", size)
        return

    values = writer.head(output, layers, layout)
    values, real = op("Gather", values, grid), op("Unsqueeze", op("Cast", mask, to=bool), [2])
    if len(names) > 1:
        values = op("Where", real, values, _AT_PADDING)
        for column, name in enumerate(names):
            op.output(name, op("Gather", values, column, axis=2), "batch", "length")
        return
    values = op("Where", real, values, 0.0)
    op.output(names[0], values, "batch", "length", size)
    if pooling:
        vectors = _pooled(op, values, real, pooling)
        for module in dense:
            vectors = op("Gemm", vectors, module.weight, module.bias, transB=1)
            size = len(module.weight)
            if module.activation != "linear":
                vectors = op(module.activation.title(), vectors)
        vectors = op("LpNormalization", vectors, axis=1) if normalize else vectors
        if dimensions and dimensions < size:
            vectors, size = op("Slice", vectors, [0], [dimensions], [1]), dimensions
        op.output("sentence_embedding", vectors, "batch", size)


def _pooled(op: Graph, states: str, real: str, pooling: str) -> str:
    if pooling == "cls":
        return op("Gather", states, 0, axis=1)
    if pooling == "max":
        return op("ReduceMax", op("Where", real, states, -np.inf), axes=[1], keepdims=0)
    total = op("ReduceSum", states, [1], keepdims=0)
    count = op("ReduceSum", op("Cast", real, to=np.float32), [1], keepdims=0)
    return op("Div", total, count)


def padded_feeds(batch: Batch, config: EncoderConfig) -> dict[str, Array]:
    grid, real = grid_of(batch.offsets)
    values = (batch.ids[grid] * real, real.astype(np.int64), batch.segments[grid] * real)
    return dict(zip(input_names(config), values, strict=False))


def read_rows(
    output: Output, results: list[Array], batch: Batch, feeds: Mapping[str, Array]
) -> Array:
    """The rows that the batch asks for, out of the padded results."""
    if output.mixer == "pooler":
        return results[0]
    values = np.stack(results, -1) if len(results) > 1 else results[0]
    cells = np.flatnonzero(feeds["attention_mask"])[batch.rows[output.name]]
    return values.reshape(-1, values.shape[-1])[cells]
