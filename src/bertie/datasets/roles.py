"""Which column has which role, and so which task a table is for.

A role goes to the column that a flag names, then to one that an earlier file gave it, then to one
of a usual name, and last to one whose cells leave no doubt.
"""

import re
from collections.abc import Sequence

from bertie.errors import InputError, NoTextError, listed
from bertie.formats.tables import columns as usual
from bertie.formats.tables.labels import holds_sets, is_flag_column, shares_a_label
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.records import Reading
from bertie.formats.tables.spans import holds_spans
from bertie.formats.tables.table import Column, Roles, Table, column_key
from bertie.settings import ReadSettings, flag

MAIN_ROLES = ("text", "text_pair", "label")
_QUESTION_ROLES = {
    "text": ("question", "query", "text"),
    "text_pair": ("context", "passage", "paragraph", "text_pair"),
    "label": usual.ANSWER_NAMES,
    "id": ("id", "qid"),
    "title": ("title",),
    "answer_start": ("answer_start",),
    "is_impossible": ("is_impossible",),
}
_CHOICE = re.compile(r"(?:ending|choice|option|answer|sol)(\d{1,3}|[a-z])")
# A first text, and a second that each choice continues.
_CHOICE_TEXTS = (("sent1", "sent2"), ("context", "question"), ("premise", "question"))
_FRACTION = re.compile(r"\s*[-\u2212]?(\d{1,3}([ .,']\d{3})*|\d*)[.,]\d+(e-?\d+)?\s*")
_NEVER_LABELS = (*usual.ID_NAMES, "split", "checked")


def stated_roles(table: Table, settings: ReadSettings, like: Reading, labelled: bool) -> Roles:
    """The roles that the flags, the format and an earlier reading give, in that order."""
    roles: Roles = {}
    for role in MAIN_ROLES if labelled else MAIN_ROLES[:2]:
        if names := usual.as_list(getattr(settings, role)):
            roles[role] = [table.column(name, flag(role)) for name in names]
    if features := _feature_columns(table, settings, like):
        roles["feature"] = features
    taken = [column for columns in roles.values() for column in columns]
    if len(set(taken)) < len(taken):
        raise InputError("--text, --text-pair, --label and --feature must name different columns.")
    recalled = _recalled(table, like, "text" in roles)
    recalled = {role: own for role, own in recalled.items() if set(own).isdisjoint(taken)}
    offered = list(filter(None, map(table.find, table.annotations or ())))
    if (task := like.task or settings.task) and not table.written_by:
        offered = [c for c in offered if not c.values or holds_spans(c) == (task == "tag")]
    is_settled = "label" in roles or set() < set(recalled.get("label", ())) <= set(offered)
    if labelled and offered and not is_settled:
        recalled["label"] = offered if table.written_by else [_only(table, offered, "label")]
    return recalled | roles


def _feature_columns(table: Table, settings: ReadSettings, like: Reading) -> list[Column]:
    """Those of an earlier reading, in its order, or else those that the flags name."""
    if not (names := list(like.conventions.get("features", ()))):
        return [table.column(name, "--feature") for name in usual.as_list(settings.feature)]
    if missing := [name for name in names if not table.find(name)]:
        raise InputError(
            f"{table.source} lacks the column {listed(missing)}, which the model reads beside the "
            "text. Add it, with an empty cell where the value is not known."
        )
    return list(filter(None, map(table.find, names)))


def _recalled(table: Table, like: Reading, has_text: bool) -> Roles:
    found = {role: list(map(table.find, like.names(role))) for role in like.columns}
    present = {role: [c for c in columns if c] for role, columns in found.items() if all(columns)}
    texts = [] if has_text else found.get("text", [])
    if not table.named:  # numbers name the same columns only in a file of the same layout
        prose = [column for column in table.columns if column.is_prose]
        if len(present) < len(found) or (texts and prose and set(prose).isdisjoint(texts)):
            return {}
    if any(texts) and not all(texts):
        raise InputError(
            f"The model was trained on the columns {listed(like.names('text'))}, and "
            f"{table.source} lacks {like.names('text')[texts.index(None)]!r}. Add it, or name the "
            "columns to read with --text."
        )
    # A user who names the text has said all that there is to say of the input.
    # A model reads what it was trained on, but another training file must show that it has pairs.
    has_pairs = like.task is None and usual.names_a_pair({column.key for column in table.columns})
    return {r: c for r, c in present.items() if r == "label" or not (has_text or has_pairs)}


