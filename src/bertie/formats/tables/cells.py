"""From rows of cells, in a text file or a sheet, to a table: titles, the header, the width."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from bertie.errors import NoRowsError, Problem, counted
from bertie.formats.tables.limits import check_width
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.records import OpenTable, Row, column_key, is_empty
from bertie.notes import note

SAMPLE_ROWS = 2000
_MOST_TITLE_ROWS = 20


def table_of_cells(
    source: str,
    read_rows: Callable[[], Iterator[Row]],
    header: bool | None,
    names: Collection[str],
    delimiter: str | None = None,
) -> OpenTable:
    """The table that the rows hold. `names` are the keys of words that mark a row as the header."""
    sample = list(islice(filter(is_filled, read_rows()), SAMPLE_ROWS))
    if not sample:
        raise NoRowsError(f"{source} is empty. Check that it is the right file.")
    check_width(source, max(len(row.cells) for row in sample))
    start = _first_table_row(sample, names)
    named = _is_header(sample[start], sample[start + 1 :], names) if header is None else header
    head = sample[start] if named else None
    if head is None:
        columns = [str(number) for number in range(1, usual_width(sample) + 1)]
        if header is None:
            note(
                f"{source}: line {sample[0].line} is read as data. If it is a header, add --header."
            )
    else:
        columns = [name or str(number) for number, name in enumerate(_texts(head), 1)]
        # A delimiter that ends the header alone adds no column.
        width = min(usual_width(sample[start + 1 :] or [head]), len(columns))
        del columns[max(_last_filled(head), width) :]
        if header is None and not has_names(head, names):
            note(
                f"{source}: line {head.line} is read as the header. If it is data, add --no-header."
            )
        if start:
            note(f"{source}: skipped {counted(start, 'title row')} above the header.")
    first_line = sample[0].line if head is None else head.line + 1
    noted: set[int] = set()

    def rows() -> Iterator[Row | Problem]:
        gaps: list[Row] = []
        for row in read_rows():
            if row.line < first_line:
                continue
            if not is_filled(row):
                # With one column an empty line is an empty text, and predictions must stay in line.
                if len(columns) == 1:
                    gaps.append(Row(row.line, row.cells[:1] or [""]))
            elif head and row.cells == head.cells and len(columns) > 1:
                if row.line not in noted:
                    note(f"{source}: skipped line {row.line}, which repeats the header.")
                noted.add(row.line)
            else:
                yield from gaps
                gaps.clear()
                yield _fitted(row, len(columns), delimiter)

    return OpenTable(source, columns, rows, named, delimiter)


def is_filled(row: Row) -> bool:
    return not all(map(is_empty, row.cells))


def usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def has_names(row: Row, names: Collection[str]) -> bool:
    return any(column_key(cell) in names for cell in _texts(row))


def _fitted(row: Row, width: int, delimiter: str | None) -> Row | Problem:
    if len(row.cells) == width:
        return row
    if len(row.cells) > width >= _last_filled(row):
        return Row(row.line, row.cells[:width])
    hint = f"; quote any text that holds {delimiter!r}" if len(row.cells) > width else ""
    content = (delimiter or " ").join(map(str, row.cells))
    return Problem(row.line, f"has {counted(len(row.cells), 'cell')}, not {width}{hint}", content)


def _texts(row: Row) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in row.cells]


def _last_filled(row: Row) -> int:
    return max((number for number, cell in enumerate(_texts(row), 1) if cell), default=0)


def _first_table_row(rows: list[Row], names: Collection[str]) -> int:
    """Passes over titles: rows at the top that are emptier than the table, or above known names."""
    width, top = usual_width(rows), rows[:_MOST_TITLE_ROWS]
    usual = Counter(sum(map(bool, _texts(row))) for row in rows).most_common(1)[0][0]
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


def _is_header(first: Row, rest: list[Row], names: Collection[str]) -> bool:
    """Whether the first row is a header. Each column votes: is that cell like those below it?"""
    below = [_texts(row) for row in rest if len(row.cells) == len(first.cells)]
    votes = 0
    for index, cell in enumerate(_texts(first)):
        values = [cells[index] for cells in below if cells[index]]
        if not cell:
            continue
        if column_key(cell) in names and values.count(cell) < max(2, len(values) // 50):
            votes += 3
        elif len(cell.split()) > 4 or cell in values:
            votes -= 2
        elif values and all(map(looks_numeric, values)):
            votes += -2 if looks_numeric(cell) else 2
        elif _is_prose(cell) and values and all(map(_is_prose, values[:20])):
            votes -= 1
        elif len(set(values)) * 2 <= len(values) > 0:
            votes += 1
    return votes > 0


def _is_prose(cell: str) -> bool:
    return len(cell.split()) > 2
