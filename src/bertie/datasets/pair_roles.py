"""The roles of columns for an embedding model: two texts, negatives, and a score or a verdict."""

import re

from bertie.datasets.roles import all_roles
from bertie.errors import InputError, listed
from bertie.formats.tables.columns import ALL_LABEL_NAMES, ID_NAMES, LABEL_NAMES, PAIR_NAMES
from bertie.formats.tables.labels import polarity
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.table import Column, Roles, Table, column_key
from bertie.notes import note

_QUERY = re.compile("anchors?|query|queries|questions?")
_TEXTS = "(passage|document|doc|text|context|ctx|answer|response|example)?s?"
_POSITIVE = re.compile(f"pos|(positives?|pos){_TEXTS}(id)?")
_NEGATIVE = re.compile(
    rf"(is|hard|bm25|mined|random)?(neg(atives?)?|wrong|bad|distractors?|(ir|non|not)relevant){_TEXTS}(ids?)?\d*"
)
_ID = re.compile(
    r"(?i:(.*[ _.-])?(ids?|idx|index)|(q|p|gu|u|doc|query)id\d*|docno|unnamed: 0)|.*[a-z]I[dD]"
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
_JUDGES = re.compile("grade|verdict|judge?ment|decision")
_DESCRIBES = re.compile(
    "categor|topic|source|lang|locale|split|domain|dataset|section|product|genre|title|author|team"
)


def holds_matches(table: Table, stated: Roles, task: str | None) -> bool:
    """Whether the rows are texts that belong together, and have no label."""
    sides = _matching_sides(table)
    if [column.key for column in table.columns] in (["query", "passage"], ["query", "document"]):
        sides = table.columns
    if not sides or len(sides[1].distinct) <= 3:  # which may be yes and no
        return False
    # Beside questions and their answers, another column may well hold classes.
    has_classes = any(column.repeats for column in table.columns if column not in sides)
    are_classes = _ANSWER.fullmatch(sides[1].key) and (task or has_classes)
    names_label = stated.get("label", sides[1:]) != sides[1:]
    return not (are_classes or names_label or table.find(*ALL_LABEL_NAMES))


def pair_roles(table: Table, stated: Roles) -> tuple[str, Roles]:
    """The task whose labels the table has, and its roles. For `embed`, its rows are matches."""
    if not (sides := _sides(table, stated)):
        has_classes = "label" in stated or table.find(*ALL_LABEL_NAMES)
        body = {"text": sole} if not has_classes and (sole := sole_body(table)) else {}
        return "classify", all_roles(table, body | stated, "classify", bool(has_classes))
    others = [column for column in table.columns if column not in sides and column.values]
    ids = [column for column in table.columns if _ID.fullmatch(column.name)]
    negatives = [
        column
        for column in others
        if _NEGATIVE.fullmatch(column.key) or (not table.named and column.is_prose)
        if _polarities(column) != {True, False} and (sides[1] in ids or column not in ids)
    ]
    rest = [
        c for c in others if c not in negatives and (c not in ids or _NEGATIVE.fullmatch(c.key))
    ]
    label = next(iter(stated.get("label", ())), None) or _label(table, sides, rest, bool(negatives))
    if unused := [column for column in rest if column != label]:
        note(
            f"{table.source}: not using {listed(unused)}. Negatives go in a column called "
            "'negative', and --label names a column that says whether a pair matches."
        )
    roles = {"text": sides[:1], "text_pair": sides[1:], "negatives": negatives}
    if label is None:
        return "embed", roles
    says_wrong = _NEGATIVE.fullmatch(label.key)
    if _is_verdict(label) and (negatives or says_wrong or not _is_numeric(label)):
        return "embed", roles | {"mismatches" if says_wrong else "matches": [label]}
    if not any(map(looks_numeric, label.distinct)):
        raise InputError(
            f"{table.source} labels its pairs with words. For embeddings, give each pair a number "
            "that is higher the more alike its texts are, or true and false."
        )
    return "regress", roles | {"label": [label]}


def id_column(table: Table) -> Column | None:
    """The column called id or the like, or else the only one whose name ends so."""
    ending = [column for column in table.columns if _ID.fullmatch(column.name.strip())]
    ending = [column for column in ending if column.key.endswith(("id", "docno"))]
    return table.find(*ID_NAMES) or (ending[0] if len(ending) == 1 else None)


def sole_body(table: Table) -> list[Column]:
    """A document's column, if the table has no other but an id and a title."""
    others = [c for c in table.columns if c not in (id_column(table), table.find("title"))]
    return others if table.named and len(others) == 1 else []


def _label(
    table: Table, sides: list[Column], rest: list[Column], has_negatives: bool
) -> Column | None:
    """The column that says how alike a pair is. None if all pairs match."""
    named = [column for column in rest if column.key in map(column_key, _SCORE_NAMES)]
    named += [
        column
        for column in rest
        if _SAYS_IT_MATCHES.fullmatch(column.key)
        or ((not table.named or _NEGATIVE.fullmatch(column.key)) and _is_verdict(column))
    ]
    if named := [column for column in named if _is_verdict(column) or not has_negatives]:
        return named[0]
    if has_negatives or _POSITIVE.fullmatch(sides[1].key):
        return None
    if doubtful := [column for column in rest if _may_judge(column, *sides)]:
        raise InputError(
            f"{table.source} may judge its pairs in {listed(doubtful)}, which has values such as "
            f"{listed(sorted(doubtful[0].distinct), 3):.80}. If they say how alike a pair is, "
            "write them as numbers or as true and false, and name the column with --label. If all "
            "pairs match, call the second text 'positive'."
        )
    return None


def _may_judge(column: Column, queries: Column, documents: Column) -> bool:
    if any(isinstance(c, list) and c and isinstance(c[0], dict) for c in column.values):
        return True  # it lists other documents
    is_answer = _ANSWER.fullmatch(documents.key) and not _JUDGES.search(column.key)
    if not is_answer if _is_numeric(column) else _is_verdict(column):
        return True
    words = [value for value in column.distinct if not looks_numeric(value)]
    if len(column.distinct) <= _MOST_GRADES and any(polarity(word) is False for word in words):
        return True
    graded = set(zip(map(str, queries.cells), map(str, column.cells), strict=True))
    is_unexplained = not (is_answer or _DESCRIBES.search(column.key))
    has_grades = 1 < len(set(map(str, column.cells))) <= min(_MOST_GRADES, len(column.cells) / 2)
    return has_grades and (is_unexplained or len(graded) > len(queries.distinct))


def _sides(table: Table, stated: Roles) -> list[Column]:
    """The columns of the two texts. Empty for single texts."""
    if stated.keys() & {"text", "text_pair"}:
        roles = all_roles(table, stated, None, labelled=False)
        if "text_pair" in roles or roles["text"] != _matching_sides(table)[:1]:
            return [roles["text"][0], *roles["text_pair"]] if "text_pair" in roles else []
    if sides := _matching_sides(table):
        return sides
    for first, second in (map(table.find, names) for names in _SIDES):
        if first and second:
            return [first, second]
    prose = [column for column in table.columns if column.is_prose]
    if not table.named and len(prose) == len(table.columns) == 3:
        note(f"{table.source}: each row is read as a query, its positive and a negative.")
        return prose[:2]
    if len(prose) > 1 and not table.find("title"):
        raise InputError(
            f"{table.source} has texts in the columns {listed(prose)}. Name the query's with "
            "--text, and its document's with --text-pair."
        )
    return []


def _matching_sides(table: Table) -> list[Column]:
    """The columns whose names alone say that they hold texts which belong together."""
    queries, positives, answers = (
        [column for column in table.columns if pattern.fullmatch(column.key)]
        for pattern in (_QUERY, _POSITIVE, _ANSWER)
    )
    positives = [column for column in positives if _polarities(column) != {True, False}]
    has_choices = any(_CHOICE.fullmatch(c.key) for c in table.columns if c.key != "answers")
    if not (positives or has_choices or table.find(*_PASSAGE_NAMES)):
        positives = [column for column in answers[:1] if column.is_prose]
    return [queries[0], positives[0]] if queries and positives else []


def _polarities(column: Column) -> set[bool | None]:
    return set(map(polarity, column.distinct)) if len(column.distinct) < 50 else {None}


def _is_verdict(column: Column) -> bool:
    return None not in _polarities(column)


def _is_numeric(column: Column) -> bool:
    return all(map(looks_numeric, column.distinct))
