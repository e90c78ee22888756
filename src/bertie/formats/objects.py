"""Rows that name their own fields: JSON, JSON Lines, lists of dicts and data frames."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from bertie.errors import InputError, Problem
from bertie.formats.records import Row, Table


def table_of_objects(
    source: str, numbered: Iterable[tuple[int, Any]], problems: Iterable[Problem] = ()
) -> Table:
    table = Table(source, [], [], list(problems))
    objects = []
    for line, value in numbered:
        if isinstance(value, Mapping):
            objects.append((line, value))
        else:
            fault = f"is a {type(value).__name__}, not an object with named fields"
            table.problems.append(Problem(line, fault))
    keys = list(dict.fromkeys(key for _, value in objects for key in value))
    table.columns = [str(key) for key in keys]
    table.rows = [Row(line, [_plain(value.get(key)) for key in keys]) for line, value in objects]
    return table


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON ({error}). Correct that place.") from None


def read_json_lines(text: str, source: str) -> Table:
    numbered, problems = [], []
    for line, content in enumerate(text.split("\n"), 1):
        try:
            if content.strip():
                numbered.append((line, json.loads(content, strict=False)))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep or too large")
            problems.append(Problem(line, f"is not valid JSON ({cause})"))
    return table_of_objects(source, numbered, problems)


def rows_of_frame(frame: Any) -> Iterable[Any]:
    """The rows of a pandas or polars frame or an Arrow table. Anything else is given back."""
    if hasattr(frame, "notna") and hasattr(frame, "columns"):
        frame = frame.astype(object).where(frame.notna(), None).to_dict("records")
    for method in ("to_dicts", "to_pylist"):
        if hasattr(frame, method):
            frame = getattr(frame, method)()
    if isinstance(frame, Mapping) or not isinstance(frame, Iterable):
        kind = type(frame).__name__
        raise InputError(f"Cannot read a {kind}. Give a path, a list of dicts or a data frame.")
    return frame


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
