"""The many ways to hand a model its input, brought to one list of records."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bertie.errors import InputError
from bertie.formats.records import Record, Table
from bertie.formats.sources import Source
from bertie.settings import ReadSettings
from bertie.tasks.base import Task
from bertie.tasks.reading import read_for


@dataclass(frozen=True)
class Inputs:
    """A string is a text, a tuple a pair, a dict named fields, and a list always many inputs."""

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
    def source(self) -> Source:
        """The file or data frame, where the input is one."""
        is_frame = any(hasattr(type(self.given), name) for name in ("columns", "column_names"))
        return self.given if is_frame or isinstance(self.given, os.PathLike) else self.file

    def read(
        self, kind: type[Task], settings: ReadSettings, remembered: Mapping[str, Any]
    ) -> tuple[Table | None, list[Record]]:
        def from_table(source: Source) -> tuple[Table, list[Record]]:
            if self.pair is not None or self.choices:
                raise InputError("--pair, --context and --choice go with texts, not with a table.")
            table, dataset = read_for(kind, source, settings, remembered, labelled=False)
            return table, dataset.records

        if self.source is not None:
            return from_table(self.source)
        many = isinstance(self.given, Iterable) and not self.is_single
        values = list(self.given) if many else [self.given]
        if values and all(isinstance(value, Mapping) for value in values):
            return from_table(values)
        records = [
            from_table([v])[1][0] if isinstance(v, Mapping) else self._record(v) for v in values
        ]
        for line, record in enumerate(records, 1):
            record.line = line
        return None, records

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
