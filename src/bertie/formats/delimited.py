"""CSV and its relatives: finding the delimiter, and splitting lines into cells."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from bertie.errors import Problem
from bertie.formats.decoding import InputFile
from bertie.formats.own_output import guards_formulas, unguarded
from bertie.formats.tables.columns import KNOWN_NAMES
from bertie.formats.tables.headers import has_names, is_filled, table_of_cells, usual_width
from bertie.formats.tables.table import (
    LONGEST_RECORD,
    SAMPLE_ROWS,
    Row,
    Table,
    column_key,
    too_long,
)
from bertie.settings import ReadSettings

# The comma is last because on a tie it is the likeliest to belong to the text.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_LINES_AT_ONCE = 32
_MOST_LOOSE_QUOTES = 200  # bounds the time that one broken line can take
_IN_APOSTROPHES = re.compile("'.*'[,;\t|]'.*'")
_EXCELS_HINT = re.compile(r'"?sep=(.)"?')


def open_delimited(file: InputFile, settings: ReadSettings, names: Collection[str]) -> Table:
    def lines() -> Iterator[str]:
        rest = file.lines()
        return chain(["" if _EXCELS_HINT.fullmatch(x) else x for x in islice(rest, 1)], rest)

    sample = list(islice(lines(), SAMPLE_ROWS))
    declared = _EXCELS_HINT.fullmatch(file.head.partition("\n")[0])
    delimiter = settings.delimiter or (declared[1] if declared else None)
    quotes_all = all(_IN_APOSTROPHES.fullmatch(line) for line in sample[:2] or [""])
    quote = settings.quote or ("'" if quotes_all else '"')
    delimiter = delimiter or _guess_delimiter(file, sample, quote, names)
    dialect = _Dialect(file.name, delimiter, quote, _is_padded(sample, delimiter))
    is_literal = not settings.quote and _quotes_are_text(sample, delimiter)
    # A user who names the quote mark vouches for every use of it.
    plain = () if settings.quote else filter(is_filled, dialect.rows(sample))
    shapes = {shape for row in plain for shape in _shapes(row.cells)}
    is_guarded = guards_formulas(sample[0].split(delimiter) if sample else [])

    def rows() -> Iterator[Row | Problem]:
        found = split_literally(lines(), delimiter) if is_literal else dialect.rows(lines(), shapes)
        return map(unguarded, found) if is_guarded else found

    table = table_of_cells(file.name, rows, settings.header, names, delimiter)
    return replace(table, format=f"text separated by {_DELIMITERS.get(delimiter, repr(delimiter))}")


def starts_with_header(head: str, names: Collection[str]) -> bool:
    """Tells a piped or misnamed table from a text on each line, by these or the usual names."""
    first = head.partition("\n")[0]
    cells = [column_key(cell.strip('"')) for cell in re.split("[,;\t|]", first)]
    known = [cell in names or cell in KNOWN_NAMES for cell in cells]
    if len(cells) == 1:
        return cells[0] in names or cells[0] == "text"
    return all(known) or (any(known) and not re.search("[,;] ", first))


def looks_delimited(file: InputFile) -> bool:
    """Whether most lines split alike, into something else than the clauses of prose."""
    lines = list(islice(file.lines(), SAMPLE_ROWS))
    delimiter = _guess_delimiter(file, lines, '"', KNOWN_NAMES)
    rows = list(filter(is_filled, _Dialect(file.name, delimiter, '"').rows(lines)))
    width = usual_width(rows)
    whole = [row.cells for row in rows if len(row.cells) == width > 1]
    has_labels = any(1 < len(set(cells)) <= len(cells) / 2 for cells in zip(*whole, strict=True))
    signs = (has_labels, not _is_padded(lines, delimiter), len(whole) >= 0.8 * len(rows))
    return len(whole) > len(rows) / 2 and sum(signs) > 1


def split_literally(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Each line's cells, with no quoting, as in GLUE's files."""
    return (Row(number, line.split(delimiter)) for number, line in enumerate(lines, 1))


