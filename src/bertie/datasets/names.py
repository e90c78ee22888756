"""The user's list of known names, each with its type."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertie.errors import InputError, counted, listed
from bertie.formats.sources import Expected, Source, open_table
from bertie.formats.tables.labels import spelt_as_in
from bertie.formats.tables.records import records_in_columns
from bertie.formats.tables.table import Column, Row, Table, is_empty
from bertie.notes import note, warn
from bertie.settings import ReadSettings

_NAME_COLUMNS = ("name", "names", "text", "entity", "term", "phrase", "pattern", "word", "value")


def read_names(source: Source, types: Sequence[str], encoding: str | None) -> dict[str, list[str]]:
    """The names of each type, from a column of names beside one of types, or a column a type."""
    source = [source] if isinstance(source, Mapping) else source
    # As a plain table, however much it looks like words with their tags.
    expected = Expected(True, (*_NAME_COLUMNS, "type", *types), tagged=False)
    table = open_table(source, ReadSettings(encoding=encoding), expected)

    def is_type(cell: Any) -> bool:
        return isinstance(cell, str | int) and spelt_as_in(types, str(cell).strip()) in types

    counts = [sum(map(is_type, column.values)) for column in table.columns]
    if table.named and sum(map(is_type, table.header)) > max(counts):
        table = _by_column(table)
        names, kinds = table.columns
    elif max(counts) and len(table.columns) > 1:
        kinds = table.columns[counts.index(max(counts))]
        names = _name_column(table, kinds)
        if table.named and is_type(kinds.name):  # so that was no header
            table.rows.insert(0, Row(1, list(table.header)))
    else:
        raise InputError(
            f"{table.source} has none of the types {listed(types)}. Give it a column of names, and "
            "one of their types."
        )
    found = [
        (spelt_as_in(types, r.label), r.text.strip())
        for r in records_in_columns(table, names, kinds)
    ]
    if unknown := [kind for kind, _ in found if kind not in types]:
        warn(
            f"{table.source}: left out {counted(len(unknown), 'name')}, since no row has an entity "
            f"of the type {listed(dict.fromkeys(unknown))}."
        )
    by_type = {kind: sorted({name for own, name in found if own == kind}) for kind in types}
    note(f"{table.source}: {counted(sum(map(len, by_type.values())), 'known name')}.")
    return {kind: own for kind, own in by_type.items() if own}


def _name_column(table: Table, of_types: Column) -> Column:
    others = [column for column in table.columns if column is not of_types]
    named = [column for column in map(table.find, _NAME_COLUMNS) if column and column in others]
    if not named and len(others) > 1:
        raise InputError(
            f"{table.source} has the columns {listed(table.header)}. Call that of the names 'name'."
        )
    return (named or others)[0]


def _by_column(table: Table) -> Table:
    """Each name with its column's heading. In JSON, a cell holds a list of them."""
    rows = [
        Row(line, [name, kind])
        for line, row in table.objects()
        for kind, cell in row.items()
        for name in (cell if isinstance(cell, list | tuple) else [cell])
        if not is_empty(name)
    ]
    return Table(table.source, ["name", "type"], rows)
