"""The shapes that labels take in a table, brought to one: a row an example, with lists in cells."""

import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bertie.formats.tables.columns import ALL_LABEL_NAMES, as_list
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.table import SAMPLE_ROWS, Column, Row, Table, as_structure, is_empty
from bertie.formats.tables.tags import are_entity_tags, mark_entities
from bertie.settings import ReadSettings

_SENTENCE_NUMBERS = ("sentence #", "sentence_id", "sent_id", "sentence_idx", "sentence_number")
_WORD_NAMES = ("word", "words", "token", "tokens", "form")
_TAG_NAMES = ("tag", "tags", "ner", "ner_tag", "ner_tags", "label", "labels", "entity", "pos")
# doccano's. Only a mark between two names separates: `C#` and `issue #5` are names.
_HASH = re.compile(r"(?<=\S)#(?=\w)")


def with_label_lists(table: Table, settings: ReadSettings) -> Table:
    """Sets of labels as lists, and a tool's lists of one class as names."""
    # Jira gives each of a row's labels a column, all of one name. Columns that are always full
    # are more likely two people's labels.
    for first in filter(None, map(table.find, as_list(settings.label) or ALL_LABEL_NAMES)):
        copies = [column for column in table.columns if column.key == first.key]
        if len(copies) > 1 and any(len(column.values) < len(table.rows) for column in copies):
            rows = zip(*(column.cells for column in copies), strict=True)
            lists = ([cell for cell in cells if not is_empty(cell)] for cells in rows)
            return table.with_cells(first, lists).without(copies[1:])
    label = table.find("label")
    if label and settings.task in (None, "multilabel") and _joins_with_hashes(table, label):
        sets = (None if is_empty(cell) else _HASH.split(str(cell)) for cell in label.cells)
        return table.with_cells(label, sets)
    is_from_tool = not table.paths and "multilabel" not in (settings.task, table.task)
    for column in filter(None, map(table.find, table.annotations or ())) if is_from_tool else ():
        are_single = all(isinstance(cell, list) and len(cell) < 2 for cell in column.values)
        if are_single and not any(isinstance(c[0], list | dict) for c in column.values if c):
            table = table.with_cells(column, (cell[0] if cell else None for cell in column.cells))
    return table


def _joins_with_hashes(table: Table, column: Column) -> bool:
    """Unless it is doccano's export, some part of a joined cell must also be a whole label."""
    names = {cell for cell in column.values if isinstance(cell, str) and cell[0] != "["}
    parts = {part for name in filter(_HASH.search, names) for part in _HASH.split(name)}
    is_likely = not (parts.isdisjoint(names) or re.search("[,;|]", "".join(names)))
    return (
        bool(parts)
        and (is_likely or table.annotations is not None)
        and bool(table.find("text", "data"))
    )


def with_word_lists(table: Table, settings: ReadSettings) -> Table:
    """Tagged words as a list of words and one of tags, if the table has them in another shape."""
    if settings.task not in (None, "tag"):
        return table
    shapes = (_from_printed_lists, _from_sentences, _from_word_rows)
    return next(filter(None, (reshape(table, settings) for reshape in shapes)), table)


def _from_printed_lists(table: Table, settings: ReadSettings) -> Table | None:
    """Lists that a CSV or a workbook holds as text."""
    words = table.find(*as_list(settings.text)[:1] or ("tokens", "words", "text", "sentence"))
    cells = words.values[:SAMPLE_ROWS] if words else []
    printed = sum(isinstance(cell, str) and isinstance(as_structure(cell), list) for cell in cells)
    if printed <= len(cells) / 2:
        return None
    rows = [Row(line, list(map(as_structure, cells))) for line, cells in table.rows]
    return replace(table, rows=rows, format=f"{table.format}, with lists of words")


