"""Numbers as people write them, with a decimal point or a decimal comma."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from bertie.errors import InputError
from bertie.formats.tables.table import SAMPLE_ROWS, BadRowError, Column, Table, required_text

_NUMERIC = re.compile(r"[+\-\u2212]?(\d[\d.,'\u00a0\u202f ]*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_DECIMAL = re.compile(r"[+-]?\d+[.,]\d+")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def looks_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip()))


def parse_number(cell: Any, decimal_mark: str = ".") -> float:
    text = required_text(cell, "label").strip()
    if isinstance(cell, str):
        group = re.escape("," if decimal_mark == "." else ".") + "' "
        plain = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
        if re.match(rf"[+-]?\d{{1,3}}([{group}]\d{{3}})+($|{re.escape(decimal_mark)})", plain):
            plain = re.sub(f"[{group}]", "", plain)
        if re.search(f"[{group}_]", plain):
            raise BadRowError(f"the label {text!r} is not a number like the others")
        text = plain.replace(decimal_mark, ".")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadRowError(f"the label {text!r} is not a number")
    return number


def decimal_mark(table: Table, column: Column) -> str:
    """The mark that the cells show. `1,234` and `1.234` alone show nothing."""
    cells = [c.strip() for c in column.values if isinstance(c, str) and looks_numeric(c)]
    if shown := shown_mark(cells):
        return shown
    doubtful = [cell for mark in ",." for cell in cells if mark in cell]
    if not doubtful:
        return "."
    others = (c.strip() for _, row in table.rows[:SAMPLE_ROWS] for c in row if isinstance(c, str))
    plain = (c for c in others if _DECIMAL.fullmatch(c) and not _EITHER_MARK.fullmatch(c))
    elsewhere = set(_shown_marks(plain))
    # Spreadsheets separate with semicolons exactly where the comma is the decimal mark.
    if table.delimiter == ";" and ("," in doubtful[0] or elsewhere == {","}):
        return ","
    # Decimals would hardly have 950 beside them, and one who writes 1.200 would not write 85.
    digits = "1,3" if any(cell.endswith("0") for cell in doubtful) else "3"
    has_wholes = any(re.fullmatch(rf"[+-]?(?!0)\d{{{digits}}}", cell) for cell in cells)
    is_usual = table.delimiter in (None, ",") and not has_wholes
    if "," not in doubtful[0] and (is_usual or elsewhere == {"."}):
        return "."
    raise InputError(
        f"{table.source}: in column {column.name!r}, {doubtful[0]!r} could have a decimal "
        "mark or a thousands separator. Add --decimal-mark=point or --decimal-mark=comma."
    )


def shown_mark(cells: Iterable[Any]) -> str | None:
    """The decimal mark, where these cells alone leave no doubt."""
    numbers = (cell.strip() for cell in cells if isinstance(cell, str) and looks_numeric(cell))
    shown = _shown_marks(cell for cell in numbers if not _EITHER_MARK.fullmatch(cell))
    return max(".,", key=shown.count) if shown else None


def _shown_marks(cells: Iterable[str]) -> list[str]:
    shown = []
    for cell in cells:
        if marks := re.findall("[.,]", cell):
            groups_thousands = marks.count(marks[-1]) > 1
            shown.append(".,".replace(marks[-1], "") if groups_thousands else marks[-1])
    return shown
