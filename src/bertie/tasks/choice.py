"""Multiple choice: a sequence for each choice, a score from each `[CLS]`, a softmax over them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Example
from bertie.errors import InputError, listed
from bertie.formats.tables.columns import as_list, choose_columns
from bertie.formats.tables.labels import label_key
from bertie.formats.tables.records import (
    BadRowError,
    Dataset,
    Record,
    Table,
    as_structure,
    cell_text,
    column_key,
    required_text,
)
from bertie.model.config import EncoderConfig
from bertie.model.tokenizer import Tokenizer
from bertie.notes import note
from bertie.outputs import Output
from bertie.settings import FinetuneSettings, ReadSettings
from bertie.tasks.base import (
    LOGITS,
    Arrays,
    Encoded,
    Mistake,
    PaperSettings,
    Prediction,
    TrainableTask,
)
from bertie.tasks.scoring.calibration import softmax
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.sequences.windows import fit_to_length, tokenise_pairs

_CHOICE_COLUMN = re.compile(r"(?:ending|choice|option|answer|sol)(\d{1,3}|[a-z])")
_LIST_NAMES = ("choices", "options", "endings")
# A first text, and a second that each choice continues.
_TEXT_NAMES = (("sent1", "sent2"), ("context", "question"), ("premise", "question"))


@dataclass(frozen=True, kw_only=True)
class Choice(TrainableTask):
    name = "choice"
    architecture = "BertForMultipleChoice"
    metric = "accuracy"
    answer_key = "choice"
    paper = PaperSettings(batch_size=16)
    reads_pairs = True
    long_text_options = ("cut", "head-tail")
    labels: tuple[str, ...] = ("score",)

    @classmethod
    def recognises(cls, table: Table, settings: ReadSettings) -> bool:
        return bool(_choice_columns(table))

    @classmethod
    def read(cls, table: Table, settings: ReadSettings, labelled: bool) -> Dataset:
        choice_columns = _choice_columns(table)
        if not choice_columns:
            raise InputError(
                f"{table.source} has no choices among the columns {listed(table.columns)}. Add a "
                "list called 'choices', or columns such as 'choice0' and 'choice1'."
            )
        for first, second in _TEXT_NAMES:
            if not settings.text and None not in (table.find(first), table.find(second)):
                settings = replace(settings, text=first, text_pair=settings.text_pair or second)
        answer = table.find("label", "answer", "answer_key", "correct")
        if not as_list(settings.label) and answer is not None:
            settings = replace(settings, label=answer + 1)
        columns = choose_columns(table, settings, labelled)

        def read_row(cells: list[Any]) -> Record:
            record = columns.record(cells, allow_empty=True)
            record.choices = _choices([cells[index] for index in choice_columns])
            if labelled:
                record.label = _index(cells[columns.label[0]], record.choices, style)
            return record

        style = ""
        if labelled:
            style = settings.answers or _answer_style(table, columns.label[0], choice_columns)
        dataset = table.records(read_row, **columns.by_setting())
        # Letters and words say nothing of how a later file would count.
        if labelled and any(label_key(str(c)).isdecimal() for c in table.values(columns.label[0])):
            dataset.conventions["answers"] = style
        return dataset

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        return cls()

    @classmethod
    def from_config(cls, labels: tuple[str, ...], stored: Any) -> Self:
        return super().from_config(cls.labels, stored)

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if any(len(record.choices) < 2 for record in records):
            raise InputError(
                "This model picks among choices. Give two or more with --choice, or in Python a "
                "dict with 'text' and 'choices'."
            )

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return self.through_head(
            Output(name=LOGITS, size=1, mixer="pooler", dropout=True, loss="group")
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

    def teaching_outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        raise InputError(
            "A model for multiple choice cannot be distilled. Fine-tune a smaller one."
        )

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        guessing = metrics["accuracy"] <= metrics["chance_accuracy"]
        return "it does no better than guessing" if guessing else None


def _choice_columns(table: Table) -> list[int]:
    """One column of lists, or a column for each choice, in the order of their names."""
    if (column := table.find(*_LIST_NAMES)) is not None:
        return [column]
    matches = enumerate(_CHOICE_COLUMN.fullmatch(column_key(name)) for name in table.columns)
    ordered = sorted((found[1].zfill(3), index) for index, found in matches if found)
    return [index for _, index in ordered] if len(ordered) > 1 else []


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


def _answer_style(table: Table, label: int, choice_columns: list[int]) -> str:
    """How the file names the right choice: by its `text`, or by a number `from-0` or `from-1`."""
    rows = []
    for _, cells in table.rows:
        with suppress(BadRowError):  # reported when its row is read
            choices = _choices([cells[index] for index in choice_columns])
            rows.append((str(cells[label]).strip(), [choice.strip() for choice in choices]))
    numbers = {label_key(answer) for answer, _ in rows if answer}
    if all(answer in choices for answer, choices in rows):
        if all(number.isdecimal() for number in numbers):
            note(f"{table.source}: each answer is read as a choice's text. If not, use --answers.")
        return "text"
    if "0" in numbers or not all(number.isdecimal() for number in numbers):
        return "from-0"
    names_start_at_1 = column_key(table.columns[choice_columns[0]]).endswith("1")
    if names_start_at_1 or any(label_key(answer) == str(len(choices)) for answer, choices in rows):
        note(f"{table.source}: its answers count from 1. Predictions count from 0.")
        return "from-1"
    if column_key(table.columns[choice_columns[0]]).endswith("0") or not numbers:
        return "from-0"
    raise InputError(
        f"{table.source}: no answer is 0 or the last choice's number, so they could count from "
        "either. Add --answers from-0 or --answers from-1."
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
        f"the label {answer!r} names none of the {len(choices)} choices, with --answers {style}"
    )
