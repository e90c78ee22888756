"""What a label means, as texts that can stand in for examples: its name, and its descriptions."""

import re
from collections.abc import Mapping
from typing import Any

from bertie.errors import BadRowsError, InputError, listed
from bertie.formats.sources import Source, read_table
from bertie.formats.tables.records import Record, Row, Table, required_text
from bertie.settings import ReadSettings

_LABEL_COLUMNS = ("label", "name", "class", "category", "intent")
_TEXT_COLUMNS = ("description", "definition", "text")


def name_as_words(label: str) -> str | None:
    """`card_arrival` or `CardArrival` as `card arrival`. None for a number or a code."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_\-./:]+", " ", label)
    words = spaced.lower().split()
    is_code = re.fullmatch(r"(label|class|cat|c)? ?\d+|true|false", " ".join(words))
    has_word = any(word.isalpha() and (len(word) > 1 or not word.isascii()) for word in words)
    return " ".join(words) if has_word and not is_code else None


def read_descriptions(source: Source, encoding: str | None) -> list[Record]:
    """A table of labels and descriptions, or one object that maps each label to its own."""
    source = [source] if isinstance(source, Mapping) else source
    settings = ReadSettings(encoding=encoding)
    table = read_table(source, settings, True, _LABEL_COLUMNS + _TEXT_COLUMNS)
    label, text = table.find(*_LABEL_COLUMNS), table.find(*_TEXT_COLUMNS)
    if label is None and len(table.rows) == 1 and table.delimiter is None:
        ((line, cells),) = table.rows
        rows = [Row(line, [name, cell]) for name, cell in zip(table.columns, cells, strict=True)]
        table, label, text = Table(table.source, ["label", "description"], rows), 0, 1
    if len(table.columns) == 2 and None in (label, text):
        label = 1 if label == 1 or text == 0 else 0
        text = 1 - label
    if label is None or text is None:
        raise InputError(
            f"{table.source} has the columns {listed(table.columns)}. Label descriptions need "
            "two, called 'label' and 'description'."
        )

    def read_row(cells: list[Any]) -> Record:
        name = required_text(cells[label], "label").strip()
        return Record(required_text(cells[text], "description"), label=name)

    dataset = table.records(read_row)
    if dataset.problems:
        raise BadRowsError(table.source, dataset.problems, "Correct them.")
    return dataset.records
