"""A table is what a file holds: rows of cells under a header, with a profile of each column."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from bertie.errors import BadRowsError, InputError, NoRowsError, Problem, listed, suggestion
from bertie.settings import ColumnName

# Limits far above real use, beyond which a file is refused at once.
LONGEST_RECORD = 2**24  # characters
DEEPEST_NESTING = 64
MOST_COLUMNS = 16_384  # as in Excel

SAMPLE_ROWS = 2000
_PART_CHARACTERS = 2**22
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMPY_LIST = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})+\]")


class Row(NamedTuple):
    line: int
    cells: list[Any]


class BadRowError(InputError):
    """Raised while reading one row. The reader gathers these into one report."""


@dataclass(eq=False)
class Column:
    """One column's profile. Each fact is worked out once, when it is first needed."""

    index: int
    name: str
    key: str  # what it is known by, whatever its case and spacing
    rows: list[Row] = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @cached_property
    def cells(self) -> list[Any]:
        return [row.cells[self.index] for row in self.rows]

    @cached_property
    def values(self) -> list[Any]:
        """The cells that are not empty."""
        return [cell for cell in self.cells if not is_empty(cell)]

    @cached_property
    def distinct(self) -> set[str]:
        return set(map(str, self.values))

    @property
    def repeats(self) -> bool:
        """Whether its values vary and recur, as labels do."""
        return 1 < len(self.distinct) <= 0.9 * len(self.values)

    @property
    def holds_objects(self) -> bool:
        return any(isinstance(cell, dict) for cell in self.values[:1])

    @cached_property
    def is_prose(self) -> bool:
        cells = list(map(str, self.values[:SAMPLE_ROWS]))
        is_varied = len(set(cells)) > len(cells) / 2
        return is_varied and sum(map(is_phrase, cells)) > len(cells) / 2 and not self.holds_objects

    @cached_property
    def sentence_share(self) -> float:
        cells = self.values[:SAMPLE_ROWS]
        sentences = sum(isinstance(cell, str) and len(cell.split()) > 4 for cell in cells)
        return sentences / max(len(cells), 1)


Roles = dict[str, list[Column]]  # such as the text, the label and the choices


