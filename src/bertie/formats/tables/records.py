"""A reading says what a table means. A record is one example that it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bertie.errors import SKIP_REMEDY, BadRowsError, Problem, counted
from bertie.formats.tables.columns import as_list
from bertie.formats.tables.features import feature_value
from bertie.formats.tables.markup import without_markup
from bertie.formats.tables.table import (
    BadRowError,
    Column,
    Table,
    cell_text,
    is_empty,
    required_text,
)
from bertie.notes import warn
from bertie.words import normalised

# The conventions of a training file that hold for a model's later files too.
_LASTING = ("missing_label", "empty_labels", "answers", "markup", "features")

NO_ROW = -1  # the line of a record that only stands for a class's name

Conventions = Mapping[str, Any]  # how labels are written, such as their decimal mark


@dataclass(frozen=True)
class Reading:
    """What a file means. A model remembers its training file's, and later files follow that."""

    task: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # of text, text_pair and label
    conventions: Conventions = field(default_factory=dict)
    places: Mapping[str, list[int]] = field(default_factory=dict)  # of every role's columns
    labels: Sequence[str] = ()  # a model's own, by which their column can be told
    why_unlabelled: str = ""  # where no column holds labels
    for_embedding: bool = False  # and then `task` only says what kind of labels its pairs have

    @property
    def remembered(self) -> dict[str, Any]:
        """What a model's config.json keeps of it."""
        conventions = {k: v for k, v in self.conventions.items() if k in _LASTING}
        return {"columns": dict(self.columns), "conventions": conventions}

    def without_features(self) -> "Reading":
        return replace(
            self, conventions={k: v for k, v in self.conventions.items() if k != "features"}
        )

    def names(self, *roles: str) -> list[str]:
        """The names of the columns in these roles, or in all."""
        return [
            str(name) for role in roles or self.columns for name in as_list(self.columns.get(role))
        ]

    def cell(self, cells: list[Any], role: str) -> Any:
        """A row's cell in this role. None where the file has no such column."""
        return cells[self.places[role][0]] if role in self.places else None


class Span(NamedTuple):
    """A labelled stretch of a text, in code points."""

    start: int
    end: int
    label: str

    @classmethod
    def of_entity(cls, entity: Mapping[str, Any]) -> "Span":
        return cls(entity["start"], entity["end"], entity["label"])

    def as_entity(self, text: str) -> dict[str, Any]:
        """The span of this text, as a prediction gives it."""
        words = text[self.start : self.end]
        return {"text": words, "label": self.label, "start": self.start, "end": self.end}


@dataclass(slots=True)
class Record:
    text: str
    pair: str | None = None  # the second text; for a question, its passage
    label: Any = None  # each task has its own kind
    line: int = 0
    id: str | None = None
    choices: tuple[str, ...] = ()
    words: list[tuple[int, int]] | None = None  # offsets, where the file gave the words
    document: str | None = None  # records that belong together share this
    file: str = ""  # where the rows come from several
    features: Mapping[str, float | str | None] | None = None  # its side columns, by name

    @property
    def place(self) -> str:
        """Where it is, for a message."""
        return f"line {self.line} of {self.file}" if self.file else f"line {self.line}"

    @property
    def characters(self) -> int:
        """Its rough size in characters. Even an empty record costs something."""
        size = 20 + len(self.text) + len(self.pair or "")
        return size + sum(map(len, self.choices)) if self.choices else size

    @property
    def content(self) -> tuple[str, ...]:
        """Equal for records that are duplicates, apart from case, spacing and typography."""
        return tuple(map(normalised, (self.own_text, self.pair or "", *self.choices)))

    @property
    def own_text(self) -> str:
        """What tells it from other rows: its text, or without one its side columns."""
        is_bare = self.features and not self.text.strip()
        return str(list((self.features or {}).values())) if is_bare else self.text

    @property
    def label_names(self) -> list[str]:
        """Its classes or its entities' types. Numbers and answers have no names."""
        if isinstance(self.label, str):
            return [self.label]
        labels = self.label if isinstance(self.label, list | tuple) else [self.label]
        names = (label.label if isinstance(label, Span) else label for label in labels)
        return [name for name in names if isinstance(name, str)]


