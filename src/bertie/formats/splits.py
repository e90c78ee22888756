"""The parts of a file that are called `train`, `valid` and `test`: JSON's keys, or a column."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from bertie.errors import InputError, listed, suggestion
from bertie.formats.tables.columns import ALL_LABEL_NAMES, given_columns
from bertie.formats.tables.table import Column, Table, is_empty
from bertie.notes import note
from bertie.settings import ReadSettings

_ROLES = {
    "train": "train(ing)?",
    "valid": "val(id(ation)?)?|dev(elopment)?|eval",
    "test": "test(ing)?",
}
_MOST_SPLITS = 8
_COLUMN_NAME = re.compile(".*split.*|(sub|data)?set|part(ition)?|fold|usage|[0-9]+")
EVERY_ROW = ""  # in place of a role


@dataclass
class Splits:
    """The choice among one file's splits."""

    source: str
    given: str | None  # by the user
    roles: str  # which the caller wants: one, or several with commas
    is_chosen: bool = False

    def choose(self, names: list[str]) -> str:
        self.is_chosen = True
        if self.given is not None:
            if self.given not in names:
                hint = suggestion(self.given, names)
                raise InputError(f"{self.source} has no split {self.given!r}. {hint}")
            return self.given
        roles = (self.roles or "train").replace("dev", "valid").split(",")
        fitting = [name for role in roles for name in sorted(names, key=len) if _is(role, name)]
        if not fitting and len(names) > 1:
            raise InputError(
                f"{self.source} has the splits {listed(names)}, and no {roles[0]!r}. Choose one "
                "with --split, or put those rows in a file of their own."
            )
        chosen = (fitting or names)[0]
        if len(names) > 1:
            others = listed(name for name in names if name != chosen)
            note(f"{self.source}: reading the split {chosen!r}, and not {others}. See --split.")
        return chosen

    def of_column(self, table: Table, settings: ReadSettings) -> Table:
        """The rows of one split, if a column names each row's."""
        taken = [*map(table.called, given_columns(settings)), *map(table.find, ALL_LABEL_NAMES)]
        column = next((c for c in table.columns if c not in taken and _names_splits(c)), None)
        if self.is_chosen or (self.given is None and (column is None or self.roles == EVERY_ROW)):
            return table
        if column is None:
            raise InputError(f"{self.source} has no splits. Leave out --split.")
        names = [str(cell).strip().lower() for cell in column.cells]
        self.given = self.given and self.given.lower()
        chosen = self.choose(sorted({name.strip().lower() for name in column.distinct}))
        for row, cell in zip(table.rows, column.cells, strict=True):
            if is_empty(cell):
                table.reject(row.line, f"has no split in the column {column.name!r}")
        rows = [row for row, name in zip(table.rows, names, strict=True) if name == chosen]
        return replace(table, rows=rows)


def are_splits(names: Collection[str]) -> bool:
    splits = [name for name in names if any(_is(role, name) for role in _ROLES)]
    roles = [role for role in _ROLES if any(_is(role, name) for name in splits)]
    return 2 * len(splits) > len(names) and len(roles) > (len(names) > 1)


def has_splits(table: Table) -> bool:
    return any(map(_names_splits, table.columns))


def _names_splits(column: Column) -> bool:
    names = {name.strip().lower() for name in column.distinct}
    if len(names) > _MOST_SPLITS or " " in "".join(names):
        return False
    if not _COLUMN_NAME.fullmatch(column.key):  # a department may be Training, or Development
        return "train" in names and len(names) > 1 and names <= {*_ROLES, "validation", "dev"}
    return are_splits(names) or (column.key == "split" and any(_is("test", n) for n in names))


def _is(role: str, name: str) -> bool:
    return bool(re.search(f"(?<![a-z])({_ROLES[role]})(set|data)?(?![a-z])", name.lower()))
