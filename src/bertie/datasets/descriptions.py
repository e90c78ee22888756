"""What a label means, as texts that can stand in for examples: its name, and its descriptions."""

import re
from collections.abc import Mapping

from bertie.errors import InputError, listed
from bertie.formats.sources import Expected, Source, open_table
from bertie.formats.tables.records import Record, records_in_columns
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
    expected = Expected(True, _LABEL_COLUMNS + _TEXT_COLUMNS, tagged=False)
    table = open_table(source, ReadSettings(encoding=encoding), expected)
    if not table.find(*_LABEL_COLUMNS) and len(table.rows) == 1 and table.delimiter is None:
        ((line, row),) = table.objects()
        table = table.rebuilt([(line, {"label": name, "text": cell}) for name, cell in row.items()])
    label, text = table.find(*_LABEL_COLUMNS), table.find(*_TEXT_COLUMNS)
    if len(table.columns) == 2 and not (label and text):
        first, second = table.columns
        label, text = (second, first) if label is second or text is first else (first, second)
    if not (label and text):
        raise InputError(
            f"{table.source} has the columns {listed(table.header)}. Label descriptions need "
            "two, called 'label' and 'description'."
        )
    return records_in_columns(table, text, label)
