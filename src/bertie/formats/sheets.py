"""Streaming rows to CSV, xlsx or Parquet, so that text stays text wherever it is opened."""

import csv
import datetime
import math
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import within_budget
from bertie.errors import InputError, counted
from bertie.files import whole_file
from bertie.formats.sources import JSON_SUFFIXES
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.table import MOST_COLUMNS
from bertie.formats.writing import to_json, write_objects
from bertie.model.tokenizer import encodable
from bertie.notes import note

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_SHEET_ROWS, _SHEET_CELL, _SHEET_DIGITS = 1_048_576, 32_767, 15
_FORMULA = re.compile(r"'*\s*[=+\-@]")  # also after apostrophes, so that the guard can be undone
_ROW_GROUP_CHARACTERS = 2**21
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}

Cells = Iterable[Sequence[Any]]


class Survey:
    """What a writer must know of all rows before it is given the first."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self._longest_cell = 0
        self._types: list[set[type]] = [set() for _ in range(width)]

    def add(self, cells: Sequence[Any]) -> None:
        self.rows += 1
        for types, cell in zip(self._types, cells, strict=True):
            if isinstance(cell, str):
                if len(cell) > self._longest_cell:
                    self._longest_cell = len(cell)
                types.add(type(cell))
                continue
            has_zone = getattr(cell, "tzinfo", None) is not None
            if has_zone or (isinstance(cell, int) and abs(cell) >= 2**53):
                types.add(str)
            elif cell is not None:
                types.add(type(cell))

    def kinds(self) -> list[type]:
        """Each column's one type. A mixed column is text."""
        return [
            next(iter(types)) if len(types) == 1 else float if types == {int, float} else str
            for types in self._types
        ]

    def check_fits(self, out: Path) -> None:
        """Refuses a workbook that could not hold the rows, before any work is done."""
        is_too_big = self.rows >= _SHEET_ROWS or self._longest_cell > _SHEET_CELL
        if is_too_big and out.suffix.lower() == ".xlsx":
            raise _too_big_for_a_sheet()


