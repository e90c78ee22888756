"""What a label means, as texts that can stand in for examples: its name, and its descriptions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bertie.errors import InputError, listed
from bertie.formats.sources import Expected, Source, open_table
from bertie.formats.tables.labels import label_key, sorted_names, spelt_as_in
from bertie.formats.tables.records import NO_ROW, Dataset, Record, records_in_columns
from bertie.formats.tables.table import cell_text, is_empty
from bertie.notes import warn
from bertie.settings import ReadSettings
from bertie.tasks.base import TrainableTask
from bertie.tasks.pooled import PooledTask

_LABEL_COLUMNS = ("label", "name", "class", "category", "intent")
_TEXT_COLUMNS = ("description", "definition", "text")


def name_as_words(label: str) -> str | None:
    """`card_arrival` or `CardArrival` as `card arrival`. None for a number or a code."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_\-./:]+", " ", label)
    words = spaced.lower().split()
    is_code = re.fullmatch(r"(label|class|cat|c)? ?\d+|true|false", " ".join(words))
    has_word = any(word.isalpha() and (len(word) > 1 or not word.isascii()) for word in words)
    return " ".join(words) if has_word and not is_code else None


def named_classes(classes: Sequence[str]) -> list[Record]:
    """Each class that `--classes` lists, with its name in words as its text."""
    names = [" ".join(name.split()) for name in classes]
    if "" in names or len(set(map(label_key, names))) < max(len(names), 2):
        raise InputError(
            f"--classes takes two or more different names, and not {listed(names)}. Separate them "
            "with commas."
        )
    return [Record(name_as_words(name) or "", label=name) for name in names]


def require_words(records: Sequence[Record]) -> None:
    """Refuses classes of which nothing is known but a code."""
    described = {name for record in records if record.text for name in record.label_names}
    if codes := [n for record in records for n in record.label_names if n not in described]:
        raise InputError(
            f"The name of the class {listed(codes)} says nothing of its texts. Name it in words."
        )


def read_descriptions(source: Source, encoding: str | None) -> list[Record]:
    """A table of labels and descriptions, or one object that maps each label to its own.

    A label without a description has its name in words.
    """
    source = [source] if isinstance(source, Mapping) else source
    expected = Expected(True, _LABEL_COLUMNS + _TEXT_COLUMNS, tagged=False)
    table = open_table(source, ReadSettings(encoding=encoding), expected)
    is_object = len(table.rows) == 1 and table.delimiter is None
    if is_object and not table.find(*_LABEL_COLUMNS):
        ((line, row),) = table.objects()
        table = table.rebuilt([(line, {"label": name, "text": cell}) for name, cell in row.items()])
    label, text = table.find(*_LABEL_COLUMNS), table.find(*_TEXT_COLUMNS)
    if len(table.columns) == 2 and not (label and text):
        first, second = table.columns
        label, text = (second, first) if label is second or text is first else (first, second)
    if len(table.columns) == 1:
        label = text = table.columns[0]
    if not (label and text):
        raise InputError(
            f"{table.source} has the columns {listed(table.header)}. Label descriptions need "
            "two, called 'label' and 'description'."
        )
    records = records_in_columns(table, label, label)
    for record, cell in zip(records, text.cells, strict=True):
        is_described = text is not label and not is_empty(cell)
        record.text = cell_text(cell) if is_described else name_as_words(record.label) or ""
    return records


def with_described_labels(
    data: Dataset, descriptions: list[Record], kind: type[TrainableTask]
) -> Dataset:
    """Spells the descriptions' labels as the data does. One that the data lacks is a label too."""
    known, new = sorted_names(data.label_names), list[Record]()
    for record in descriptions:
        assert issubclass(kind, PooledTask)
        name = spelt_as_in([*known, *(n for r in new for n in r.label_names)], record.label)
        record.label = kind.label_named(name)
        if name not in known:
            new.append(record)
    require_words(new)
    if new and known:
        names = listed(dict.fromkeys(name for record in new for name in record.label_names))
        warn(f"No row has the labels {names}, so only their names and descriptions teach them.")
    return replace(data, records=[*data.records, *(replace(r, line=NO_ROW) for r in new)])
