"""From rows of cells, in a text file or a sheet, to a table: titles, the header, the width."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from statistics import mode
from typing import TypeGuard

from bertie.errors import NoRowsError, Problem, counted
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.table import SAMPLE_ROWS, Row, Table, check_width, column_key, is_empty
from bertie.notes import note

_MOST_TITLE_ROWS = 20
_NAME = re.compile(r"[^\W\d]\w*( \w+)?|")
_STRAY_HEADER = "looks like the header; move it to the top, or if it is data add --no-header"


def table_of_cells(
    source: str,
    read_rows: Callable[[], Iterator[Row | Problem]],
    named: bool | None,
    names: Collection[str],
    delimiter: str | None = None,
) -> Table:
    """The table that the rows hold. `names` are the keys of words that mark a row as the header."""
    sample = list(islice(filter(is_filled, read_rows()), SAMPLE_ROWS))
    if not sample:
        raise NoRowsError(source, "a table")
    check_width(source, max(len(row.cells) for row in sample))
    start = _first_table_row(sample, names)
    if named is None and any(_is_example(row, sample[start + 1 :]) for row in sample[:start]):
        start = 0
    has_header = is_header(sample[start], sample[start + 1 :], names) if named is None else named
    if head := sample[start] if has_header else None:
        header = [name or str(number) for number, name in enumerate(_texts(head), 1)]
        # A delimiter that ends the header alone adds no column.
        width = min(usual_width(sample[start + 1 :] or [head]), len(header))
        del header[max(_last_filled(head), width) :]
        if named is None and not has_names(head, names):
            note(
                f"{source}: line {head.line} is read as the header. If it is data, add --no-header."
            )
        if start:
            note(f"{source}: skipped {counted(start, 'title row')} above the header.")
    else:
        header = [str(number) for number in range(1, usual_width(sample) + 1)]
        if named is None:
            note(
                f"{source}: line {sample[0].line} is read as data. If it is a header, add --header."
            )
    first_line = head.line + 1 if head else 0
    may_stray = named is None and len(header) > 1 and not (head and has_names(head, names))
    counts = Counter(cell for row in sample for cell in _texts(row)) if may_stray else Counter()
    noted: set[int] = set()

    def rows() -> Iterator[Row | Problem]:
        gaps: list[Row] = []
        for row in read_rows():
            if isinstance(row, Problem):
                yield row
            elif row.line < first_line:
                continue
            elif not is_filled(row):
                # With one column an empty line is an empty text, and predictions must stay in line.
                if len(header) == 1:
                    gaps.append(Row(row.line, row.cells[:1] or [""]))
            elif head and row.cells == head.cells and len(header) > 1:
                if row.line not in noted:
                    note(f"{source}: skipped line {row.line}, which repeats the header.")
                noted.add(row.line)
            elif may_stray and _is_stray_header(row, counts, names):
                yield Problem(row.line, _STRAY_HEADER, " ".join(_texts(row)))
            else:
                if gaps:
                    yield from gaps
                    gaps.clear()
                yield row if len(row.cells) == len(header) else _fitted(row, len(header), delimiter)

    return Table(source, header, stream=rows, named=has_header, delimiter=delimiter)


def is_filled(row: Row | Problem) -> TypeGuard[Row]:
    if isinstance(row, Row):
        for cell in row.cells:
            if cell.strip() if type(cell) is str else not is_empty(cell):
                return True
    return False


def usual_width(rows: list[Row]) -> int:
    return mode(len(row.cells) for row in rows) if rows else 1


def has_names(row: Row, names: Collection[str]) -> bool:
    return any(column_key(cell) in names for cell in _texts(row))


def is_header(first: Row, rest: list[Row], names: Collection[str]) -> bool:
    """Whether the first row is a header. Each column votes: is that cell like those below it?"""
    votes = 0
    for cell, values in _with_values_below(first, rest):
        if column_key(cell) in names and values.count(cell) < max(2, len(values) // 50):
            votes += 3
        elif len(cell.split()) > 4 or cell in values:
            votes -= 2
        elif values and all(map(looks_numeric, values)):
            votes += -2 if looks_numeric(cell) else 2
        elif values and all(len(text.split()) > 2 for text in (cell, *values[:20])):
            votes -= 1
        elif len(set(values)) * 2 <= len(values) > 0:
            votes += 1
    return votes > 0


def _with_values_below(row: Row, rest: list[Row]) -> Iterator[tuple[str, list[str]]]:
    below = [_texts(other) for other in rest if len(other.cells) == len(row.cells)]
    for index, cell in enumerate(_texts(row)):
        if cell:
            yield cell, [cells[index] for cells in below if cells[index]]


def _is_example(row: Row, rest: list[Row]) -> bool:
    """Whether a row above the header is too like those below it to be a title."""
    columns = list(_with_values_below(row, rest))
    lacks_text = any(
        " " not in cell and all(" " in value for value in values)
        for cell, values in columns
        if values
    )
    return (
        len(columns) > 1
        and not lacks_text
        and any(
            cell in values or all(map(looks_numeric, [cell, *values]))
            for cell, values in columns
            if values
        )
    )


def _is_stray_header(row: Row, counts: Counter[str], names: Collection[str]) -> bool:
    """Whether it has only short names that no other row has, and a known one among them."""
    are_names = all(_NAME.fullmatch(str(cell)) and counts[cell] < 2 for cell in row.cells)
    return are_names and counts.total() > 4 * len(row.cells) and has_names(row, names)


def _fitted(row: Row, width: int, delimiter: str | None) -> Row | Problem:
    if len(row.cells) > width >= _last_filled(row):
        return Row(row.line, row.cells[:width])
    hint = f"; quote any text that holds {delimiter!r}" if len(row.cells) > width else ""
    if hint and any(cell.startswith("'") for cell in _texts(row)):
        hint = '; if apostrophes quote its texts, add --quote "\'"'
    content = (delimiter or " ").join(map(str, row.cells))
    return Problem(row.line, f"has {counted(len(row.cells), 'cell')}, not {width}{hint}", content)


def _texts(row: Row) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in row.cells]


def _last_filled(row: Row) -> int:
    return max((number for number, cell in enumerate(_texts(row), 1) if cell), default=0)


def _first_table_row(rows: list[Row], names: Collection[str]) -> int:
    """Passes over titles: rows at the top that are emptier than the table, or above known names."""
    width, top = usual_width(rows), rows[:_MOST_TITLE_ROWS]
    usual = mode(sum(map(bool, _texts(row))) for row in rows)
    # A data frame's index has no name, so its header has an empty first cell.
    filled = [len(cells) if all(cells[1:]) else sum(map(bool, cells)) for cells in map(_texts, top)]
    full = [
        i for i, row in enumerate(top) if filled[i] >= min(usual, 2) and len(row.cells) >= width
    ]

    def is_known_header(index: int) -> bool:
        known = {cell for cell in _texts(top[index]) if column_key(cell) in names}
        spans_table = filled[index] >= usual or index in full
        if not (known and spans_table) or index == 0:
            return bool(known and spans_table)
        # Lower down, a known name may be only a value, under a header that we do not know.
        recurs = known <= {cell for later in rows[index + 1 :] for cell in _texts(later)}
        is_first_whole_row = all(count < usual for count in filled[:index])
        return not recurs and (len(known) > 1 or is_first_whole_row)

    return next(filter(is_known_header, range(len(top))), full[0] if full else 0)
