"""Which columns hold the text, the second text and the label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from bertie.errors import InputError, NoLabelsError, NoTextError, listed
from bertie.formats.tables.labels import is_flag_column
from bertie.formats.tables.records import (
    BadRowError,
    Record,
    Row,
    Table,
    cell_text,
    column_key,
    is_empty,
)
from bertie.settings import Column, ReadSettings

PAIR_NAMES = (
    ("text", "text_pair"),
    ("text", "pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
    ("#1 String", "#2 String"),
)
# In each of these, a name in an earlier group beats one in a later group.
TEXT_NAMES = (
    ("text", "sentence"),
    ("message", "body", "content", "review", "comment", "tweet", "utterance", "description"),
    ("question", "query"),
)
LABEL_NAMES = (
    ("label", "labels", "gold_label"),
    ("category", "class", "target", "intent", "sentiment", "topic", "is_duplicate", "quality"),
    ("score", "rating", "tags", "categories"),
)
ALL_TEXT_NAMES = tuple(name for names in TEXT_NAMES for name in names)
ALL_LABEL_NAMES = tuple(name for names in LABEL_NAMES for name in names)
ID_NAMES = ("id", "idx", "index", "guid", "uid")
_TAGGED_NAMES = ("word", "words", "token", "tokens", "tag", "ner_tags", "sentence_id", "Sentence #")
REVIEW_COLUMNS = ("line", "suggested", "score", "reason")  # which `review` adds to a sheet
REVIEW_REASONS = ("likely-wrong", "label-next", "bad-row", "in-group", "no-group")
LIKELY_WRONG, LABEL_NEXT, BAD_ROW, IN_GROUP, NO_GROUP = REVIEW_REASONS
_OTHER_NAMES = ("context", "choices", "suggested", "anchor")
KNOWN_NAMES = {
    column_key(name)
    for group in (*PAIR_NAMES, *TEXT_NAMES, *LABEL_NAMES, ID_NAMES, _TAGGED_NAMES, _OTHER_NAMES)
    for name in group
}
_SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class TextColumns:
    table: Table
    text: list[int]  # several are joined
    pair: int | None
    label: list[int]  # several are 0/1 flags, one a label

    def record(self, cells: list[Any], allow_empty: bool) -> Record:
        if len(self.text) == 1:
            text = cell_text(cells[self.text[0]])
        else:
            text = "\n".join(filter(str.strip, (cell_text(cells[index]) for index in self.text)))
        pair = None if self.pair is None else cell_text(cells[self.pair])
        if not allow_empty and not (text + (pair or "")).strip():
            raise BadRowError("the text is empty")
        return Record(text, pair)

    def lacks_label(self, cells: list[Any]) -> bool:
        return all(is_empty(cells[index]) for index in self.label)

    def by_setting(self) -> dict[str, Any]:
        names = self.table.columns
        return {
            "text": [names[index] for index in self.text],
            "text_pair": None if self.pair is None else names[self.pair],
            "label": [names[index] for index in self.label],
        }


def as_list(columns: Column | Sequence[Column] | None) -> list[Column]:
    return [] if columns is None else [columns] if isinstance(columns, str | int) else [*columns]


def given_columns(settings: ReadSettings) -> list[str]:
    """The names or numbers that the user gave for the text, the second text and the label."""
    roles = (settings.text, settings.text_pair, settings.label)
    return [str(column) for columns in roles for column in as_list(columns)]


def names_a_pair(keys: set[str]) -> bool:
    return any(keys >= set(map(column_key, pair)) for pair in PAIR_NAMES)


def without_review_columns(table: Table) -> Table:
    """A sheet from `review` as the user's own columns, so that ours are never taken for labels."""
    names = [name.rpartition("predicted_")[2] for name in table.columns]
    # The user may have deleted one of them.
    for ours in (REVIEW_COLUMNS, *combinations(REVIEW_COLUMNS, len(REVIEW_COLUMNS) - 1)):
        for start in range(len(names)):
            end = start + len(ours)
            if tuple(names[start:end]) == ours and _are_ours(table, ours, end):
                rows = [Row(line, cells[:start] + cells[end:]) for line, cells in table.rows]
                columns = table.columns[:start] + table.columns[end:]
                return replace(table, columns=columns, rows=rows, is_from_review=True)
    return table


def _are_ours(table: Table, names: Sequence[str], end: int) -> bool:
    """Whether `review` added them. `line`, `score` and `reason` could also be the user's."""
    return "suggested" in names or all(c in REVIEW_REASONS for c in table.values(end - 1))


