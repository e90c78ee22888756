"""Telling texts that a model knows from "none of these"."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.tasks.scoring.metrics import Metrics


def scope_threshold(inside: Array, outside: Array, share: float) -> float:
    """The score under which a text is out of scope.

    With examples from outside, it is the one that makes the fewest mistakes, when both kinds count
    the same. Without any, it keeps that `share` of the texts from inside.
    """
    if not len(outside):
        return float(np.quantile(inside, 1 - share, method="lower"))
    scores = np.unique(np.concatenate([inside, outside, [0, 1]]))
    cuts = (scores[:-1] + scores[1:]) / 2
    lost, caught = (np.searchsorted(np.sort(side), cuts) / len(side) for side in (inside, outside))
    return float(cuts[np.argmax(caught - lost)])


def scope_scores(
    inside: Sequence[Mapping[str, Any]], outside: Sequence[Mapping[str, Any]]
) -> Metrics:
    """How well the predictions for texts from outside stand apart from the others."""
    from sklearn.metrics import roc_auc_score

    scores = [prediction["in_scope"] for prediction in (*inside, *outside)]
    return {
        "out_of_scope_auroc": float(roc_auc_score([1] * len(inside) + [0] * len(outside), scores)),
        "out_of_scope_recall": float(np.mean([bool(row.get("out_of_scope")) for row in outside])),
        "in_scope_recall": float(np.mean([not row.get("out_of_scope") for row in inside])),
    }
