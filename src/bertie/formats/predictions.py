"""A file that `predict` wrote, as training rows: only what a person has checked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bertie.errors import InputError, counted
from bertie.formats.tables.columns import LABEL_NAMES
from bertie.formats.tables.labels import flag_value, label_key
from bertie.formats.tables.numbers import looks_numeric, parse_number
from bertie.formats.tables.records import Row, Table, as_structure, is_empty
from bertie.notes import note, warn

GUESS = "guess"  # a second copy of the model's answer, by which a correction shows
CHECKED = "checked"  # a column that the user may add
_ANSWERS = ("label", "labels", "value", "choice", "answer")
_FLAGS = ("review", "out_of_scope")
_BESIDE_ANSWERS = ("score", "in_scope", "scores", "evidence", GUESS, *_FLAGS, "truncated", "empty")
# People delete columns that they do not need, so any of these pairs shows such a file.
_SIGNS = (("truncated", "empty"), ("score", "in_scope"), (GUESS, "score"), (GUESS, "in_scope"))
_NOT_MARKS = ("no", "n", "?", "wrong")
_UNKNOWN = object()


class _Answer(NamedTuple):
    """One label column of one row."""

    place: int  # of its cell
    given: Any  # what the file says now
    guess: Any  # what the model had said

    @property
    def is_corrected(self) -> bool:
        return self.guess is not _UNKNOWN and _key(self.given) != _key(self.guess)

    @property
    def label(self) -> Any:
        """In the model's own spelling, if a spreadsheet has only changed that."""
        return self.given if self.is_corrected or self.guess is _UNKNOWN else self.guess


def is_of_predictions(table: Table) -> bool:
    """Entities do not count, since they are written in order to be corrected and given back."""
    has_signs = any(None not in (_ours(table, a), _ours(table, b)) for a, b in _SIGNS)
    has_copies = (copy := _ours(table, GUESS)) is not None and _as_object(table.rows[0].cells[copy])
    return bool(has_signs or has_copies) and _ours(table, "entities") is None


def checked_rows(table: Table, label_columns: Sequence[str]) -> Table:
    """The input's own columns and the labels, for each row that has more than the model's word.

    `label_columns` are the names that the labels should have, where those are known.
    """
    read = _reader(table)
    if not (first := read(table.rows[0].cells)):
        raise InputError(
            f"{table.source} holds predictions, but their own column is gone, so guesses cannot be "
            "told from labels. Give it back its name, or delete the score and flag columns too."
        )
    names = [*_BESIDE_ANSWERS, *(f"{name}_{end}" for name in first for end in ("score", "scores"))]
    ours = {*(_ours(table, name) for name in names), *(answer.place for answer in first.values())}
    kept = [place for place in range(len(table.columns)) if place not in ours]
    result = replace(table, columns=[table.columns[place] for place in kept], rows=[])
    places = dict(zip(first, _label_places(result, list(first), label_columns), strict=True))

    marks = table.find(CHECKED)
    flags = [place for name in _FLAGS if (place := _ours(table, name)) is not None]
    trusts_flags = marks is None and "label" in first and first["label"].guess is _UNKNOWN
    if trusts_flags and flags:
        warn(f"{table.source} has no column {GUESS!r}, so each flagged row is taken as corrected.")
    for line, cells in table.rows:
        row = [cells[place] for place in kept] + [None] * (len(result.columns) - len(kept))
        is_checked = marks is not None and _is_mark(cells[marks])
        is_checked |= trusts_flags and any(flag_value(cells[place]) for place in flags)
        for name, answer in read(cells).items():
            if name in places and (is_checked or answer.is_corrected):
                row[places[name]] = answer.label
        if not all(is_empty(row[place]) for place in places.values()):
            result.rows.append(Row(line, row))
    note(
        f"{table.source} holds predictions. A person has labelled or corrected "
        f"{counted(len(result.rows), 'row')}, and the other {len(table.rows) - len(result.rows):,} "
        f"are left out. To confirm a guess, put any mark in a column called {CHECKED!r}."
    )
    return result


