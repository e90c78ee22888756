"""Grouping vectors, with the number of groups found from who is whose neighbour."""

from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.tasks.embed import unit_length

_MOST_NEIGHBOURS, _MOST_LINKED = 20_000, 5000  # vectors; all the others join a group too
_AVERAGED, _COUNTED = 6, 11  # nearest neighbours, with the vector itself
_ROWS_A_NEIGHBOUR = 400  # with more rows more are counted, or ever finer groups would win
_COUNTS_TRIED, _SMALLEST_MEAN_SIZE = 48, 8
_ROWS_A_RESOLUTION, _MOST_RESOLUTION = 250, 10
_STRAY_DEVIATIONS = 2.5
_ROWS_AT_ONCE = 5000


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
    sample = np.random.default_rng(seed).permutation(len(x))[:_MOST_NEIGHBOURS]
    counted = max(min(_COUNTED, len(sample)), len(sample) // _ROWS_A_NEIGHBOUR)
    index = NearestNeighbors(n_neighbors=counted).fit(x[sample])
    distances, near = index.kneighbors(x)
    averaged = near[:, : min(_AVERAGED, len(sample) // (count or _SMALLEST_MEAN_SIZE) // 2 + 1)]
    drawn = _means(_means(x[sample], averaged[sample]), averaged)

    linked = drawn[sample[:_MOST_LINKED]]
    tree, most = linkage(linked, "ward"), max(len(linked) / _SMALLEST_MEAN_SIZE, 2)
    counts = [count] if count else np.unique(np.geomspace(2, most, _COUNTS_TRIED).round())
    starts = (_centres(linked, fcluster(tree, each, "maxclust")) for each in counts)
    start = max(starts, key=lambda at: _modularity(_nearest(drawn[sample], at), near[sample]))
    groups = _k_means(drawn, start)

    by_size = np.argsort(-np.bincount(groups), kind="stable")
    groups = np.argsort(by_size)[groups]
    cosines = np.einsum("nh,nh->n", x, unit_length(_centres(x, groups))[groups])
    return Clusters(groups, cosines, _are_far(distances[:, 1:_AVERAGED].mean(1)))


def _means(x: Array, members: Array) -> Array:
    parts = np.array_split(members, len(members) // _ROWS_AT_ONCE + 1)
    return np.concatenate([unit_length(x[part].mean(1)) for part in parts])


def _nearest(x: Array, centres: Array) -> Array:
    return (x @ centres.T - np.square(centres).sum(1) / 2).argmax(1)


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
