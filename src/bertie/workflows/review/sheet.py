"""The file that `review` writes. It has every row, so once corrected it is the training file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.errors import InputError
from bertie.formats.annotations import write_conll
from bertie.formats.sheets import Survey, distinct_names, write_rows
from bertie.formats.tables.columns import BAD_ROW, LIKELY_WRONG, REVIEW_COLUMNS, as_list
from bertie.formats.tables.records import Dataset, Record, Row, Span, Table, is_empty
from bertie.formats.tables.tagged import words_record
from bertie.notes import note
from bertie.tasks.tag import Tag
from bertie.workflows.review.findings import Finding


def write_sheet(out: Path, table: Table, dataset: Dataset, found: Sequence[Finding]) -> None:
    """Every row under its own columns, with those that deserve a look first."""
    cells, survey = dict(table.rows), Survey(len(table.columns))
    listed_rows: dict[int, Finding] = {}
    for problem in sorted(dataset.problems):
        line = problem.line
        listed_rows[line] = {"line": line, "suggested": problem.message, "reason": BAD_ROW}
        if line not in cells:
            # All of it goes in the text's cell, so that no part of it is taken for a label.
            text = dataset.columns["text"][0]
            cells[line] = [problem.content if name == text else None for name in table.columns]
    listed_rows |= {entry["line"]: entry for entry in found}
    rows = []
    for line in (*listed_rows, *(line for line in cells if line not in listed_rows)):
        survey.add(cells[line])
        entry = listed_rows.get(line, {"line": line})
        rows.append([*cells[line], *map(entry.get, REVIEW_COLUMNS)])
    survey.check_fits(out)
    names = distinct_names(table.columns, list(REVIEW_COLUMNS))
    write_rows(out, names, rows, [*survey.kinds(), int, str, float, str], None)
    note(f"Wrote all {len(rows):,} rows to {out}, these first. Correct it for finetune.")


def write_grouped_sheet(
    out: Path, table: Table, dataset: Dataset, found: Sequence[Finding]
) -> None:
    """With each row's group, and with a column for the labels if the file has none."""
    added = ["group", "group_size", *([] if "label" in dataset.columns else ["label"])]
    # Those of an earlier sheet give way.
    kept = [
        n for n, name in enumerate(table.columns) if not (table.is_from_review and name in added)
    ]
    entries = {entry["line"]: entry for entry in found}
    rows = [
        Row(line, [*(cells[n] for n in kept), *map(entries.get(line, {}).get, added)])
        for line, cells in table.rows
    ]
    columns = distinct_names([table.columns[n] for n in kept], added)
    if not table.named:  # or the header would be taken for a row
        columns = ["text" if [name] == dataset.columns["text"] else name for name in columns]
        dataset = replace(dataset, columns={"text": ["text"]})
    write_sheet(out, replace(table, columns=columns, rows=rows), dataset, found)


def write_tagged_sheet(out: Path, table: Table, dataset: Dataset, found: Sequence[Finding]) -> None:
    """A suggestion can be pasted over its label, and a text without entities says so."""
    records = {record.line: record for record in (*dataset.records, *dataset.unlabelled)}
    label, task = table.columns.index(dataset.columns["label"][0]), Tag.for_gold(dataset)

    def as_cell(record: Record, spans: Sequence[Span] | None) -> Any:
        if spans is None:
            return None
        if record.words is not None:
            return task.sentence(record, spans).tags
        return task.shown(spans, record)

    for line, cells in table.rows:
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
    write_sheet(out, table, dataset, shown)


def require_place_in_conll(out: Path, dataset: Dataset) -> None:
    if dataset.unlabelled or dataset.problems:
        raise InputError(
            f"{out} would have no place for rows that are bad or have no tags yet. Give --out a "
            ".csv, .xlsx or .jsonl name."
        )


def write_commented_conll(
    out: Path, table: Table, dataset: Dataset, found: Sequence[Finding]
) -> None:
    """The sentences stay in their order, since they may form documents."""
    faults = {entry["line"]: entry["faults"] for entry in found if entry["reason"] == LIKELY_WRONG}
    task = Tag.for_gold(dataset)
    sentences = (
        task.sentence(record, record.label)._replace(comments=faults.get(record.line, ()))
        for record in dataset.records
    )
    write_conll(out, sentences)
    note(f"Wrote the words and tags to {out}, with '# review' above each doubtful sentence.")


def add_unlabelled(table: Table, dataset: Dataset, records: Sequence[Record]) -> None:
    """Makes the new texts of another file rows of this one, on the lines after its last."""
    every = [*dataset.records, *dataset.unlabelled]
    seen, has_words = {record.content for record in every}, every[0].words is not None
    last = max([row.line for row in table.rows] + [problem.line for problem in dataset.problems])
    text, pair = (
        dataset.columns["text"][0],
        next(iter(as_list(dataset.columns.get("text_pair"))), None),
    )
    for record in records:
        if record.content not in seen:
            seen.add(record.content)
            cells: dict[Any, Any] = {text: record.text, pair: record.pair}
            if has_words:
                cells[text] = Tag().sentence(record, []).words
                record = words_record(cells[text])
            last = record.line = last + 1
            table.rows.append(Row(last, [cells.get(name) for name in table.columns]))
            dataset.unlabelled.append(record)
