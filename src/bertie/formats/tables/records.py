"""A table is what a file holds. A record is one example that a task has read out of it."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bertie.errors import (
    SKIP_REMEDY,
    BadRowsError,
    InputError,
    NoRowsError,
    NoUsableRowsError,
    Problem,
    counted,
    listed,
    suggestion,
)
from bertie.notes import warn
from bertie.settings import Column

_PART_CHARACTERS = 2**22
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMPY_LIST = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})+\]")


class Row(NamedTuple):
    line: int
    cells: list[Any]


class BadRowError(InputError):
    """Raised while reading one row. `Table.records` gathers these into one report."""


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

    @property
    def place(self) -> str:
        """Where it is, for a message."""
        return f"line {self.line} of {self.file}" if self.file else f"line {self.line}"

    @property
    def characters(self) -> int:
        """Its rough size in characters. Even an empty record costs something."""
        return 20 + len(self.text) + len(self.pair or "") + sum(map(len, self.choices))

    @property
    def content(self) -> tuple[str, ...]:
        """Equal for records that are duplicates, apart from case and spacing."""
        texts = (self.text, self.pair or "", *self.choices)
        return tuple(" ".join(text.casefold().split()) for text in texts)


@dataclass
class Dataset:
    source: str
    records: list[Record]
    problems: list[Problem] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)  # by the setting that names each
    plain_tags: bool = False  # tags that label single words, not entities
    unlabelled: list[Record] = field(default_factory=list)
    empty_labels: list[int] = field(default_factory=list)  # the lines of those with an empty cell
    format: str = ""
    # Settings that this file has shown, and by which the model's later files are read.
    conventions: dict[str, Any] = field(default_factory=dict)
    files: list["Dataset"] = field(default_factory=list)  # where it joins several
    relabelled: int = 0  # rows that a later one of those has overruled

    def require_labels(self) -> None:
        """Makes bad rows of those with an empty label, for a use that has no place for them."""
        self.problems += [Problem(line, "the label is empty") for line in self.empty_labels]
        self.unlabelled, self.empty_labels = [], []

    def require_usable_rows(self, skip: bool) -> None:
        self.report_problems(skip)
        if not self.records:
            raise InputError(f"{self.source} has no usable rows. Check that it is the right file.")

    def report_problems(self, skip: bool) -> None:
        """Refuses bad rows, or skips them and says so."""
        if self.problems and not skip:
            raise BadRowsError(self.source, self.problems, SKIP_REMEDY)
        if self.problems:
            lines = ", ".join(str(problem.line) for problem in sorted(self.problems)[:10])
            more = " and more" if len(self.problems) > 10 else ""
            skipped = counted(len(self.problems), "bad row")
            warn(f"{self.source}: skipped {skipped} (line {lines}{more}).")


@dataclass
class Table:
    source: str
    columns: list[str]  # "1", "2" and so on where the file names none
    rows: list[Row]
    problems: list[Problem] = field(default_factory=list)
    named: bool = True
    delimiter: str | None = None
    format: str = "a table"  # as `check` names it
    aliases: Mapping[str, str] = field(default_factory=dict)  # the usual names of JSON's paths
    is_from_review: bool = False  # and so an empty label means that nobody has given one

    @property
    def keys(self) -> list[str]:
        """What each column is known by, whatever its case and spacing."""
        return [column_key(self.aliases.get(column, column)) for column in self.columns]

    def find(self, *names: str) -> int | None:
        """The first of `names` that is a column, whatever its case and spacing."""
        known = {column_key(column): n for n, column in reversed(list(enumerate(self.columns)))}
        known |= {key: n for n, key in reversed(list(enumerate(self.keys)))}
        return next((known[key] for key in map(column_key, names) if key in known), None)

    def index(self, column: Column, flag: str) -> int:
        """The column that a user named or numbered."""
        name = str(column)
        if isinstance(column, str):
            if self.columns.count(name) > 1:
                raise InputError(f"{self.source} has two columns {name!r}. Give {flag} a number.")
            found = self.columns.index(name) if name in self.columns else self.find(name)
            if found is not None:
                return found
            # A path into JSON may begin with that of the rows themselves.
            if ends := [path for path in self.columns if name.endswith(f".{path}")]:
                return self.columns.index(max(ends, key=len))
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        hint = suggestion(name, self.columns)
        raise InputError(f"{self.source} has no column {name!r} for {flag}. {hint}")

    def reopened(self) -> "OpenTable":
        rows: list[Row | Problem] = [*self.problems, *self.rows]
        return OpenTable(
            self.source,
            self.columns,
            lambda: rows,
            self.named,
            self.delimiter,
            format=self.format,
            aliases=self.aliases,
        )

    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row's line, and its cells by their columns' names."""
        return ((line, dict(zip(self.columns, cells, strict=True))) for line, cells in self.rows)

    def rebuilt(self, format: str, rows: Sequence[tuple[int, Mapping[str, Any]]]) -> "Table":
        """The same source with other rows, such as a tool's records turned into ours."""
        columns = list(dict.fromkeys(name for _, row in rows for name in row))
        if not rows:
            self.require_whole()
            raise NoRowsError(f"{self.source} is read as {format}, and has no usable rows.")
        cells = [Row(line, [row.get(name) for name in columns]) for line, row in rows]
        return replace(self, columns=columns, rows=cells, named=True, format=format)

    def reject(self, line: int, fault: str, content: str = "") -> None:
        """Notes a line that cannot be a row."""
        self.problems.append(Problem(line, fault, content))

    def require_whole(self) -> None:
        """Refuses bad rows, in a table from which none may be skipped."""
        if self.problems:
            raise BadRowsError(self.source, self.problems, "Correct them.")

    def values(self, index: int) -> list[Any]:
        """The column's cells that are not empty."""
        return [row.cells[index] for row in self.rows if not is_empty(row.cells[index])]

    def names(self, indices: Iterable[int]) -> str:
        return listed(self.columns[index] for index in indices)

    def records(self, read: Callable[[list[Any]], Record], **columns: Any) -> Dataset:
        """Applies `read` to each row's cells, and notes every row that it refuses."""
        used = {role: names for role, names in columns.items() if names}
        dataset = Dataset(self.source, [], list(self.problems), used, format=self.format)
        for line, cells in self.rows:
            try:
                record = read(cells)
            except BadRowError as error:
                dataset.problems.append(Problem(line, str(error)))
            else:
                record.line = line
                dataset.records.append(record)
        return dataset


