"""A model's answers on rows that it did not learn from, and calibrating the model by them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Record
from bertie.inference.predictor import Scored, decode_all
from bertie.inference.runners import Outputs
from bertie.inference.trained import TrainedModel
from bertie.outputs import Output
from bertie.runtimes.base import Runner
from bertie.tasks.base import LOGITS, SCOPE, Encoded, Results, TrainableTask
from bertie.tasks.pooled import mean_logits
from bertie.tasks.scoring.scope import scope_scores
from bertie.training.choice import Standing
from bertie.training.probes.linear import Rows, centroids

Supervised = TrainedModel[TrainableTask]


@dataclass(frozen=True, kw_only=True, eq=False)
class HeldOut(Standing):
    """Held-out rows, with the temperature and the thresholds that suit them."""

    temperature: float | Array
    items: Sequence[Encoded]
    results: Results  # after the temperature
    scored: Scored  # by the task with its thresholds
    has_thresholds: bool  # that these rows have set

    @classmethod
    def of(
        cls, task: TrainableTask, items: Sequence[Encoded], results: Results, calibrates: bool
    ) -> Self:
        temperature = task.temperature(items, results) if calibrates else 1.0
        if np.any(temperature != 1):
            results = [[{**r, LOGITS: r[LOGITS] / temperature} for r in row] for row in results]
        task = task.with_calibration(items, results) if calibrates else task
        scored = Scored.of(task.with_thresholds(items, results), items, results)
        row_scores = np.array(list(map(task.row_score, scored.records, scored.predictions)))
        row_losses = task.row_losses(scored.records, results)
        return cls(
            score=float(scored.metrics[task.metric]),
            row_scores=row_scores,
            row_losses=-row_scores if row_losses is None else row_losses,
            temperature=temperature,
            items=items,
            results=results,
            scored=scored,
            has_thresholds=scored.task != task,
        )

    @property
    def loss(self) -> float:
        assert self.row_losses is not None
        return float(self.row_losses.mean())

    def score_on_first(self, rows: int) -> float:
        return self.scored.score_on(range(rows))


def calibrated(
    model: Supervised, held: HeldOut, flags_scope: bool, foreign: Sequence[Record] = ()
) -> tuple[Supervised, dict[str, Any]]:
    """The model with its temperature and thresholds, and what a summary says of them.

    `foreign` are the user's examples of texts that are out of scope.
    """
    task, tensors = held.scored.task.with_centroids(model.has_head(SCOPE)), dict(model.tensors)
    temperature = np.asarray(held.temperature)
    is_tuned = held.has_thresholds or bool(np.any(temperature != 1))
    summary: dict[str, Any] = {"valid": held.scored.metrics | {"optimistic": is_tuned}}
    if np.any(temperature != 1):
        summary["temperature"] = temperature.tolist()
        # In the head's own weights, so that any program that loads them agrees.
        for name in ("heads.logits.projection.weight", "heads.logits.projection.bias"):
            tensors[name] = np.ascontiguousarray(
                (tensors[name].T / temperature.astype(np.float32)).T
            )
    model = replace(model, task=task, tensors=tensors)
    items = task.encode(foreign, model.tokenizer)
    results = model.run(items) if foreign else []
    if flags_scope or foreign:
        task = task.with_scope(held.scored.predictions, list(decode_all(task, items, results)))
    if foreign:
        inside = list(decode_all(task, held.items, held.results))
        summary["valid"] |= scope_scores(inside, list(decode_all(task, items, results)))
    return replace(model, task=task), summary


def with_centroids(
    model: Supervised,
    items: Sequence[Encoded],
    runner_of: Callable[[Supervised, Outputs], Runner] = TrainedModel.runner,
) -> Supervised:
    """The model with each label's mean vector over these rows, if its task has a use for them."""
    task = model.task
    if not (model.mean_pooling and task.keeps_centroids):
        return model
    results = model.run(items, runner_of(model, (Output(name=LOGITS, mixer="pooler"),)))
    vectors = np.stack([mean_logits(result) for result in results])
    targets = np.array([[item.record.label == name for name in task.labels] for item in items])
    head = centroids(
        Rows(vectors, targets.astype(np.float32), np.ones(len(items))), task.least_spread
    )
    return replace(model.with_heads({SCOPE: head}), task=task.with_centroids(True))
