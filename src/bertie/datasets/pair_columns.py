"""Which columns of a table of pairs hold its two texts, its negatives, and its labels or scores."""

import re
from typing import NamedTuple

from bertie.errors import InputError
from bertie.formats.tables.columns import LABEL_NAMES, PAIR_NAMES, as_list, choose_columns, is_prose
from bertie.formats.tables.labels import polarity
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.records import Table, column_key
from bertie.notes import note
from bertie.settings import ReadSettings

_QUERY = re.compile("anchors?|query|queries|questions?")
_TEXTS = "(passage|document|doc|text|context|ctx|answer|response|example)?s?"
_POSITIVE = re.compile(f"pos|(positives?|pos){_TEXTS}(id)?")
_NEGATIVE = re.compile(
    rf"(is|hard|bm25|mined|random)?(neg(atives?)?|wrong|bad|distractors?|(ir|non|not)relevant){_TEXTS}(ids?)?\d*"
)
_ID = re.compile(
    r"(?i:(.*[ _.-])?(ids?|idx|index)|(q|p|gu|u|doc|query)id\d*|unnamed: 0)|.*[a-z]I[dD]"
)
_MOST_GRADES = 5
_ANSWER = re.compile("answers?")
_CHOICE = re.compile(r"(ending|choice|option|answer|sol)(\d+|[a-z])")
_PASSAGE_NAMES = ("context", "passage", "paragraph", "text_pair", "choices", "options")
_SIDES = (
    *PAIR_NAMES,
    *((first, second) for first in ("question", "questions") for second in ("answer", "answers")),
    *(("question", second) for second in ("passage", "context", "document")),
    *(("query", second) for second in ("answer", "text", "context", "doc_id")),
)
_SCORE_NAMES = (
    *(*LABEL_NAMES[0], "score", "rating", "is_duplicate", "quality", "similarity"),
    *("similarity_score", "relevance", "relevant", "relatedness", "relatedness_score"),
)
_SAYS_IT_MATCHES = re.compile(
    "(is)?(relevant|match(es)?|similar|correct|selected|positive|paraphrase|related|accepted)"
)


class PairColumns(NamedTuple):
    first: int
    second: int
    negatives: list[int]
    score: int | None = None  # how alike the two texts are
    verdict: int | None = None  # whether they match, in words such as true and false
    matches_if: bool = True  # False for a column such as `is_negative`


def matching_sides(table: Table) -> tuple[int, int] | None:
    """The columns whose names alone say that they hold texts which belong together."""
    queries, answers = _named(table, _QUERY), _named(table, _ANSWER)
    positives = [column for column in _named(table, _POSITIVE) if not _is_flag(table, column)]
    if queries and positives:
        return queries[0], positives[0]
    has_passage = table.find(*_PASSAGE_NAMES) is not None
    has_choices = any(_CHOICE.fullmatch(key) for key in table.keys if key != "answers")
    if queries and answers and is_prose(table, answers[0]) and not (has_passage or has_choices):
        return queries[0], answers[0]
    return None


def pair_columns(table: Table, settings: ReadSettings) -> PairColumns | None:
    """A table's columns of pairs, or None. Any column that it does not use is reported."""
    if (sides := _sides(table, settings)) is None:
        return None
    others = [n for n, key in enumerate(table.keys) if n not in sides and key and table.values(n)]
    is_id = [bool(_ID.fullmatch(name)) for name in table.columns]
    negatives = [
        n
        for n in others
        if _NEGATIVE.fullmatch(table.keys[n]) or (not table.named and is_prose(table, n))
        if not _is_flag(table, n) and (is_id[sides[1]] or not is_id[n])
    ]
    left = [n for n in others if n not in negatives]
    rest = [n for n in left if not is_id[n] or _NEGATIVE.fullmatch(table.keys[n])]
    label = _label(table, settings, sides, rest, bool(negatives))
    if unused := [n for n in rest if n != label]:
        note(
            f"{table.source}: not using {table.names(unused)}. Negatives go in a column called "
            "'negative', and --label names a column that says whether a pair matches."
        )
    if label is None:
        return PairColumns(*sides, negatives)
    says_wrong = bool(_NEGATIVE.fullmatch(table.keys[label]))
    if _is_verdict(table, label) and (negatives or says_wrong or not _is_numeric(table, label)):
        return PairColumns(*sides, negatives, verdict=label, matches_if=not says_wrong)
    return PairColumns(*sides, negatives, score=label)