def _from_sentences(table: Table, settings: ReadSettings) -> Table | None:
    """A sentence in one cell, and a tag for each of its words in another."""
    for tags in _candidates(table, settings.label, _TAG_NAMES, table.columns[::-1]):
        lists = list(map(_split_tags, tags.cells[:SAMPLE_ROWS]))
        every = [tag for row_tags in lists for tag in row_tags]
        if len(every) <= 1.5 * len(lists) or not (are_entity_tags(every) or settings.task == "tag"):
            continue
        for words in _candidates(table, settings.text, (), table.columns):
            counts = (len(text.split()) if isinstance(text, str) else -1 for text in words.cells)
            if words != tags and sum(map(operator.eq, counts, map(len, lists))) > len(lists) / 2:
                table = table.with_cells(words, (str(cell or "").split() for cell in words.cells))
                table = table.with_cells(tags, map(_split_tags, tags.cells))
                return _of_lists(table, settings, words, tags, "a sentence a row")
    return None


def _split_tags(cell: Any) -> list[str]:
    value = as_structure(cell)
    if isinstance(value, list):
        return value if all(isinstance(tag, str) for tag in value) else []
    return value.replace(",", " ").split() if isinstance(value, str) else []


def _from_word_rows(table: Table, settings: ReadSettings) -> Table | None:
    """A word a row. A sentence ends where its number changes, or else at an empty row."""
    size = min(len(table.rows), SAMPLE_ROWS)
    sample = {c: [str(cell).strip() for cell in c.cells[:size]] for c in table.columns}
    singles = [
        column
        for column, cells in sample.items()
        if not any(isinstance(cell, list | dict) for cell in column.cells[:size])
        and sum(" " in cell for cell in cells) < size / 10
    ]
    numbering = table.find(*_SENTENCE_NUMBERS, "sent", "sid")
    others = (c for c in table.columns if c not in (numbering, *singles) and c.is_prose)
    if settings.task != "tag" and any(len(set(sample[c])) > size / 2 for c in others):
        return None  # each row has a text of its own
    candidates = _candidates(table, settings.label, _TAG_NAMES, table.columns[::-1])
    candidates = [column for column in candidates if column in singles]
    tags = next((column for column in candidates if mark_entities(sample[column])), None)
    sentences = numbering or table.find("sentence")
    expects_tags = settings.task == "tag" or (sentences and table.find(*_WORD_NAMES))
    if tags is None and expects_tags and table.find(*_TAG_NAMES):
        tags = next(iter(candidates), None)
    candidates = _candidates(table, settings.text, (*_WORD_NAMES, "text"), table.columns)
    candidates = [column for column in candidates if column in singles and column != tags]
    words = next((c for c in candidates if not all(map(looks_numeric, sample[c]))), None)
    if tags is None or words is None:
        return None
    first = table.columns[0]
    if sentences in (None, words, tags):  # then the first column may count them, by any name
        is_counter = first not in (words, tags) and len(set(sample[first])) < size / 2
        sentences = first if is_counter else None

    rows: list[Row] = []
    previous_line, number = 0, None
    for line, cells in table.rows:
        if sentences is None:
            starts = line > previous_line + 1 or is_empty(cells[words.index])
        else:
            starts = not is_empty(cells[sentences.index]) and cells[sentences.index] != number
            number = cells[sentences.index] if starts else number
        if starts or not rows:
            rows.append(Row(line, [[] for _ in cells]))
        previous_line = line
        if not is_empty(cells[words.index]):
            for gathered, cell in zip(rows[-1].cells, cells, strict=True):
                gathered.append("" if is_empty(cell) else str(cell).strip())
    table = replace(table, rows=[row for row in rows if row.cells[words.index]])
    return _of_lists(table, settings, words, tags, "a word a row")


def _candidates(
    table: Table, given: Any, usual: Sequence[str], others: list[Column]
) -> list[Column]:
    """The column that the user named, or else all, with the usual names first."""
    found = [table.called(as_list(given)[0])] if given else [*map(table.find, usual), *others]
    return list(dict.fromkeys(filter(None, found)))


def _of_lists(
    table: Table, settings: ReadSettings, words: Column, tags: Column, shape: str
) -> Table:
    """The table of lists. For the flags' sake, columns keep their places and any given names."""
    header = [f"({name})" for name in table.header]
    header[words.index] = words.name if settings.text else "words"
    header[tags.index] = tags.name if settings.label else "tags"
    return replace(table, header=header, named=True, format=f"{table.format}, with {shape}")
