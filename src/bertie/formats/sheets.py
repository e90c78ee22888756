"""Streaming rows to CSV, xlsx or Parquet, so that text stays text wherever it is opened."""

import datetime
import math
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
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
_MAY_RUN = re.compile(rf"\0{_FORMULA.pattern}")  # among cells that are joined by that character
_ROW_GROUP_BYTES = 2**23
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}

Cells = Iterable[Sequence[Any]]
Block = Sequence[Any]  # the columns of some rows


class Survey:
    """What a writer must know of all rows before it is given the first."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self._longest_cell = 0
        self._types: list[set[type]] = [set() for _ in range(width)]

    def add(self, rows: Sequence[Sequence[Any]]) -> None:
        self.rows += len(rows)
        for types, cells in zip(self._types, zip(*rows, strict=True), strict=False):
            if set(map(type, cells)) != {str}:
                types.update(_kind(cell) for cell in cells if cell is not None)
                cells = tuple(cell for cell in cells if isinstance(cell, str))
            if cells:
                types.add(str)
                self._longest_cell = max(self._longest_cell, *map(len, cells))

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


def _kind(cell: Any) -> type:
    has_zone = getattr(cell, "tzinfo", None) is not None
    is_huge = isinstance(cell, int) and abs(cell) >= 2**53
    return str if has_zone or is_huge or isinstance(cell, str) else type(cell)


def write_rows(out: Path, names: list[str], rows: Sequence[Sequence[Any]]) -> None:
    """Writes rows that are all in memory."""
    survey = Survey(len(names))
    survey.add(rows)
    survey.check_fits(out)
    write_blocks(out, names, [list(zip(*rows, strict=True))] if rows else [], survey.kinds(), None)


def write_blocks(
    out: Path,
    names: list[str],
    blocks: Iterable[Block],
    kinds: list[type],
    schema: Any,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the format that the suffix names. `schema` is Arrow's, for columns from Parquet.

    Only Parquet takes `metadata`, and a matrix as a column.
    """
    rows = chain.from_iterable(zip(*block, strict=True) for block in blocks)
    if out.suffix.lower() in JSON_SUFFIXES:
        write_objects(out, (dict(zip(names, map(finite, row), strict=True)) for row in rows))
        return
    with whole_file(out) as partial:
        match out.suffix.lower():
            case ".xlsx":
                _write_workbook(partial, names, rows)
            case ".parquet":
                _write_parquet(partial, names, blocks, kinds, schema, metadata)
            case suffix:
                _write_delimited(partial, names, blocks, "," if suffix == ".csv" else "\t")


def _as_text(value: Any) -> str:
    if isinstance(value, (list, tuple, dict, bool)):
        return to_json(value)
    return "" if value is None else encodable(str(value))


def _write_delimited(path: Path, names: list[str], blocks: Iterable[Block], delimiter: str) -> None:
    guarded = 0

    def safe(text: str) -> str:
        nonlocal guarded
        if _FORMULA.match(text) and not looks_numeric(text):
            guarded += 1
            return "'" + text
        return text

    def texts(cells: Sequence[Any]) -> Iterable[str]:
        """A column's cells as they are written. Most columns can be checked as a whole."""
        kinds = set(map(type, cells))
        if kinds <= {float, int}:
            return map(repr, cells)
        if kinds == {bool}:
            return map(("false", "true").__getitem__, cells)
        if kinds != {str} or encodable(joined := "\0".join(cells)) != joined:
            cells = list(map(_as_text, cells))
            joined = "\0".join(cells)
        if _MAY_RUN.search("\0" + joined):
            cells = list(map(safe, cells))
        if not any(mark in joined for mark in (delimiter, '"', "\r", "\n")):
            return cells
        return [
            '"' + c.replace('"', '""') + '"'
            if delimiter in c or '"' in c or "\n" in c or "\r" in c
            else c
            for c in cells
        ]

    # The csv module takes three times as long. Excel reads UTF-8 only after a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        for block in chain([[[name] for name in names]], blocks):
            lines = map(delimiter.join, zip(*map(texts, block), strict=True))
            file.write("\r\n".join(lines) + "\r\n")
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
    blocks: Iterable[Block],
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

    def batch(block: Block) -> Any:
        columns = (
            column if kind is not None else [None if v is None else _as_text(v) for v in column]
            for column, kind in zip(block, types, strict=True)
        )
        return pyarrow.record_batch(list(map(_typed, columns, schema)), schema=schema)

    # Vectors neither repeat nor compress, and trying takes longer than all the rest.
    others = [name for name, kind in zip(names, kinds, strict=True) if kind is not np.ndarray]
    packing = {"use_dictionary": others, "write_statistics": others}
    with parquet.ParquetWriter(
        path, schema, compression=dict.fromkeys(others, "snappy"), **packing
    ) as writer:
        for group in within_budget(map(batch, blocks), attrgetter("nbytes"), _ROW_GROUP_BYTES):
            writer.write_table(pyarrow.Table.from_batches(group))


def _typed(values: Any, field: Any) -> Any:
    import pyarrow

    if isinstance(values, np.ndarray):
        edges = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
        return pyarrow.ListArray.from_arrays(edges, values.ravel())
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
