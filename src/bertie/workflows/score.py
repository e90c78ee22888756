"""Scoring a predictions file against a gold file, without a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.reading import UNKNOWN, accept, infer, read, task_named
from bertie.datasets.roles import task_of_columns
from bertie.errors import BadRowsError, InputError, Problem, counted, listed
from bertie.formats.conll import CONLL
from bertie.formats.decoding import InputFile
from bertie.formats.json_rows import is_json_lines, parse_json
from bertie.formats.own_output import answers_in, holds_predictions
from bertie.formats.sources import Expected, Source, as_path, holds_json, open_table
from bertie.formats.splits import EVERY_ROW, Splits, has_splits
from bertie.formats.tables.records import Dataset, report_problems
from bertie.formats.tables.table import BadRowError, Table, as_structure
from bertie.formats.tables.tagged import read_tagged
from bertie.formats.tools.label_studio import is_label_studio_task
from bertie.inference.scored import Scored
from bertie.notes import warn
from bertie.settings import ReadSettings
from bertie.tasks import TASKS
from bertie.tasks.base import TrainableTask
from bertie.tasks.columns import Prediction
from bertie.tasks.scoring.metrics import Metrics

_SPLITS = "test,valid"


def score(gold: Source, predictions: Source = None, **settings: Any) -> Metrics:
    """Scores bertie's own output, SQuAD's id-to-answer JSON, or CoNLL with the guess last.

    One CoNLL file alone is read with its gold tag second to last. `settings` describe `gold`.
    """
    options = ReadSettings.of(settings)
    path = as_path(predictions)
    if predictions is None or (path and path == as_path(gold)):
        gold = predictions = open_table(gold, options, Expected(True))
        options = _gold_second_to_last(gold, options)
    elif path and not path.is_dir():
        predictions = _opened(path)

    if (by_id := _answers_by_id(predictions)) is not None:
        dataset = accept(read(gold, replace(options, task="qa"), split=_SPLITS), options)
        return Scored(TASKS["qa"](), dataset.records, _align_by_id(by_id, dataset)).with_intervals()

    table = _predictions(predictions, options.split)
    is_tagged = task_of_columns(table, {}) == "tag" and not table.find("entities")
    is_tagged &= table.header[-1] == "label" or not holds_predictions(table)  # as for doccano
    name, column = ("tag", None) if is_tagged else _answer_column(table, options.task)
    if name == "multitarget" and column is not None and not options.label:
        options = replace(options, label=list(as_structure(table.rows[0].cells[column])))
    dataset = accept(read(gold, replace(options, task=name), split=_SPLITS), options)
    if dataset.table.unchecked and len(table.rows) == len(dataset.table.rows):
        rows = zip(table.rows, dataset.table.rows, strict=True)
        table = replace(
            table, rows=[r for r, own in rows if own.line not in dataset.table.unchecked]
        )
    if len(table.rows) != len(dataset.records):
        raise InputError(
            f"{table.source} has {counted(len(table.rows), 'prediction')}, and {dataset.source} "
            f"{counted(len(dataset.records), 'example')}. Score predictions of the whole gold file."
        )
    task = task_named(dataset.reading.task).for_gold(dataset)
    guesses = _tagged(table, dataset) if column is None else _parsed(table, column, task, dataset)
    return Scored(task, dataset.records, guesses).with_intervals()


def _predictions(source: Source, split: str | None) -> Table:
    """The table, with the answers under the name that our own JSON gives them."""
    table = open_table(source, ReadSettings(), Expected(True, split=EVERY_ROW)).loaded()
    if has_splits(table):
        table = Splits(table.source, split, _SPLITS).of_column(table, ReadSettings())
    table.require_whole()
    if table.format == CONLL:  # whichever column holds the gold tags, the predicted ones come last
        names = [str(n) if name == "tags" else name for n, name in enumerate(table.header, 1)]
        return replace(table, header=[*names[:-2], "tags", names[-1]])
    if (
        holds_predictions(table)
        and not table.find("targets")
        and len(answers := answers_in(table)[0]) > 1
    ):
        rows = range(len(table.rows))
        return table.with_cells(
            "targets", ({a.name: {"label": a.given[n]} for a in answers} for n in rows)
        )
    return table


def _gold_second_to_last(table: Table, options: ReadSettings) -> ReadSettings:
    columns = table.header
    if "tags" not in columns[-3:] or columns[-1] != "document" or len(columns) < 4:
        raise InputError(
            "Give a gold file and a predictions file, or one CoNLL file whose last two columns "
            "are the gold tag and the predicted tag."
        )
    return replace(options, label=options.label or len(columns) - 2)


def _opened(path: Path) -> Source:
    """SQuAD's answers by id, or any other file. Ours for Label Studio is read as its export."""
    file = InputFile(path)
    if (
        file.kind != "text"
        or not holds_json(file.head, file.suffix)
        or is_json_lines(file.head, file.suffix)
    ):
        return file
    content = parse_json(file)
    if isinstance(content, list) and all(is_label_studio_task(task) for task in content):
        return [{"annotations": task.get("predictions"), **task} for task in content]
    return content if _answers_by_id(content) is not None else file


def _answers_by_id(source: Source) -> dict[str, Any] | None:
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
    for index in reversed(range(len(table.header))):
        key = table.header[index].rpartition("predicted_")[2]
        for name, kind in TASKS.items():
            if key == kind.answer_key and wanted in (None, name):
                return name, index
    keys = listed(kind.answer_key for name, kind in TASKS.items() if wanted in (None, name))
    raise InputError(f"{table.source} holds no predictions. It needs one of the fields {keys}.")


def _parsed(table: Table, column: int, task: TrainableTask, dataset: Dataset) -> list[Prediction]:
    identity = table.find("id")
    rows, ids = table.rows, [record.id for record in dataset.records]
    if identity is not None and None not in ids and len(set(ids)) == len(ids):
        by_id = {str(row.cells[identity.index]): row for row in rows}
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
    guessed = read_tagged(
        table, infer(table, ReadSettings(task="tag", empty_labels="none-apply"), UNKNOWN)
    )
    report_problems(table.source, guessed.problems, skip=False)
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
