"""CSV and its relatives: finding the delimiter and the quoting, and splitting lines into cells."""

import csv
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from bertie.formats.decoding import InputFile
from bertie.formats.tables.cells import (
    SAMPLE_ROWS,
    has_names,
    is_filled,
    table_of_cells,
    usual_width,
)
from bertie.formats.tables.columns import REVIEW_COLUMNS
from bertie.formats.tables.limits import LONGEST_RECORD, too_long
from bertie.formats.tables.records import OpenTable, Row, column_key
from bertie.notes import warn
from bertie.settings import ReadSettings

# The comma is last because on a tie it is the likeliest to belong to the text.
_DELIMITERS = "\t;|,"
_MOST_LOOSE_QUOTES = 200  # bounds the time that one broken line can take
_MOST_WARNINGS = 5
_DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_GUARD = re.compile(r"^'(?='*\s*[=+\-@])")
_EXCELS_HINT = re.compile(r'"?sep=(.)"?')


def open_delimited(file: InputFile, settings: ReadSettings, names: Collection[str]) -> OpenTable:
    def lines() -> Iterator[str]:
        for index, line in enumerate(file.lines()):
            yield "" if not index and _EXCELS_HINT.fullmatch(line) else line

    sample = list(islice(lines(), SAMPLE_ROWS))
    declared = _EXCELS_HINT.fullmatch(file.head.partition("\n")[0])
    likely = "\t" if file.suffix in (".tsv", ".tab") else ","
    delimiter = settings.delimiter or (declared[1] if declared else None)
    delimiter = delimiter or _guess_delimiter(sample, likely, names, file.name)
    literal = _quotes_are_text(sample, delimiter)

    padded = _has_spaces_after(sample, delimiter)
    unquoted = (line for line in sample if delimiter in line and '"' not in line)
    endings = {line.rpartition(delimiter)[2] for line in unquoted}
    warned: set[int] = set()

    def on_joined_rows(first: int, last: int) -> None:
        if first not in warned and len(warned) < _MOST_WARNINGS:
            warned.add(first)
            warn(
                f"{file.name}: lines {first} to {last} are read as one row, since a quote mark "
                "joins them, but they look like rows of their own. If they are, remove the mark."
            )

    is_ours = _is_our_own(sample[0] if sample else "", delimiter)

    def rows() -> Iterator[Row]:
        if literal:
            found = split_literally(lines(), delimiter)
        else:
            found = _split_quoted(lines(), delimiter, file.name, padded, on_joined_rows, endings)
        if is_ours:
            return (Row(n, [_GUARD.sub("", cell) for cell in cells]) for n, cells in found)
        return found

    table = table_of_cells(file.name, rows, settings.header, names, delimiter)
    separator = _DELIMITER_NAMES.get(delimiter, repr(delimiter))
    return replace(table, format=f"text separated by {separator}")


def _is_our_own(header: str, delimiter: str) -> bool:
    """Whether `predict` or `review` wrote it, and so put an apostrophe before each formula."""
    names = {name.strip('"').rpartition("predicted_")[2] for name in header.split(delimiter)}
    return names >= {"truncated", "empty"} or names >= set(REVIEW_COLUMNS)


