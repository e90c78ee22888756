"""The shapes that tagged words take in a table, brought to one: a list of words and one of tags."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bertie.formats.tables.columns import as_list, is_prose
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.records import Row, Table, as_structure, is_empty
from bertie.formats.tables.tags import are_entity_tags, mark_entities
from bertie.settings import ReadSettings

_SENTENCE_NAMES = (
    "sentence #",
    "sentence_id",
    "sent_id",
    "sentence_idx",
    "sentence_number",
    "sentence",
    "sent",
    "sid",
)
_WORD_NAMES = ("word", "words", "token", "tokens", "form")
_TAG_NAMES = ("tag", "tags", "ner", "ner_tag", "ner_tags", "label", "labels", "entity", "pos")
_SAMPLE_ROWS = 2000


def as_word_lists(table: Table, settings: ReadSettings) -> Table:
    """The table with lists in its cells, if it holds tagged words in another shape."""
    if settings.task not in (None, "tag"):
        return table
    for reshape in (_from_printed_lists, _from_sentences, _from_word_rows):
        if (reshaped := reshape(table, settings)) is not None:
            return reshaped
    return table


def _from_printed_lists(table: Table, settings: ReadSettings) -> Table | None:
    """Lists that a CSV or a workbook holds as text."""
    named = as_list(settings.text)
    usual = table.find("tokens", "words", "text", "sentence")
    words = table.index(named[0], "--text") if named else usual
    cells = [] if words is None else table.values(words)[:_SAMPLE_ROWS]
    printed = sum(isinstance(cell, str) and isinstance(as_structure(cell), list) for cell in cells)
    if printed <= len(cells) / 2:
        return None
    rows = [Row(line, list(map(as_structure, cells))) for line, cells in table.rows]
    return replace(table, rows=rows, format=f"{table.format}, with lists of words")


def _from_sentences(table: Table, settings: ReadSettings) -> Table | None:
    """A sentence in one cell, and a tag for each of its words in another."""
    sample = table.rows[:_SAMPLE_ROWS]
    for tags in _candidates(table, settings.label, "--label", _TAG_NAMES):
        lists = [_split_tags(row.cells[tags]) for row in sample]
        every = [tag for row_tags in lists for tag in row_tags]
        if len(every) <= 1.5 * len(lists) or not (are_entity_tags(every) or settings.task == "tag"):
            continue
        for words in _candidates(table, settings.text, "--text", ()):
            texts = [row.cells[words] for row in sample]
            counts = [len(text.split()) if isinstance(text, str) else -1 for text in texts]
            if words != tags and sum(map(operator.eq, counts, map(len, lists))) > len(lists) / 2:
                rows = [Row(line, list(cells)) for line, cells in table.rows]
                for _, cells in rows:
                    cells[words], cells[tags] = (
                        str(cells[words] or "").split(),
                        _split_tags(cells[tags]),
                    )
                return _of_lists(table, settings, words, tags, rows, "a sentence a row")
    return None


def _split_tags(cell: Any) -> list[str]:
    value = as_structure(cell)
    if isinstance(value, list):
        return value if all(isinstance(tag, str) for tag in value) else []
    return value.replace(",", " ").split() if isinstance(value, str) else []


def _from_word_rows(table: Table, settings: ReadSettings) -> Table | None:
    """A word a row. A sentence ends where its number changes, or else at an empty row."""
    sample = table.rows[:_SAMPLE_ROWS]

    def cells(column: int) -> list[str]:
        return [str(row.cells[column]).strip() for row in sample]

    def is_single(column: int) -> bool:
        are_plain_cells = not any(isinstance(row.cells[column], list | dict) for row in sample)
        return are_plain_cells and sum(" " in cell for cell in cells(column)) < len(sample) / 10

    numbering = table.find(*(name for name in _SENTENCE_NAMES if name != "sentence"))

    def is_text_of_its_row(column: int) -> bool:
        varies = len(set(cells(column))) > len(sample) / 2
        return column != numbering and varies and is_prose(table, column) and not is_single(column)

    if settings.task != "tag" and any(map(is_text_of_its_row, range(len(table.columns)))):
        return None
    tag_columns = list(filter(is_single, _candidates(table, settings.label, "--label", _TAG_NAMES)))
    tags = next((column for column in tag_columns if mark_entities(cells(column))), None)
    sentences = table.find(*_SENTENCE_NAMES)
    is_word_table = sentences is not None and table.find(*_WORD_NAMES) is not None
    expects_tags = settings.task == "tag" or is_word_table
    if tags is None and expects_tags and table.find(*_TAG_NAMES) is not None:
        tags = next(iter(tag_columns), None)
    if tags is None:
        return None
    word_columns = _candidates(table, settings.text, "--text", (*_WORD_NAMES, "text"))
    single = (column for column in word_columns if column != tags and is_single(column))
    words = next((c for c in single if not all(map(looks_numeric, cells(c)))), None)
    if words is None:
        return None
    if sentences in (words, tags):
        sentences = None
    if sentences is None and words > 0 and len(set(cells(0))) < len(sample) / 2 and tags:
        sentences = 0  # whatever it is called

    rows: list[Row] = []
    previous_line, number = 0, None
    for line, row in table.rows:
        if sentences is None:
            starts = line > previous_line + 1 or is_empty(row[words])
        else:
            starts = not is_empty(row[sentences]) and row[sentences] != number
            number = number if is_empty(row[sentences]) else row[sentences]
        if starts or not rows:
            rows.append(Row(line, [[] for _ in row]))
        previous_line = line
        if not is_empty(row[words]):
            for column, cell in zip(rows[-1].cells, row, strict=True):
                column.append("" if is_empty(cell) else str(cell).strip())
    rows = [row for row in rows if row.cells[words]]
    return _of_lists(table, settings, words, tags, rows, "a word a row")


def _candidates(table: Table, given: Any, flag: str, usual: Sequence[str]) -> list[int]:
    """The column that the user named, or else all, with the usual names first."""
    if given:
        return [table.index(as_list(given)[0], flag)]
    known = [column for name in usual if (column := table.find(name)) is not None]
    others = range(len(table.columns))
    return list(dict.fromkeys([*known, *(reversed(others) if flag == "--label" else others)]))


def _of_lists(
    table: Table,
    settings: ReadSettings,
    words: int,
    tags: int,
    rows: list[Row],
    shape: str,
) -> Table:
    """The table of lists. For the flags' sake, columns keep their places and any given names."""
    names = [f"({name})" for name in table.columns]
    names[words] = table.columns[words] if settings.text else "words"
    names[tags] = table.columns[tags] if settings.label else "tags"
    described = f"{table.format}, with {shape}"
    return replace(table, columns=names, rows=rows, named=True, format=described)
