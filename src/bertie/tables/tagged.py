"""Tagged text in a table: lists of words and tags, or a text with character spans."""

from collections import Counter
from itertools import accumulate, pairwise
from typing import Any

from bertie.errors import InputError, listed
from bertie.notes import warn
from bertie.settings import ReadSettings
from bertie.tables.columns import as_list, choose_columns
from bertie.tables.records import (
    BadRowError,
    Dataset,
    Record,
    Span,
    Table,
    as_structure,
    cell_text,
    is_empty,
)
from bertie.tables.tags import OUTSIDE, are_plain, chunks_of, has_prefix, standard_spellings

_WORD_NAMES = ("words", "tokens")
_TAG_NAMES = ("tags", "ner_tags", "labels", "label", "ner", "tag", "pos_tags", "upos")
SPAN_NAMES = ("entities", "spans", "ents", "annotations", "labels", "label")
_TYPE_KEYS = ("label", "labels", "type", "entity", "entity_group", "tag")


def word_column(table: Table, settings: ReadSettings) -> int | None:
    """The column that holds each text as a list of words, if there is one."""
    named = [table.index(column, "--text") for column in as_list(settings.text)]
    for column in named[:1] or map(table.find, (*_WORD_NAMES, "text", "sentence")):
        lists = [] if column is None else [c for c in table.values(column) if isinstance(c, list)]
        if any(words and isinstance(words[0], str) for words in lists):
            return column
    return None


def holds_tagged_text(table: Table, settings: ReadSettings) -> bool:
    named = [table.index(column, "--label") for column in as_list(settings.label)]
    if word_column(table, settings) is not None and (named or table.find(*_TAG_NAMES) is not None):
        return True
    return any(_holds_spans(table, column) for column in named or map(table.find, SPAN_NAMES))


def _holds_spans(table: Table, column: int | None) -> bool:
    cells = [] if column is None else map(as_structure, table.values(column))
    return any(isinstance(c, list) and c and isinstance(c[0], dict | list | tuple) for c in cells)


def read_tagged(table: Table, settings: ReadSettings, labelled: bool) -> Dataset:
    """Labels are lists of `Span`, whatever the form or the tagging scheme."""
    words = word_column(table, settings)
    names = SPAN_NAMES if words is None else _TAG_NAMES
    given = as_list(settings.label)
    label = table.index(given[0], "--label") if given and labelled else table.find(*names)
    if words is None and labelled and not given:
        label = next((c for c in map(table.find, names) if _holds_spans(table, c)), label)
    if labelled and label is None:
        raise InputError(
            f"{table.source} has no tags or entities among the columns {listed(table.columns)}. "
            "Name them with --label."
        )
    label = label if labelled else None
    if words is None:
        return _read_spans(table, settings, label)
    return _read_words(table, words, label)


def words_record(words: Any) -> Record:
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise BadRowError("the words should be a list of texts")
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    offsets = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
    return Record(" ".join(words), words=offsets)


def spans_of_tags(record: Record, tags: list[str], plain: bool) -> list[Span]:
    words = record.words or []
    chunks = chunks_of(tags, plain)
    return [Span(words[first][0], words[end - 1][1], label) for first, end, label in chunks]


def _read_words(table: Table, words: int, label: int | None) -> Dataset:
    lists = [] if label is None else [c for c in table.values(label) if isinstance(c, list)]
    spellings = standard_spellings(str(tag).strip() for tags in lists for tag in tags)
    counts = Counter(spellings.get(str(tag).strip(), str(tag)) for tags in lists for tag in tags)
    plain = are_plain(counts.elements())
    prefixed = sum(count for tag, count in counts.items() if has_prefix(tag))
    needs_prefix = not plain and 2 * prefixed > counts.total() - counts[OUTSIDE]
    if counts and all(tag.isdecimal() for tag in counts):
        warn(f"{table.source}: numbers tag single words. For entities, use names like B-PER.")
    document = table.find("document", "doc_id", "document_id")

    def read_row(cells: list[Any]) -> Record:
        record = words_record(cells[words])
        record.document = None if document is None else cell_text(cells[document], "document")
        if label is not None:
            if not isinstance(cells[label], list) or len(cells[label]) != len(cells[words]):
                raise BadRowError(f"needs a list of {len(cells[words])} tags, one for each word")
            tags = [cell_text(tag, "tag").strip() for tag in cells[label]]
            tags = [spellings.get(tag, tag) for tag in tags]
            for tag in tags:
                if not tag or (needs_prefix and tag != OUTSIDE and not has_prefix(tag)):
                    raise BadRowError(f"the tag {tag!r} is not of the kind of the others")
            record.label = spans_of_tags(record, tags, plain)
        return record

    label_name = [] if label is None else [table.columns[label]]
    dataset = table.records(read_row, text=[table.columns[words]], label=label_name)
    dataset.plain_tags = plain
    return dataset


def _read_spans(table: Table, settings: ReadSettings, label: int | None) -> Dataset:
    columns = choose_columns(table, settings, labelled=False)

    def read_row(cells: list[Any]) -> Record:
        record = columns.record(cells, allow_empty=True)
        if label is not None:
            record.label = read_spans(cells[label], record.text)
        return record

    label_name = [] if label is None else [table.columns[label]]
    return table.records(read_row, **(columns.by_setting() | {"label": label_name}))


def read_spans(cell: Any, text: str) -> list[Span]:
    cell = [] if is_empty(cell) else as_structure(cell)
    if not isinstance(cell, list):
        raise BadRowError("the entities should be a list")
    spans = sorted({_span(value, text) for value in cell})
    for before, after in pairwise(spans):
        if after.start < before.end:
            raise BadRowError(f"the spans at {before.start} and {after.start} overlap")
    return spans


def _span(value: Any, text: str) -> Span:
    quoted = None
    if isinstance(value, dict):
        kind = next((value[key] for key in _TYPE_KEYS if key in value), None)
        kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind
        quoted = value.get("text")
        start, end = (
            _offset(value.get(key, value.get(f"{key}_offset"))) for key in ("start", "end")
        )
        if (
            isinstance(quoted, str)
            and isinstance(start, int)
            and isinstance(end, int)
            and text[start:end] != quoted
        ):
            start, end = _from_utf16(text, start, end, quoted)
        value = (start, end, kind)
    elif isinstance(value, list | tuple):
        value = [*map(_offset, value[:2]), *value[2:]]
    match value:
        case (int(start), int(end), str() | int() as label) if str(label).strip():
            covered = text[start:end]
        case _:
            raise BadRowError("each entity needs a start, an end and a label")
    if not 0 <= start < end <= len(text) or not covered.strip():
        raise BadRowError(f"the span {start} to {end} covers none of the text, or runs beyond it")
    if isinstance(quoted, str) and quoted.strip() != covered.strip():
        raise BadRowError(f"the span {start} to {end} is {covered!r}, not {quoted!r}")
    start += len(covered) - len(covered.lstrip())
    return Span(start, start + len(covered.strip()), str(label).strip())


def _offset(value: Any) -> Any:
    """A data frame or a form may have turned 12 into 12.0 or "12"."""
    digits = str(value).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else value


def _from_utf16(text: str, start: int, end: int, quoted: str) -> tuple[int, int]:
    """Tools in a browser may count an emoji twice. The quoted text shows if this one did."""
    before = text.encode("utf-16-le", "surrogatepass")[: 2 * start].decode("utf-16-le", "replace")
    return (
        (len(before), len(before) + len(quoted))
        if text.startswith(quoted, len(before))
        else (start, end)
    )
