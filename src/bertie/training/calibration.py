"""A model's answers on rows that it did not learn from, and calibrating the model by them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Record
from bertie.inference.predictor import decode_all
from bertie.inference.runners import Outputs
from bertie.inference.scored import Scored
from bertie.inference.trained import TrainedModel
from bertie.outputs import Output
from bertie.runtimes.base import Runner
from bertie.tasks.base import LOGITS, SCOPE, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Chunk, Encoded, Results, Stacked
from bertie.tasks.pooled import PooledTask, all_mean_logits
from bertie.tasks.scoring.scope import scope_scores
from bertie.tasks.scoring.tallies import score_of, shortfalls
from bertie.tasks.side import scaled_side
from bertie.tasks.tag import Tag
from bertie.training.probes.linear import Rows, centroids

Supervised = TrainedModel[TrainableTask]


@dataclass(frozen=True, eq=False)
class HeldOut(Scored):
    """Held-out rows, answered under the temperature and the thresholds that suit them."""

    items: Sequence[Encoded]
    results: Results  # after the temperature
    row_losses: Array
    temperature: float | Array
    has_thresholds: bool  # that these rows have set

    @classmethod
    def of(
        cls, task: TrainableTask, items: Sequence[Encoded], results: Results, calibrates: bool
    ) -> Self:
        items, results = Chunk.of(items), Stacked.of(results) if task.reads_whole_texts else results
        temperature = task.temperature(items, results) if calibrates else 1.0
        if np.any(temperature != 1) and isinstance(results, Stacked) and task.reads_whole_texts:
            cooled = results.arrays[LOGITS] / temperature
            results = replace(results, arrays={**results.arrays, LOGITS: cooled})
        elif np.any(temperature != 1):
            results = [[{**r, LOGITS: r[LOGITS] / temperature} for r in row] for row in results]
        if calibrates and isinstance(task, Tag) and task.is_probe:
            task = task.with_calibration(items, results)
        tuned, records = task.with_thresholds(items, results), items.records
        predictions = decode_all(tuned, items, results)
        if isinstance(task, PooledTask):
            losses = task.row_losses(records, results)
        else:
            losses = shortfalls(task.tallies(records, predictions))
        return cls(tuned, records, predictions, items, results, losses, temperature, tuned != task)

    @property
    def loss(self) -> float:
        return float(self.row_losses.mean())

    def score_on_first(self, rows: int) -> float:
        return score_of(self.tallies[:rows])


def calibrated(
    model: Supervised, held: HeldOut, flags_scope: bool, foreign: Sequence[Record] = ()
) -> tuple[Supervised, dict[str, Any]]:
    """The model with its temperature and thresholds, and what a summary says of them.

    `foreign` are the user's examples of texts that are out of scope.
    """
    task, tensors = held.task, dict(model.tensors)
    temperature = np.asarray(held.temperature)
    is_tuned = held.has_thresholds or bool(np.any(temperature != 1))
    summary: dict[str, Any] = {"valid": held.with_intervals() | {"optimistic": is_tuned}}
    if np.any(temperature != 1):
        summary["temperature"] = temperature.tolist()
        # In the head's own weights, so that any program that loads them agrees.
        for name in ("heads.logits.projection.weight", "heads.logits.projection.bias"):
            tensors[name] = np.ascontiguousarray(
                (tensors[name].T / temperature.astype(np.float32)).T
            )
    if isinstance(task, PooledTask) and (side := getattr(model.task, "side", None)):
        task = replace(task, side=scaled_side(side, 1 / temperature))
    if not isinstance(task, Classify):
        return replace(model, task=task, tensors=tensors), summary
    task = replace(task, centroids=model.has_head(SCOPE))
    model = replace(model, task=task, tensors=tensors)
    items = task.encode(foreign, model.tokenizer)
    results = model.run(items) if foreign else []
    if flags_scope or foreign:
        task = task.with_scope(held.predictions, decode_all(task, items, results))
    if foreign:
        inside = decode_all(task, held.items, held.results)
        summary["valid"] |= scope_scores(inside, decode_all(task, items, results))
    return replace(model, task=task), summary


def with_centroids(
    model: Supervised,
    items: Sequence[Encoded],
    runner_of: Callable[[Supervised, Outputs], Runner] = TrainedModel.runner,
) -> Supervised:
    """The model with each label's mean vector over these rows, if its task has a use for them."""
    task = model.task
    if not (model.config.probe_pooler and isinstance(task, Classify)):
        return model
    encoder = replace(model, task=replace(task, side=None))
    results = encoder.run(items, runner_of(model, (Output(name=LOGITS, mixer="pooler"),)))
    targets = task.target_matrix([item.record for item in items])
    rows = Rows(all_mean_logits(results), targets, np.ones(len(items)), len(task.labels))
    head = centroids(rows, task.least_spread)
    return replace(model.with_heads({SCOPE: head}), task=replace(task, centroids=True))
