"""Fitting a regularised linear head: logistic, one sigmoid a label, or ridge."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from bertie.batch import Array, objects
from bertie.formats.tables.records import Record
from bertie.tasks.base import TrainableTask
from bertie.tasks.pooled import PooledTask
from bertie.tasks.scoring.losses import HeadLoss, losses_and_slopes

_MOST_ITERATIONS = 300
_BIAS_PENALTY = 1e-4  # only to bound the bias of a label that has no rows
_MOST_STRETCH = 7
_LOGITS_AT_ONCE, _FEWEST_AT_ONCE = 2**16, 512  # which stay in the cache


class Rows(NamedTuple):
    """What a head learns from."""

    vectors: Array  # [rows, H]
    targets: Array  # [rows] numbers of classes, or [rows, outputs] of 0/1 flags or a number
    weights: Array  # [rows]
    classes: int = 0  # how many there are, where the targets are their numbers
    records: Array | None = None  # for a side block to read

    @property
    def outputs(self) -> int:
        return int(self.targets.shape[1]) if self.targets.ndim > 1 else self.classes

    def take(self, indices: Array | slice) -> "Rows":
        records = None if self.records is None else self.records[indices]
        parts = (self.vectors[indices], self.targets[indices], self.weights[indices])
        return Rows(*parts, self.classes, records)

    def join(self, *others: "Rows") -> "Rows":
        parts = zip(*(rows[:3] for rows in (self, *others)), strict=True)
        vectors, targets, weights = map(np.concatenate, parts) if others else self[:3]
        return Rows(vectors, targets, weights, self.classes)


class LinearHead(NamedTuple):
    weight: Array  # [outputs, H]
    bias: Array  # [outputs]

    def __call__(self, vectors: Array) -> Array:
        return vectors @ self.weight.T + self.bias

    def plus(self, other: "LinearHead | None") -> "LinearHead":
        return LinearHead(self.weight + other.weight, self.bias + other.bias) if other else self

    def times(self, factor: float) -> "LinearHead":
        return LinearHead(np.float32(factor) * self.weight, np.float32(factor) * self.bias)


def fit_head(
    rows: Rows, loss: HeadLoss, penalty: float, start: LinearHead | None = None
) -> LinearHead:
    """Minimises the summed loss plus `penalty` / 2 times the squared weights.

    Vectors and numeric targets are standardised first, so that one penalty suits every model. The
    search is shorter from a `start` that has learnt the same rows under another penalty.
    """
    if len(rows.vectors) >= rows.vectors.shape[1]:
        return _fit(rows, loss, penalty, start)
    # The weights lie in the space that the rows span, which is much quicker to search.
    axes, along_axes = np.linalg.qr(rows.vectors.T)
    start = start and start._replace(weight=start.weight @ axes)
    weight, bias = _fit(rows._replace(vectors=along_axes.T), loss, penalty, start)
    return LinearHead((weight @ axes.T).astype(np.float32), bias)


def minimised(
    objective: Callable[[Array], tuple[float, Array]], start: Array, tolerance: float = 1e-5
) -> Array:
    """The point of the least loss, by L-BFGS. `objective` also gives the gradient."""
    from scipy.optimize import minimize

    limits = {"maxiter": _MOST_ITERATIONS, "ftol": tolerance, "maxcor": 5}
    with one_blas_thread():
        return minimize(objective, start, jac=True, method="L-BFGS-B", options=limits).x


def one_blas_thread() -> AbstractContextManager[object]:
    """NumPy and SciPy each have a pool of threads. Taking turns, they are far slower than one."""
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.optimize  # noqa: F401 (so that its pool is among them)

    return ThreadpoolController()


def _fit(rows: Rows, loss: HeadLoss, penalty: float, start: LinearHead | None) -> LinearHead:
    centre = rows.vectors.mean(0)
    length = float(np.sqrt(rows.vectors.var(0).sum())) or 1.0
    x = np.ones((len(rows.vectors), len(centre) + 1), np.float32)
    x[:, :-1] = (rows.vectors - centre) / length
    shift, scale = 0.0, 1.0
    if loss == "squared":
        shift, scale = float(rows.targets.mean()), float(rows.targets.std(dtype=np.float64)) or 1.0
    targets = rows.targets
    if loss != "softmax":
        targets = ((targets - shift) / scale).astype(np.float32)
    weights = rows.weights.astype(np.float32)
    penalties = np.append(np.full(len(centre), penalty), _BIAS_PENALTY)

    # Along the data's own axes, each scaled by its curvature, a few dozen steps are enough.
    outputs = rows.outputs
    curvature = 1.0 if loss == "squared" else 0.25 / outputs
    values, axes = np.linalg.eigh(curvature * (x.T * weights) @ x + np.diag(penalties))
    basis = axes / np.sqrt(values.clip(min=_BIAS_PENALTY))
    x = x @ basis.astype(np.float32)
    ridge = ((basis.T * penalties) @ basis).astype(np.float32)

    step = max(_LOGITS_AT_ONCE // outputs, _FEWEST_AT_ONCE)

    def objective(flat: Array) -> tuple[float, Array]:
        solution = flat.reshape(outputs, -1).astype(np.float32)
        gradient = solution @ ridge
        total = float(np.vdot(gradient, solution)) / 2
        for part in (slice(first, first + step) for first in range(0, len(x), step)):
            losses, slopes = losses_and_slopes(x[part] @ solution.T, targets[part], loss)
            slopes *= weights[part, None]
            total += losses @ rows.weights[part].astype(np.float64)
            gradient += slopes.T @ x[part]
        return total, gradient.ravel().astype(np.float64)

    first = np.zeros((outputs, len(basis)))
    if start is not None:
        standardised = np.column_stack([start.weight * length, start(centre) - shift]) / scale
        first = standardised @ axes * np.sqrt(values.clip(min=_BIAS_PENALTY))
    solution = minimised(objective, first.ravel()).reshape(outputs, -1) @ basis.T * scale
    weight = solution[:, :-1] / length
    bias = solution[:, -1] - weight @ centre + shift
    return LinearHead(weight.astype(np.float32), bias.astype(np.float32))


def centroids(rows: Rows, least_spread: float = 0.0) -> LinearHead:
    """A head that gives a vector's cosine with each label's mean. Vectors have equal lengths.

    Some models point all vectors nearly the same way. Their cosines are stretched away from 1,
    until the mean cosine with the mean vector is `least_spread` below it.
    """
    length = np.linalg.norm(rows.vectors, axis=1).mean()
    spread = 1 - np.linalg.norm(rows.vectors.mean(0)) / length
    stretch = np.clip(least_spread / max(spread, 1e-6), 1, _MOST_STRETCH)
    means, is_known = np.zeros((rows.classes, rows.vectors.shape[1])), rows.targets >= 0
    np.add.at(means, rows.targets[is_known], rows.vectors[is_known].astype(np.float64))
    directions = means / np.linalg.norm(means, axis=1, keepdims=True).clip(min=1e-12)
    weight = stretch * directions / length
    return LinearHead(weight.astype(np.float32), np.full(len(weight), 1 - stretch, np.float32))


def labelled_rows(task: TrainableTask, records: Sequence[Record], vectors: Array) -> Rows:
    assert isinstance(task, PooledTask)
    weights = np.array([task.weight(record.label) for record in records])
    return Rows(vectors, task.target_matrix(records), weights, len(task.labels), objects(records))