@dataclass(frozen=True)
class OpenTable:
    """A table whose rows are still in their file, and can be read any number of times."""

    source: str
    columns: list[str]
    rows: Callable[[], Iterable[Row | Problem]]
    named: bool = True
    delimiter: str | None = None
    schema: Any = None  # Arrow's, where the file has types
    format: str = "a table"
    aliases: Mapping[str, str] = field(default_factory=dict)

    def parts(self, most_rows: int | None = None) -> Iterator[Table]:
        """The rows as one table, or as many that stay within `most_rows` and a few megabytes."""

        part, size, found = self._empty_part(), 0, False
        for row in self.rows():
            if isinstance(row, Problem):
                part.problems.append(row)
                continue
            if most_rows and (len(part.rows) >= most_rows or size > _PART_CHARACTERS):
                yield part
                part, size = self._empty_part(), 0
            part.rows.append(row)
            found = True
            if most_rows:
                for cell in row.cells:
                    size += len(cell) if isinstance(cell, str) else 0
        if not found and part.problems:
            remedy = "No row is usable. Check the format."
            raise NoUsableRowsError(self.source, part.problems, remedy)
        if not found:
            raise NoRowsError(f"{self.source} has no rows. Check that it is the right file.")
        yield part

    def _empty_part(self) -> Table:
        return Table(
            self.source, self.columns, [], [], self.named, self.delimiter, self.format, self.aliases
        )


def column_key(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def cell_text(cell: Any, what: str = "text") -> str:
    """A cell as text. `null` and `N/A` are texts: only an empty cell is missing."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | tuple | dict | bytes):
        raise BadRowError(f"the {what} should be one value, not a {type(cell).__name__}")
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if is_empty(cell) else str(cell)


def as_structure(cell: Any) -> Any:
    """A list or an object, which a text cell holds as JSON, or as Python or NumPy prints it."""
    if not (isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    text = cell.strip()
    if _NUMPY_LIST.fullmatch(text):  # without commas, Python would join its strings into one
        text = f"[{','.join(re.findall(_QUOTED, text))}]"
    with (
        suppress(ValueError, SyntaxError, MemoryError, RecursionError, TypeError),
        warnings.catch_warnings(action="ignore"),
    ):
        value = ast.literal_eval(text)
        return value if isinstance(value, list | dict) else cell
    return cell


def required_text(cell: Any, what: str) -> str:
    if is_empty(cell):
        raise BadRowError(f"the {what} is empty")
    return cell_text(cell, what)
