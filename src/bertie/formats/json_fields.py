"""The fields of nested JSON objects, each named by its path, such as `intents.patterns`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from bertie.formats.tables.columns import ALL_TEXT_NAMES
from bertie.formats.tables.table import column_key, is_phrase

ENTITY_NAMES = ("entities", "spans", "ents", "ner")
# What these hold is a part of one row, and a task reads it whole.
_WHOLE_NAMES = (
    *ENTITY_NAMES,
    "choices",
    "options",
    "cats",
    "evidence",
    "scores",
    "guess",
    "targets",
)
_EXAMPLE_NAMES = (
    *("patterns", "examples", "utterances", "phrases", "trainingphrases", "samples"),
    *("queries", "questions", "qas", "texts"),
)
_MOST_ITEMS = 50  # of a list, to tell what it holds


@dataclass
class Field:
    """One path, and what some objects hold there."""

    path: tuple[str, ...]
    values: list[Any] = field(default_factory=list)  # with each list of plain values spread out
    is_list: bool = False  # of plain values
    is_in_list: bool = False  # of objects

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def key(self) -> str:
        return column_key(self.path[-1])

    @property
    def keys(self) -> set[str]:
        """Those of every step of its path."""
        return set(map(column_key, self.path))

    @property
    def distinct(self) -> int:
        """How many different values it has."""
        return len(set(map(repr, self.values)))

    @property
    def is_text(self) -> bool:
        return 2 * sum(isinstance(value, str) for value in self.values) > len(self.values)

    @property
    def is_prose(self) -> bool:
        texts = [v for v in self.values if isinstance(v, str) and (" " in v or len(v) > 5)]
        return 2 * sum(map(is_phrase, texts)) > len(self.values)

    @property
    def holds_examples(self) -> bool:
        """Whether its name says that each item of its list is an example of its own."""
        if self.is_list and self.key == "text":
            return self.is_prose
        if self.is_list:
            return self.key in _EXAMPLE_NAMES and self.is_text
        is_named = not self.keys.isdisjoint(_EXAMPLE_NAMES)
        return is_named and self.is_in_list and self.key in ALL_TEXT_NAMES

    def is_called(self, name: str) -> bool:
        """Whether a user's name is its path, with or without that of the rows themselves."""
        return name == self.name or name.endswith(f".{self.name}")


def is_one_value(key: str, value: Any) -> bool:
    """Whether it is a list of spans, answers or choices, which is never taken apart."""
    key = column_key(key)
    if key in _WHOLE_NAMES or key.endswith("answers"):
        return True
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, list):
        return len(first) == 3 and isinstance(first[0], int) and isinstance(first[1], int)
    is_span = isinstance(first, dict) and not {"start", "start_offset", "span"}.isdisjoint(first)
    return is_span and key in ("annotations", "labels", "label")


def fields_of(objects: Iterable[Any]) -> list[Field]:
    """Every path at which some of the objects hold a value."""
    fields: dict[tuple[str, ...], Field] = {}
    for value in (value for value in objects if isinstance(value, Mapping)):
        for path, leaf, is_in_list in _leaves(value, (), False):
            found = fields.setdefault(path, Field(path))
            is_list = isinstance(leaf, list) and not is_one_value(path[-1], leaf)
            found.values += leaf[:_MOST_ITEMS] if is_list else [leaf]
            found.is_list |= is_list
            found.is_in_list |= is_in_list
    return [found for found in fields.values() if found.values]


def _leaves(
    value: Any, path: tuple[str, ...], is_in_list: bool
) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
    if path and is_one_value(path[-1], value):
        yield path, value, is_in_list
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, str(key)), is_in_list)
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        for item in value[:_MOST_ITEMS]:
            yield from _leaves(item, path, True)
    elif value is not None:
        yield path, value, is_in_list


def values_at(value: Any, path: tuple[str, ...]) -> list[Any]:
    """What an object holds at a path: one value for each item of any list on the way."""
    if not path:
        return [] if value is None else [value]
    if isinstance(value, list):
        kept = (i for i in value if not (isinstance(i, Mapping) and i.get("status") == "discarded"))
        return [found for item in kept for found in values_at(item, path)]
    return values_at(value.get(path[0]), path[1:]) if isinstance(value, Mapping) else []
