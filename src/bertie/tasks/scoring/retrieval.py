"""Scores of rankings, as trec_eval defines them."""

from collections.abc import Mapping, Sequence

import numpy as np

from bertie.batch import Array
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.tallies import interval, shares

METRIC, DEPTH = "ndcg@10", 100
_DISCOUNTS = 1 / np.log2(np.arange(2, 12))


def query_scores(ranking: Sequence[int], grades: Mapping[int, int]) -> tuple[float, float, float]:
    """One query's nDCG@10, MRR@10 and recall@100. `grades` has its right documents."""
    gains = np.array([grades.get(document, 0) for document in ranking[:DEPTH]])
    ideal, top = np.sort(list(grades.values()))[::-1][:10], gains[:10]
    ndcg = top @ _DISCOUNTS[: len(top)] / (ideal @ _DISCOUNTS[: len(ideal)])
    reciprocal_rank = 1 / (1 + np.flatnonzero(top)[0]) if top.any() else 0.0
    return float(ndcg), float(reciprocal_rank), np.count_nonzero(gains) / len(grades)


def ranking_scores(each: Array) -> Metrics:
    """The means of `query_scores` [queries, 3], and a 95% interval over queries for the first."""
    (ndcg, mrr, recall), (low, high) = each.mean(0).tolist(), interval(shares(each[:, 0]))
    return {
        "examples": len(each),
        METRIC: ndcg,
        f"{METRIC}_low": low,
        f"{METRIC}_high": high,
        "mrr@10": mrr,
        "recall@100": recall,
    }


def correlations(gold: Array, guessed: Array) -> Metrics:
    """Pearson's and Spearman's. A constant has no correlation, and is given 0."""
    from scipy import stats

    varies = np.ptp(gold) > 0 and np.ptp(guessed) > 0
    return {
        "pearson": float(np.corrcoef(gold, guessed)[0, 1]) if varies else 0.0,
        "spearman": float(stats.spearmanr(gold, guessed).statistic) if varies else 0.0,
    }
