"""Grouping vectors, with the number of groups found from who is whose neighbour."""

from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.tasks.embed import unit_length

_MOST_CLUSTERED = 5000  # the others join the nearest group
_AVERAGED, _LINKED = 6, 11  # nearest neighbours, with the vector itself
_COUNTS_TRIED, _SMALLEST_MEAN_SIZE = 24, 8
_ROWS_A_RESOLUTION, _MOST_RESOLUTION = 250, 10
_STRAY_DEVIATIONS = 2.5
_ROWS_AT_ONCE = 10_000


class Clusters(NamedTuple):
    """For each vector."""

    groups: Array  # from 0, the largest first
    cosines: Array  # with the mean of its group
    are_stray: Array  # it is far from all the others


def clustered(vectors: Array, count: int | None, seed: int) -> Clusters:
    """Ward's method and then k-means, once each vector has been drawn towards its neighbours.

    That makes a theme of any shape into a ball, which is what both methods look for.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from sklearn.neighbors import NearestNeighbors

    x = unit_length(vectors - vectors.mean(0))
    sample = np.sort(np.random.default_rng(seed).permutation(len(x))[:_MOST_CLUSTERED])
    index = NearestNeighbors(n_neighbors=min(_LINKED, len(sample))).fit(x[sample])
    distances, near = index.kneighbors(x)
    averaged = near[:, : min(_AVERAGED, len(sample) // (count or _SMALLEST_MEAN_SIZE) // 2 + 1)]
    drawn = unit_length(x[sample][averaged[sample]].mean(1))
    parts = np.array_split(averaged, len(x) // _ROWS_AT_ONCE + 1)
    drawn = np.concatenate([unit_length(drawn[part].mean(1)) for part in parts])

    tree = linkage(drawn[sample], "ward")
    counts = np.geomspace(2, max(len(sample) / _SMALLEST_MEAN_SIZE, 2), _COUNTS_TRIED).round()
    cuts = (fcluster(tree, k, "maxclust") - 1 for k in ([count] if count else np.unique(counts)))
    cut = max(cuts, key=lambda groups: _modularity(groups, near[sample]))
    groups = _k_means(drawn, _centres(drawn[sample], cut))

    by_size = np.argsort(-np.bincount(groups), kind="stable")
    groups = np.argsort(by_size)[groups]
    cosines = np.einsum("nh,nh->n", x, unit_length(_centres(x, groups))[groups])
    return Clusters(groups, cosines, _are_far(distances[:, 1:_AVERAGED].mean(1)))


def _k_means(x: Array, centres: Array) -> Array:
    from sklearn.cluster import KMeans

    return KMeans(len(centres), init=centres, n_init=1, max_iter=20).fit_predict(x)


def _centres(x: Array, groups: Array) -> Array:
    return np.stack([x[groups == group].mean(0) for group in np.unique(groups)])


def _modularity(groups: Array, near: Array) -> float:
    """How much more often than by chance neighbours share a group. More rows get finer groups."""
    resolution = np.clip(len(groups) / _ROWS_A_RESOLUTION, 1, _MOST_RESOLUTION)
    by_chance = np.square(np.bincount(groups) / len(groups)).sum()
    return float(np.mean(groups[near] == groups[:, None]) - resolution * by_chance)


def _are_far(distances: Array) -> Array:
    from scipy.stats import median_abs_deviation

    deviation = median_abs_deviation(distances, scale="normal")
    return distances > np.median(distances) + _STRAY_DEVIATIONS * deviation
