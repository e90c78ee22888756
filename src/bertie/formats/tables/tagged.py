"""Tagged text in a table: lists of words and tags, or a text with character spans."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import Any

from bertie.errors import InputError, counted, listed
from bertie.formats.tables.columns import ALL_LABEL_NAMES, as_list, choose_columns
from bertie.formats.tables.records import (
    BadRowError,
    Dataset,
    Record,
    Span,
    Table,
    as_structure,
    cell_text,
    column_key,
    is_empty,
)
from bertie.formats.tables.spans import SpanReader, entity_parts, listed_entities
from bertie.formats.tables.tags import OUTSIDE, are_plain, chunks_of, has_prefix, standard_spellings
from bertie.notes import note, warn
from bertie.settings import ReadSettings

_WORD_NAMES = ("words", "tokens", "tokenized_text")
_TAG_NAMES = ("tags", "ner_tags", "labels", "label", "ner", "tag", "pos_tags", "upos")
SPAN_NAMES = ("entities", "spans", "ents", "annotations", "labels", "label", "ner")


def is_annotation_name(column: str) -> bool:
    """Whether a column of this name would be read as words, tags or entities."""
    return column_key(column) in map(column_key, (*_WORD_NAMES, *_TAG_NAMES, *SPAN_NAMES))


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
    columns = [c for c in named or map(table.find, SPAN_NAMES) if c is not None]
    # Beside a column of labels, an object of names is something else, such as a tweet's hashtags.
    if not named and table.find(*ALL_LABEL_NAMES) is not None:
        columns = [c for c in columns if not isinstance(next(iter(table.values(c)), None), dict)]
    return any(_holds_spans(table, column) for column in columns)


def _holds_spans(table: Table, column: int | None) -> bool:
    cells = [] if column is None else map(as_structure, table.values(column))
    is_named = column is not None and table.keys[column] == "entities"
    return any(
        (isinstance(c, list) and c and isinstance(c[0], dict | list | tuple))
        or (is_named and isinstance(c, dict))
        for c in cells
    )


def read_tagged(table: Table, settings: ReadSettings, labelled: bool) -> Dataset:
    """Tagged texts. Labels are lists of `Span`, whatever the form or the tagging scheme."""
    words = word_column(table, settings)
    names = SPAN_NAMES if words is None else _TAG_NAMES
    given = as_list(settings.label)
    label = table.index(given[0], "--label") if given and labelled else table.find(*names)
    if (words is None or label is None) and labelled and not given:
        label = next((c for c in map(table.find, SPAN_NAMES) if _holds_spans(table, c)), label)
    if labelled and label is None:
        raise InputError(
            f"{table.source} has no tags or entities among the columns {listed(table.columns)}. "
            "Name them with --label."
        )
    label = label if labelled else None
    has_spans = words is None or (label is not None and _holds_spans(table, label))
    if words is not None and not has_spans:
        dataset = _read_words(table, words, label)
    elif (
        words is not None
        and label is not None
        and (table.find("text") in (None, words) or settings.text)
    ):
        dataset = _read_word_spans(table, words, label)
    else:
        dataset = _read_spans(table, settings, label)
    if label is not None:
        _part_unlabelled(
            dataset, table, label, settings.empty_labels if has_spans else "unlabelled"
        )
    return dataset


def _part_unlabelled(dataset: Dataset, table: Table, label: int, meaning: str | None) -> None:
    """An empty cell means no entity, unless the file has another way to say that, which is `[]`."""
    empty = {line for line, cells in table.rows if is_empty(cells[label])}
    if not empty or meaning == "none-apply":
        return
    says_none = any(as_structure(cell) in ([], {}) for cell in table.values(label))
    is_unlabelled = bool(meaning or says_none or table.is_from_review)
    if is_unlabelled:
        dataset.unlabelled = [replace(r, label=None) for r in dataset.records if r.line in empty]
        dataset.records = [record for record in dataset.records if record.line not in empty]
        dataset.empty_labels = [record.line for record in dataset.unlabelled]
    if not (meaning or table.is_from_review):
        read_as, other = ("unlabelled", "none-apply") if says_none else ("no entity", "unlabelled")
        note(
            f"{table.source}: an empty cell is read as {read_as}, in {counted(len(empty), 'row')}. "
            f"If that is wrong, add --empty-labels {other}."
        )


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
        if label is not None and not is_empty(cells[label]):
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
    reader = SpanReader(table.source)
    if label is not None:
        rows = table.records(lambda cells: replace(columns.record(cells, True), label=cells[label]))
        reader.choose_offsets(rows.records, settings.offsets)

    def read_row(cells: list[Any]) -> Record:
        record = columns.record(cells, allow_empty=True)
        if label is not None:
            record.label = reader.spans(cells[label], record.text)
        return record

    label_name = [] if label is None else [table.columns[label]]
    dataset = table.records(read_row, **(columns.by_setting() | {"label": label_name}))
    reader.report_nested()
    return dataset


def _read_word_spans(table: Table, words: int, label: int) -> Dataset:
    """Spans that count words. GLiNER's end at their last word, and others' after it."""
    reader = SpanReader(table.source)
    edges = [entity_parts(e)[:2] for c in table.values(label) if isinstance(c, list) for e in c]
    is_inclusive = any(start == end for start, end in edges) or table.keys[label] == "ner"

    def read_row(cells: list[Any]) -> Record:
        record, entities = words_record(cells[words]), []
        places = record.words or []
        for start, end, kind, _ in map(entity_parts, listed_entities(cells[label])):
            are_numbers = isinstance(start, int) and isinstance(end, int)
            if not (are_numbers and 0 <= start < end + is_inclusive <= len(places)):
                raise BadRowError(f"the span {start} to {end} lies outside its {len(places)} words")
            entities.append([places[start][0], places[end + is_inclusive - 1][1], kind])
        record.label = reader.spans(entities, record.text)
        return record

    dataset = table.records(read_row, text=[table.columns[words]], label=[table.columns[label]])
    reader.report_nested()
    return dataset