def write_rows(
    out: Path,
    names: list[str],
    rows: Cells,
    kinds: list[type],
    schema: Any,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the format that the suffix names. `schema` is Arrow's, for columns from Parquet.

    Only Parquet takes `metadata`, and columns of vectors.
    """
    if out.suffix.lower() in JSON_SUFFIXES:
        write_objects(out, (dict(zip(names, map(finite, row), strict=True)) for row in rows))
        return
    with whole_file(out) as partial:
        match out.suffix.lower():
            case ".xlsx":
                _write_workbook(partial, names, rows)
            case ".parquet":
                _write_parquet(partial, names, rows, kinds, schema, metadata)
            case suffix:
                _write_delimited(partial, names, rows, "," if suffix == ".csv" else "\t")


def _as_text(value: Any) -> str:
    if isinstance(value, (list, tuple, dict, bool)):
        return to_json(value)
    return "" if value is None else encodable(str(value))


def _write_delimited(path: Path, names: list[str], rows: Cells, delimiter: str) -> None:
    guarded = 0

    def cell(value: Any) -> str:
        nonlocal guarded
        # These two are most of a prediction's cells, and never a formula.
        if (kind := type(value)) is float:
            return repr(value)
        if kind is bool:
            return "true" if value else "false"
        text = encodable(value) if kind is str else _as_text(value)
        if _FORMULA.match(text) and not looks_numeric(text):
            guarded += 1
            return "'" + text
        return text

    # Excel reads UTF-8 only after a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(cell, names))
        writer.writerows(map(cell, row) for row in rows)
    if guarded:
        note(
            f"Put an apostrophe before {counted(guarded, 'cell')} that a spreadsheet would run as "
            "a formula. Offsets count without it, and bertie reads the file back without it. The "
            "other formats, such as .xlsx, need none."
        )


def _write_workbook(path: Path, names: list[str], rows: Cells) -> None:
    if len(names) > MOST_COLUMNS:
        raise _too_big_for_a_sheet()
    import xlsxwriter
    from xlsxwriter.exceptions import FileCreateError

    with tempfile.TemporaryDirectory(prefix="bertie-", ignore_cleanup_errors=True) as scratch:
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        book = xlsxwriter.Workbook(path, options)
        sheet = book.add_worksheet("predictions")
        formats = {kind: book.add_format({"num_format": f}) for kind, f in _TIME_FORMATS.items()}
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(names) - 1, 20)

        def write(row: int, column: int, value: Any) -> None:
            is_number = isinstance(value, float) and math.isfinite(value)
            if isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif is_number or (isinstance(value, int) and abs(value) < 10**_SHEET_DIGITS):
                sheet.write_number(row, column, value)
            elif type(value) in formats and _is_sheet_time(value):
                sheet.write_datetime(row, column, value, formats[type(value)])
            elif len(text := _as_text(value)) > _SHEET_CELL:
                raise _too_big_for_a_sheet()
            elif text.startswith("<r>") and text.endswith("</r>"):
                # The library would take this for its own markup, and write it unescaped.
                sheet.write_rich_string(row, column, text[0], text[1], text[2:])
            elif text:
                sheet.write_string(row, column, text)

        for row, values in enumerate(chain([names], rows)):
            for column, value in enumerate(values):
                write(row, column, value)
        sheet.autofilter(0, 0, row, len(names) - 1)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None


def _is_sheet_time(value: Any) -> bool:
    """Whether a sheet can hold it: one has no time zones, and no day before 1900."""
    return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900


def _write_parquet(
    path: Path,
    names: list[str],
    rows: Cells,
    kinds: list[type],
    kept: Any,
    metadata: Mapping[str, str] | None,
) -> None:
    import pyarrow
    from pyarrow import parquet

    known = {
        int: pyarrow.int64(),
        float: pyarrow.float64(),
        bool: pyarrow.bool_(),
        datetime.datetime: pyarrow.timestamp("us"),
        datetime.date: pyarrow.date32(),
        np.ndarray: pyarrow.list_(pyarrow.float32()),
    }
    types = [known.get(kind) for kind in kinds]  # None for text, and for lists as JSON
    if kept is not None:
        types[: len(kept)] = kept.types
    stored_types = [pyarrow.string() if kind is None else kind for kind in types]
    schema = pyarrow.schema(zip(names, stored_types, strict=True), metadata)

    def size(row: Sequence[Any]) -> int:
        return sum(cell.size if isinstance(cell, np.ndarray) else len(str(cell)) for cell in row)

    with parquet.ParquetWriter(path, schema) as writer:
        for group in within_budget(rows, size, _ROW_GROUP_CHARACTERS):
            columns = [
                [v if kind is not None or v is None else _as_text(v) for v in column]
                for column, kind in zip(zip(*group, strict=True), types, strict=True)
            ]
            arrays = list(map(_typed, columns, schema))
            writer.write_batch(pyarrow.record_batch(arrays, schema=schema))


def _typed(values: list[Any], field: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_timestamp(field.type) and any(isinstance(v, str) for v in values):
        return pyarrow.array([v and str(v) for v in values]).cast(field.type)  # nanoseconds
    return pyarrow.array(values, field.type)


def _too_big_for_a_sheet() -> InputError:
    return InputError(
        f"A sheet holds {_SHEET_ROWS:,} rows, {MOST_COLUMNS:,} columns and {_SHEET_CELL:,} "
        "characters a cell, and these rows need more. Give --out a .csv, .jsonl or .parquet name."
    )


def distinct_names(columns: list[str], added: list[str], prefix: str = "predicted_") -> list[str]:
    """A table's own columns and those that we add, with no name twice."""
    names: list[str] = []
    for number, name in enumerate(columns, 1):
        names.append(f"{name} ({number})" if name in names else name)
    for name in added:
        while name in names:
            name = prefix + name
        names.append(name)
    return names


def finite(cell: Any) -> Any:
    """The cell, or None for NaN and infinity, which JSON lacks."""
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell
