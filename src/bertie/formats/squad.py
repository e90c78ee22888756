"""Questions with passages: their rows, and the original's prediction files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bertie.errors import InputError, counted, listed
from bertie.formats.tables.records import Dataset, Reading, Record, records_of
from bertie.formats.tables.table import (
    BadRowError,
    Table,
    as_structure,
    cell_text,
    is_empty,
    required_text,
)
from bertie.notes import note, warn


class Answer(NamedTuple):
    text: str
    start: int | None  # None where the passage does not hold the text


def read_questions(table: Table, reading: Reading) -> Dataset:
    """A record's text is its question, its pair the passage, and its label a list of `Answer`."""
    repaired = 0

    def read_text(cells: list[Any]) -> Record:
        question, context, name, title = (
            cell_text(reading.cell(cells, role), role)
            for role in ("text", "text_pair", "id", "title")
        )
        return Record(question, context, id=name or None, document=title or context)

    def read_label(cells: list[Any], record: Record) -> list[Answer]:
        nonlocal repaired
        required_text(record.text, "question")
        given = _given_answers(reading.cell(cells, "label"), reading.cell(cells, "answer_start"))
        if str(reading.cell(cells, "is_impossible")).lower() in ("true", "1"):
            return []
        answers = [_located(answer, record.pair or "") for answer in given]
        pairs = zip(given, answers, strict=True)
        repaired += sum(a != b and None not in (a.start, b.start) for a, b in pairs)
        return answers

    dataset = records_of(table, reading, read_text, read_label)
    if repaired:
        note(f"{table.source}: repaired the offsets of {counted(repaired, 'answer')}.")
    if lost := [r.id or f"line {r.line}" for r in dataset.records if is_lost(r)]:
        warn(f"{table.source}: the answer is not in the passage for {listed(lost, 5)}.")
    return dataset


def is_lost(record: Record) -> bool:
    """True for a question that has answers, none of which is in its passage."""
    return bool(record.label) and all(answer.start is None for answer in record.label)


def prediction_files(predictions: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The original's three files, by name. A question without an id goes by its number from 1."""
    by_id = {p.get("id", str(number)): p for number, p in enumerate(predictions, 1)}
    if len(by_id) < len(predictions):
        raise InputError("Some questions share an id. Make the ids distinct, or write a .jsonl.")

    def candidates(prediction: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [
            {"text": c["answer"] or "", "probability": c["score"]}
            | {key: c[key] for key in ("start_logit", "end_logit")}
            for c in prediction.get("answers", ())
        ]

    return {
        "predictions.json": {key: p["answer"] or "" for key, p in by_id.items()},
        "nbest_predictions.json": {key: candidates(p) for key, p in by_id.items()},
        "null_odds.json": {key: p["null_odds"] for key, p in by_id.items()},
    }


def _given_answers(cell: Any, start: Any) -> list[Answer]:
    parsed = as_structure(cell)
    # An answer may itself look like JSON, as "[1]" does.
    are_answers = isinstance(parsed, list) and all(isinstance(a, str | dict) for a in parsed)
    if are_answers or isinstance(parsed, dict):
        cell = parsed
    if isinstance(cell, dict):
        cell, start = cell.get("text", cell), cell.get("answer_start", cell.get("start"))
    texts = list(cell) if isinstance(cell, list | tuple) else [cell]
    starts = list(start) if isinstance(start, list | tuple) else [start]
    answers = []
    for index, text in enumerate(texts):
        place = starts[index] if index < len(starts) else None
        if isinstance(text, dict):
            text, place = text.get("text", text), text.get("answer_start", text.get("start"))
        try:
            offset = None if is_empty(place) else int(float(str(place)))
        except (ValueError, OverflowError):
            raise BadRowError(f"the answer's start, {place!r}, is not a number") from None
        if not is_empty(text):
            answers.append(Answer(cell_text(text, "answer"), offset))
    return answers


def _located(answer: Answer, context: str) -> Answer:
    """Without outer spaces, at the occurrence nearest to the stated start."""
    text = answer.text.strip()
    stated = max((answer.start or 0) + answer.text.index(text), 0)
    nearby = (context.find(text, stated), context.rfind(text, 0, stated + len(text)))
    found = [place for place in nearby if place >= 0]
    return Answer(text, min(found, key=lambda place: abs(place - stated), default=None))
