"""A model's answers to labelled rows: their metrics, and how sure those are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bertie.batch import Array
from bertie.datasets.copies import copy_groups
from bertie.formats.tables.records import Record
from bertie.notes import note
from bertie.tasks.base import TrainableTask
from bertie.tasks.columns import Answers, Prediction
from bertie.tasks.qa import QuestionAnswering
from bertie.tasks.regress import Regress
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.tallies import (
    Difference,
    by_group,
    difference,
    interval,
    score_of,
    shares,
)


def for_scoring(task: TrainableTask, records: Sequence[Record]) -> TrainableTask:
    """The task under the rules that these labelled records imply."""
    are_answered = all(record.label for record in records)
    if isinstance(task, QuestionAnswering) and task.always_answer is None and are_answered:
        note("Every question has an answer, so the model must give one, as in SQuAD 1.1.")
        return replace(task, always_answer=True)
    return task


def score_all(
    task: TrainableTask, records: Sequence[Record], predictions: Iterable[Prediction]
) -> Metrics:
    predictions = predictions if isinstance(predictions, Sequence) else list(predictions)
    truncated = sum(Answers.of(predictions).column("truncated", False))
    scores = {"examples": len(records)} | task.score(records, predictions)
    return scores | ({"truncated": truncated} if truncated else {})


@dataclass(frozen=True, eq=False)
class Scored:
    """Labelled records, and a model's predictions for them."""

    task: TrainableTask
    records: Sequence[Record]
    predictions: Sequence[Prediction]

    @cached_property
    def metrics(self) -> Metrics:
        return score_all(self.task, self.records, self.predictions)

    @cached_property
    def tallies(self) -> Array:
        return self.task.tallies(self.records, self.predictions)

    @cached_property
    def groups(self) -> Array:
        """Of near copies, each of which tells no more than one row."""
        return copy_groups(self.records)

    @property
    def score(self) -> float:
        return score_of(self.tallies)

    @property
    def has_share(self) -> bool:
        """Whether its metric lies between 0 and 1."""
        return not isinstance(self.task, Regress)

    @property
    def independent_rows(self) -> int:
        return len(np.unique(self.groups))

    def take(self, rows: Iterable[int]) -> "Scored":
        rows = list(rows)
        records = [self.records[n] for n in rows]
        return Scored(self.task, records, Answers.of(self.predictions).take(rows))

    def interval(self, of: Array, widening: float = 1.0) -> tuple[float, float]:
        """Of the metric that these tallies of its rows give."""
        return interval(by_group(of, self.groups), self.has_share, widening)

    def with_intervals(self) -> Metrics:
        """The metrics, with the 95% intervals of the task's own and of any accuracy."""
        metrics, measured = dict(self.metrics), {self.task.metric: self.tallies}
        if "majority_accuracy" in metrics and self.task.metric != "accuracy":
            rows = zip(self.records, Answers.of(self.predictions).column("label"), strict=True)
            measured["accuracy"] = shares([record.label == label for record, label in rows])
        for name, of in measured.items():
            metrics[f"{name}_low"], metrics[f"{name}_high"] = self.interval(of)
        return metrics

    def ahead_of(self, rival: "Scored") -> Difference:
        """The one comparison of two models. It is on the rows that both have, which come first."""
        fewer = min(self, rival, key=lambda scored: len(scored.records))
        ours, theirs = (each.tallies[: len(fewer.records)] for each in (self, rival))
        return difference(ours, theirs, fewer.groups)