@dataclass
class Table:
    source: str
    header: list[str] = field(default_factory=list)  # "1", "2" and so on where the file has none
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # Gives the rows, any number of times, while they are still in their file. See `parts`.
    stream: Callable[[], Iterable[Row | Problem]] | None = None
    named: bool = True
    format: str = "a table"  # as `check` names it
    delimiter: str | None = None
    schema: Any = None  # Arrow's, where the file has types
    aliases: Mapping[str, str] = field(default_factory=dict)  # the usual names of JSON's paths
    paths: str = ""  # of nested JSON, listed for a message
    # The columns in which the format itself puts labels, where it does.
    annotations: Sequence[str] | None = None
    # What our own output says of itself.
    written_by: str | None = None  # the verb
    task: str | None = None
    unchecked: frozenset[int] = frozenset()  # the lines that have only a model's guess

    @cached_property
    def columns(self) -> list[Column]:
        return [
            Column(index, name, column_key(self.aliases.get(name, name)), self.rows)
            for index, name in enumerate(self.header)
        ]

    @cached_property
    def _by_key(self) -> dict[str, Column]:
        columns = self.columns[::-1]
        return {column_key(c.name): c for c in columns} | {c.key: c for c in columns}

    def find(self, *names: ColumnName) -> Column | None:
        """The first of `names` that is a column, whatever its case and spacing."""
        return next(filter(None, (self._by_key.get(column_key(str(n))) for n in names)), None)

    def called(self, name: ColumnName) -> Column | None:
        """The column that a user means by a name, a path or a number from 1."""
        if isinstance(name, str):
            exact = self.columns[self.header.index(name)] if name in self.header else None
            # A path into JSON may begin with that of the rows themselves.
            ends = [column for column in self.columns if name.endswith(f".{column.name}")]
            if found := exact or self.find(name) or max(ends, key=_name_length, default=None):
                return found
        is_number = str(name).isdecimal() and 1 <= int(name) <= len(self.header)
        return self.columns[int(name) - 1] if is_number else None

    def column(self, name: ColumnName, flag: str) -> Column:
        """As `called`, or an error that names the flag."""
        if self.header.count(name) > 1:  # type: ignore[arg-type]
            raise InputError(f"{self.source} has two columns {name!r}. Give {flag} a number.")
        if (found := self.called(name)) is None:
            hint = suggestion(str(name), self.header)
            raise InputError(f"{self.source} has no column {str(name)!r} for {flag}. {hint}")
        return found

    def parts(self, most_rows: int | None = None) -> Iterator["Table"]:
        """The rows in memory: as one table, or as many within `most_rows` and a few megabytes."""
        part, size, found = replace(self, rows=[], problems=[], stream=None), 0, False
        held: list[Row | Problem] = [*self.problems, *self.rows]
        for row in self.stream() if self.stream else held:
            if isinstance(row, Problem):
                part.problems.append(row)
                continue
            if most_rows and (len(part.rows) >= most_rows or size > _PART_CHARACTERS):
                yield part
                part, size = replace(part, rows=[], problems=[]), 0
            part.rows.append(row)
            found = True
            if most_rows:
                for cell in row.cells:
                    size += len(cell) if isinstance(cell, str) else 0
        if not found:
            raise NoRowsError(self.source, self.format, part.problems)
        yield part

    def loaded(self) -> "Table":
        return next(self.parts())

    def objects(self) -> list[tuple[int, dict[str, Any]]]:
        """Each row's line, and its cells by their columns' names."""
        return [(line, dict(zip(self.header, cells, strict=True))) for line, cells in self.rows]

    def rebuilt(self, rows: Sequence[tuple[int, Mapping[str, Any]]], **changes: Any) -> "Table":
        """The same source with other rows, such as a tool's records turned into ours."""
        header = list(dict.fromkeys(name for _, row in rows for name in row))
        cells = [Row(line, [row.get(name) for name in header]) for line, row in rows]
        return replace(self, header=header, rows=cells, named=True, paths="", **changes).loaded()

    def without(self, columns: Iterable[Column]) -> "Table":
        kept = sorted(set(range(len(self.header))) - {column.index for column in columns})
        rows = [Row(line, [cells[index] for index in kept]) for line, cells in self.rows]
        return replace(self, header=[self.header[index] for index in kept], rows=rows)

    def with_cells(self, column: Column | str, cells: Iterable[Any]) -> "Table":
        """The table with other cells in a column, or with a new column of that name."""
        at = len(self.header) if isinstance(column, str) else column.index
        rows = [
            Row(line, [*old[:at], cell, *old[at + 1 :]])
            for (line, old), cell in zip(self.rows, cells, strict=True)
        ]
        header = [*self.header[:at], str(column), *self.header[at + 1 :]]
        return replace(self, header=header, rows=rows)

    def reject(self, line: int, fault: str, content: str = "") -> None:
        """Notes a line that cannot be a row."""
        self.problems.append(Problem(line, fault, content))

    def require_whole(self) -> None:
        """Refuses bad rows, in a table from which none may be skipped."""
        if self.problems:
            raise BadRowsError(self.source, self.problems, "Correct them.")

    def lacks(self, what: str, flag: str) -> str:
        """The message for a role that no column has."""
        found = f". Its paths are:\n{self.paths}\n" if self.paths else ". "
        return (
            f"{self.source}: found no {what} among the columns {listed(self.header)}{found}"
            f"Name it with {flag}{', or check --delimiter' if len(self.header) == 1 else ''}."
        )


def _name_length(column: Column) -> int:
    return len(column.name)


def too_long(source: str, line: int) -> InputError:
    return InputError(
        f"{source}, line {line}: a record has more than {LONGEST_RECORD:,} characters. Check the "
        "file's format and its quotes, or split the record."
    )


def check_width(source: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{source} has more than {MOST_COLUMNS:,} columns. Check its format.")


def column_key(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_phrase(text: str) -> bool:
    """Scripts without spaces have no words to count, and a date and time has no letters."""
    return (" " in text.strip() or not text.isascii()) and any(map(str.isalpha, text))


def cell_text(cell: Any, what: str = "text") -> str:
    """A cell as text. `null` and `N/A` are texts: only an empty cell is missing."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | tuple | dict | bytes):
        raise BadRowError(f"the {what} should be one value, not a {type(cell).__name__}")
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if is_empty(cell) else str(cell)


def required_text(cell: Any, what: str) -> str:
    if is_empty(cell):
        raise BadRowError(f"the {what} is empty")
    return cell_text(cell, what)


def id_text(cell: Any) -> str:
    """A cell as an id. pandas writes a column of whole numbers with a gap as 101.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(cell).strip())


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