@dataclass
class Dataset:
    """The records that a reading makes of a table."""

    table: Table
    reading: Reading = field(default_factory=Reading)
    records: list[Record] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    unlabelled: list[Record] = field(default_factory=list)
    empty_labels: list[int] = field(default_factory=list)  # the lines of those with an empty cell
    unchecked: list[Record] = field(default_factory=list)  # texts that had only a model's guess
    files: list["Dataset"] = field(default_factory=list)  # where it joins several
    replaced: list[Record] = field(default_factory=list)  # which a later one of those overruled

    @property
    def source(self) -> str:
        return self.table.source

    @property
    def plain_tags(self) -> bool:
        """Whether its tags label single words, and not entities."""
        return bool(self.reading.conventions.get("plain_tags"))

    @property
    def label_names(self) -> list[str]:
        return [name for record in self.records for name in record.label_names]

    @property
    def texts(self) -> list[Record]:
        """Those that show its language and lengths: its labelled rows, or else the others."""
        return [r for r in self.records if r.line != NO_ROW] or self.unlabelled or self.records

    @property
    def unused_columns(self) -> list[str]:
        used = {place for places in self.reading.places.values() for place in places}
        return [c.name for c in self.table.columns if c.index not in used and c.values]


def text_record(cells: list[Any], reading: Reading, is_whole: bool = False) -> Record:
    """A row's text and any second one. Where no answer has offsets, HTML gives its visible text."""
    read = without_markup if is_whole else str
    texts = [read(cell_text(cells[place])) for place in reading.places["text"]]
    record = Record(texts[0] if len(texts) == 1 else "\n".join(filter(str.strip, texts)))
    if "text_pair" in reading.places:
        record.pair = read(cell_text(reading.cell(cells, "text_pair")))
    if "feature" in reading.places:
        columns = zip(
            reading.places["feature"], reading.conventions["features"].items(), strict=True
        )
        record.features = {name: feature_value(cells[n], name, how) for n, (name, how) in columns}
    return record


def records_of(
    table: Table,
    reading: Reading,
    read_text: Callable[[list[Any]], Record],
    read_label: Callable[[list[Any], Record], Any] = lambda cells, record: None,
) -> Dataset:
    """Applies a task's two readers to each row, and notes every row that they refuse."""
    dataset = Dataset(table, reading, problems=list(table.problems))
    places = reading.places.get("label", [])
    skips_empty = places and reading.conventions.get("empty_labels") != "none-apply"
    for line, cells in table.rows:
        try:
            record = read_text(cells)
            record.line = line
            if line in table.unchecked:
                dataset.unchecked.append(record)
                continue
            if skips_empty and all(is_empty(cells[place]) for place in places):
                dataset.empty_labels.append(line)
            elif not reading.why_unlabelled:
                record.label = read_label(cells, record)
        except BadRowError as error:
            dataset.problems.append(Problem(line, str(error)))
        else:
            (dataset.unlabelled if record.label is None else dataset.records).append(record)
    return dataset


def texts_of(table: Table, reading: Reading, is_whole: bool) -> Dataset:
    """Records without labels. The usual table, with one column of texts, is read as a whole."""
    texts = table.columns[reading.places["text"][0]].cells
    is_usual = sum(map(len, reading.places.values())) == 1 and not table.unchecked
    if not (is_usual and set(map(type, texts)) == {str}):
        return records_of(table, reading, lambda cells: text_record(cells, reading, is_whole))
    if is_whole and "<" in "".join(texts):
        texts = list(map(without_markup, texts))
    records = [
        Record(text, None, None, row.line) for text, row in zip(texts, table.rows, strict=True)
    ]
    return Dataset(table, reading, problems=list(table.problems), unlabelled=records)


def records_in_columns(table: Table, texts: Column, labels: Column) -> list[Record]:
    """The records of a short list beside the data, in which no row may be bad."""
    dataset = records_of(
        table,
        Reading(),
        lambda cells: Record(required_text(cells[texts.index], repr(texts.name))),
        lambda cells, _: required_text(cells[labels.index], repr(labels.name)).strip(),
    )
    replace(table, problems=dataset.problems).require_whole()
    return dataset.records


def report_problems(source: str, problems: list[Problem], skip: bool) -> None:
    """Refuses bad rows, or skips them and says so."""
    if problems and not skip:
        raise BadRowsError(source, problems, SKIP_REMEDY)
    if problems:
        lines = ", ".join(str(problem.line) for problem in sorted(problems)[:10])
        more = " and more" if len(problems) > 10 else ""
        warn(f"{source}: skipped {counted(len(problems), 'bad row')} (line {lines}{more}).")
