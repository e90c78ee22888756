"""Survey exports, whose header takes several rows: SurveyMonkey's two and Qualtrics's three."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from bertie.errors import Problem
from bertie.formats.tables.table import Row, Table, is_empty
from bertie.notes import note

_KINDS_OF_ANSWER = ("Response", "Open-Ended Response")


def without_survey_headers(table: Table, labelled: bool) -> Table:
    """The table without its further header rows. To learn from, a question's options are joined."""
    stream = table.stream or list
    top = [row for row in islice(stream(), 50) if isinstance(row, Row)]
    if not table.named or len(top) < 2:
        return table
    imports = [row for row in top[:2] if str(row.cells[0]).startswith('{"ImportId"')]
    second = top[0].cells
    # A question's first option stands under its name, and the others under no name.
    unnamed = [n for n, name in enumerate(table.header) if n and name == str(n + 1)]
    unnamed = [n for n in unnamed if not all(is_empty(row.cells[n]) for row in top)]
    are_options = bool(unnamed) and all(
        not is_empty(second[n])
        and (is_empty(row.cells[n]) or row.cells[n] == second[n] or "specify" in str(second[n]))
        for row in top[1:]
        for n in unnamed
    )
    lacks_id = is_empty(second[0]) and not any(is_empty(row.cells[0]) for row in top[1:])
    names_kinds = any(
        cell in _KINDS_OF_ANSWER and all(row.cells[n] != cell for row in top[1:])
        for n, cell in enumerate(second)
    )
    if not (imports or (lacks_id and (are_options or names_kinds))):
        return table
    last = (imports or top)[0].line
    note(f"{table.source}: the header goes on to line {last}, as in a survey's export.")
    if imports or not (labelled and are_options):
        unnamed = []
    starts = [n for n in range(len(table.header)) if n not in unnamed]
    questions = list(map(slice, starts, [*starts[1:], None]))

    def rows() -> Iterator[Row | Problem]:
        for row in stream():
            if row.line > last and isinstance(row, Row):
                yield Row(row.line, [_answer(row.cells[q]) for q in questions])
            elif row.line > last:
                yield row

    return replace(table, header=[table.header[n] for n in starts], stream=rows)


def _answer(cells: list[Any]) -> Any:
    """The one option that was chosen, or a list of several."""
    chosen = [cell for cell in cells if not is_empty(cell)]
    return chosen if len(chosen) > 1 else next(iter(chosen), cells[0])
