"""Multiple choice: a sequence for each choice, a score from each `[CLS]`, a softmax over them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Example
from bertie.errors import InputError
from bertie.formats.tables.labels import label_key
from bertie.formats.tables.records import (
    Conventions,
    Dataset,
    Reading,
    Record,
    records_of,
    text_record,
)
from bertie.formats.tables.table import (
    BadRowError,
    Column,
    Roles,
    Table,
    as_structure,
    cell_text,
    required_text,
)
from bertie.model.config import EncoderConfig
from bertie.model.tokenizer import Tokenizer
from bertie.notes import note
from bertie.outputs import Output
from bertie.settings import FinetuneSettings
from bertie.tasks.base import LOGITS, Mistake, TrainableTask, require_segments, through_head
from bertie.tasks.columns import Arrays, Encoded, Prediction
from bertie.tasks.scoring.calibration import softmax
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.sequences.windows import fit_to_length, tokenise_pairs


@dataclass(frozen=True, kw_only=True)
class Choice(TrainableTask):
    name = "choice"
    architecture = "BertForMultipleChoice"
    metric = "accuracy"
    answer_key = "choice"
    example_row = '{"text": "She opens", "choices": ["a door", "a cloud"], "label": 0}'
    long_text_options = ("cut", "head-tail")
    labels: tuple[str, ...] = ("score",)

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        # Letters and words say nothing of how a later file would count.
        if not any(label_key(name).isdecimal() for name in roles["label"][0].distinct):
            return {}
        return {
            "answers": known.get("answers")
            or _answer_style(table, roles["label"][0], roles["choices"])
        }

    @classmethod
    def read(cls, table: Table, reading: Reading) -> Dataset:
        style = reading.conventions.get("answers", "text")

        def read_text(cells: list[Any]) -> Record:
            record = text_record(cells, reading)
            record.choices = _choices([cells[place] for place in reading.places["choices"]])
            return record

        def read_label(cells: list[Any], record: Record) -> int:
            return _index(reading.cell(cells, "label"), record.choices, style)

        return records_of(table, reading, read_text, read_label)

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        return cls()

    @classmethod
    def from_config(cls, labels: tuple[str, ...], stored: Any) -> Self:
        return super().from_config(cls.labels, stored)

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        require_segments(config, tokenizer)

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if any(len(record.choices) < 2 for record in records):
            raise InputError(
                "This model picks among choices. Give two or more with --choice, or in Python a "
                "dict with 'text' and 'choices'."
            )

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return through_head(
            self, Output(name=LOGITS, size=1, mixer="pooler", dropout=True, loss="group")
        )

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        pairs = [
            Record(record.text, f"{record.pair or ''} {choice}".lstrip())
            for record in records
            for choice in record.choices
        ]
        fitted = (fit_to_length(pair, self, tokenizer) for pair in tokenise_pairs(pairs, tokenizer))
        items = []
        for record in records:
            options = [next(fitted) for _ in record.choices]
            sequences = [tokenizer.sequence(*parts[0], {LOGITS: FIRST_ROW}) for parts, _ in options]
            truncated = any(was_cut for _, was_cut in options)
            items.append(Encoded(record, sequences, truncated, empty=not record.text.strip()))
        return items

    def examples(self, item: Encoded) -> list[Example]:
        target = np.array([[item.record.label]], dtype=np.int64)
        return [Example(item.sequences, {LOGITS: target}, {LOGITS: UNIT_WEIGHT})]

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        scores = softmax(np.array([result[LOGITS][0, 0] for result in results]))
        return {"choice": int(scores.argmax()), "scores": scores.tolist()}

    def parse(self, answer: Any, record: Record) -> Any:
        return _index(answer, record.choices, "from-0")

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        right = sum(r.label == p["choice"] for r, p in zip(records, predictions, strict=True))
        chance = sum(1 / len(record.choices) for record in records)
        return {"accuracy": right / len(records), "chance_accuracy": chance / len(records)}

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        if (chosen := prediction["choice"]) == record.label:
            return None
        expected, found = record.choices[record.label], record.choices[chosen]
        return Mistake(prediction["scores"][chosen], record.text, expected, found, record.pair)

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        guessing = metrics["accuracy"] <= metrics["chance_accuracy"]
        return "it does no better than guessing" if guessing else None


def _choices(cells: list[Any]) -> tuple[str, ...]:
    values = as_structure(cells[0]) if len(cells) == 1 else cells
    if not isinstance(values, list | tuple):
        raise BadRowError("the choices should be a list")
    choices = [cell_text(value, "choice") for value in values]
    while choices and not choices[-1].strip():
        choices.pop()
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise BadRowError("needs two or more choices, with no empty one between them")
    return tuple(choices)


def _answer_style(table: Table, label: Column, choice_columns: list[Column]) -> str:
    """How the file names the right choice: by its `text`, or by a number `from-0` or `from-1`."""
    rows = []
    for _, cells in table.rows:
        with suppress(BadRowError):  # reported when its row is read
            choices = _choices([cells[column.index] for column in choice_columns])
            answer = cell_text(cells[label.index]).strip()
            rows += [(answer, [choice.strip() for choice in choices])] if answer else []
    numbers = {label_key(answer) for answer, _ in rows}
    if all(answer in choices for answer, choices in rows):
        if all(number.isdecimal() for number in numbers):
            note(f"{table.source}: each answer is read as a choice's text. If not, use --answers.")
        return "text"
    first_name = choice_columns[0].key
    if "0" in numbers:
        return "from-0"
    if first_name.endswith("1") or any(label_key(answer) == str(len(own)) for answer, own in rows):
        note(f"{table.source}: its answers count from 1. Predictions count from 0.")
        return "from-1"
    if first_name.endswith("0"):
        return "from-0"
    raise InputError(
        f"{table.source}: no answer is 0 or the last choice's number, so they could count from "
        "either. Add --answers=from-0 or --answers=from-1."
    )


def _index(cell: Any, choices: Sequence[str], style: str) -> int:
    """The answer as a number, as the choice's own text, or as a letter."""
    answer = required_text(cell, "label").strip()
    key, texts = label_key(answer), [choice.strip() for choice in choices]
    first = 1 if style == "from-1" else 0
    if style != "text" and key.isdecimal() and 0 <= int(key) - first < len(choices):
        return int(key) - first
    if answer in texts:
        return texts.index(answer)
    if len(key) == 1 and 0 <= ord(key) - ord("a") < len(choices):
        return ord(key) - ord("a")
    raise BadRowError(
        f"the label {answer!r} names none of the {len(choices)} choices, with --answers={style}"
    )
