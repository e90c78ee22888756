"""From a user's source to a task's records, saying what was inferred on the way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bertie.datasets.checks import drop_total
from bertie.datasets.plausibility import check_plausible, embedding_sides
from bertie.errors import InputError, Problem, counted, listed, suggestion
from bertie.formats.predictions import is_of_predictions
from bertie.formats.sources import IN_MEMORY, Source, open_table, read_table
from bertie.formats.tables.columns import as_list, choose_columns, is_prose
from bertie.formats.tables.labels import class_columns, kind_of_labels
from bertie.formats.tables.records import Dataset, Record, Table
from bertie.notes import note, warn
from bertie.settings import ReadSettings
from bertie.tasks import TASKS
from bertie.tasks.base import Task, TrainableTask

_PART_ROWS = 2000


def task_named(name: str) -> type[TrainableTask]:
    if name not in TASKS:
        raise InputError(f"There is no task {name!r} to train or score. {suggestion(name, TASKS)}")
    return TASKS[name]


def read_labelled(
    source: Source, settings: ReadSettings, partly: bool = False
) -> tuple[type[TrainableTask], Dataset]:
    """Reads a file for the task that the settings name, or else that the file shows.

    If it need only be `partly` labelled, rows with an empty label are kept apart.
    """
    kind, dataset = read_with_problems(source, settings)
    accept(dataset, kind, settings, partly)
    return kind, dataset


def accept(dataset: Dataset, kind: type[Task] | None, settings: ReadSettings, partly: bool) -> None:
    """Refuses the bad rows or skips them, and says what the file has."""
    if not partly:
        dataset.require_labels()
    if dataset.unlabelled:
        dataset.report_problems(settings.skip_bad_rows)
    else:
        dataset.require_usable_rows(settings.skip_bad_rows)
    _describe(dataset, len(dataset.records), kind)
    if dataset.empty_labels:
        rows, line = counted(len(dataset.empty_labels), "more row"), dataset.empty_labels[0]
        note(
            f"{dataset.source}: {rows} with an empty label, from line {line}, taken as unlabelled."
        )


def read_texts(
    kind: type[Task], source: Source, settings: ReadSettings, remembered: Mapping[str, Any]
) -> list[Record]:
    """The texts of a file that goes with a labelled one, or of a list. Any labels are ignored."""
    if source is None:
        return []
    if isinstance(source, list | tuple) and all(isinstance(text, str) for text in source):
        source = [{"text": text} for text in source]
    reading = ReadSettings(encoding=settings.encoding, skip_bad_rows=settings.skip_bad_rows)
    rows = Unlabelled(kind, source, reading, remembered).checked_rows()
    return [record for record, _ in rows if record.text.strip()]


def read_with_problems(
    source: Source, settings: ReadSettings
) -> tuple[type[TrainableTask], Dataset]:
    """As `read_labelled`, with the bad rows only listed."""
    kind = None if settings.task is None else task_named(settings.task)
    table = source if isinstance(source, Table) else read_table(source, settings, labelled=True)
    if sides := embedding_sides(table, settings):
        raise InputError(
            f"{table.source} has the columns {table.names(sides)}: pairs for training an "
            "embedding model, with bertie finetune --task embed. They are not classes. If "
            "another column holds labels, name it with --label."
        )
    given = [table.index(column, "--label") for column in as_list(settings.label)]
    if settings.task == "classify" and len(given) > 1 and class_columns(table, given):
        kind = task_named("multitarget")
    kind = kind or next((task for task in TASKS.values() if task.recognises(table, settings)), None)
    kind = kind or task_named(kind_of_labels(table, choose_columns(table, settings, True).label))
    dataset = kind.read(table, settings, labelled=True)
    drop_total(dataset)
    check_plausible(kind.name, dataset, is_named=settings.task is not None)
    return kind, dataset


def read_for(
    kind: type[Task],
    source: Source,
    settings: ReadSettings,
    remembered: Mapping[str, Any],
    conventions: Mapping[str, Any] | None = None,
    partly: bool = False,
    split: str = "test,valid",
) -> Dataset:
    """Reads a labelled file for a model, by the columns and conventions of its training file."""
    recalled = {k: v for k, v in (conventions or {}).items() if getattr(settings, k, v) is None}
    settings = replace(settings, task=kind.name, **recalled)
    table = read_table(source, settings, True, remembered_names(remembered), split)
    dataset = kind.read(table, with_columns(settings, remembered, table), labelled=True)
    drop_total(dataset)
    if is_of_predictions(table) and not any(
        name.startswith("predicted_") for name in table.columns
    ):
        warn(f"{table.source} holds predictions, so check that its labels are not a model's own.")
    if not partly:
        dataset.require_labels()
    dataset.require_usable_rows(settings.skip_bad_rows)
    check_plausible(kind.name, dataset, is_named=True)
    _describe(dataset, len(dataset.records), kind)
    return dataset


def remembered_names(remembered: Mapping[str, Any]) -> list[str]:
    return [str(name) for columns in remembered.values() for name in as_list(columns)]


class Unlabelled:
    """A table to predict for, of any size. It is read a part at a time, as often as needed."""

    def __init__(
        self,
        kind: type[Task],
        source: Source,
        settings: ReadSettings,
        remembered: Mapping[str, Any],
    ) -> None:
        self._kind = kind
        for_task = replace(settings, task=kind.name)
        self.table = open_table(source, for_task, False, remembered_names(remembered))
        first = next(self.table.parts(_PART_ROWS))
        settings = with_columns(settings, remembered, first)
        self._first = kind.read(first, settings, labelled=False)
        # What the first part shows holds for all, or a later one might choose another column.
        chosen = {r: c for r, c in self._first.columns.items() if getattr(settings, r) is None}
        self._settings = replace(settings, **chosen)

    @property
    def sample(self) -> list[Record]:
        return self._first.records

    @property
    def text_columns(self) -> list[str]:
        columns = self._first.columns
        return [str(name) for role in ("text", "text_pair") for name in as_list(columns.get(role))]

    def rows(self, problems: list[Problem] | None = None) -> Iterator[tuple[Record, list[Any]]]:
        """Each good row's record and cells."""
        for part in self.table.parts(_PART_ROWS):
            dataset = self._kind.read(part, self._settings, labelled=False)
            if problems is not None:
                problems += dataset.problems
            cells = dict(part.rows)
            yield from ((record, cells[record.line]) for record in dataset.records)

    def checked_rows(self) -> Iterator[tuple[Record, list[Any]]]:
        """As `rows`, and at their end all bad ones are reported together."""
        whole, count = replace(self._first, problems=[]), 0
        for row in self.rows(whole.problems):
            count += 1
            yield row
        whole.report_problems(self._settings.skip_bad_rows)
        if not count:
            raise InputError(f"{whole.source} has no usable rows. Check that it is the right file.")
        if len(self.table.columns) > 1 and (count > 1 or whole.source != IN_MEMORY):
            _describe(whole, count, self._kind)


