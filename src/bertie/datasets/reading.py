"""The one way from a user's source to records: parse, infer what the table means, apply that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from bertie.datasets.pair_roles import holds_matches, pair_roles
from bertie.datasets.plausibility import check_plausible, drop_total
from bertie.datasets.roles import MAIN_ROLES, all_roles, stated_roles, task_of_columns
from bertie.datasets.shapes import with_label_lists, with_word_lists
from bertie.errors import InputError, NoRowsError, Problem, counted, listed, suggestion
from bertie.formats.conll import CONLL
from bertie.formats.own_output import CHECKED, without_guesses, without_review_columns
from bertie.formats.sources import IN_MEMORY, Expected, Source, open_table
from bertie.formats.tables.columns import LABEL_NAMES, as_list
from bertie.formats.tables.features import spelling_of
from bertie.formats.tables.labels import holds_classes, kind_of_labels, shares_a_label
from bertie.formats.tables.records import Conventions, Dataset, Reading, Record, report_problems
from bertie.formats.tables.table import Column, Table
from bertie.formats.writing import is_sealed
from bertie.notes import note
from bertie.settings import ReadSettings
from bertie.tasks import TASKS
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.embed import Embed

FEATURED = ("classify", "multilabel", "multitarget", "regress")  # the tasks that read side columns
_PART_ROWS = 2000
_CONVENTIONS = ("missing_label", "empty_labels", "answers", "decimal_mark", "offsets")
UNKNOWN = Reading()


def read(
    source: Source,
    settings: ReadSettings,
    like: Reading = UNKNOWN,
    split: str = "train",
    labelled: bool = True,
) -> Dataset:
    """Any source that may have labels. `like` is the reading of a model's, or an earlier, file.

    Bad rows are only listed, and a file without labels has only unlabelled records. `accept` then
    refuses what a verb cannot use.
    """
    table = parse(source, settings, like, split)
    table = shaped(table, settings, like)
    if like.labels and not (like.task or settings.label or _may_hold(table, like.labels)):
        labelled = False  # whatever its other columns are, they are not these classes
    reading = infer(table, settings, like, labelled)
    dataset = _readers(reading).read(table, reading)
    dataset.unlabelled = [record for record in dataset.unlabelled if any(record.content)]
    dataset.unchecked = [record for record in dataset.unchecked if any(record.content)]
    drop_total(dataset)
    check_plausible(dataset, settings.task, is_vouched_for=bool(like.task or like.columns))
    return dataset


def _may_hold(table: Table, labels: Sequence[str]) -> bool:
    has_some = (
        shares_a_label(column.distinct, labels) for column in table.columns if not column.is_prose
    )
    return bool(table.annotations or table.find(*LABEL_NAMES[0])) or any(has_some)


def parse(source: Source, settings: ReadSettings, like: Reading, split: str) -> Table:
    task = like.task or settings.task
    has_pairs = task == Embed.name or "text_pair" in like.columns
    if has_pairs and isinstance(source, list | tuple):
        source = list(map(_as_pair, source))
    return open_table(source, settings, Expected(True, like.names(), split, _is_tagged(task)))


def shaped(table: Table, settings: ReadSettings, like: Reading) -> Table:
    """The table with a row for each example, and with no label that is only a model's guess."""
    settings = replace(settings, task=like.task or settings.task)
    table = with_label_lists(without_review_columns(table), settings)
    wanted = list(map(str, as_list(settings.label))) or like.names("label")
    table = without_guesses(table, wanted, _is_tagged(settings.task))
    # These columns have no place for a guess, so only the whole file can be told.
    if table.format == CONLL and is_sealed(Path(table.source), "predict"):
        lines = frozenset(row.line for row in table.rows)
        table = replace(table, written_by="predict", unchecked=lines)
    return with_word_lists(table, settings)


