"""The many ways to hand a model its input, brought to one stream of records."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bertie.datasets.reading import FEATURED, Part, Unlabelled
from bertie.errors import InputError, listed
from bertie.formats.sources import Source
from bertie.formats.tables.markup import without_markup
from bertie.formats.tables.records import Reading, Record
from bertie.formats.tables.table import Table, is_empty
from bertie.settings import ReadSettings
from bertie.tasks.base import Task


class Listed:
    """Inputs that were given one by one, in the shape of a table's."""

    def __init__(self, records: list[Record], are_markup: bool) -> None:
        """A model that learnt from HTML's visible text is given that here too."""
        paired = any(record.pair is not None for record in records)
        self.table = Table("the input", ["text", "text_pair"][: 1 + paired])
        self.text_columns = self.table.header
        self.sample, self._cells = records, [[r.text, r.pair][: 1 + paired] for r in records]
        for line, record in enumerate(records, 1):
            record.line = line
            if are_markup:
                record.text = without_markup(record.text)
                record.pair = record.pair and without_markup(record.pair)

    def parts(self) -> Iterator[Part]:
        yield Part(self.sample, self._cells)

    checked_parts = parts

    def checked_rows(self) -> Iterator[tuple[Record, list[Any]]]:
        return zip(self.sample, self._cells, strict=True)


@dataclass(frozen=True)
class Inputs:
    """A call's inputs. A string is a text, a tuple a pair, a dict named fields, and a list many."""

    given: Any
    file: Source = None
    pair: str | None = None  # goes with every text
    choices: Sequence[str] = ()  # go with every text

    def __post_init__(self) -> None:
        if (self.given is None) == (self.file is None):
            raise InputError("Give either texts or an --input file, and not both.")

    @property
    def is_single(self) -> bool:
        return isinstance(self.given, str | tuple | Mapping)

    @property
    def is_tabular(self) -> bool:
        """Whether the inputs are a data frame or one of its columns."""
        return hasattr(self.given, "shape")

    @property
    def source(self) -> Source:
        """The file or data frame, where the input is one."""
        is_frame = any(hasattr(type(self.given), name) for name in ("columns", "column_names"))
        return self.given if is_frame or isinstance(self.given, os.PathLike) else self.file

    def open(
        self, kind: type[Task], settings: ReadSettings, like: Reading
    ) -> "Unlabelled | Listed":
        def from_table(source: Source) -> Unlabelled:
            if self.pair is not None or self.choices:
                raise InputError("--pair, --context and --choice go with texts, not with a table.")
            return Unlabelled(kind, source, settings, like)

        if self.source is not None:
            return from_table(self.source)
        many = isinstance(self.given, Iterable) and not self.is_single
        values = list(self.given) if many else [self.given]
        if values and all(isinstance(value, Mapping) for value in values):
            return from_table(values)
        is_column = many and not isinstance(self.given, list)  # a Series or an array has gaps
        records: list[Record] = []
        for value in values:
            if isinstance(value, Mapping):
                records += [record for record, _ in from_table([value]).checked_rows()]
            else:
                records.append(self._record("" if is_column and _is_missing(value) else value))
        features = like.conventions.get("features") if kind.name in FEATURED else None
        if features and any(record.features is None for record in records):
            raise InputError(
                f"The model reads the column {listed(features)} beside the text. Give a file with "
                "those, or each row as named fields."
            )
        return Listed(records, like.conventions.get("markup", False) and kind.reads_whole_texts)

    def _record(self, value: Any) -> Record:
        match value:
            case str():
                return Record(value, self.pair, choices=tuple(self.choices))
            case tuple([str(first), str(second)]) if self.pair is None:
                return Record(first, second, choices=tuple(self.choices))
        raise InputError(
            f"Cannot read {value!r:.80}. An input is a text, a tuple of two texts, or a dict of "
            "named fields; many inputs go in a list."
        )


def _is_missing(value: Any) -> bool:
    """None, NaN or pandas' own marks, which a column of texts has for an empty cell."""
    is_pandas_mark = type(value).__name__ in ("NAType", "NaTType")
    return is_pandas_mark or (not isinstance(value, str) and is_empty(value))
