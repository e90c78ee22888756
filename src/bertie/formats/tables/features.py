"""Side columns as people type them: numbers, yes and no, dates and categories."""

import datetime
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from bertie.errors import InputError
from bertie.formats.tables.labels import flag_value, label_key
from bertie.formats.tables.numbers import decimal_mark, looks_numeric, parse_number, shown_mark
from bertie.formats.tables.table import BadRowError, Column, Table, cell_text, id_text, is_empty

Spelling = Mapping[str, Any]  # a column's kind, with its decimal mark or the order of its dates

FEW_VALUES = 12
_UNKNOWN = ("n/a", "#n/a", "na", "nan", "nat", "null", "none", "unknown", "-", "--", "?")
_YES_OR_NO = {
    **dict.fromkeys(("yes", "y", "ja", "oui", "s\u00ed", "si", "wahr", "vrai"), True),
    **dict.fromkeys(("no", "n", "nein", "non", "falsch", "faux"), False),
}
_CURRENCY = re.compile(r"[$\u00a3\u00a5\u20a0-\u20bf%]|\b(?:USD|EUR|GBP|CHF)\b")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(?:\d{4}|\d\d)\b")
_DATE = re.compile(
    rf"{_DAY_AND_MONTH.pattern}|\d{{4}}[/.-]\d\d?[/.-]\d|.*[a-z]{{3}}.*\b\d{{4}}\b|\d\d?-[a-z]{{3}}-\d\d",
    re.I,
)


def spelling_of(table: Table, column: Column, known: Spelling | None, mark: str | None) -> Spelling:
    """What a column holds. Its kind is `known` from a model's file, but it may be spelt anew."""
    cells = [cell for cell in column.values if str(cell).strip().lower() not in _UNKNOWN]
    kind = known["kind"] if known else _kind_of(table, column, cells)
    if kind == "date":
        return {"kind": kind, "day_first": _is_day_first(table, column, cells, known)}
    if kind == "category":
        return {"kind": kind}
    bare = [_bare(cell) if isinstance(cell, str) else cell for cell in column.cells]
    mark = mark or shown_mark(bare) or (known or {}).get("mark")
    numbers = table if mark else table.with_cells(column, bare)
    return {"kind": kind, "mark": mark or decimal_mark(numbers, numbers.columns[column.index])}


def feature_value(cell: Any, name: str, spelling: Spelling) -> float | str | None:
    """A category's key, a number, or a date in days. None where the cell is empty."""
    kind, text = spelling["kind"], cell_text(cell, f"column {name!r}").strip()
    if is_empty(cell) or (kind != "category" and text.lower() in _UNKNOWN):
        return None
    if kind == "category":
        return label_key(id_text(text))
    if kind == "date" and (days := _days(text, spelling["day_first"])) is not None:
        return days
    if kind == "number" and (flag := _flag(text)) is not None:
        return float(flag)
    if kind == "number":
        with suppress(BadRowError):
            number = parse_number(_bare(text) if isinstance(cell, str) else cell, spelling["mark"])
            return number / 100 if "%" in text else number
    raise BadRowError(f"{text!r:.40} in column {name!r} is not a {kind}")


def _flag(text: str) -> bool | None:
    return _YES_OR_NO.get(text.casefold(), flag_value(text))


def _bare(text: str) -> str:
    return re.sub(r"^\((.*)\)$", r"-\1", _CURRENCY.sub("", text).strip())


def _kind_of(table: Table, column: Column, cells: list[Any]) -> str:
    """A stray cell does not turn many numbers or dates into categories: it is a bad row."""
    texts = {str(cell).strip() for cell in cells}
    enough = len(texts) * (1 if len(texts) <= FEW_VALUES else 0.6)
    numbers = {text for text in texts if looks_numeric(_bare(text)) and not _DATE.match(text)}
    if texts and sum(text in numbers or _flag(text) is not None for text in texts) >= enough:
        return "number"
    if texts and sum(_days(text, False) is not None for text in texts) >= enough:
        return "date"
    if len(texts) > max(len(cells) / 2, FEW_VALUES) or not texts:
        has = "another value in nearly every row" if texts else "no values"
        raise InputError(
            f"{table.source}: column {column.name!r} has {has}, so it cannot be a --feature. If it "
            "is text, name it with another --text."
        )
    return "category"


def _is_day_first(
    table: Table, column: Column, cells: list[Any], known: Spelling | None
) -> bool | None:
    """None where no date has its day and month in an order that could be doubted."""
    dates = list(filter(None, (_DAY_AND_MONTH.match(str(cell).strip()) for cell in cells)))
    shown = {int(date[1]) > 12 for date in dates if max(int(date[1]), int(date[3])) > 12}
    if len(shown) == 1:
        return shown.pop()
    usual = True if dates and dates[0][2] == "." else (known or {}).get("day_first")
    if dates and (shown or usual is None):
        raise InputError(
            f"{table.source}: in column {column.name!r}, {dates[0][0]!r} could have its day first "
            "or its month. Write the dates as 2024-12-31."
        )
    return usual


@lru_cache(2**14)
def _days(text: str, day_first: bool | None) -> float | None:
    from dateutil import parser

    if len(text) > 60 or not _DATE.match(text):
        return None
    is_day_first, midnight = (
        bool(day_first and _DAY_AND_MONTH.match(text)),
        datetime.datetime(2000, 1, 1),
    )
    try:
        moment = parser.parse(text, default=midnight, ignoretz=True, dayfirst=is_day_first)
    except (ValueError, OverflowError):
        return None
    return moment.toordinal() + (moment.hour + moment.minute / 60) / 24