def with_columns(
    settings: ReadSettings, remembered: Mapping[str, Any], table: Table
) -> ReadSettings:
    def present(columns: Sequence[Any]) -> bool:
        return all(table.find(str(name)) is not None for name in columns)

    # Numbers name the same columns only in a file that has all of them.
    if not table.named and not present(remembered_names(remembered)):
        return settings
    texts = as_list(remembered.get("text")) if settings.text is None else []
    if not table.named and texts:
        prose = {name for index, name in enumerate(table.columns) if is_prose(table, index)}
        if prose and prose.isdisjoint(texts):
            return settings
    if 0 < len(absent := [name for name in texts if not present([name])]) < len(texts):
        raise InputError(
            f"The model was trained on the columns {listed(texts)}, and {table.source} lacks "
            f"{listed(absent)}. Add it, or name the columns to read with --text."
        )
    # A user who names the text has said all that there is to say of the input.
    roles = ["label"] if settings.text is not None else ["label", "text", "text_pair"]
    recalled = {
        role: remembered[role]
        for role in roles
        if role in remembered and getattr(settings, role) is None
        if present(as_list(remembered[role]))
    }
    return replace(settings, **recalled)


def _describe(dataset: Dataset, rows: int, kind: type[Task] | None) -> None:
    roles = [
        f"{role.replace('_', ' ')} {listed(as_list(columns), 4)}"
        for role, columns in dataset.columns.items()
    ]
    task = "no labels" if kind is None else f"task {kind.name}"
    note(f"{dataset.source}: {', '.join([counted(rows, 'row'), task, *roles])}.")
