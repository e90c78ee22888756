"""The exported graph: transformers' inputs and outputs around the packed network."""

from collections.abc import Mapping, Sequence

import numpy as np

from bertie.batch import Array, Batch
from bertie.onnx.graph import Graph
from bertie.onnx.network import Layout, NetworkWriter, Side
from bertie.onnx.packed import grid_of
from bertie.outputs import Output

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_NAMES = {
    "span": ("start_logits", "end_logits"),
    "states": ("last_hidden_state",),
    "scope": ("label_cosines",),
}
_AT_PADDING = -1e4  # so that no answer starts or ends there


def output_names(output: Output) -> tuple[str, ...]:
    return _NAMES.get(output.name, ("logits",))


def write_padded(
    writer: NetworkWriter,
    outputs: Sequence[Output],
    pooling: str = "",
    normalize: bool = False,
    dimensions: int | None = None,
) -> None:
    """Only pooled outputs come several at once. With `pooling`, there is a `sentence_embedding`."""
    output = outputs[0]
    op, size = writer.graph, output.size or writer.config.hidden_size
    ids, mask, segments = (op.input(name, np.int64, "batch", "length") for name in _INPUTS)
    shape, flat_mask = op("Shape", mask), op("Reshape", mask, [-1])
    cells = op("Reshape", op("NonZero", flat_mask), [-1])
    grid = op("Reshape", op("Mul", op("CumSum", flat_mask, 0, exclusive=1), flat_mask), shape)
    layout = Layout(
        op("Gather", op("Reshape", ids, [-1]), cells),
        op("Gather", op("Reshape", segments, [-1]), cells),
        op("Mod", cells, op("Gather", shape, 1)),
        Side(grid, cells),
        op("Cast", mask, to=np.int32),
    )
    if output.mixer == "pooler":
        first_rows = op("CumSum", op("ReduceSum", mask, [1], keepdims=0), 0, exclusive=1)
        numbers = op("Range", 0, op("Gather", shape, 0), 1)
        layout = layout._replace(
            rows=first_rows, queries=Side(op("Unsqueeze", numbers, [1]), numbers)
        )
    states = writer.hidden_states(layout, output.layers)
    layers, names = [states[layer] for layer in output.layers], output_names(output)
    if output.mixer == "pooler":
        for each in outputs:
            op.output(output_names(each)[0], writer.head(each, layers), "batch", size)
        return

    values = writer.head(output, layers)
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
        vectors = op("LpNormalization", vectors, axis=1) if normalize else vectors
        if dimensions and dimensions < size:
            vectors, size = op("Slice", vectors, [0], [dimensions], [1]), dimensions
        op.output("sentence_embedding", vectors, "batch", size)


def _pooled(op: Graph, states: str, real: str, pooling: str) -> str:
    if pooling == "cls":
        return op("Gather", states, 0, axis=1)
    if pooling == "max":
        return op("ReduceMax", op("Where", real, states, -np.inf), axes=[1], keepdims=0)
    total, count = (
        op("ReduceSum", x, [1], keepdims=0) for x in (states, op("Cast", real, to=np.float32))
    )
    return op("Div", total, count)


def padded_feeds(batch: Batch) -> dict[str, Array]:
    grid, real = grid_of(batch.offsets)
    values = (batch.ids[grid] * real, real.astype(np.int64), batch.segments[grid] * real)
    return dict(zip(_INPUTS, values, strict=True))


def read_rows(
    output: Output, results: list[Array], batch: Batch, feeds: Mapping[str, Array]
) -> Array:
    """The rows that the batch asks for, out of the padded results."""
    if output.mixer == "pooler":
        return results[0]
    values = np.stack(results, -1) if len(results) > 1 else results[0]
    cells = np.flatnonzero(feeds["attention_mask"])[batch.rows[output.name]]
    return values.reshape(-1, values.shape[-1])[cells]
