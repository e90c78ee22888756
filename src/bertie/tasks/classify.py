"""One class for each text or pair."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError
from bertie.formats.columns import TextColumns
from bertie.formats.labels import label_key, one_spelling, sorted_names
from bertie.formats.records import Dataset, Record, required_text
from bertie.settings import FinetuneSettings
from bertie.tasks.base import Arrays, Encoded, Metrics, Prediction, softmax
from bertie.tasks.metrics import class_scores
from bertie.tasks.names import match_names, report_rare, spelt_as_in
from bertie.tasks.pooled import PooledTask, mean_logits, single_label_column


@dataclass(frozen=True, kw_only=True)
class Classify(PooledTask):
    name = "classify"
    problem_type = "single_label_classification"
    metric = "accuracy"
    loss = "softmax"
    answer_key = "label"

    @classmethod
    def label_reader(cls, columns: TextColumns) -> Callable[[list[Any]], str]:
        table, column = columns.table, single_label_column(columns)
        plain = (cell for cell in table.values(column) if not isinstance(cell, list | tuple | dict))
        spelling = one_spelling((required_text(cell, "label") for cell in plain), table.source)
        return lambda cells: spelling[required_text(cells[column], "label")]

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        names = [record.label for record in dataset.records]
        if len(set(names)) < 2:
            raise InputError(
                f"Every row of {dataset.source} has the label {names[0]!r}. A classifier needs "
                "two or more: add rows, or check --label."
            )
        report_rare(names, dataset.source)
        return cls(labels=sorted_names(names), paired=dataset.records[0].pair is not None)

    @classmethod
    def for_gold(cls, dataset: Dataset) -> Self:
        return cls(labels=sorted_names(record.label for record in dataset.records))

    def accept(self, records: Sequence[Record], source: str) -> None:
        super().accept(records, source)
        labelled = [record for record in records if record.label is not None]
        names = match_names((record.label for record in labelled), self.labels, source)
        for record in labelled:
            record.label = names[record.label]

    def strata(self, records: Sequence[Record]) -> list[str]:
        return [record.label for record in records]

    def target(self, label: str) -> Array:
        return np.array([self.labels.index(label)], dtype=np.int64)

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        probabilities = softmax(mean_logits(results))
        ranked = np.argsort(-probabilities, kind="stable")[: self.top_k]
        scores = {self.labels[index]: float(probabilities[index]) for index in ranked}
        label = self.labels[ranked[0]]
        return {"label": label, "score": scores[label], "scores": scores}

    def parse(self, answer: Any, record: Record) -> Any:
        return spelt_as_in(self.labels, required_text(answer, "label"))

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        from sklearn import metrics

        gold, guessed = [r.label for r in records], [p["label"] for p in predictions]
        counts = Counter(gold)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about files with few rows or one class
            matthews = float(metrics.matthews_corrcoef(gold, guessed))
        right = Counter(label for label, guess in zip(gold, guessed, strict=True) if label == guess)
        macro_f1, per_class = class_scores(right, Counter(guessed), counts)
        scores = {
            "accuracy": right.total() / len(gold),
            "macro_f1": macro_f1,
            "matthews": matthews,
            "majority_accuracy": max(counts.values()) / len(gold),
            "predicted_classes": len(set(guessed)),
        }
        if len(self.labels) == 2:
            named = [label for label in self.labels if label_key(label) in ("1", "true", "label_1")]
            positive = named[0] if named else min(reversed(self.labels), key=counts.__getitem__)
            for key in ("f1", "precision", "recall"):
                scores[key] = per_class.get(f"{key}/{positive}", 0.0)
        return scores | per_class

    def doubt(self, metrics: Metrics) -> str | None:
        if metrics["majority_accuracy"] == 1:
            return None
        if metrics["predicted_classes"] == 1:
            return "it predicts the same class for every row"
        if metrics["accuracy"] <= metrics["majority_accuracy"]:
            return (
                f"its accuracy is no better than the {metrics['majority_accuracy']:.3f} of "
                "always naming the commonest class"
            )
        return None
