"""Rows that name their own fields: JSON, JSON Lines, lists of dicts and data frames."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from bertie.errors import InputError, Problem
from bertie.formats.decoding import InputFile
from bertie.formats.tables.table import DEEPEST_NESTING, Row, Table, check_width, is_empty

Numbered = Iterable[tuple[int, Any]]
Read = Callable[[], Numbered]  # gives each row's line and value
_TOO_DEEP = f"is nested more than {DEEPEST_NESTING} deep"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep only the last value of a repeated key."""
    found = dict(pairs)
    if len(found) < len(pairs) and (lost := [k for k, v in pairs if v != found[k]]):
        raise ValueError(f"an object has the key {lost[0]!r} twice")
    return found


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def table_of_objects(source: str, read: Read) -> Table:
    """A column for each field that any row has."""
    keys: dict[Any, None] = {}
    for _, value in read():
        if isinstance(value, Mapping):
            keys |= dict.fromkeys(value)
            check_width(source, len(keys))

    def rows() -> Iterator[Row | Problem]:
        for line, value in read():
            if isinstance(value, Problem):
                yield value
            elif not isinstance(value, Mapping):
                yield Problem(line, f"is a {type(value).__name__}, not an object with named fields")
            elif is_too_deep(value):
                yield Problem(line, _TOO_DEEP)
            else:
                yield Row(line, [_plain(value.get(key)) for key in keys])

    return Table(source, [str(key) for key in keys], stream=rows)


def is_json_lines(head: str, suffix: str) -> bool:
    """Whether a JSON file has an object on each line, whatever its name says."""
    first, _, rest = head.strip().partition("\n")
    has_list_rows = rest and re.match(r'\[\s*".*\]\s*$', first)
    if first.strip() == "{" or (first.startswith("[") and not has_list_rows):
        return False
    return suffix in (".jsonl", ".ndjson") or bool(re.search(r"^\{.*\}\s*$", rest, re.MULTILINE))


def parse_json(file: InputFile) -> Any:
    """One document. Indented objects that follow one another are read as a list."""
    text, values, place = file.text(), [], 0
    try:
        while start := re.compile(r"\S").search(text, place):
            value, place = _DECODER.raw_decode(text, start.start())
            values.append(value)
    except RecursionError:
        raise InputError(f"{file.name} {_TOO_DEEP}. Check that it is the right file.") from None
    except ValueError as error:
        raise InputError(f"{file.name} is not valid JSON ({error}). Correct that place.") from None
    if any(isinstance(value, dict | list) and is_too_deep(value) for value in values):
        raise InputError(f"{file.name} {_TOO_DEEP}. Check that it is the right file.")
    return values[0] if len(values) == 1 else values


def json_lines(file: InputFile) -> Numbered:
    for line, content in enumerate(file.lines(), 1):
        if content.strip():
            try:
                yield line, as_object(_DECODER.decode(content.strip().removesuffix(",")))
            except RecursionError:
                yield line, Problem(line, _TOO_DEEP)
            except ValueError as error:
                fault = f"is not valid JSON ({getattr(error, 'msg', error)})"
                yield line, Problem(line, fault, content)


def rows_in_memory(frame: Any) -> list[Any]:
    """The rows of a list, a pandas or polars frame, or an Arrow table."""
    if hasattr(frame, "notna") and hasattr(frame, "columns"):
        if set(frame.index.names).isdisjoint([None, *frame.columns]):
            frame = frame.reset_index()
        frame = frame.astype(object).where(frame.notna(), None).to_dict("records")
    for method in ("to_dicts", "to_pylist"):
        if hasattr(frame, method):
            frame = getattr(frame, method)()
    if isinstance(frame, Mapping) or not isinstance(frame, Iterable):
        kind = type(frame).__name__
        raise InputError(f"Cannot read a {kind}. Give a path, a list of dicts or a data frame.")
    return [{"text": None} if is_empty(row) else as_object(row) for row in frame]


def as_object(row: Any) -> Any:
    """A text or a list as an object. A list's fields are numbered, but for spaCy's pairs."""
    if not isinstance(row, list | tuple):
        return {"text": row} if isinstance(row, str) else row
    if [type(cell) for cell in row] == [str, dict]:
        return {"text": row[0], **row[1]}
    return {str(number): cell for number, cell in enumerate(row, 1)}


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        contents = (item.values() if isinstance(item, Mapping) else item for item in level)
        if not (level := [x for inner in contents for x in inner if isinstance(x, dict | list)]):
            return False
    return True


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
