"""Exact nearest neighbours, a block of documents at a time."""

import numpy as np

from bertie.batch import Array

BLOCK_ROWS = 4096
_QUERIES_AT_ONCE = 1024


class Nearest:
    """The best documents so far for each query, by dot product. Of two equals the earlier wins."""

    def __init__(self, queries: Array, count: int) -> None:
        self._queries, self._count, self._seen = queries, count, 0
        self.scores = np.zeros((len(queries), 0), np.float32)
        self.rows = np.zeros((len(queries), 0), np.int64)

    def add(self, block: Array, firsts: Array | None = None) -> None:
        """Takes in a block of documents, which are numbered on from those before it.

        With `firsts`, each document is the rows from its first on, and scores as its best one.
        """
        documents = len(block if firsts is None else firsts)
        scores, rows = [], []
        for start in range(0, len(self._queries), _QUERIES_AT_ONCE):
            part = slice(start, start + _QUERIES_AT_ONCE)
            products = self._queries[part] @ block.T
            if firsts is not None and documents < len(block):
                products = np.maximum.reduceat(products, firsts, axis=1)
            new_scores, columns = _best(products, self._count)
            joined, places = _best(np.hstack([self.scores[part], new_scores]), self._count)
            scores.append(joined)
            candidates = np.hstack([self.rows[part], self._seen + columns])
            rows.append(np.take_along_axis(candidates, places, 1))
        self.scores, self.rows = np.vstack(scores), np.vstack(rows)
        self._seen += documents


def _best(scores: Array, count: int) -> tuple[Array, Array]:
    """Each row's highest values, in order, and their columns."""
    columns = np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
    if scores.shape[1] > 4 * count:  # sorting only the best is far quicker
        least = np.partition(scores, -count, axis=1)[:, -count, None]
        kept = scores >= least
        if (kept.sum(1) > count).any():
            ties = scores == least
            kept &= ~ties | (ties.cumsum(1) <= count - (scores > least).sum(1, keepdims=True))
        columns = np.nonzero(kept)[1].reshape(-1, count)
        scores = np.take_along_axis(scores, columns, 1)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(columns, order, 1)
