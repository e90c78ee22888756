"""Finding the rows in one JSON document: under a wrapper or a split, by column, or by key."""

from typing import Any

from bertie.batch import spread
from bertie.errors import listed
from bertie.formats.json_fields import fields_of, is_one_value
from bertie.formats.json_rows import as_object
from bertie.formats.splits import Splits, are_splits
from bertie.formats.tables.columns import (
    ID_NAMES,
    KNOWN_NAMES,
    LABEL_NAMES,
    TEXT_NAMES,
    names_a_pair,
)
from bertie.formats.tables.headers import has_names, is_header
from bertie.formats.tables.table import Row, column_key
from bertie.notes import note


class JsonDocument:
    """The rows of a document, and the path that leads to them."""

    def __init__(self, value: Any, splits: Splits, text: str) -> None:
        """`text` is the path that the user gave."""
        self._splits, self._text = splits, text
        self.path: list[str] = []
        self.rows = _with_names(self._rows(value))

    def _rows(self, value: Any) -> list[Any]:
        if not isinstance(value, dict):
            return value if isinstance(value, list) else [value]
        holders = [key for key, inner in value.items() if _holds_rows(key, inner)]
        has_text = any(isinstance(value.get(name), str) for name in TEXT_NAMES[0])
        if has_text and not any(_has_labelled_texts(value[key]) for key in holders):
            return [value]
        if are_splits(holders) and not self._splits.is_chosen:
            return self._rows(value[self._splits.choose(holders)])
        if (rows := _of_columns(value) or _of_keys(value)) is not None:
            return rows
        every = holders
        if len(holders) > 1:
            named = [key for key in holders if key in self._text.split(".")]
            labelled = [key for key in holders if _has_labelled_texts(value[key])]
            holders = named or labelled or [key for key in holders if _has_text(value[key])]
        is_record = any(column_key(key) in KNOWN_NAMES - {"id"} for key in value)
        if len(holders) != 1 or (is_record and not _has_text(value[holders[0]], by_name=True)):
            return [value]
        self.path.append(holders[0])
        if others := [key for key in every if key != holders[0]]:
            source = self._splits.source
            note(f"{source}: reading the rows under {holders[0]!r}, and not {listed(others)}.")
        return self._rows(value[holders[0]])


def _holds_rows(key: str, value: Any) -> bool:
    if is_one_value(key, value):
        return False
    if isinstance(value, dict):
        has_rows = any(_holds_rows(*entry) for entry in value.items())
        return has_rows or (_of_columns(value) or _of_keys(value)) is not None
    if not isinstance(value, list):
        return False
    return any(isinstance(item, dict | list) for item in value[:20]) or _has_text(value)


def _has_text(value: Any, by_name: bool = False) -> bool:
    """Whether there is prose in it, or with `by_name` also a field that we know."""
    fields = fields_of(_with_names(value[:200] if isinstance(value, list) else [value]))
    if by_name and not (isinstance(value, list) and isinstance(value[0], str)):
        return any(field.key in KNOWN_NAMES - {"id"} or field.holds_examples for field in fields)
    is_named = any(field.key == "text" and len(field.path) > 1 for field in fields)
    return not by_name and (is_named or any(field.is_prose for field in fields))


def _has_labelled_texts(value: Any) -> bool:
    keys = {field.key for field in fields_of(value[:20])} if isinstance(value, list) else set()
    return not (keys.isdisjoint(TEXT_NAMES[0]) or keys.isdisjoint(LABEL_NAMES[0]))


def _of_columns(value: dict[str, Any]) -> list[Any] | None:
    """The rows of a table that is stored by column, as pandas and the datasets library do."""
    names: Any = value.get("columns")
    cells: Any = value.get("data")
    are_lists = isinstance(names, list) and isinstance(cells, list)
    if are_lists and all(isinstance(row, list) and len(row) == len(names) for row in cells):
        return [dict(zip(map(str, names), row, strict=True)) for row in cells]
    columns = {k: dict(enumerate(c)) if isinstance(c, list) else c for k, c in value.items()}
    columns = {name: column for name, column in columns.items() if isinstance(column, dict)}
    # Other keys, such as the names of the classes, are not as long as the table.
    longest = max(columns.values(), key=len, default={})
    columns = {name: column for name, column in columns.items() if column.keys() == longest.keys()}
    rows = [{name: column[index] for name, column in columns.items()} for index in longest]
    fields = fields_of(spread(rows, 500))
    is_flat = all(len(field.path) == 1 for field in fields)
    if len(columns) < 2 or len(rows) < 2 or not is_flat or not any(f.is_prose for f in fields):
        return None
    inner_keys = {column_key(str(key)) for key in longest}
    if isinstance(value[next(iter(columns))], dict) and inner_keys & KNOWN_NAMES:
        return None  # the inner keys are the names, so each object is a row
    # Lists of different texts under any other names are classes.
    keys = {field.key for field in fields}
    are_named = names_a_pair(keys) or keys & {*LABEL_NAMES[0], *ID_NAMES}
    has_labels = any(not f.is_text or 2 * f.distinct <= len(f.values) for f in fields)
    return rows if are_named or has_labels else None


def _of_keys(value: dict[str, Any]) -> list[Any] | None:
    """The rows of an object whose keys are data: a list for each class, or a row for each id."""
    if len(value) < 2 or len({type(inner) for inner in value.values()}) > 1:
        return None
    if any(not isinstance(v, dict | list) or is_one_value(k, v) for k, v in value.items()):
        return None
    groups = {k: _with_names(v if isinstance(v, list) else [v]) for k, v in value.items()}
    if not all(isinstance(row, dict) for rows in groups.values() for row in rows):
        return None
    if len({type(inner[0]) for inner in value.values() if isinstance(inner, list) and inner}) > 1:
        return None
    shapes = [set(rows[0]) for rows in groups.values() if rows]
    with_text = sum(_has_text(rows) for rows in list(groups.values())[:20])
    are_texts = all(shape == {"text"} for shape in shapes)
    is_mostly_text = are_texts or 2 * with_text > min(len(groups), 20)
    if not (with_text and set.intersection(*shapes) and is_mostly_text):
        return None
    return [{"key": key} | row for key, rows in groups.items() for row in rows]


def _with_names(rows: list[Any]) -> list[Any]:
    """Each row as an object. Rows that are lists may have a header."""
    first = rows[0] if rows else None
    if isinstance(first, list) and _is_header(first, rows[1:]):
        return [
            dict(zip(first, row, strict=True))
            if isinstance(row, list) and len(row) == len(first)
            else row
            for row in rows[1:]
        ]
    return [as_object(row) for row in rows if row is not None]


def _is_header(first: list[Any], rest: list[Any]) -> bool:
    head, rows = Row(0, first), [Row(0, row) for row in rest[:500] if isinstance(row, list)]
    could_be = all(isinstance(c, str) for c in first) and (
        len(rows) > 5 or has_names(head, KNOWN_NAMES)
    )
    return could_be and is_header(head, rows, KNOWN_NAMES)
