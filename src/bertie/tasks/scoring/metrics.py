"""Precision, recall and F1 from counts, for classes, label sets and entities alike."""

import math
from collections import Counter
from typing import Any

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


def matthews(right: int, guessed: Counter[str], gold: Counter[str]) -> float:
    """Matthews' correlation from counts. scikit-learn's takes memory for each pair of classes."""
    rows = gold.total()
    spreads = [rows**2 - sum(n**2 for n in side.values()) for side in (guessed, gold)]
    agreement = right * rows - sum(count * guessed[name] for name, count in gold.items())
    return agreement / math.sqrt(math.prod(spreads)) if all(spreads) else 0.0