def _label_places(own: Table, answers: list[str], wanted: Sequence[str]) -> list[int]:
    """Where each answer goes among the input's own columns, to which any that it lacks is added."""
    usual = own.find(*LABEL_NAMES[0], *LABEL_NAMES[1])
    if len(answers) == len(wanted) == 1:
        answers = list(wanted)
    elif len(answers) == 1 and usual is not None:
        return [usual]
    own.columns += [name for name in answers if own.find(name) is None]
    return [own.index(name, "--label") for name in answers]


def with_targets(table: Table) -> Table:
    """A sheet's columns for several classes, gathered in one as JSON has them."""
    read = _reader(table)
    if len(read(table.rows[0].cells)) < 2 or _ours(table, "targets") is not None:
        return table
    rows = [
        Row(line, [*cells, {name: {"label": a.given} for name, a in read(cells).items()}])
        for line, cells in table.rows
    ]
    return replace(table, columns=[*table.columns, "targets"], rows=rows)


def _reader(table: Table) -> Callable[[list[Any]], dict[str, _Answer]]:
    """From a row's cells to its answers, by the names of their columns."""
    copy, score, scores, nested = (_ours(table, n) for n in (GUESS, "score", "scores", "targets"))
    scored = [
        name.removesuffix("_score") for name in map(_bare, table.columns) if name.endswith("_score")
    ]
    several = {name: place for name in scored if (place := _ours(table, name)) is not None}
    is_classifier = _ours(table, "in_scope") is not None or (copy is not None and len(several) < 2)
    # The input may have had a column of such a name too, but ours comes after it.
    found = ((_ours(table, name), name) for name in _ANSWERS[: 1 if is_classifier else None])
    place, key = max(((at, name) for at, name in found if at is not None), default=(0, ""))

    def read(cells: list[Any]) -> dict[str, _Answer]:
        if nested is not None:
            return {
                name: _Answer(
                    nested,
                    own.get("label"),
                    own.get("label") and _scored(own.get("scores"), own.get("score")),
                )
                for name, own in _as_object(cells[nested]).items()
                if isinstance(own, dict)
            }
        if len(several) > 1 and not is_classifier:
            guesses = {} if copy is None else _as_object(cells[copy])
            return {
                n: _Answer(at, cells[at], guesses.get(n, _UNKNOWN)) for n, at in several.items()
            }
        guess = _UNKNOWN
        if key == "label" and copy is not None:
            guess = cells[copy]
        elif key == "label" and scores is not None and score is not None:
            guess = _scored(cells[scores], cells[score])
        return {key: _Answer(place, cells[place], guess)} if key else {}

    return read


def _bare(column: str) -> str:
    return re.sub("^(predicted_)*", "", column)


def _ours(table: Table, name: str) -> int | None:
    """The column of this name, which has a prefix if the input had one too."""
    found = [place for place, column in enumerate(table.columns) if _bare(column) == name]
    return max(found, key=lambda place: len(table.columns[place]), default=None)


def _as_object(cell: Any) -> dict[str, Any]:
    value = as_structure(cell)
    return value if isinstance(value, dict) else {}


def _scored(scores: Any, score: Any) -> Any:
    """The label that has the answer's score, which nobody corrects."""
    chances = {k: v for k, v in _as_object(scores).items() if isinstance(v, int | float)}
    if not chances or not looks_numeric(str(score)):
        return _UNKNOWN
    return min(chances, key=lambda label: abs(chances[label] - parse_number(score)))


def _key(cell: Any) -> str:
    """A spreadsheet drops a number's leading zeros, and that is no correction."""
    return "" if is_empty(cell) else re.sub(r"^0+(?=\d+$)", "", label_key(str(cell)))


def _is_mark(cell: Any) -> bool:
    return not is_empty(cell) and flag_value(cell) is not False and _key(cell) not in _NOT_MARKS
