"""The graph's inputs for our own batches, and the arrays that fill them."""

from collections.abc import Sequence

import numpy as np

from bertie.batch import Array, Batch
from bertie.model.config import EncoderConfig
from bertie.outputs import Output
from bertie.runtimes.onnx.layout import GraphBatch, Side
from bertie.runtimes.onnx.network import NetworkWriter


def write_packed(writer: NetworkWriter, outputs: Sequence[Output]) -> None:
    graph = writer.graph

    def indices(name: str, *shape: str) -> str:
        return graph.input(name, np.int64, *shape)

    layout = GraphBatch(
        indices("ids", "T"),
        indices("segments", "T"),
        indices("positions", "T"),
        Side(indices("key_grid", "S", "width"), indices("key_cells", "T")),
        graph.input("mask", np.int32, "S", "width"),
        indices("rows", "R"),
        Side(indices("query_grid", "S", "queries"), indices("query_cells", "R")),
    )
    states = writer.hidden_states(layout, [layer for output in outputs for layer in output.layers])
    for output in outputs:
        name = output.name
        rows = indices(f"{name}_rows", f"{name}_count")
        layers = [graph("Gather", states[layer], rows) for layer in output.layers]
        graph.output(name, writer.head(output, layers, layout), f"{name}_count", f"{name}_size")


def packed_feeds(
    batch: Batch, config: EncoderConfig, outputs: Sequence[Output]
) -> dict[str, Array]:
    """A batch's inputs. An output that reads no row gets one, as some kernels refuse none."""
    read = {output.name: config.rows_read(output, batch)[0] for output in outputs}
    read = {name: rows if len(rows) else batch.offsets[:1] for name, rows in read.items()}
    rows = np.unique(np.concatenate(list(read.values())))
    key_grid, real = grid_of(batch.offsets)
    query_grid, query_side = grid_of(np.searchsorted(rows, batch.offsets))
    return {
        "ids": batch.ids,
        "segments": batch.segments,
        "positions": batch.positions,
        "key_grid": key_grid,
        "key_cells": np.flatnonzero(real),
        "mask": real.astype(np.int32),
        "rows": rows,
        "query_grid": query_grid,
        "query_cells": np.flatnonzero(query_side),
        **{f"{name}_rows": np.searchsorted(rows, wanted) for name, wanted in read.items()},
    }


def grid_of(offsets: Array) -> tuple[Array, Array]:
    """Each sequence's rows side by side, and which cells are real. The others hold row 0."""
    rows = offsets[:-1, None] + np.arange(np.diff(offsets).max())
    real = rows < offsets[1:, None]
    return rows * real, real