def task_of_columns(table: Table, roles: Roles) -> str | None:
    """The task that the columns could only be for. None where its labels must tell."""
    if _word_column(table, roles) and ("label" in roles or table.find(*usual.TAG_NAMES)):
        return "tag"
    labels = roles.get("label") or list(filter(None, map(table.find, usual.SPAN_NAMES)))
    # Beside a column of labels, an object of names is something else, such as a tweet's hashtags.
    is_aside = "label" not in roles and table.find(*usual.ALL_LABEL_NAMES)
    if any(holds_spans(column) and not (is_aside and column.holds_objects) for column in labels):
        return "tag"
    if _choice_columns(table):
        return "choice"
    return "qa" if all(table.find(*_QUESTION_ROLES[role]) for role in MAIN_ROLES) else None


def all_roles(
    table: Table, stated: Roles, task: str | None, labelled: bool, known: Sequence[str] = ()
) -> Roles:
    """The roles of a task's columns. Without a label among them, the file has none.

    `known` are the labels of any model that the file is for.
    """
    roles = dict(stated)
    if task == "qa":
        roles = {
            r: [c] for r, names in _QUESTION_ROLES.items() if (c := table.find(*names))
        } | roles
        for role in ("text", "text_pair"):
            if role not in roles:
                raise InputError(table.lacks(repr(_QUESTION_ROLES[role][0]), flag(role)))
    elif task == "choice":
        roles = _choice_roles(table, roles)
    elif task in ("tag", "features"):
        roles = _tag_roles(table, roles, labelled)
    finds_label = labelled and task not in ("qa", "tag")
    if "text" not in roles:
        roles |= _pair_by_name(table, roles) or _by_name(table, roles, "text", usual.TEXT_NAMES)
    if finds_label and "label" not in roles:
        roles |= _by_name(table, roles, "label", usual.LABEL_NAMES)
    if "text" not in roles:
        roles["text"] = [_text_by_cells(table, _free(table, roles))]
    if finds_label and "label" not in roles and table.annotations is None:
        free = _free(table, roles)
        if known and task != "multitarget":
            free = [c for c in free if c.name in known or shares_a_label(c.distinct, known)]
        roles["label"] = _labels_by_cells(table, free, task)
    return {role: found for role, found in roles.items() if found and (labelled or role != "label")}


def _free(table: Table, roles: Roles) -> list[Column]:
    taken = {column for columns in roles.values() for column in columns}
    return [column for column in table.columns if column not in taken]


def _only(table: Table, candidates: Sequence[Column], role: str) -> Column:
    if not candidates:
        raise NoTextError(table.lacks(role, flag(role)))
    if len(candidates) > 1:
        paths = f". Its paths are:\n{table.paths}\n" if table.paths else ". "
        raise (NoTextError if role == "text" else InputError)(
            f"{table.source}: the {role} could be in any of the columns {listed(candidates)}{paths}"
            f"Name it with {flag(role)}{' (and --text-pair, for pairs)' * (role == 'text')}."
        )
    return candidates[0]


def _pair_by_name(table: Table, roles: Roles) -> Roles:
    free = _free(table, roles)
    for names in usual.PAIR_NAMES:
        first, second = map(table.find, names)
        if first and second and first in free and second in roles.get("text_pair", free):
            return {"text": [table.column(names[0], "--text")], "text_pair": [second]}
    return {}


def _by_name(table: Table, roles: Roles, role: str, groups: Sequence[Sequence[str]]) -> Roles:
    for names in groups:
        if found := [c for c in _free(table, roles) if c.key in map(column_key, names)]:
            return {role: [_only(table, found, role)]}
    return {}


