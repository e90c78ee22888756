"""Predicted entities against the true ones. To be right, both place and type must be."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Span
from bertie.tasks.scoring.calibration import calibration_error
from bertie.tasks.scoring.metrics import Metrics, micro_scores

Gold = Sequence[Sequence[Span]]  # each text's entities
NO_ENTITY = "(no entity)"


def entity_scores(gold: Gold, predictions: Sequence[Mapping[str, Any]]) -> Metrics:
    true, guessed = _placed(gold), _placed(_spans_of(predictions))
    counts = (Counter(span.label for _, span in spans) for spans in (true & guessed, guessed, true))
    scores = {"entities": len(true)} | micro_scores(*counts)
    if guessed and all("score" in e for prediction in predictions for e in prediction["entities"]):
        claimed, right = entity_outcomes(gold, predictions)
        scores["calibration_error"] = calibration_error(claimed, right)
        if "review" in predictions[0]:
            sure = np.array([not e["review"] for p in predictions for e in p["entities"]])
            scores |= {"entities_found": len(sure), "coverage": float(sure.mean())}
            scores |= {"covered_precision": float(right[sure].mean())} if sure.any() else {}
    return scores


def entity_outcomes(gold: Gold, predictions: Iterable[Mapping[str, Any]]) -> tuple[Array, Array]:
    """Each predicted entity's score, and whether it is right."""
    scores, right = [], []
    for spans, prediction in zip(map(set, gold), predictions, strict=True):
        scores += [entity["score"] for entity in prediction["entities"]]
        right += [Span.of_entity(entity) in spans for entity in prediction["entities"]]
    return np.array(scores, np.float64), np.array(right, bool)


def types_by_place(
    gold: Gold, predictions: Sequence[Mapping[str, Any]]
) -> tuple[list[str], list[str]]:
    """The true and the predicted type, at each place where either has an entity."""
    true, guessed = (
        {(row, span.start, span.end): span.label for row, span in _placed(side)}
        for side in (gold, _spans_of(predictions))
    )
    places = sorted(true.keys() | guessed.keys())
    return [true.get(p, NO_ENTITY) for p in places], [guessed.get(p, NO_ENTITY) for p in places]


def _spans_of(predictions: Sequence[Mapping[str, Any]]) -> Gold:
    return [list(map(Span.of_entity, prediction["entities"])) for prediction in predictions]


def _placed(texts: Gold) -> set[tuple[int, Span]]:
    return {(row, span) for row, spans in enumerate(texts) for span in spans}
