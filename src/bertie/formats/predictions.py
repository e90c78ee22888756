"""A file that `predict` wrote, as training rows: only those that a person has checked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bertie.errors import counted
from bertie.formats.tables.labels import flag_value, label_key
from bertie.formats.tables.records import Row, Table, as_structure, is_empty
from bertie.notes import note

GUESS = "guess"  # a second copy of the model's answer, by which a correction shows
CHECKED = "checked"  # a column that the user may add
_ANSWERS = ("label", "labels", "tags", "entities", "value", "answer", "choice")
_FLAGS, _LAST_COLUMNS = ("review", "out_of_scope"), ("truncated", "empty")
_UNKNOWN = object()


class _Answer(NamedTuple):
    """One label column of one row."""

    place: int  # of its cell
    given: Any  # what the file says now
    guess: Any  # what the model had said


def is_of_predictions(table: Table) -> bool:
    has_flags = all(_ours(table, name) is not None for name in _LAST_COLUMNS)
    return has_flags and bool(_reader(table)(table.rows[0].cells))


def checked_rows(table: Table, label_columns: Sequence[str]) -> Table:
    """The input's own columns and the labels, for each row that has more than the model's word.

    `label_columns` are the names that the labels should have, where those are known.
    """
    read = _reader(table)
    first = read(table.rows[0].cells)
    start = min(answer.place for answer in first.values()) - ("tags" in first)  # after entities
    names = list(label_columns if len(first) == len(label_columns) == 1 else first)
    own = replace(table, columns=table.columns[:start])
    result = replace(own, columns=own.columns + [n for n in names if own.find(n) is None], rows=[])
    places = {key: result.index(name, "--label") for key, name in zip(first, names, strict=True)}
    marks = table.find(CHECKED)
    flags = [place for name in _FLAGS if (place := _ours(table, name)) is not None]
    for line, cells in table.rows:
        row, answers = cells[:start] + [None] * (len(result.columns) - start), read(cells)
        known = [answer for answer in answers.values() if answer.guess is not _UNKNOWN]
        is_checked = any(_key(answer.given) != _key(answer.guess) for answer in known)
        if marks is not None:
            is_checked |= _is_mark(cells[marks])
        elif not known and "label" in answers:  # only the flags show what was to be checked
            is_checked = any(flag_value(cells[place]) for place in flags)
        for key in answers.keys() & places.keys() if is_checked else ():
            row[places[key]] = answers[key].given
        if not all(is_empty(row[place]) for place in places.values()):
            result.rows.append(Row(line, row))
    note(
        f"{table.source} holds predictions. A person has labelled or corrected "
        f"{counted(len(result.rows), 'row')}, and the other {len(table.rows) - len(result.rows):,} "
        f"are left out. To confirm a guess, put any mark in a column called {CHECKED!r}."
    )
    return result


def _reader(table: Table) -> Callable[[list[Any]], dict[str, _Answer]]:
    """From a row's cells to its answers, by the names of their columns."""
    copy, scores, nested = (_ours(table, name) for name in (GUESS, "scores", "targets"))
    columns = [] if copy is None else _as_object(table.rows[0].cells[copy])
    places = {
        name: place for name in columns or _ANSWERS if (place := _ours(table, name)) is not None
    }
    # The input may have had columns of such names too, but ours come after them.
    last = max(places, key=places.__getitem__, default=None)

    def read(cells: list[Any]) -> dict[str, _Answer]:
        if nested is not None:
            return {
                name: _Answer(
                    nested, own.get("label"), own.get("label") and _top(own.get("scores"))
                )
                for name, own in _as_object(cells[nested]).items()
                if isinstance(own, dict)
            }
        if copy is not None and columns:
            guesses = _as_object(cells[copy])
            return {n: _Answer(at, cells[at], guesses.get(n, _UNKNOWN)) for n, at in places.items()}
        guess = _UNKNOWN
        if last == "label" and copy is not None:
            guess = cells[copy]
        elif last == "label" and scores is not None:
            guess = _top(cells[scores])
        return {last: _Answer(places[last], cells[places[last]], guess)} if last else {}

    return read


def _ours(table: Table, name: str) -> int | None:
    """The last column of this name, which has a prefix if the input had one too."""
    found = [
        n for n, column in enumerate(table.columns) if re.sub("^(predicted_)*", "", column) == name
    ]
    return found[-1] if found else None


def _as_object(cell: Any) -> dict[str, Any]:
    value = as_structure(cell)
    return value if isinstance(value, dict) else {}


def _top(scores: Any) -> Any:
    """The model lists its own answer first."""
    return next(iter(_as_object(scores)), _UNKNOWN)


def _key(cell: Any) -> str:
    return "" if is_empty(cell) else label_key(str(cell))


def _is_mark(cell: Any) -> bool:
    return not is_empty(cell) and flag_value(cell) is not False and _key(cell) not in ("no", "n")
