"""What bertie's own files say of themselves, so that a guess never passes for a label.

`predict` writes each answer twice: once to be corrected, and once as `guess`. A row has a person's
label if the two differ, if it is marked in a column `checked`, or if it had a label of its own.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from string import ascii_uppercase
from typing import Any, NamedTuple

from bertie.errors import InputError, Problem, listed
from bertie.formats.tables.columns import ANSWER_NAMES, LABEL_NAMES, SPAN_NAMES, TAG_NAMES
from bertie.formats.tables.labels import flag_value, is_flag_column, label_key, label_set
from bertie.formats.tables.spans import entity_parts, holds_spans
from bertie.formats.tables.table import (
    BadRowError,
    Column,
    Row,
    Table,
    as_structure,
    column_key,
    is_empty,
)

GUESS, CHECKED = "guess", "checked"
REVIEW_COLUMNS = ("line", "suggested", "score", "reason")  # which `review` adds to a sheet
REVIEW_REASONS = ("likely-wrong", "label-next", "label-later", "bad-row", "in-group", "no-group")
LIKELY_WRONG, LABEL_NEXT, LABEL_LATER, BAD_ROW, IN_GROUP, NO_GROUP = REVIEW_REASONS
# Each answer's task, and the usual names of the input's own column for such labels.
_ANSWERS = {
    "label": (None, (*LABEL_NAMES[0], *LABEL_NAMES[1])),
    "labels": ("multilabel", (*LABEL_NAMES[0], *LABEL_NAMES[1], "tags", "categories")),
    "value": ("regress", ("value", *LABEL_NAMES[0], "target", "score", "rating")),
    "choice": ("choice", ("label", "answer", "answer_key", "correct")),
    "answer": ("qa", ANSWER_NAMES),
    "entities": ("tag", SPAN_NAMES[:4]),
    "tags": ("tag", TAG_NAMES),
}
_ONLY_OURS = (GUESS, "in_scope", "out_of_scope", "null_odds", "truncated", "empty")
_OFTEN_OURS = ("score", "scores", "evidence", "review", "start", "end", "answers")
# People delete columns that they do not need, so any of these pairs shows such a file.
_SIGNS = (("truncated", "empty"), ("score", "in_scope"), (GUESS, "score"), (GUESS, "in_scope"))
_YES = ("yes", "y", "true", "1", "x", "ok", "\u2713", "\u2714", "\u2714\ufe0f", "\u2705", "\u2611")
_NO = ("", "no", "n", "false", "0", "?", "wrong")
_GUARD = re.compile(r"^'(?='*\s*[=+\-@])")


class Answers(NamedTuple):
    """One column of answers, as the file has them now and as the model gave them."""

    name: str
    given: list[Any]
    guesses: list[Any] | None  # None where the file no longer shows them


def guess_of(prediction: Mapping[str, Any]) -> Any:
    """The second copy of an answer that has several columns, or entities."""
    if "targets" in prediction:
        return {name: answer["label"] or "" for name, answer in prediction["targets"].items()}
    keys = ("text", "label", "start", "end")
    entities = [{key: entity[key] for key in keys} for entity in prediction["entities"]]
    return {"entities": entities, "tags": prediction["tags"]} if "tags" in prediction else entities


def guards_formulas(header: Iterable[str]) -> bool:
    """Whether `predict` or `review` wrote a CSV, and so put an apostrophe before each formula."""
    names = {_bare(name.strip('"')) for name in header}
    return names >= {"truncated", "empty"} or names >= set(REVIEW_COLUMNS)


def unguarded(row: Row | Problem) -> Row | Problem:
    if isinstance(row, Problem):
        return row
    return Row(row.line, [_GUARD.sub("", cell) for cell in row.cells])


def without_review_columns(table: Table) -> Table:
    """A sheet from `review` as the user's own columns, so that ours are never taken for labels."""
    names = tuple(map(_bare, table.header))
    # The user may have deleted one of them.
    for ours in (REVIEW_COLUMNS, *combinations(REVIEW_COLUMNS, len(REVIEW_COLUMNS) - 1)):
        for start in range(len(names)):
            if names[start : start + len(ours)] == ours:
                columns = table.columns[start : start + len(ours)]
                # `line`, `score` and `reason` could also be the user's.
                if "suggested" in ours or columns[-1].distinct <= set(REVIEW_REASONS):
                    return replace(table.without(columns), written_by="review")
    return table


def holds_predictions(table: Table) -> bool:
    if any(_ours(table, first) and _ours(table, second) for first, second in _SIGNS):
        return True
    copy = _ours(table, GUESS)
    if copy is None or _as_object(copy.cells[0]):
        return copy is not None
    return any(2 * _agreement(column, copy) >= len(table.rows) for column in _candidates(table))


