"""Workbooks: xlsx, xls and ods."""

import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from bertie.errors import InputError, listed, suggestion
from bertie.formats.decoding import InputFile
from bertie.formats.tables.headers import has_names, is_filled, table_of_cells
from bertie.formats.tables.table import Row, Table, column_key
from bertie.notes import note
from bertie.settings import ColumnName, ReadSettings

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)><(?!/)')
_MOST_EMPTY_CELLS = 2_000_000


def open_workbook(file: InputFile, settings: ReadSettings, names: Collection[str]) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with file.open_bytes() as content:
        stored = io.BytesIO(content.read())
    _refuse_far_off_cells(stored, file.name)
    try:
        book = CalamineWorkbook.from_filelike(stored)
        listing = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if settings.sheet is None:
            wanted = [sheet.name for sheet in listing if sheet.visible == SheetVisibleEnum.Visible]
        else:
            wanted = [_sheet_named(settings.sheet, [sheet.name for sheet in listing], file.name)]
        sheets = {name: book.get_sheet_by_name(name) for name in wanted}
    except CalamineError as error:
        raise InputError(
            f"{file.name} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV, "
            "with no password."
        ) from None

    def rows_of(name: str) -> Iterator[Row]:
        if not sheets[name].height:
            return
        for line, cells in enumerate(sheets[name].iter_rows(), 1):
            # A sheet has only floats, but shows 7.0 as 7.
            shown = [int(c) if isinstance(c, float) and c.is_integer() else c for c in cells]
            yield Row(line, shown)

    tops = {name: list(islice(filter(is_filled, rows_of(name)), 20)) for name in sheets}
    filled = [name for name, top in tops.items() if top]
    tables = [name for name in filled if any(has_names(row, names) for row in tops[name])] or filled
    if not tables:
        raise InputError(f"{file.name} is empty. Check the file, or name a hidden --sheet.")
    if len(tables) > 1:
        raise InputError(f"{file.name} has tables in {listed(tables)}. Choose one with --sheet.")
    if len(filled) > 1:
        note(f"{file.name}: reading the sheet {tables[0]!r}. To read another, use --sheet.")
    table = table_of_cells(file.name, lambda: rows_of(tables[0]), settings.header, names)
    return replace(table, format="a workbook")


def _refuse_far_off_cells(stored: io.BytesIO, source: str) -> None:
    """The reader fills in every cell up to the last, which one stray cell can make billions."""
    far = ""
    with (
        suppress(zipfile.BadZipFile, zlib.error, OSError, ValueError, RuntimeError, EOFError),
        zipfile.ZipFile(stored) as book,
    ):
        for name in book.namelist():
            cells = _FILLED_CELL.findall(book.read(name)) if "worksheets/" in name else []
            if not cells:
                continue
            right = max(cells, key=lambda cell: (len(cell[0]), cell[0]))
            rows = int(cells[-1][1])
            width = sum((letter - 64) * 26**n for n, letter in enumerate(right[0][::-1]))
            if rows * width - 20 * len(cells) > _MOST_EMPTY_CELLS:
                far = " and ".join(dict.fromkeys(b"".join(c).decode() for c in (right, cells[-1])))
    stored.seek(0)
    if far:
        raise InputError(
            f"{source} has a sheet whose cells reach as far as {far}, with almost nothing in "
            "between. Clear what lies outside the table, or save the table as CSV."
        )


def _sheet_named(sheet: ColumnName, names: list[str], source: str) -> str:
    by_key = {str(number): name for number, name in enumerate(names, 1)}
    by_key |= {column_key(name): name for name in names if isinstance(sheet, str)}
    if column_key(str(sheet)) not in by_key:
        raise InputError(f"{source} has no sheet {sheet!r}. {suggestion(str(sheet), names)}")
    return by_key[column_key(str(sheet))]