@dataclass(frozen=True)
class _Dialect:
    source: str
    delimiter: str
    quote: str
    is_padded: bool = True  # in the style `a, b`

    def rows(
        self, lines: Iterable[str], shapes: Collection[tuple[int, str]] = ()
    ) -> Iterator[Row | Problem]:
        """The records, by the standard. A line that breaks it cannot swallow those after it.

        `shapes` are those of the cells of the file's first rows.
        """
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_RECORD))
        remaining, number = iter(lines), 1
        put_back: deque[str] = deque()
        taken: list[str] = []  # the lines of the record being read

        def feed() -> Iterator[str]:
            size = 0
            while (line := put_back.popleft() if put_back else next(remaining, None)) is not None:
                size = len(line) + 1 + (size if taken else 0)
                if size > LONGEST_RECORD + 1:
                    raise too_long(self.source, number)
                taken.append(line)
                yield line + "\n"

        marks: dict[str, Any] = {"delimiter": self.delimiter, "quotechar": self.quote}
        reader = partial(csv.reader, strict=True, skipinitialspace=self.is_padded, **marks)
        while True:
            if is_fresh := not put_back:
                put_back.extend(islice(remaining, _LINES_AT_ONCE))
            if not put_back:
                return
            with suppress(csv.Error):  # usually each line is a record, and nothing needs checking
                if is_fresh and len(plain := list(reader(put_back))) == len(put_back):
                    put_back.clear()
                    yield from map(Row._make, enumerate(plain, number))
                    number += len(plain)
                    continue
            try:
                for cells in reader(feed()):
                    if len(taken) > 1 and self._are_rows(taken, cells, shapes):
                        break
                    yield Row(number, cells)
                    number += len(taken)
                    taken.clear()
                    if not put_back:
                        break
                if not taken:
                    continue
                is_stray = self.delimiter != "\t"  # many writers of TSV quote nothing
            except csv.Error:
                is_stray = False
            if is_stray:
                fault = (
                    f"has a quote mark that runs on to line {number + len(taken) - 1}, over what "
                    "look like rows of their own; remove it, or if it is right add --quote '\"'"
                )
                yield Problem(number, fault, taken[0])
            else:
                yield Row(number, self._split_broken(taken[0]))
            put_back.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()

    def _are_rows(
        self, lines: list[str], cells: list[str], shapes: Collection[tuple[int, str]]
    ) -> bool:
        """Whether two stray quote marks have made one valid record of several."""
        lines = [line for line in lines if line.strip()]
        if self.delimiter == "\t":
            return len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)
        quoted = next(place for place, cell in enumerate(cells) if "\n" in cell)
        if len(lines) < 3 and not (quoted and cells[0].isdecimal()):
            return False
        # Prose has a space after its commas.
        after = " " if self.is_padded else "(?! )"
        split = [re.split(re.escape(self.delimiter) + after, line) for line in lines]
        alike = ({s for s in _shapes(own) if s[0] != quoted and s in shapes} for own in split)
        return all(len(own) == len(cells) for own in split) and all(alike)

    def _split_broken(self, line: str) -> list[str]:
        """Typed by hand, a quoted cell may have spaces after it, or plain quote marks inside."""
        quotes, mark, quote = line.count(self.quote), *map(re.escape, (self.delimiter, self.quote))
        is_open = quotes % 2 and self.quote == '"'  # an apostrophe needs no partner
        if self.delimiter == "\t" or is_open or quotes > _MOST_LOOSE_QUOTES:
            return line.split(self.delimiter)
        pattern = rf" *{quote}(.*?){quote} *{mark}|([^{mark}]*){mark}"
        return [
            bare or re.sub(rf"[\\{quote}]({quote})", r"\1", quoted)
            for quoted, bare in re.findall(pattern, line + self.delimiter)
        ]


def _shapes(cells: list[str]) -> list[tuple[int, str]]:
    """The place and the text of each short cell, with all numbers alike."""
    return [(n, re.sub(r"\d+", "0", cell)) for n, cell in enumerate(cells) if 0 < len(cell) < 40]


def _quotes_are_text(lines: list[str], delimiter: str) -> bool:
    """A program that quotes its TSV never leaves a quote mark in an unquoted cell."""
    rows = [row.cells for row in split_literally(lines, delimiter) if is_filled(row)]
    regular = delimiter == "\t" and len({len(cells) for cells in rows}) == 1 and len(rows[0]) > 1
    return regular and any('"' in cell and cell[0] != '"' for cells in rows for cell in cells)


def _is_padded(lines: list[str], delimiter: str) -> bool:
    """True for the style `a, b`. In any other file, a cell's spaces are its own."""
    split = (line for line in lines if delimiter in line)
    spaced = [line.count(delimiter) == line.count(delimiter + " ") for line in split]
    return delimiter in ",;" and sum(spaced) > 0.8 * len(spaced)


def _guess_delimiter(file: InputFile, lines: list[str], quote: str, names: Collection[str]) -> str:
    likely = "\t" if file.suffix in (".tsv", ".tab") else ","
    first = next((line for line in lines if line.strip()), "")
    if column_key(first.strip(quote)) in names:
        return likely

    def fitness_of(delimiter: str) -> tuple[bool, float]:
        rows = list(filter(is_filled, _Dialect(file.name, delimiter, quote).rows(lines)))
        width = usual_width(rows)
        share = sum(len(row.cells) == width for row in rows) / max(len(rows), 1)
        whole_rows = (row for row in rows[:10] if len(row.cells) == width > 1)
        names_columns = any(has_names(row, names) for row in whole_rows)
        names_columns |= bool(rows) and len(rows[0].cells) > 1 and has_names(rows[0], names)
        return names_columns, share if width > 1 and share > 0.5 else 0.0

    fitness = {delimiter: fitness_of(delimiter) for delimiter in _DELIMITERS}
    best = max(fitness, key=fitness.__getitem__)
    return best if any(fitness[best]) else likely