def without_guesses(table: Table, wanted: Sequence[str], is_tagged: bool | None) -> Table:
    """The input's own columns, with only the labels that a person gave or confirmed.

    `wanted` are the names that the labels should have, and `is_tagged` is whether they should be
    entities, where those are known.
    """
    if not holds_predictions(table):
        return table
    answers, ours = answers_in(table)
    task, usual = _ANSWERS[answers[0].name] if len(answers) == 1 else ("multitarget", ())
    if answers[0].name == "label" and holds_spans(ours[0]):  # as doccano has them
        task, usual = "tag", ("label",)
    own = table.without(ours)
    marks = _ours(table, CHECKED)
    # Predictions may have been the input, and then a mark before ours is about those.
    if marks and marks.index < ours[0].index and holds_predictions(own):
        marks = None
    own = without_guesses(table.without([*ours, marks] if marks else ours), wanted, is_tagged)
    if is_tagged is not None and is_tagged != (task == "tag"):
        return own

    confirmed = [_is_yes(table, row, marks) for row in table.rows]
    lines, names = frozenset(row.line for row in table.rows), []
    seen = set(lines - own.unchecked if own.written_by == "predict" else ())
    for answer in answers:
        name = wanted[0] if len(answers) == len(wanted) == 1 else answer.name
        target = (own.called(name) if wanted or not usual else None) or own.find(*usual)
        cells = list(target.cells) if target else [None] * len(table.rows)
        corrected = _corrections(answer, task)
        for n, row in enumerate(table.rows):
            if corrected[n] or confirmed[n]:
                cells[n] = _as_label(answer, n, task, corrected[n])
            is_cleared = (corrected[n] or confirmed[n]) and task in ("qa", "tag", "multilabel")
            if is_cleared or not is_empty(cells[n]):
                seen.add(row.line)
        name = target.name if target else answer.name if name.isdecimal() else name
        names.append(name)
        own = own.with_cells(target or name, cells)
        if target and target.values and task in ("multilabel", "regress"):
            task = own.task  # the input's own labels show it
    if not (seen or marks) and answers[0].guesses is None:
        raise InputError(
            f"{table.source} holds predictions, and has no column {GUESS!r} by which a correction "
            f"would show. Add a column {CHECKED!r}, with 'yes' in each row that a person has seen."
        )
    if task == "qa" and (start := _ours(table, "start")) and not own.find("answer_start"):
        own = own.with_cells("answer_start", start.cells)
    problems = [*own.problems, *_misplaced_corrections(table, answers[0], seen)]
    unchecked = lines - seen
    own = replace(own, problems=problems, annotations=names, unchecked=unchecked)
    return replace(own, written_by="predict", task=task)


def answers_in(table: Table) -> tuple[list[Answers], list[Column]]:
    """The answers of the latest prediction, and all the columns that it added."""
    copy, nested = _ours(table, GUESS), _ours(table, "targets")
    copies = None if copy is None else list(map(as_structure, copy.cells))
    names = list(_as_object(copy.values[0])) if copy and copy.values else []
    if not copy and not _ours(table, "in_scope"):
        names = [c.name[: -len("_score")] for c in table.columns if c.name.endswith("_score")]
    several = {name: column for name in names if (column := _ours(table, name))}
    if "entities" in several:  # beside a list of words, the tags are what is read
        several = {"tags": several["tags"]} if "tags" in several else {}
    elif len(several) < 2:
        several = {}

    def guesses(name: str) -> list[Any] | None:
        return copies and [_as_object(each).get(name) for each in copies]

    if nested:
        answers, columns = [], [nested]
        for name in _as_object(nested.cells[0]):
            found = [_as_object(_as_object(cell).get(name)) for cell in nested.cells]
            scored = [x.get("label") and _scored(x.get("scores"), x.get("score")) for x in found]
            answers.append(Answers(name, [x.get("label") for x in found], guesses(name) or scored))
    elif several:
        answers = [Answers(name, column.cells, guesses(name)) for name, column in several.items()]
        beside = (_ours(table, f"{n}_{end}") for n in several for end in ("score", "scores"))
        columns = [*several.values(), *filter(None, beside)]
    else:
        column = _answer_column(table, copy)
        scores, score = _ours(table, "scores"), _ours(table, "score")
        if copies is None and scores and score and _bare(column.name) == "label":
            copies = list(map(_scored, scores.cells, score.cells))
        answers, columns = [Answers(_bare(column.name), column.cells, copies)], [column]
    always = (*_ONLY_OURS, "entities") if answers[0].name == "tags" else _ONLY_OURS
    columns += filter(None, (_ours(table, name) for name in always))
    for other in filter(None, (_ours(table, name) for name in _OFTEN_OURS)):
        if other.index > columns[0].index or is_flag_column(other):
            columns.append(other)
    return answers, columns


def _answer_column(table: Table, copy: Column | None) -> Column:
    """The input may have had a column of such a name too, but ours comes later and has a copy."""
    candidates = _candidates(table)
    if copy is None and _ours(table, "in_scope"):
        candidates = [column for column in candidates if _bare(column.name) == "label"]
    if not candidates:
        raise InputError(
            f"{table.source} holds predictions, but their own column is gone, so guesses cannot be "
            "told from labels. Give it back its name, or delete the score and flag columns too."
        )
    return max(candidates, key=lambda c: (_agreement(c, copy) if copy else 0, c.index))