def infer(table: Table, settings: ReadSettings, like: Reading, labelled: bool = True) -> Reading:
    """What a table means: its task, the column of each role, and how its labels are written."""
    task = like.task or settings.task
    stated = stated_roles(table, settings, like, labelled)
    are_matches = labelled and not like.task and holds_matches(table, stated, task)
    if are_matches and task not in (None, Embed.name):
        raise InputError(
            f"{table.source} has pairs for training an embedding model, with bertie finetune "
            "--task=embed. They are not classes. If another column holds labels, name it with "
            "--label."
        )
    if for_embedding := labelled and (are_matches or task == Embed.name):
        task, roles = pair_roles(table, stated)
    else:
        task = task or table.task or task_of_columns(table, stated)
        roles = all_roles(table, stated, task, labelled, like.labels)
    labels = roles.get("label", [])
    if task == "classify" and len(labels) > 1 and any(map(holds_classes, labels)):
        task = "multitarget"
    task = task or (kind_of_labels(table.source, labels) if labels else None)

    names = {role: [column.name for column in roles[role]] for role in MAIN_ROLES if role in roles}
    reading = Reading(
        task=task,
        columns={role: each[0] if role == "text_pair" else each for role, each in names.items()},
        places={role: [column.index for column in each] for role, each in roles.items() if each},
        conventions=_feature_conventions(table, roles.get("feature", []), settings, like),
        for_embedding=for_embedding,
    )
    if not (task and (labels or (for_embedding and task == Embed.name))):
        what = {"tag": "tags or entities", "qa": "'answers'"}.get(task or "", "label")
        return replace(reading, why_unlabelled=table.lacks(what, "--label"))
    given = {name: how for name in _CONVENTIONS if (how := getattr(settings, name)) is not None}
    found = _readers(reading).conventions(table, roles, like.remembered["conventions"] | given)
    found = {name: how for name, how in found.items() if how is not None}
    return replace(reading, conventions={**found, **reading.conventions})


def _feature_conventions(
    table: Table, columns: Sequence[Column], settings: ReadSettings, like: Reading
) -> Conventions:
    """How each side column is spelt, under the name that the model knows it by."""
    known = like.conventions.get("features") or dict.fromkeys(column.name for column in columns)
    mark = {"point": ".", "comma": ",", None: None}[settings.decimal_mark]
    named = zip(known, columns, strict=True)
    spellings = {name: spelling_of(table, column, known[name], mark) for name, column in named}
    return {"features": spellings} if spellings else {}


def _readers(reading: Reading) -> type[Task]:
    return Embed if reading.task in (None, Embed.name) else task_named(reading.task)


def task_named(name: str | None) -> type[TrainableTask]:
    if name not in TASKS:
        hint = suggestion(str(name), TASKS)
        raise InputError(f"There is no task {name!r} to train or score. {hint}")
    return TASKS[name]


def accept(dataset: Dataset, settings: ReadSettings, partly: bool = False) -> Dataset:
    """Refuses bad rows or skips them, and says what the file has.

    Unless it need only be `partly` labelled, a row without a label is a bad row.
    """
    table, reading = dataset.table, dataset.reading
    if not partly:
        require_labels(dataset)
        dataset.problems += [Problem(line, "the label is empty") for line in dataset.empty_labels]
        dataset.unlabelled, dataset.empty_labels = [], []
    require_rows(dataset)
    report_problems(dataset.source, dataset.problems, settings.skip_bad_rows)
    is_raw = bool(reading.why_unlabelled)
    _describe(table, reading, len(dataset.unlabelled if is_raw else dataset.records), is_raw)
    if dataset.empty_labels:
        rows, line = counted(len(dataset.empty_labels), "more row"), dataset.empty_labels[0]
        note(f"{table.source}: {rows} with an empty label, from line {line}, taken as unlabelled.")
    return dataset


def require_labels(dataset: Dataset) -> None:
    if dataset.unchecked and not (dataset.records or dataset.problems):
        remedy = f", or confirm them with 'yes' in a column called {CHECKED!r}"
        raise InputError(
            f"No row has a label from a person in {dataset.source}. Label or correct "
            f"some{remedy if dataset.table.annotations else ''}."
        )
    if dataset.reading.why_unlabelled:
        raise InputError(dataset.reading.why_unlabelled)


def require_rows(dataset: Dataset) -> None:
    """A file whose rows are all bad is in a format that we do not know."""
    if not (dataset.records or dataset.unlabelled or dataset.unchecked):
        first, example = dataset.table.objects()[0][1], _readers(dataset.reading).example_row
        advice = (
            f"Its first row is {first!r:.300}\nFor {dataset.reading.task}, a row is like {example}"
        )
        raise NoRowsError(dataset.source, dataset.table.format, dataset.problems, advice)


