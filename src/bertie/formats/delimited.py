"""CSV and its relatives: finding the delimiter, the quoting and the header."""

import csv
import re
from collections import Counter
from collections.abc import Collection

from bertie.errors import InputError, Problem, counted
from bertie.formats.columns import KNOWN_NAMES
from bertie.formats.numbers import looks_numeric
from bertie.formats.records import Row, Table, column_key
from bertie.notes import note

_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 1000
_LONGEST_CELL = 2**31 - 1


def read_delimited(
    text: str,
    source: str,
    delimiter: str | None,
    header: bool | None,
    expected_names: Collection[str] = (),
    likely_delimiter: str = ",",
) -> Table:
    lines = text.removesuffix("\n").split("\n")
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # Excel's own hint
        delimiter, lines[0] = delimiter or declared[1], ""
    names = KNOWN_NAMES | {column_key(name) for name in expected_names}
    delimiter = delimiter or _guess_delimiter(lines[:_SAMPLE_LINES], likely_delimiter, names)
    every_row = _split(lines, delimiter)
    rows = [row for row in every_row if _filled(row)]
    if not rows:
        raise InputError(f"{source} is empty. Check that it is the right file.")

    start = _first_table_row(rows, names)
    named = _is_header(rows[start], rows[start + 1 :], names) if header is None else header
    start = start if named else 0
    if start:
        note(f"{source}: skipped {counted(start, 'title row')} above the header.")
    if named:
        head, rows = rows[start], rows[start + 1 :]
        columns = [cell.strip() or str(number) for number, cell in enumerate(head.cells, 1)]
        rows = _without_repeats(head, rows, source)
        # A delimiter that ends the header alone adds no column.
        del columns[max(_last_filled(head), min(_usual_width(rows or [head]), len(columns))) :]
    else:
        columns = [str(number) for number in range(1, _usual_width(rows) + 1)]
        if header is None:
            note(f"{source}: line {rows[0].line} is read as data. If it is a header, add --header.")
    if len(columns) == 1 and rows:
        # With one column an empty line is an empty text, and predictions must stay in line.
        first = head.line + 1 if named else rows[0].line
        inner = (row for row in every_row if first <= row.line <= rows[-1].line)
        rows = [Row(row.line, row.cells or [""]) for row in inner]

    table = Table(source, columns, [], named=named, delimiter=delimiter)
    for row in rows:
        if len(row.cells) >= len(columns) >= _last_filled(row):
            table.rows.append(Row(row.line, row.cells[: len(columns)]))
        else:
            fault = f"has {counted(len(row.cells), 'cell')}, not {len(columns)}"
            hint = f"; quote any text that holds {delimiter!r}" * (len(row.cells) > len(columns))
            table.problems.append(Problem(row.line, fault + hint))
    return table


def split_literally(lines: list[str], delimiter: str) -> list[Row]:
    """With no quoting, as in GLUE's files."""
    return [Row(number, line.split(delimiter)) for number, line in enumerate(lines, 1)]


def _split(lines: list[str], delimiter: str) -> list[Row]:
    """Honours quotes, unless the file reads better with them as ordinary characters."""
    quoted = _split_quoted(lines, delimiter)
    if delimiter != "\t":
        return quoted
    literal = split_literally(lines, delimiter)
    # A writer that quotes never leaves a quote mark in an unquoted cell.
    bare_quotes = any('"' in cell and cell[0] != '"' for row in literal for cell in row.cells)
    filled = [row for row in literal if _filled(row)]
    regular = len({len(row.cells) for row in filled}) == 1 and len(filled[0].cells) > 1
    swallows_rows = sum(map(_filled, quoted)) < len(filled)
    return literal if regular and (bare_quotes or swallows_rows) else quoted


def _split_quoted(lines: list[str], delimiter: str) -> list[Row]:
    """A line whose quoting is broken is split literally, so it cannot swallow those after it."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    rows: list[Row] = []
    done = 0
    while done < len(lines):
        base = done
        remaining = (lines[index] + "\n" for index in range(base, len(lines)))
        reader = csv.reader(
            remaining, delimiter=delimiter, strict=True, skipinitialspace=delimiter in ",;"
        )
        try:
            for cells in reader:
                rows.append(Row(done + 1, cells))
                done = base + reader.line_num
        except csv.Error:
            rows.append(Row(done + 1, lines[done].split(delimiter)))
            done += 1
    return rows


def _guess_delimiter(lines: list[str], likely: str, names: Collection[str]) -> str:
    first = next((line for line in lines if line.strip()), "")
    if column_key(first.strip('"')) in names:
        return likely

    def merit(delimiter: str) -> tuple[bool, float]:
        rows = [row for row in _split(lines, delimiter) if _filled(row)]
        width = _usual_width(rows) if rows else 1
        share = sum(len(row.cells) == width for row in rows) / max(len(rows), 1)
        top = [row for row in rows[:10] if len(row.cells) > 1][:1]
        names_columns = any(_has_names(row, names) for row in top)
        regular = share if width > 1 and share > 0.5 else 0.0
        return names_columns, regular

    # The comma is last because on a tie it is the likeliest to belong to the text.
    best = max(_DELIMITERS, key=merit)
    return best if any(merit(best)) else likely


def _filled(row: Row) -> bool:
    return any(cell.strip() for cell in row.cells)


def _last_filled(row: Row) -> int:
    return max((number for number, cell in enumerate(row.cells, 1) if cell.strip()), default=0)


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _has_names(row: Row, names: Collection[str]) -> bool:
    return any(column_key(cell) in names for cell in row.cells)


def _first_table_row(rows: list[Row], names: Collection[str]) -> int:
    """Passes over titles: rows at the top that fill less of the width than the table does."""
    width = _usual_width(rows)
    for index, row in enumerate(rows[:10]):
        filled = sum(bool(cell.strip()) for cell in row.cells)
        if filled > 1 and len(row.cells) >= width:
            return index
        if _has_names(row, names) and (filled > 1 or len(row.cells) >= width):
            return index
    return 0


def _is_header(first: Row, rest: list[Row], names: Collection[str]) -> bool:
    """Each column votes: is its first cell like the cells below it?"""
    below = [row.cells for row in rest if len(row.cells) == len(first.cells)]
    votes = 0
    for index, cell in enumerate(map(str.strip, first.cells)):
        values = [value for cells in below if (value := cells[index].strip())]
        if not cell:
            continue
        if column_key(cell) in names and values.count(cell) < max(2, len(values) // 50):
            votes += 3
        elif len(cell.split()) > 4 or cell in values:
            votes -= 2
        elif values and all(map(looks_numeric, values)):
            votes += -2 if looks_numeric(cell) else 2
        elif len(set(values)) * 2 <= len(values) > 0:
            votes += 1
    return votes > 0


def _without_repeats(head: Row, rows: list[Row], source: str) -> list[Row]:
    """Files joined end to end repeat their header."""
    kept = [row for row in rows if row.cells != head.cells or len(head.cells) == 1]
    if len(kept) < len(rows):
        note(f"{source}: skipped {counted(len(rows) - len(kept), 'repeat')} of the header.")
    return kept