def _candidates(table: Table) -> list[Column]:
    return [column for name in _ANSWERS if (column := _ours(table, name))]


def _agreement(column: Column, copy: Column) -> int:
    return sum(_key(a) == _key(b) for a, b in zip(column.cells, copy.cells, strict=True))


def _corrections(answer: Answers, task: str | None) -> list[bool]:
    """Which rows a person has changed."""
    if task == "regress":
        return _changed_numbers(answer)
    if answer.guesses is not None:
        rows = zip(answer.given, answer.guesses, strict=True)
        return [_key(given, task) != _key(guess, task) for given, guess in rows]
    # Without a copy, an entity shows that it was typed by having no score.
    lists = (own if isinstance(own := as_structure(cell), list) else [] for cell in answer.given)
    is_typed = [any("score" not in _as_object(entity) for entity in each) for each in lists]
    return [answer.name == "entities" and typed for typed in is_typed]


def _changed_numbers(answer: Answers) -> list[bool]:
    """A spreadsheet may round the whole column, and that is no correction."""
    texts = [str(cell).strip().replace(",", ".") for cell in answer.given]
    if answer.guesses is None:  # a model gives many digits, and a person few
        changed = [len(re.sub(r"\D", "", text).strip("0")) < 7 for text in texts]
        return changed if sum(changed) <= len(changed) / 2 else [False] * len(changed)
    changed, rounded = [True] * len(texts), [False] * len(texts)
    for n, (text, guess) in enumerate(zip(texts, answer.guesses, strict=True)):
        with suppress(ValueError):
            gap = abs(float(text) - float(str(guess).replace(",", ".")))
            changed[n] = gap > 1e-7 * abs(float(text))
            rounded[n] = changed[n] and gap <= 0.5 / 10 ** len(text.partition(".")[2])
    if sum(rounded) <= len(rounded) / 2:
        return changed
    return [differs and not only for differs, only in zip(changed, rounded, strict=True)]


def _misplaced_corrections(table: Table, answer: Answers, seen: set[int]) -> list[Problem]:
    """The rows of words whose entities were changed, though only their tags are read."""
    copy, entities = _ours(table, GUESS), _ours(table, "entities")
    if not (answer.name == "tags" and copy and entities):
        return []
    return [
        Problem(row.line, "has other entities than the model gave; correct its tags instead")
        for row, given, guess in zip(table.rows, entities.cells, copy.cells, strict=True)
        if row.line not in seen and _key(given) != _key(_as_object(guess).get("entities"))
    ]


def _as_label(answer: Answers, row: int, task: str | None, is_corrected: bool) -> Any:
    """In the model's own spelling, if a spreadsheet has only changed that."""
    cell = answer.given[row] if is_corrected or answer.guesses is None else answer.guesses[row]
    if task == "choice" and _key(cell) in map(str, range(len(ascii_uppercase))):
        return ascii_uppercase[int(_key(cell))]  # since the input's own may count from 1
    return cell


def _is_yes(table: Table, row: Row, marks: Column | None) -> bool:
    cell = None if marks is None else row.cells[marks.index]
    if _key(cell) not in (*_YES, *_NO) and flag_value(cell) is None:
        raise InputError(
            f"{table.source}, line {row.line}: {cell!r} in the column {CHECKED!r} is not a plain "
            f"yes. Confirm a row with one of {listed(_YES[:6])}, and leave the others empty."
        )
    return _key(cell) in _YES


def _bare(name: str) -> str:
    return re.sub("^(predicted)*", "", column_key(name))


def _ours(table: Table, name: str) -> Column | None:
    """The column of this name, which has a prefix if the input had one too."""
    found = [column for column in table.columns if _bare(column.name) == _bare(name)]
    return max(found, key=lambda column: len(column_key(column.name)), default=None)


def _as_object(cell: Any) -> dict[str, Any]:
    value = as_structure(cell)
    return value if isinstance(value, dict) else {}


def _scored(scores: Any, score: Any) -> Any:
    """The label that has the answer's score, which nobody corrects."""
    chances = {k: v for k, v in _as_object(scores).items() if isinstance(v, int | float)}
    with suppress(ValueError, TypeError):
        return min(chances, key=lambda label: abs(chances[label] - float(score)))
    return None


def _key(cell: Any, task: str | None = None) -> Any:
    """Equal for answers that differ only as a spreadsheet or a tool may change them."""
    value = as_structure(cell)
    if task == "multilabel":
        with suppress(BadRowError):
            return set(map(_key, label_set(cell)))
    if isinstance(value, list):
        is_spans = any(isinstance(item, dict | list) for item in value)
        return sorted(str(entity_parts(item)) for item in value) if is_spans else value or ""
    return "" if is_empty(cell) else re.sub(r"^0+(?=\d+$)", "", label_key(str(cell)))
