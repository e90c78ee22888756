"""How often two models give the same answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Prediction = Mapping[str, Any]


def agreement(first: Sequence[Prediction], second: Sequence[Prediction]) -> float:
    """The share of equal answers. For vectors, the mean cosine; for numbers, 1 - the mean gap."""
    for key in {"embedding", "value", "is_next"} & first[0].keys():
        a, b = (np.array([row[key] for row in rows], np.float64) for rows in (first, second))
        if a.ndim == 1:
            return float(1 - np.abs(a - b).mean() / max(np.ptp(a), 1))
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return float(cosines.mean())
    return float(np.mean([_answer(a) == _answer(b) for a, b in zip(first, second, strict=True)]))


def _answer(prediction: Prediction) -> Any:
    entities = prediction.get("entities", ())
    return (
        [prediction.get(key) for key in ("label", "choice", "answer")],
        set(prediction.get("labels", ())),
        [(entity["start"], entity["end"], entity["label"]) for entity in entities],
        [candidates[0]["token"] for candidates in prediction.get("masks", ()) if candidates],
    )