def with_labels_gathered(table: Table, settings: ReadSettings) -> Table:
    """Columns of one name as one column of lists. Jira gives each of a row's labels its own."""
    given = [column_key(str(name)) for name in as_list(settings.label)]
    for key in given or map(column_key, ALL_LABEL_NAMES):
        copies = [index for index, known in enumerate(table.keys) if known == key]
        if len(copies) < 2:
            continue
        lists = [[cells[i] for i in copies if not is_empty(cells[i])] for _, cells in table.rows]
        # Columns that are always full are more likely two people's labels.
        if all(len(names) == len(copies) for names in lists):
            continue
        kept = [index for index in range(len(table.columns)) if index not in copies[1:]]
        rows = [
            Row(line, [names if index == copies[0] else cells[index] for index in kept])
            for (line, cells), names in zip(table.rows, lists, strict=True)
        ]
        return replace(table, columns=[table.columns[index] for index in kept], rows=rows)
    return table


def choose_columns(table: Table, settings: ReadSettings, labelled: bool) -> TextColumns:
    """What the settings name, then what the header names, then what the cells leave no doubt of."""
    text = [table.index(column, "--text") for column in as_list(settings.text)]
    pair = None if settings.text_pair is None else table.index(settings.text_pair, "--text-pair")
    label = [table.index(column, "--label") for column in as_list(settings.label) if labelled]
    taken = [*text, *label, *([] if pair is None else [pair])]
    if len(set(taken)) < len(taken):
        raise InputError("--text, --text-pair and --label must name different columns.")

    def free() -> list[int]:
        return [i for i in range(len(table.columns)) if i not in (*text, pair, *label)]

    for names in PAIR_NAMES:
        first, second = map(table.find, names)
        if not text and first in free() and second is not None and second in (*free(), pair):
            text, pair = [table.index(names[0], "--text")], second
    text = text or _by_name(table, TEXT_NAMES, free(), "--text")
    if labelled:
        label = label or _by_name(table, LABEL_NAMES, free(), "--label")
    text = text or [_text_by_cells(table, free())]
    if labelled:
        label = label or _label_by_cells(table, free())
    return TextColumns(table, text, pair, label)


def _by_name(
    table: Table, groups: Sequence[Sequence[str]], free: list[int], flag: str
) -> list[int]:
    for names in groups:
        keys = {column_key(name) for name in names}
        found = [index for index in free if table.keys[index] in keys]
        if found:
            return [_only(table, found, flag)]
    return []


def is_prose(table: Table, column: int) -> bool:
    cells = [str(cell) for cell in table.values(column)[:_SAMPLE_ROWS]]
    # Scripts without spaces have no words to count, and a date and time has no letters.
    wordy = sum(
        (" " in cell.strip() or not cell.isascii()) and any(map(str.isalpha, cell))
        for cell in cells
    )
    is_varied = len(set(cells)) > len(cells) / 2
    return wordy > len(cells) / 2 and is_varied and not _holds_objects(table, column)


def _holds_objects(table: Table, column: int) -> bool:
    return any(isinstance(cell, dict) for cell in table.values(column)[:1])


def _holds_sentences(table: Table, column: int) -> bool:
    cells = table.values(column)[:_SAMPLE_ROWS]
    return 2 * sum(isinstance(cell, str) and len(cell.split()) > 4 for cell in cells) > len(cells)


def _text_by_cells(table: Table, free: list[int]) -> int:
    if len(free) > 1 or any(column_key(table.columns[index]) in ID_NAMES for index in free):
        prose = [index for index in free if is_prose(table, index)]
        # Canned texts repeat, and must not give way to a column of people's names.
        if not any(_holds_sentences(table, index) for index in prose):
            prose += [index for index in free if _holds_sentences(table, index)]
        sentences = [index for index in prose if _holds_sentences(table, index)]
        is_sure = len(sentences) == 1 and table.keys[sentences[0]].endswith(ALL_TEXT_NAMES)
        free = sentences if is_sure else sorted(prose)
    return _only(table, free, "--text")


def _label_by_cells(table: Table, free: list[int]) -> list[int]:
    filled = [i for i in free if table.values(i) and column_key(table.columns[i]) not in ID_NAMES]
    filled = [index for index in filled if not _holds_objects(table, index)]
    if len(filled) == 1:
        return filled
    repeating = [index for index in filled if _repeats(table.values(index))]
    if table.named and len(repeating) > 1 and all(is_flag_column(table, i) for i in repeating):
        return [index for index in filled if is_flag_column(table, index)]
    return [_only(table, repeating, "--label")]


def _repeats(values: list[Any]) -> bool:
    return 1 < len(set(map(str, values))) <= 0.9 * len(values)


def _only(table: Table, candidates: list[int], flag: str) -> int:
    if len(candidates) == 1:
        return candidates[0]
    role = flag.removeprefix("--")
    if candidates:
        fault = f"the {role} could be in any of the columns {table.names(candidates)}"
    else:
        fault = f"found no {role} among the columns {listed(table.columns)}"
    pair = " (and --text-pair, for pairs)" if role == "text" and len(candidates) > 1 else ""
    layout = ", or check --delimiter" if len(table.columns) == 1 else ""
    error = InputError if candidates else NoLabelsError if role == "label" else NoTextError
    raise error(f"{table.source}: {fault}. Name it with {flag}{pair}{layout}.")
