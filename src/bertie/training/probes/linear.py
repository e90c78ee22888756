"""Fitting a regularised linear head: logistic, one sigmoid a label, or ridge."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from bertie.batch import Array
from bertie.tasks.scoring.losses import HeadLoss, losses_and_slopes

_MOST_ITERATIONS = 300
_BIAS_PENALTY = 1e-4  # only to bound the bias of a label that has no rows
_MOST_STRETCH = 7


class Rows(NamedTuple):
    """What a head learns from."""

    vectors: Array  # [rows, H]
    targets: Array  # [rows, outputs]: one-hot, 0/1 flags, or a number
    weights: Array  # [rows]

    def take(self, indices: Array) -> "Rows":
        return Rows(*(part[indices] for part in self))

    def join(self, *others: "Rows") -> "Rows":
        return Rows(*map(np.concatenate, zip(self, *others, strict=True)))


class LinearHead(NamedTuple):
    weight: Array  # [outputs, H]
    bias: Array  # [outputs]

    def __call__(self, vectors: Array) -> Array:
        return vectors @ self.weight.T + self.bias


def fit_head(rows: Rows, loss: HeadLoss, penalty: float) -> LinearHead:
    """Minimises the summed loss plus `penalty` / 2 times the squared weights.

    Vectors and numeric targets are standardised first, so that one penalty suits every model.
    """
    if len(rows.vectors) >= rows.vectors.shape[1]:
        return _fit(rows, loss, penalty)
    # The weights lie in the space that the rows span, which is much quicker to search.
    axes, along_axes = np.linalg.qr(rows.vectors.T)
    weight, bias = _fit(rows._replace(vectors=along_axes.T), loss, penalty)
    return LinearHead((weight @ axes.T).astype(np.float32), bias)


def minimised(
    objective: Callable[[Array], tuple[float, Array]], size: int, tolerance: float = 1e-5
) -> Array:
    """The point of the least loss, by L-BFGS from 0. `objective` also gives the gradient."""
    from scipy.optimize import minimize

    limits = {"maxiter": _MOST_ITERATIONS, "ftol": tolerance, "maxcor": 5}
    # NumPy and SciPy each have a pool of threads. Taking turns, they are ten times slower than one.
    with _thread_pools().limit(limits=1, user_api="blas"):
        return minimize(objective, np.zeros(size), jac=True, method="L-BFGS-B", options=limits).x


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.optimize  # noqa: F401 (so that its pool is among them)

    return ThreadpoolController()


def _fit(rows: Rows, loss: HeadLoss, penalty: float) -> LinearHead:
    centre = rows.vectors.mean(0)
    length = float(np.sqrt(rows.vectors.var(0).sum())) or 1.0
    x = np.ones((len(rows.vectors), len(centre) + 1), np.float32)
    x[:, :-1] = (rows.vectors - centre) / length
    shift, scale = 0.0, 1.0
    if loss == "squared":
        shift, scale = float(rows.targets.mean()), float(rows.targets.std(dtype=np.float64)) or 1.0
    targets = ((rows.targets - shift) / scale).astype(np.float32)
    weights = rows.weights.astype(np.float32)
    penalties = np.append(np.full(len(centre), penalty), _BIAS_PENALTY)

    # Along the data's own axes, each scaled by its curvature, a few dozen steps are enough.
    outputs = targets.shape[1]
    curvature = 1.0 if loss == "squared" else 0.25 / outputs
    values, axes = np.linalg.eigh(curvature * (x.T * weights) @ x + np.diag(penalties))
    basis = axes / np.sqrt(values.clip(min=_BIAS_PENALTY))
    x = x @ basis.astype(np.float32)
    ridge = ((basis.T * penalties) @ basis).astype(np.float32)

    def objective(flat: Array) -> tuple[float, Array]:
        solution = flat.reshape(outputs, -1).astype(np.float32)
        losses, slopes = losses_and_slopes(x @ solution.T, targets, loss)
        shrinking = solution @ ridge
        total = losses @ rows.weights.astype(np.float64) + np.vdot(shrinking, solution) / 2
        gradient = (slopes * weights[:, None]).T @ x + shrinking
        return float(total), gradient.ravel().astype(np.float64)

    solution = minimised(objective, outputs * len(basis)).reshape(outputs, -1) @ basis.T * scale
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
    means = rows.targets.T @ rows.vectors
    directions = means / np.linalg.norm(means, axis=1, keepdims=True).clip(min=1e-12)
    weight = stretch * directions / length
    return LinearHead(weight.astype(np.float32), np.full(len(weight), 1 - stretch, np.float32))
