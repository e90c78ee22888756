"""How often two models give the same answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Prediction = Mapping[str, Any]


def agreement(first: Sequence[Prediction], second: Sequence[Prediction], key: str) -> float:
    """The share of equal answers. For vectors, the mean cosine; for numbers, 1 - the mean gap."""
    if isinstance(first[0][key], float | np.ndarray):
        a, b = (np.array([row[key] for row in rows], np.float64) for rows in (first, second))
        if a.ndim == 1:
            return float(1 - np.abs(a - b).mean() / max(np.ptp(a), 1))
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return float(cosines.mean())
    pairs = zip(first, second, strict=True)
    return float(np.mean([_answer(a, key) == _answer(b, key) for a, b in pairs]))


def _answer(prediction: Prediction, key: str) -> Any:
    """The answer without its scores, and without an order that they decide."""
    answer = prediction[key]
    if key == "entities":
        return [(entity["start"], entity["end"], entity["label"]) for entity in answer]
    if key == "targets":
        return {column: own["label"] for column, own in answer.items()}
    if key == "masks":
        return [candidates[0]["token"] for candidates in answer if candidates]
    return set(answer) if key == "labels" else answer
