"""From a user's source to a task's records, saying what was inferred on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bertie.errors import InputError, counted, listed, suggestion
from bertie.formats.columns import as_list, choose_columns
from bertie.formats.labels import kind_of_labels
from bertie.formats.records import Dataset, Table
from bertie.formats.sources import Source, read_table
from bertie.notes import note
from bertie.settings import ReadSettings
from bertie.tasks import TASKS
from bertie.tasks.base import Task, TrainableTask


def task_named(name: str) -> type[TrainableTask]:
    if name not in TASKS:
        raise InputError(f"There is no task {name!r} to train or score. {suggestion(name, TASKS)}")
    return TASKS[name]


def read_labelled(source: Source, settings: ReadSettings) -> tuple[type[TrainableTask], Dataset]:
    """Reads a file for the task that the settings name, or else that the file shows."""
    kind = None if settings.task is None else task_named(settings.task)
    table = read_table(source, settings, labelled=True)
    kind = kind or next((task for task in TASKS.values() if task.recognises(table)), None)
    kind = kind or task_named(kind_of_labels(table, choose_columns(table, settings, True).label))
    return kind, _records(kind, table, settings, labelled=True)


def read_for(
    kind: type[Task],
    source: Source,
    settings: ReadSettings,
    remembered: Mapping[str, Any],
    labelled: bool,
) -> tuple[Table, Dataset]:
    """Reads a file for a model, through the columns that it was trained on where they are there."""
    names = [str(name) for columns in remembered.values() for name in as_list(columns)]
    table = read_table(source, replace(settings, task=kind.name), labelled, names)
    dataset = _records(kind, table, _with_columns(settings, remembered, table), labelled)
    return table, dataset


def _with_columns(
    settings: ReadSettings, remembered: Mapping[str, Any], table: Table
) -> ReadSettings:
    def present(columns: Sequence[Any]) -> bool:
        return all(table.find(str(name)) is not None for name in columns)

    # Numbers name the same columns only in a file that has all of them.
    every = [name for columns in remembered.values() for name in as_list(columns)]
    if not table.named and not present(every):
        return settings
    # A user who names the text has said all that there is to say of the input.
    roles = ["label"] if settings.text is not None else ["label", "text", "text_pair"]
    recalled = {
        role: remembered[role]
        for role in roles
        if role in remembered and getattr(settings, role) is None
        if present(as_list(remembered[role]))
    }
    return replace(settings, **recalled)


def _records(kind: type[Task], table: Table, settings: ReadSettings, labelled: bool) -> Dataset:
    dataset = kind.read(table, settings, labelled)
    dataset.settle_problems(settings.skip_bad_rows)
    roles = [
        f"{role.replace('_', ' ')} {listed(as_list(columns), 4)}"
        for role, columns in dataset.columns.items()
    ]
    if labelled or len(table.columns) > 1:
        rows = counted(len(dataset.records), "row")
        note(f"{dataset.source}: {', '.join([rows, f'task {kind.name}', *roles])}.")
    return dataset
