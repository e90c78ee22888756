"""doccano's exports of classes. Those of spans need no reader of their own."""

import re
from typing import Any

from bertie.formats.tables.columns import as_list
from bertie.formats.tables.records import Table, is_empty
from bertie.formats.tools.labels import single_where_possible
from bertie.settings import ReadSettings

# Only a mark between two names separates: `C#` and `issue #5` are names.
_SEPARATOR = re.compile(r"(?<=\S)#(?=\w)")


def read_doccano(table: Table, settings: ReadSettings) -> Table:
    """Its CSV joins a row's labels with `#`, and its JSON lists even a single one."""
    label, text = table.find("label"), table.find("text", "data")
    if label is None or text is None or settings.task not in (None, "classify", "multilabel"):
        return table
    cells, rows = table.values(label), list(table.objects())
    column, is_marked = table.columns[label], {"id", "Comments"} <= set(table.columns)
    if settings.label and table.index(as_list(settings.label)[0], "--label") != label:
        return table
    if cells and all(isinstance(cell, list) for cell in cells):
        are_names = all(isinstance(name, str) for cell in cells for name in cell)
        is_doccano = is_marked or (table.columns[:1] == ["id"] and all(cells))
        has_words = table.find("tokens", "words") is not None
        if has_words or not (are_names and is_doccano and any(cells)):
            return table
        single_where_possible(rows, column, settings.task)
    elif settings.task != "classify" and _joins_labels(cells, is_marked):
        for _, row in rows:
            row[column] = None if is_empty(row[column]) else _SEPARATOR.split(str(row[column]))
    else:
        return table
    if table.columns[text] == "data" and not settings.text:
        rows = [(n, {"text" if k == "data" else k: v for k, v in row.items()}) for n, row in rows]
    return table.rebuilt("a doccano export", rows)


def _joins_labels(cells: list[Any], is_expected: bool) -> bool:
    """Without another sign, some part of a joined cell must also be a whole label."""
    names = {cell for cell in cells if isinstance(cell, str)}
    parts = {part for name in names if _SEPARATOR.search(name) for part in _SEPARATOR.split(name)}
    has_other_separator = any(re.search("[,;|]", name) for name in names)
    return bool(parts) and (is_expected or not (parts.isdisjoint(names) or has_other_separator))
