"""Precision, recall and F1 from counts, for classes, label sets and entities alike."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.labels import sorted_names

Metrics = dict[str, Any]


def precision_recall_f1(right: int, guessed: int, gold: int) -> Metrics:
    return {
        "precision": right / max(guessed, 1),
        "recall": right / max(gold, 1),
        "f1": 2 * right / max(guessed + gold, 1),
    }


def class_scores(
    right: Counter[str], guessed: Counter[str], gold: Counter[str]
) -> tuple[float, Metrics]:
    """Macro F1, and `precision/NAME`, `recall/NAME`, `f1/NAME` and `support/NAME` for each."""
    names = sorted_names([*gold, *guessed])
    scores: Metrics = {}
    for name in names:
        row = precision_recall_f1(right[name], guessed[name], gold[name]) | {"support": gold[name]}
        scores |= {f"{key}/{name}": value for key, value in row.items()}
    return sum(scores[f"f1/{name}"] for name in names) / max(len(names), 1), scores


def micro_scores(right: Counter[str], guessed: Counter[str], gold: Counter[str]) -> Metrics:
    macro_f1, per_class = class_scores(right, guessed, gold)
    overall = precision_recall_f1(right.total(), guessed.total(), gold.total())
    return overall | {"macro_f1": macro_f1} | per_class


def f1_tallies(gold: Iterable[Set[Any]], guessed: Iterable[Set[Any]]) -> Array:
    """The tallies of micro F1, from each row's true and predicted set."""
    return np.array(
        [[[2 * len(a & b), len(a) + len(b)]] for a, b in zip(gold, guessed, strict=True)]
    )


def shares(values: Sequence[float] | Array) -> Array:
    """The tallies of a metric that is the mean of these values."""
    return np.column_stack([values, np.ones(len(values))])[:, None]


def standard_errors(gains: Array) -> float:
    """How many standard errors the mean of some paired differences lies above 0."""
    error = gains.std() / math.sqrt(max(len(gains) - 1, 1))
    return float(gains.mean() / max(error, 1e-12))
