"""The user's list of known names, each with its type."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bertie.errors import BadRowsError, InputError, counted, listed
from bertie.formats.sources import Source, read_table
from bertie.formats.tables.labels import spelt_as_in
from bertie.formats.tables.records import Record, Row, Table, is_empty, required_text
from bertie.notes import note, warn
from bertie.settings import ReadSettings

_NAME_COLUMNS = ("name", "names", "text", "entity", "term", "phrase", "pattern", "word", "value")


def read_names(source: Source, types: Sequence[str], encoding: str | None) -> dict[str, list[str]]:
    """The names of each type, from a column of names beside one of types, or a column a type."""
    source = [source] if isinstance(source, Mapping) else source
    # As a plain table, however much it looks like words with their tags.
    settings = ReadSettings(encoding=encoding, task="classify")
    table = read_table(source, settings, True, (*_NAME_COLUMNS, "type", *types))

    def is_type(cell: Any) -> bool:
        return isinstance(cell, str | int) and spelt_as_in(types, str(cell).strip()) in types

    counts = [sum(map(is_type, table.values(column))) for column in range(len(table.columns))]
    headings = sum(map(is_type, table.columns)) if table.named else 0
    if headings > max(counts) or (headings and not max(counts)):
        table, name, kind = Table(table.source, ["name", "type"], [*_by_column(table)]), 0, 1
    elif max(counts) and len(table.columns) > 1:
        kind = counts.index(max(counts))
        name = _name_column(table, kind)
        if table.named and is_type(table.columns[kind]):  # so that was no header
            table.rows.insert(0, Row(1, list(table.columns)))
    else:
        raise InputError(
            f"{table.source} has none of the types {listed(types)}. Give it a column of names, and "
            "one of their types."
        )

    def read_row(cells: list[Any]) -> Record:
        label = spelt_as_in(types, required_text(cells[kind], "type").strip())
        return Record(required_text(cells[name], "name").strip(), label=label)

    dataset = table.records(read_row)
    if dataset.problems:
        raise BadRowsError(table.source, dataset.problems, "Correct them.")
    if unknown := [record.label for record in dataset.records if record.label not in types]:
        warn(
            f"{table.source}: left out {counted(len(unknown), 'name')}, since no row has an entity "
            f"of the type {listed(dict.fromkeys(unknown))}."
        )
    names = {kind: sorted({r.text for r in dataset.records if r.label == kind}) for kind in types}
    note(f"{table.source}: {counted(sum(map(len, names.values())), 'known name')}.")
    return {kind: found for kind, found in names.items() if found}


def _name_column(table: Table, of_types: int) -> int:
    others = [column for column in range(len(table.columns)) if column != of_types]
    named = [column for name in _NAME_COLUMNS if (column := table.find(name)) in others]
    if not named and len(others) > 1:
        raise InputError(
            f"{table.source} has the columns {listed(table.columns)}. Call that of the names "
            "'name'."
        )
    return named[0] if named and named[0] is not None else others[0]


def _by_column(table: Table) -> Iterator[Row]:
    """Each name with its column's heading. In JSON, a cell holds a list of them."""
    for line, cells in table.rows:
        for kind, cell in zip(table.columns, cells, strict=True):
            names = cell if isinstance(cell, list | tuple) else [cell]
            yield from (Row(line, [name, kind]) for name in names if not is_empty(name))
