"""A model's answers on rows that it did not learn from: calibrating by them, and comparing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bertie.batch import Array
from bertie.inference.predictor import Scored
from bertie.tasks.base import LOGITS, Encoded, Prediction, Results, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.pooled import PooledTask, mean_logits
from bertie.tasks.scoring.calibration import FEWEST_TO_CALIBRATE
from bertie.tasks.scoring.metrics import standard_errors
from bertie.tasks.scoring.scope import scope_threshold
from bertie.training.probes.linear import losses_and_slopes
from bertie.workflows.finetune.job import Job


@dataclass(frozen=True)
class HeldOut:
    """Held-out rows, with the temperature and the thresholds that suit them."""

    task: TrainableTask  # with its thresholds
    temperature: float
    items: Sequence[Encoded]
    results: Results  # after the temperature
    scored: Scored

    @classmethod
    def of(cls, job: Job, items: Sequence[Encoded], results: Results) -> Self:
        options = job.options
        calibrates = options.recipe == "default" if options.calibrate is None else options.calibrate
        temperature = job.task.temperature(items, results) if calibrates else 1.0
        results = with_temperature(results, temperature)
        task = job.task.with_thresholds(items, results)
        return cls(task, temperature, items, results, Scored.of(task, items, results))

    @property
    def score(self) -> float:
        return float(self.scored.metrics[self.task.metric])

    def score_on_first(self, rows: int) -> float:
        scores = self.task.score(self.scored.records[:rows], self.scored.predictions[:rows])
        return float(scores[self.task.metric])

    @cached_property
    def losses(self) -> Array:
        assert isinstance(self.task, PooledTask)
        logits = np.stack([mean_logits(result) for result in self.results])
        targets = self.task.target_matrix(self.scored.records)
        weights = [self.task.weight(record.label) for record in self.scored.records]
        return losses_and_slopes(logits, targets, self.task.loss)[0] * weights

    @cached_property
    def row_scores(self) -> Array:
        assert isinstance(self.task, PooledTask)
        return np.array(
            list(map(self.task.row_score, self.scored.records, self.scored.predictions))
        )

    def lead_over(self, rival: "HeldOut") -> "Lead":
        """Compares two models on this one's rows, which are the first of the rival's."""
        rows = len(self.items)
        return Lead(
            standard_errors(self.row_scores - rival.row_scores[:rows]),
            standard_errors(rival.losses[:rows] - self.losses),
        )


class Lead(NamedTuple):
    """How far one model is ahead of another, in standard errors of their difference."""

    in_score: float
    in_loss: float  # which tells two models apart on fewer rows

    @property
    def is_real(self) -> bool:
        # One row's difference is exactly one standard error, and tells nothing.
        return self.in_score > 1.001 or (self.in_score > 0 and self.in_loss > 2)

    @property
    def reversed(self) -> "Lead":
        return Lead(-self.in_score, -self.in_loss)


def with_temperature(results: Results, temperature: float) -> Results:
    if temperature == 1:
        return results
    return [[{**r, LOGITS: r[LOGITS] / temperature} for r in own] for own in results]


def with_scope(
    job: Job, held: HeldOut, outside: Sequence[Prediction], has_centroids: bool
) -> TrainableTask:
    """The task with its threshold for "none of these". `outside` is the user's examples of that."""
    options, inside = job.options, held.scored.predictions
    # The top probability alone does not tell foreign texts, so it gets a threshold only on request.
    is_usual = options.recipe == "default" and has_centroids
    wanted = is_usual or options.in_scope_share or outside
    if not (isinstance(held.task, Classify) and wanted):
        return held.task
    if len(inside) < FEWEST_TO_CALIBRATE and not outside:
        return held.task
    known, unknown = (np.array([row["in_scope"] for row in rows]) for rows in (inside, outside))
    threshold = scope_threshold(known, unknown, held.task.in_scope_share)
    return replace(held.task, out_of_scope_below=threshold)