def _text_by_cells(table: Table, free: list[Column]) -> Column:
    if len(free) > 1 or any(column.key in usual.ID_NAMES for column in free):
        texts = [column for column in free if column.is_prose]
        # Canned texts repeat, and must not give way to a column of people's names.
        if not any(column.sentence_share > 0.5 for column in texts):
            texts = [column for column in free if column.is_prose or column.sentence_share > 0.25]
        sentences = [column for column in texts if column.sentence_share > 0.25]
        is_sure = len(sentences) == 1 and sentences[0].key.endswith(usual.ALL_TEXT_NAMES)
        free = sentences if is_sure else texts
    return _only(table, free, "text")


def _labels_by_cells(table: Table, free: list[Column], task: str | None) -> list[Column]:
    filled = [c for c in free if c.values and c.key not in _NEVER_LABELS and not c.holds_objects]
    if task == "regress":
        filled = [column for column in filled if any(map(looks_numeric, column.distinct))]
    if len(filled) == 1:
        return [] if task is None and _identifies_rows(filled[0]) else filled
    repeating = [column for column in filled if column.repeats]
    if table.named and len(repeating) > 1 and all(map(is_flag_column, repeating)):
        return list(filter(is_flag_column, filled))
    # Dates and names repeat a little too, so only a column like classes is worth a question.
    if (
        task is None
        and len(repeating) > 1
        and any(2 * len(c.distinct) <= len(c.values) for c in repeating)
    ):
        _only(table, repeating, "label")
    return repeating if len(repeating) == 1 else []


def _identifies_rows(column: Column) -> bool:
    """Whether nearly every row has a value of its own, as with a date or a ticket's number."""
    rows, fewest = len(column.values), 4 if column.is_prose else 20
    if rows < fewest or len(column.distinct) <= 0.9 * rows or isinstance(column.values[0], list):
        return False
    return not (any(map(_FRACTION.fullmatch, column.distinct)) or holds_sets(column))


def _word_column(table: Table, roles: Roles) -> Column | None:
    """The column that holds each text as a list of words."""
    named = filter(None, map(table.find, (*usual.WORD_NAMES, "text", "sentence")))
    for column in roles.get("text", [])[:1] or named:
        if any(isinstance(c, list) and c and isinstance(c[0], str) for c in column.values):
            return column
    return None


def _tag_roles(table: Table, roles: Roles, labelled: bool) -> Roles:
    words = _word_column(table, roles)
    label = table.find(*(usual.TAG_NAMES if words else usual.SPAN_NAMES))
    if "label" in roles:
        label = roles["label"][0]
    elif labelled and not (words and label):
        columns = filter(None, (*map(table.find, usual.SPAN_NAMES), *table.columns))
        label = next(filter(holds_spans, columns), label)
    found: Roles = {"label": [label]} if label else {}
    # Beside a text of its own, spans count that text's characters, and not the words.
    has_text = label and holds_spans(label) and table.find("text") not in (None, words)
    if words and ("text" in roles or not has_text):
        document = table.find("document", "doc_id", "document_id")
        found |= {"text": [words], "words": [words], "document": [document] if document else []}
    return roles | found


def _choice_columns(table: Table) -> list[Column]:
    """One column of lists, or a column for each choice, in the order of their names."""
    if column := table.find("choices", "options", "endings"):
        return [column]
    places = {c: found[1].zfill(3) for c in table.columns if (found := _CHOICE.fullmatch(c.key))}
    return sorted(places, key=places.__getitem__) if len(places) > 1 else []


def _choice_roles(table: Table, roles: Roles) -> Roles:
    if not (choices := _choice_columns(table)):
        raise InputError(
            f"{table.source} has no choices among the columns {listed(table.header)}. Add a list "
            "called 'choices', or columns such as 'choice0' and 'choice1'."
        )
    found = {"choices": choices}
    for first, second in (map(table.find, names) for names in _CHOICE_TEXTS):
        if first and second and "text" not in roles | found:
            found |= {"text": [first], "text_pair": [second]}
    if answer := table.find("label", "answer", "answer_key", "correct"):
        found["label"] = [answer]
    return found | roles