def read_for_model(
    task: TrainableTask, source: Source, settings: ReadSettings, like: Reading, split: str
) -> list[Record]:
    """Rows that are of use with labels or without. Another job's labels count as none."""
    dataset = read(source, settings, like, split)
    names = set(dataset.label_names)
    if names and not (settings.label or shares_a_label(names, task.label_names)):
        note(f"{dataset.source} has none of the model's labels, so only its texts are read.")
        dataset.records = [replace(record, label=None) for record in dataset.records]
    accept(dataset, settings, partly=True)
    records = [*dataset.records, *dataset.unlabelled, *dataset.unchecked]
    task.check_records(records, dataset.source)
    return records


def read_texts(
    kind: type[Task], source: Source, settings: ReadSettings, like: Reading
) -> list[Record]:
    """The texts of a file that goes with a labelled one, or of a list. Any labels are ignored."""
    if source is None:
        return []
    plain = ReadSettings(encoding=settings.encoding, skip_bad_rows=settings.skip_bad_rows)
    rows = Unlabelled(kind, source, plain, like.without_features()).checked_rows()
    return [record for record, _ in rows if record.text.strip()]


class Part(NamedTuple):
    """Some rows of a table to predict for."""

    records: list[Record]
    cells: list[list[Any]]


class Unlabelled:
    """A table to predict for, of any size. It is read a part at a time, as often as needed."""

    def __init__(
        self, kind: type[Task], source: Source, settings: ReadSettings, like: Reading
    ) -> None:
        self._kind, self._skips = kind, settings.skip_bad_rows
        tagged = None if kind.name in ("tag", "features") else False
        self.table = open_table(source, settings, Expected(names=like.names(), tagged=tagged))
        first = next(self.table.parts(_PART_ROWS))
        if kind.name not in FEATURED:  # as where a classifier's encoder only embeds
            like, settings = like.without_features(), replace(settings, feature=None)
        # What the first part shows holds for all, or a later one might choose another column.
        self._reading = infer(first, settings, replace(like, task=kind.name), labelled=False)
        self.sample = kind.read(first, self._reading).unlabelled
        self.text_columns = self._reading.names("text", "text_pair")

    def parts(self, problems: list[Problem] | None = None) -> Iterator[Part]:
        """The good rows."""
        for part in self.table.parts(_PART_ROWS):
            dataset = self._kind.read(part, self._reading)
            if problems is not None:
                problems += dataset.problems
            cells = dict(part.rows)
            yield Part(dataset.unlabelled, [cells[record.line] for record in dataset.unlabelled])

    def checked_parts(self) -> Iterator[Part]:
        """As `parts`, and at their end all bad rows are reported together."""
        problems, count = list[Problem](), 0
        for part in self.parts(problems):
            count += len(part.records)
            yield part
        if not count:
            raise NoRowsError(self.table.source, self.table.format, problems)
        report_problems(self.table.source, problems, self._skips)
        if len(self.table.header) > 1 and (count > 1 or self.table.source != IN_MEMORY):
            _describe(self.table, self._reading, count)

    def checked_rows(self) -> Iterator[tuple[Record, list[Any]]]:
        return chain.from_iterable(zip(*part, strict=True) for part in self.checked_parts())


def _is_tagged(task: str | None) -> bool | None:
    return None if task is None else task == "tag"


def _as_pair(row: Any) -> Any:
    if not isinstance(row, list | tuple):
        return row
    third = "negative" if isinstance(row[-1], str) else "score"
    return dict(zip(("text", "text_pair", third), row, strict=False))


def _describe(table: Table, reading: Reading, rows: int, is_raw: bool = False) -> None:
    if reading.for_embedding:  # whose pairs are counted later
        return
    task = "no labels" if is_raw else f"task {reading.task}"
    roles = [
        f"{role.replace('_', ' ')} {listed(reading.names(role), 4)}" for role in reading.columns
    ]
    if features := reading.conventions.get("features"):
        roles.append(f"features {listed(features, 6)}")
    note(f"{table.source}: {', '.join([counted(rows, 'row'), task, *roles])}.")
    if table.written_by == "predict":
        note(
            f"{table.source} holds predictions. A person has labelled or corrected "
            f"{counted(len(table.rows) - len(table.unchecked), 'row')}, and the other "
            f"{len(table.unchecked):,} have only a guess. To confirm one, put 'yes' in a column "
            f"called {CHECKED!r}."
        )
    elif table.unchecked:
        note(f"{table.source}: {counted(len(table.unchecked), 'task')} with no annotation.")
