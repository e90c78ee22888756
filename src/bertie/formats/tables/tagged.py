"""Tagged text in a table: lists of words and tags, or a text with character spans."""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from bertie.formats.tables.labels import meaning_of_empty
from bertie.formats.tables.records import (
    Conventions,
    Dataset,
    Reading,
    Record,
    Span,
    records_of,
    text_record,
)
from bertie.formats.tables.spans import (
    SpanReader,
    entity_parts,
    holds_spans,
    listed_entities,
    offset_unit,
)
from bertie.formats.tables.table import BadRowError, Column, Roles, Table, as_structure, cell_text
from bertie.formats.tables.tags import OUTSIDE, are_plain, chunks_of, has_prefix, standard_spellings

_LabelReader = Callable[[Any, Record], list[Span]]  # from a cell


def tag_conventions(table: Table, roles: Roles, known: Conventions) -> Conventions:
    """Whether the labels are a tag for each word or spans, and how either are written."""
    label = roles["label"][0]
    if "words" in roles and not holds_spans(label):
        return {"plain_tags": are_plain(_tag_counts(label)[1].elements())}
    # Where the file says "no entity" with `[]`, an empty cell says something else.
    if table.written_by == "review" or any(as_structure(c) in ([], {}) for c in label.values):
        known = {"empty_labels": "unlabelled", **known}
    unit = (
        None
        if "words" in roles
        else known.get("offsets") or offset_unit(table, roles["text"][0], label)
    )
    return {"empty_labels": meaning_of_empty(table, [label], known), "offsets": unit}


def read_tagged(table: Table, reading: Reading) -> Dataset:
    """Tagged texts. Labels are lists of `Span`, whatever the form or the tagging scheme."""
    reader = SpanReader(table.source, reading.conventions.get("offsets"))

    def read_text(cells: list[Any]) -> Record:
        if "words" not in reading.places:
            return text_record(cells, reading)
        record = words_record(reading.cell(cells, "words"))
        if "document" in reading.places:
            record.document = cell_text(reading.cell(cells, "document"), "document")
        return record

    if reading.why_unlabelled:
        return records_of(table, reading, read_text)
    label = table.columns[reading.places["label"][0]]
    read: _LabelReader = reader.spans
    if "plain_tags" in reading.conventions:
        read = _tag_reader(label, reading.conventions["plain_tags"])
    elif "words" in reading.places:
        read = _word_span_reader(label, reader)
    dataset = records_of(table, reading, read_text, lambda cells, r: read(cells[label.index], r))
    reader.report_nested()
    return dataset


def words_record(words: Any) -> Record:
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise BadRowError("the words should be a list of texts")
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    offsets = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
    return Record(" ".join(words), words=offsets)


def _tag_counts(column: Column) -> tuple[dict[str, str], Counter[str]]:
    """The usual spelling of each tag that has another, and how often each tag occurs."""
    tags = [str(tag).strip() for cell in column.values if isinstance(cell, list) for tag in cell]
    spellings = standard_spellings(tags)
    return spellings, Counter(spellings.get(tag, tag) for tag in tags)


def _tag_reader(column: Column, plain: bool) -> _LabelReader:
    spellings, counts = _tag_counts(column)
    prefixed = sum(count for tag, count in counts.items() if has_prefix(tag))
    needs_prefix = not plain and 2 * prefixed > counts.total() - counts[OUTSIDE]

    def read(cell: Any, record: Record) -> list[Span]:
        words = record.words or []
        if not isinstance(cell, list) or len(cell) != len(words):
            raise BadRowError(f"needs a list of {len(words)} tags, one for each word")
        tags = [spellings.get(tag, tag) for tag in (cell_text(t, "tag").strip() for t in cell)]
        for tag in tags:
            if not tag or (needs_prefix and tag != OUTSIDE and not has_prefix(tag)):
                raise BadRowError(f"the tag {tag!r} is not of the kind of the others")
        return [Span(words[a][0], words[b - 1][1], kind) for a, b, kind in chunks_of(tags, plain)]

    return read


def _word_span_reader(column: Column, reader: SpanReader) -> _LabelReader:
    """For spans that count words. GLiNER's end at their last word, and others' after it."""
    edges = [entity_parts(e)[:2] for cell in column.values if isinstance(cell, list) for e in cell]
    is_inclusive = any(start == end for start, end in edges) or column.key == "ner"

    def read(cell: Any, record: Record) -> list[Span]:
        words, entities = record.words or [], []
        for start, end, kind, _ in map(entity_parts, listed_entities(cell)):
            are_numbers = isinstance(start, int) and isinstance(end, int)
            if not (are_numbers and 0 <= start < end + is_inclusive <= len(words)):
                raise BadRowError(f"the span {start} to {end} lies outside its {len(words)} words")
            entities.append([words[start][0], words[end + is_inclusive - 1][1], kind])
        return reader.spans(entities, record)

    return read
