"""One number for each text or pair."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError
from bertie.folders.config import EncoderConfig
from bertie.outputs import Output
from bertie.scoring.metrics import Metrics
from bertie.scoring.retrieval import correlations
from bertie.settings import FinetuneSettings
from bertie.tables.columns import TextColumns
from bertie.tables.numbers import decimal_mark, parse_number
from bertie.tables.records import Dataset, Record
from bertie.tasks.base import Arrays, Encoded, Mistake, Prediction
from bertie.tasks.pooled import PooledTask, mean_logits, single_label_column

_STRATA = 5


@dataclass(frozen=True, kw_only=True)
class Regress(PooledTask):
    name = "regress"
    problem_type = "regression"
    metric = "r2"
    loss = "squared"
    answer_key = "value"
    labels: tuple[str, ...] = ("value",)
    # Training sees standardised targets, so that prices learn as well as ratings do.
    target_mean: float = 0.0
    target_deviation: float = 1.0

    @classmethod
    def label_reader(cls, columns: TextColumns) -> Callable[[list[Any]], float]:
        column = single_label_column(columns)
        mark = decimal_mark(columns.table, column)
        return lambda cells: parse_number(cells[column], mark)

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        values = np.array([record.label for record in dataset.records])
        if not np.ptp(values):
            raise InputError(
                f"Every row of {dataset.source} has the value {values[0]:g}, so there is nothing "
                "to learn. Check --label."
            )
        task = cls(paired=dataset.records[0].pair is not None)
        if settings.recipe == "paper":
            return task
        return replace(task, target_mean=float(values.mean()), target_deviation=float(values.std()))

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        (output,) = super().outputs(config)
        return (replace(output, scale=self.target_deviation, shift=self.target_mean),)

    def strata(self, records: Sequence[Record]) -> list[str]:
        ranks = np.argsort(np.argsort([record.label for record in records], kind="stable"))
        return [str(rank * _STRATA // len(records)) for rank in ranks]

    def target(self, label: float) -> Array:
        return np.array([[label]], dtype=np.float32)

    def row_score(self, record: Record, prediction: Prediction) -> float:
        return float(-((record.label - prediction["value"]) ** 2))

    def answer(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        return {"value": float(mean_logits(results)[0])}

    def parse(self, answer: Any, record: Record) -> Any:
        return parse_number(answer)

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        gold = np.array([record.label for record in records])
        guessed = np.array([prediction["value"] for prediction in predictions], dtype=np.float64)
        squared_error = float(np.mean((gold - guessed) ** 2))
        return correlations(gold, guessed) | {
            "rmse": squared_error**0.5,
            "mae": float(np.mean(np.abs(gold - guessed))),
            "r2": 1 - squared_error / float(gold.var()) if np.ptp(gold) else 0.0,
        }

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        gold, value = record.label, prediction["value"]
        return Mistake(abs(gold - value), record.text, f"{gold:g}", f"{value:.4g}", record.pair)

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        return "it is no closer than always giving the mean" if metrics["r2"] <= 0 else None
