"""How packed rows are laid out as rectangles while attention runs, and what each query sees."""

from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.model.config import RELATIVE_REACH
from bertie.runtimes.onnx.graph import Graph

MASKED = -1e9


class Side(NamedTuple):
    grid: str  # [S, width] the row in each cell
    cells: str  # [rows] the cell of each row


class GraphBatch(NamedTuple):
    """The names of a batch's values in the graph."""

    ids: str
    segments: str
    positions: str
    keys: Side
    mask: str  # [S, width] 1 for a real token
    rows: str | None = None  # those that the heads read; None for all
    queries: Side | None = None  # of those rows


class View(NamedTuple):
    """All that one layer's attention needs to know of the batch."""

    queries: Side
    key_grid: str
    mask: str
    bias: str | None = None  # [S or 1, heads or 1, queries, keys]


def whole_view(
    op: Graph, batch: GraphBatch, pruned: bool, causal: bool, by_distance: Array | None
) -> View:
    """Each query over its whole sequence. If `pruned`, only the rows that are read ask."""
    queries = batch.queries if pruned and batch.queries else batch.keys
    if not causal and by_distance is None:
        return View(queries, batch.keys.grid, batch.mask)
    width = _width(op, batch)
    columns = op("Range", 0, width, 1)
    asking = op("Unsqueeze", columns, [0])
    if queries is not batch.keys:
        cells = op("Gather", op("Gather", batch.keys.cells, batch.rows), queries.grid)
        asking = op("Mod", cells, width)
    distances = op("Sub", columns, op("Unsqueeze", asking, [2]))  # [S or 1, queries, keys]
    if by_distance is None:
        bias = op("Unsqueeze", op("Where", op("Greater", distances, 0), MASKED, 0.0), [1])
    else:
        near = op("Add", op("Clip", distances, -RELATIVE_REACH, RELATIVE_REACH), RELATIVE_REACH)
        bias = op("Transpose", op("Gather", by_distance, near), perm=[0, 3, 1, 2])
    return View(queries, batch.keys.grid, batch.mask, bias)


def local_view(op: Graph, batch: GraphBatch, window: int) -> View:
    """Each sequence as short stretches of queries, each with the keys around it."""
    width = _width(op, batch)
    step = op("Where", op("Greater", width, 4 * window), max(window, 1), width)
    span = op("Min", width, op("Add", step, 2 * window))
    starts = op("Unsqueeze", op("Range", 0, width, step), [1])  # [stretches, 1]
    asking = op("Min", op("Add", starts, op("Range", 0, step, 1)), op("Sub", width, 1))
    lows = op("Clip", op("Sub", starts, window), 0, op("Sub", width, span))
    seen = op("Add", lows, op("Range", 0, span, 1))  # [stretches, span]

    def cut(rectangle: str, columns: str) -> str:
        return op("Flatten", op("Gather", rectangle, columns, axis=1), axis=2)

    distances = op("Abs", op("Sub", op("Unsqueeze", seen, [1]), op("Unsqueeze", asking, [2])))
    bias = op("Unsqueeze", op("Where", op("Greater", distances, window), MASKED, 0.0), [1])
    sequences = op("Concat", op("Shape", batch.mask, end=1), [1, 1, 1], axis=0)
    cells, wider = batch.keys.cells, op("Size", asking)
    cells = op("Add", op("Mul", op("Div", cells, width), wider), op("Mod", cells, width))
    return View(
        Side(cut(batch.keys.grid, asking), cells),
        cut(batch.keys.grid, seen),
        cut(batch.mask, seen),
        op("Tile", bias, sequences),
    )


def sequence_means(op: Graph, x: str, batch: GraphBatch) -> str:
    """All rows [T, H] to [S, H]."""
    real = op("Unsqueeze", op("Cast", batch.mask, to=np.float32), [1])  # [S, 1, width]
    shares = op("Div", real, op("ReduceSum", real, [2]))
    return op("Squeeze", op("MatMul", shares, op("Gather", x, batch.keys.grid)), [1])


def first_rows(op: Graph, x: str, batch: GraphBatch) -> str:
    """All rows [T, H] to each sequence's first, whichever side its padding is on."""
    firsts = op("GatherElements", batch.keys.grid, op("ArgMax", batch.mask, axis=1), axis=1)
    return op("Gather", x, op("Squeeze", firsts, [1]))


def _width(op: Graph, batch: GraphBatch) -> str:
    return op("Gather", op("Shape", batch.mask), 1)
