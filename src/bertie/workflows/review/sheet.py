"""The file that `review` writes. It has every row, so once corrected it is the training file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.errors import InputError
from bertie.formats.annotations import write_conll
from bertie.formats.own_output import BAD_ROW, LIKELY_WRONG, REVIEW_COLUMNS
from bertie.formats.sheets import distinct_names, write_rows
from bertie.formats.tables.records import Dataset, Record, Span
from bertie.formats.tables.table import Row, is_empty
from bertie.formats.tables.tagged import words_record
from bertie.notes import note
from bertie.tasks.tag import Tag
from bertie.workflows.review.findings import Finding


def write_sheet(out: Path, dataset: Dataset, found: Sequence[Finding]) -> None:
    """Every row under its own columns, with those that deserve a look first."""
    table = dataset.table
    cells = dict(table.rows)
    listed_rows: dict[int, Finding] = {}
    for problem in sorted(dataset.problems):
        line = problem.line
        listed_rows[line] = {"line": line, "suggested": problem.message, "reason": BAD_ROW}
        if line not in cells:
            # All of it goes in the text's cell, so that no part of it is taken for a label.
            text = dataset.reading.places["text"][0]
            cells[line] = [problem.content if c.index == text else None for c in table.columns]
    listed_rows |= {entry["line"]: entry for entry in found}
    rows = []
    for line in (*listed_rows, *(line for line in cells if line not in listed_rows)):
        entry = listed_rows.get(line, {"line": line})
        rows.append([*cells[line], *map(entry.get, REVIEW_COLUMNS)])
    names = distinct_names(table.header, list(REVIEW_COLUMNS))
    write_rows(out, names, rows)
    note(f"Wrote all {len(rows):,} rows to {out}, these first. Correct it for finetune.")


def write_unlabelled_sheet(out: Path, dataset: Dataset, found: Sequence[Finding]) -> None:
    """With any group of each row, and with a column for the labels if the file has none."""
    table, (text, *_) = dataset.table, dataset.reading.places["text"]
    if table.written_by == "review":  # whose groups give way
        table = table.without(c for c in table.columns if c.name in ("group", "group_size"))
    has_labels = "label" in dataset.reading.columns or table.annotations or table.find("label")
    added = ["group", "group_size"] if any("group" in entry for entry in found) else []
    added += [] if has_labels else ["label"]
    entries = {entry["line"]: entry for entry in found}
    rows = [
        Row(line, [*cells, *map(entries.get(line, {}).get, added)]) for line, cells in table.rows
    ]
    header = distinct_names(table.header, added)
    if not table.named:  # or the header would be taken for a row
        header[text] = "text"
    write_sheet(out, replace(dataset, table=replace(table, header=header, rows=rows)), found)


def write_tagged_sheet(out: Path, dataset: Dataset, found: Sequence[Finding]) -> None:
    """A suggestion can be pasted over its label, and a text without entities says so."""
    records = {record.line: record for record in (*dataset.records, *dataset.unlabelled)}
    label, task = dataset.reading.places["label"][0], Tag.for_gold(dataset)

    def as_cell(record: Record, spans: Sequence[Span] | None) -> Any:
        if spans is None:
            return None
        if record.words is not None:
            return task.sentence(record, spans).tags
        return task.shown(spans, record)

    for line, cells in dataset.table.rows:
        record, cell = records.get(line), cells[label]
        has_tags = isinstance(cell, list) and all(isinstance(tag, str) for tag in cell)
        # Spans that count words could not stand beside a suggestion, which is a list of tags.
        if record and (is_empty(cell) or (record.words is not None and not has_tags)):
            cells[label] = as_cell(record, record.label)
    shown = []
    for entry in found:
        spans = entry["suggested"] and list(map(Span.of_entity, entry["suggested"]))
        reason = "; ".join([entry["reason"], *entry.get("faults", ())])
        shown.append(
            entry | {"suggested": as_cell(records[entry["line"]], spans), "reason": reason}
        )
    write_sheet(out, dataset, shown)


def require_place_in_conll(out: Path, dataset: Dataset) -> None:
    if dataset.unlabelled or dataset.problems:
        raise InputError(
            f"{out} would have no place for rows that are bad or have no tags yet. Give --out a "
            ".csv, .xlsx or .jsonl name."
        )


def write_commented_conll(out: Path, dataset: Dataset, found: Sequence[Finding]) -> None:
    """The sentences stay in their order, since they may form documents."""
    faults = {entry["line"]: entry["faults"] for entry in found if entry["reason"] == LIKELY_WRONG}
    task = Tag.for_gold(dataset)
    sentences = (
        task.sentence(record, record.label)._replace(comments=faults.get(record.line, ()))
        for record in dataset.records
    )
    write_conll(out, sentences)
    note(f"Wrote the words and tags to {out}, with '# review' above each doubtful sentence.")


def add_unlabelled(dataset: Dataset, records: Sequence[Record]) -> None:
    """Makes the new texts of another file rows of this one, on the lines after its last."""
    every = [*dataset.records, *dataset.unlabelled]
    table, seen = dataset.table, {record.content for record in every}
    last = max([row.line for row in table.rows] + [problem.line for problem in dataset.problems])
    places = dataset.reading.places
    text, pair, has_words = places["text"][0], places.get("text_pair", [None])[0], "words" in places
    for record in records:
        if record.content not in seen:
            seen.add(record.content)
            cells: dict[Any, Any] = {text: record.text, pair: record.pair}
            if has_words:
                cells[text] = Tag().sentence(record, []).words
                record = words_record(cells[text])
            last = record.line = last + 1
            table.rows.append(Row(last, [cells.get(column.index) for column in table.columns]))
            dataset.unlabelled.append(record)