def split_literally(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Each line's cells, with no quoting, as in GLUE's files."""
    return (Row(number, line.split(delimiter)) for number, line in enumerate(lines, 1))


def _quotes_are_text(lines: list[str], delimiter: str) -> bool:
    """A program that quotes its TSV never leaves a quote mark in an unquoted cell."""
    rows = [row.cells for row in split_literally(lines, delimiter) if is_filled(row)]
    regular = delimiter == "\t" and len({len(cells) for cells in rows}) == 1 and len(rows[0]) > 1
    return regular and any('"' in cell and cell[0] != '"' for cells in rows for cell in cells)


def _has_spaces_after(lines: list[str], delimiter: str) -> bool:
    """True for the style `a, b`. In any other file, a cell's spaces are its own."""
    split = (line for line in lines if delimiter in line)
    spaced = [line.count(delimiter) == line.count(delimiter + " ") for line in split]
    return delimiter in ",;" and sum(spaced) > 0.8 * len(spaced)


def _split_quoted(
    lines: Iterable[str],
    delimiter: str,
    source: str,
    padded: bool = True,
    on_joined_rows: Callable[[int, int], None] = lambda first, last: None,
    endings: Collection[str] = (),
) -> Iterator[Row]:
    """A line whose quoting is broken is split literally, so it cannot swallow those after it.

    Two stray marks make valid quoting. The lines that they join are rows if the first ends in one
    of the `endings` of unquoted lines, such as a label. If not, `on_joined_rows` is told of them.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_RECORD))
    remaining, number = iter(lines), 1
    put_back: deque[str] = deque()
    taken: list[str] = []  # the lines of the record being read
    last_cells = set(endings)

    def feed() -> Iterator[str]:
        size = 0
        while (line := put_back.popleft() if put_back else next(remaining, None)) is not None:
            size = len(line) + 1 + (size if taken else 0)
            if size > LONGEST_RECORD + 1:
                raise too_long(source, number)
            taken.append(line)
            yield line + "\n"

    while True:
        try:
            reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=padded)
            for cells in reader:
                if len(taken) > 1 and delimiter == "\t" and _are_rows(taken, len(cells)):
                    raise csv.Error
                if len(taken) > 1 and _resemble_rows(taken, cells, delimiter):
                    tail = taken[0].rpartition(delimiter)[2]
                    if len(tail) > 1 and tail in last_cells:  # it ends as other rows do
                        raise csv.Error
                    on_joined_rows(number, number + len(taken) - 1)
                if number <= SAMPLE_ROWS:
                    last_cells.update(cells[-1:])
                yield Row(number, cells)
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield Row(number, _split_broken(taken[0], delimiter))
            put_back.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()


def _are_rows(lines: list[str], width: int) -> bool:
    """Lines that each have every tab of a row are rows, whatever their quote marks suggest."""
    return width > 1 and all(line.count("\t") == width - 1 for line in lines if line.strip())


def _resemble_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Lines of prose may well have commas, but a space follows those."""
    tight = [len(re.findall(f"{re.escape(delimiter)}(?! )", line)) for line in lines]
    whole = sum(line.count(delimiter) == len(cells) - 1 for line in lines) >= 0.8 * len(lines)
    return len(cells) > 1 and (set(tight) == {len(cells) - 1} or (whole and len(lines) > 3))


def _split_broken(line: str, delimiter: str) -> list[str]:
    """Typed by hand, a quoted cell may have spaces after it, or plain quote marks inside."""
    quotes = line.count('"')
    if delimiter == "\t" or quotes % 2 or quotes > _MOST_LOOSE_QUOTES:
        return line.split(delimiter)
    mark = re.escape(delimiter)
    pattern = rf' *"(?P<quoted>.*?)" *{mark}|(?P<bare>[^{mark}]*){mark}'
    return [
        cell["bare"] if cell["quoted"] is None else re.sub(r'[\\"]"', '"', cell["quoted"])
        for cell in re.finditer(pattern, line + delimiter)
    ]


def _guess_delimiter(lines: list[str], likely: str, names: Collection[str], source: str) -> str:
    first = next((line for line in lines if line.strip()), "")
    if column_key(first.strip('"')) in names:
        return likely

    def fitness_of(delimiter: str) -> tuple[bool, float]:
        rows = list(filter(is_filled, _split_quoted(lines, delimiter, source)))
        width = usual_width(rows) if rows else 1
        share = sum(len(row.cells) == width for row in rows) / max(len(rows), 1)
        whole_rows = (row for row in rows[:10] if len(row.cells) == width > 1)
        names_columns = any(has_names(row, names) for row in whole_rows)
        names_columns |= bool(rows) and len(rows[0].cells) > 1 and has_names(rows[0], names)
        return names_columns, share if width > 1 and share > 0.5 else 0.0

    fitness = {delimiter: fitness_of(delimiter) for delimiter in _DELIMITERS}
    best = max(fitness, key=fitness.__getitem__)
    return best if any(fitness[best]) else likely
