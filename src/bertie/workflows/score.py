"""Scoring a predictions file against a gold file, without a model."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.reading import read_labelled
from bertie.errors import BadRowsError, InputError, Problem, counted, listed
from bertie.formats.conll import CONLL
from bertie.formats.decoding import InputFile
from bertie.formats.predictions import with_targets
from bertie.formats.sources import Source, open_table, read_table
from bertie.formats.tables.records import BadRowError, Dataset, Table, as_structure
from bertie.formats.tables.tagged import holds_tagged_text, read_tagged, word_column
from bertie.formats.tools.label_studio import read_label_studio
from bertie.inference.predictor import score_all
from bertie.notes import quiet, warn
from bertie.settings import ReadSettings
from bertie.tasks import TASKS
from bertie.tasks.base import Prediction, TrainableTask
from bertie.tasks.scoring.metrics import Metrics


def score(gold: Source, predictions: Source = None, **settings: Any) -> Metrics:
    """Scores bertie's own output, SQuAD's id-to-answer JSON, or CoNLL with the guess last.

    One CoNLL file alone is read with its gold tag second to last. `settings` describe `gold`.
    """
    options = ReadSettings.of(settings)
    is_one_file = _is_path(gold) and _is_path(predictions) and Path(gold) == Path(predictions)
    if predictions is None or is_one_file:
        options, predictions = _gold_second_to_last(gold, options), gold

    if _is_path(predictions) and not Path(predictions).is_dir():
        predictions = InputFile(Path(predictions))

    if (by_id := _answers_by_id(predictions)) is not None:
        kind, dataset = read_labelled(gold, replace(options, task="qa"))
        return score_all(kind(), dataset.records, _align_by_id(by_id, dataset))

    table = next(open_table(predictions, ReadSettings(), labelled=True).parts())
    if table.format == CONLL and table.find("tags") != len(table.columns) - 2:
        # Whichever column holds the gold tags, the predicted ones come last.
        names = [str(n) if name == "tags" else name for n, name in enumerate(table.columns, 1)]
        table = replace(table, columns=[*names[:-2], "tags", names[-1]])
    table.require_whole()
    table = with_targets(table)
    if table.columns == ["data", "predictions"]:
        with quiet(logging.ERROR):  # here they are meant to be predictions
            table = read_label_studio(table, ReadSettings(task="tag"))
    has_words = word_column(table, ReadSettings()) is not None
    has_spans = table.columns[-1] == "label" and holds_tagged_text(table, ReadSettings())  # doccano
    is_tagged = (has_words or has_spans) and table.find("entities") is None
    name, column = ("tag", None) if is_tagged else _answer_column(table, options.task)
    if name == "multitarget" and column is not None and not options.label:
        options = replace(options, label=list(as_structure(table.rows[0].cells[column])))
    kind, dataset = read_labelled(gold, replace(options, task=name))
    if len(table.rows) != len(dataset.records):
        raise InputError(
            f"{table.source} has {counted(len(table.rows), 'prediction')}, and {dataset.source} "
            f"{counted(len(dataset.records), 'example')}. Score predictions of the whole gold file."
        )
    task = kind.for_gold(dataset)
    guesses = _tagged(table, dataset) if column is None else _parsed(table, column, task, dataset)
    return score_all(task, dataset.records, guesses)


def _is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def _gold_second_to_last(source: Source, options: ReadSettings) -> ReadSettings:
    columns = read_table(source, options, labelled=True).columns
    if "tags" not in columns[-3:] or columns[-1] != "document" or len(columns) < 4:
        raise InputError(
            "Give a gold file and a predictions file, or one CoNLL file whose last two columns "
            "are the gold tag and the predicted tag."
        )
    return replace(options, label=options.label or len(columns) - 2)


def _answers_by_id(source: Source) -> dict[str, Any] | None:
    if isinstance(source, InputFile) and source.kind == "text":
        try:
            source = json.loads(source.text())
        except (ValueError, RecursionError):
            return None
    if not isinstance(source, dict) or any(kind.answer_key in source for kind in TASKS.values()):
        return None
    return source if all(isinstance(answer, str | None) for answer in source.values()) else None


def _align_by_id(answers: dict[str, Any], dataset: Dataset) -> list[Prediction]:
    ids = [record.id or str(number) for number, record in enumerate(dataset.records, 1)]
    missing = [key for key in ids if key not in answers]
    if len(missing) == len(ids):
        raise InputError(f"No prediction has an id of {dataset.source}. Check the two files.")
    if missing:
        warn(
            f"{counted(len(missing), 'question')} without a prediction, "
            f"counted as wrong: {listed(missing, 3)}."
        )
    return [{"answer": answers[key]} if key in answers else {} for key in ids]


def _answer_column(table: Table, wanted: str | None) -> tuple[str, int]:
    """The task and its column. Predictions follow the input's own columns, so the last one wins."""
    for index in reversed(range(len(table.columns))):
        key = table.columns[index].rpartition("predicted_")[2]
        for name, kind in TASKS.items():
            if key == kind.answer_key and wanted in (None, name):
                return name, index
    keys = listed(kind.answer_key for name, kind in TASKS.items() if wanted in (None, name))
    raise InputError(f"{table.source} holds no predictions. It needs one of the fields {keys}.")


def _parsed(table: Table, column: int, task: TrainableTask, dataset: Dataset) -> list[Prediction]:
    identity = table.find("id")
    rows, ids = table.rows, [record.id for record in dataset.records]
    if identity is not None and None not in ids and len(set(ids)) == len(ids):
        by_id = {str(row.cells[identity]): row for row in rows}
        if by_id.keys() != set(ids):
            raise InputError(f"{table.source} and {dataset.source} have different ids. Check them.")
        rows = [by_id[str(key)] for key in ids]
    predictions, problems = [], []
    for (line, cells), record in zip(rows, dataset.records, strict=True):
        try:
            predictions.append({task.answer_key: task.parse(cells[column], record)})
        except BadRowError as error:
            problems.append(Problem(line, str(error)))
    if problems:
        raise BadRowsError(table.source, problems, "Correct them, or predict again.")
    return predictions


def _tagged(table: Table, dataset: Dataset) -> list[Prediction]:
    guessed = read_tagged(table, ReadSettings(), labelled=True)
    guessed.require_usable_rows(skip=False)
    predictions = []
    for guess, record in zip(guessed.records, dataset.records, strict=True):
        if "".join(guess.text.split()) != "".join(record.text.split()):
            raise InputError(
                f"{table.source}, line {guess.line}: the words are not those of {dataset.source}, "
                f"line {record.line}. Score predictions of the same sentences."
            )
        # A file of words has lost the text's own spacing.
        theirs, ours = (
            [n for n, c in enumerate(r.text) if not c.isspace()] for r in (guess, record)
        )
        place = dict(zip(theirs, ours, strict=True)) if guess.text != record.text else {}
        spans = (
            s._replace(start=place.get(s.start, s.start), end=place.get(s.end - 1, s.end - 1) + 1)
            for s in guess.label
        )
        predictions.append({"entities": [span._asdict() for span in spans]})
    return predictions
