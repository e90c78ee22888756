"""One number for each text or pair."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError, listed
from bertie.formats.tables.numbers import decimal_mark, parse_number
from bertie.formats.tables.records import Conventions, Dataset, Record
from bertie.formats.tables.table import BadRowError, Column, Roles, Table
from bertie.model.config import EncoderConfig
from bertie.outputs import Output
from bertie.settings import FinetuneSettings
from bertie.tasks.base import LOGITS, Mistake, TrainableTask
from bertie.tasks.columns import Answers, Arrays, Prediction
from bertie.tasks.pooled import LabelReader, PooledTask, mean_logits
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.retrieval import correlations

_STRATA = 5
# float32 has seven digits, so it cannot hold differences that are much smaller than the numbers.
_MOST_MEAN_TO_DEVIATION, _WIDEST_GAP, _LARGEST = 1e3, 1e4, 1e30


@dataclass(frozen=True, kw_only=True)
class Regress(PooledTask):
    name = "regress"
    problem_type = "regression"
    metric = "r2"
    loss = "squared"
    answer_key = "value"
    example_row = '{"text": "It is fine", "label": 3.5}'
    labels: tuple[str, ...] = ("value",)
    # Training sees standardised targets, so that prices learn as well as ratings do.
    target_mean: float = 0.0
    target_deviation: float = 1.0
    target_offset: float = 0.0  # taken off the targets, and added to the outputs in float64

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        if len(columns := roles["label"]) > 1:
            raise InputError(
                f"{table.source} has its labels in {listed(columns)}. Name one with --label."
            )
        mark = {"point": ".", "comma": ","}.get(known.get("decimal_mark", "")) or decimal_mark(
            table, columns[0]
        )
        return {**super().conventions(table, roles, known), "decimal_mark": mark}

    @classmethod
    def label_reader(
        cls, source: str, columns: list[Column], conventions: Conventions
    ) -> LabelReader:
        column, mark, values = columns[0].index, conventions["decimal_mark"], []
        for cell in columns[0].values:
            with suppress(BadRowError):  # reported when its row is read
                values.append(parse_number(cell, mark))
        middle, reach = _usual_range(np.array(values))

        def read(cells: list[Any]) -> float:
            value = parse_number(cells[column], mark)
            if abs(value) > _LARGEST or abs(value - middle) > reach:
                raise BadRowError(
                    f"the label {value:g} is too far from the others, which lie around {middle:g}, "
                    "to be learnt beside them"
                )
            return value

        return read

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        values = np.array([record.label for record in dataset.records])
        if not np.ptp(values):
            raise InputError(
                f"Every row of {dataset.source} has the value {values[0]:g}, so there is nothing "
                "to learn. Check --label."
            )
        is_far = abs(values.mean()) > _MOST_MEAN_TO_DEVIATION * values.std()
        offset = float(values.mean()) if is_far else 0.0
        task = cls(paired=dataset.records[0].pair is not None, target_offset=offset)
        if settings.recipe == "paper":
            return task
        return replace(
            task, target_mean=float(values.mean()) - offset, target_deviation=float(values.std())
        )

    @property
    def label_names(self) -> tuple[str, ...]:
        return ()

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        (output,) = super().outputs(config)
        return (replace(output, scale=self.target_deviation, shift=self.target_mean),)

    def continuing(self, earlier: TrainableTask | None, config: EncoderConfig) -> Self | None:
        is_alike = isinstance(earlier, Regress) and earlier.target_offset == self.target_offset
        return super().continuing(earlier, config) if is_alike else None

    def logits(self, results: Sequence[Arrays]) -> Array:
        return mean_logits(results) + self.target_offset

    def strata(self, records: Sequence[Record]) -> list[str]:
        ranks = np.argsort(np.argsort([record.label for record in records], kind="stable"))
        return [str(rank * _STRATA // len(records)) for rank in ranks]

    def target(self, label: float) -> Array:
        return np.array([[label - self.target_offset]], dtype=np.float32)

    def tallies(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Array:
        gold = np.array([record.label for record in records])
        errors = (gold - [prediction["value"] for prediction in predictions]) ** 2
        spread = (gold - gold.mean()) ** 2
        return np.column_stack([spread - errors, spread])[:, None]

    def answers(self, outputs: Arrays, empty: Sequence[bool]) -> Answers:
        return Answers({"value": outputs[LOGITS][:, 0].astype(np.float64) + self.target_offset})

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
        shown = f"{value:.{12 if self.target_offset else 4}g}"
        return Mistake(abs(gold - value), record.text, f"{gold:.12g}", shown, record.pair)

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        return "it is no closer than always giving the mean" if metrics["r2"] <= 0 else None


def _usual_range(values: Array) -> tuple[float, float]:
    """The median, and the distance from it past which only a few strays lie, beyond a huge gap."""
    if not len(values):
        return 0.0, np.inf
    middle = float(np.sort(values)[(len(values) - 1) // 2])
    distances = np.sort(np.abs(values - middle))
    distances = distances[distances > 0]
    for strays in range(1, min(len(distances) // 4, max(len(values) // 20, 1)) + 1)[::-1]:
        usual, stray = distances[-strays - 1], distances[-strays]
        if stray > max(_WIDEST_GAP * usual, 1):  # shares and probabilities have such gaps
            return middle, float(usual)
    return middle, np.inf