def _label(
    table: Table,
    settings: ReadSettings,
    sides: tuple[int, int],
    rest: list[int],
    has_negatives: bool,
) -> int | None:
    """The column that says how alike a pair is. None if all pairs match."""
    if settings.label:
        return table.index(as_list(settings.label)[0], "--label")
    named = [n for n in rest if table.keys[n] in map(column_key, _SCORE_NAMES)]
    named += [
        n
        for n in rest
        if _SAYS_IT_MATCHES.fullmatch(table.keys[n])
        or ((not table.named or _NEGATIVE.fullmatch(table.keys[n])) and _is_verdict(table, n))
    ]
    if named := [n for n in named if _is_verdict(table, n) or not has_negatives]:
        return named[0]
    if has_negatives or _POSITIVE.fullmatch(table.keys[sides[1]]):
        return None
    is_answer = _ANSWER.fullmatch(table.keys[sides[1]])
    doubtful = [
        n
        for n in rest
        if _grades_documents(table, sides[0], n)
        or _rejects_some(table, n)
        or (not is_answer if _is_numeric(table, n) else _is_verdict(table, n))
    ]
    if doubtful:
        raise InputError(
            f"{table.source} may judge its pairs in {table.names(doubtful)}. If they say how "
            "alike a pair is, name the column with --label. If all pairs match, call the second "
            "text 'positive'."
        )
    return None


def _sides(table: Table, settings: ReadSettings) -> tuple[int, int] | None:
    if settings.text or settings.text_pair:
        columns = choose_columns(table, settings, labelled=False)
        return None if columns.pair is None else (columns.text[0], columns.pair)
    if (sides := matching_sides(table)) is not None:
        return sides
    for names in _SIDES:
        first, second = map(table.find, names)
        if first is not None and second is not None:
            return first, second
    prose = [index for index in range(len(table.columns)) if is_prose(table, index)]
    if not table.named and len(prose) == len(table.columns) == 3:
        note(f"{table.source}: each row is read as a query, its positive and a negative.")
        return 0, 1
    if len(prose) > 1 and table.find("title") is None:
        raise InputError(
            f"{table.source} has texts in the columns {table.names(prose)}. Name the query's with "
            "--text, and its document's with --text-pair."
        )
    return None


def _named(table: Table, pattern: re.Pattern[str]) -> list[int]:
    return [number for number, key in enumerate(table.keys) if pattern.fullmatch(key)]


def _is_verdict(table: Table, column: int) -> bool:
    return all(polarity(name) is not None for name in set(map(str, table.values(column))))


def _is_flag(table: Table, column: int) -> bool:
    """Whether it says yes in some rows, and no in others."""
    return {polarity(name) for name in set(map(str, table.values(column)))} == {True, False}


def _rejects_some(table: Table, column: int) -> bool:
    """Whether one of its few values is a word such as `irrelevant`."""
    values = set(map(str, table.values(column)))
    words = [value for value in values if not looks_numeric(value)]
    return len(values) <= _MOST_GRADES and any(polarity(word) is False for word in words)


def _grades_documents(table: Table, query: int, column: int) -> bool:
    """Whether it has a few values, and more than one for some query, or lists other documents."""
    lists = [cell for cell in table.values(column) if isinstance(cell, list)]
    if any(items and isinstance(items[0], dict) for items in lists):
        return True
    graded = {(str(cells[query]), str(cells[column])) for _, cells in table.rows}
    queries, grades = (len(set(side)) for side in zip(*graded, strict=True))
    return queries < len(graded) and grades <= min(_MOST_GRADES, len(table.rows) / 2)


def _is_numeric(table: Table, column: int) -> bool:
    return all(looks_numeric(str(cell)) for cell in table.values(column))
