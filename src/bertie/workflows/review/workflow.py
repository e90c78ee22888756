"""`review`, from the user's file to the rows that deserve a look."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from bertie.datasets.documents import is_plain_text, reopenable
from bertie.datasets.reading import accept, read_labelled, read_texts
from bertie.errors import BadRowsError, InputError, NoLabelsError, counted
from bertie.formats import conll
from bertie.formats.sheets import TABLE_SUFFIXES
from bertie.formats.sources import IN_MEMORY, JSON_SUFFIXES, Source, read_table
from bertie.formats.tables.columns import (
    ALL_LABEL_NAMES,
    as_list,
    choose_columns,
    without_review_columns,
)
from bertie.formats.tables.records import Dataset, Table
from bertie.formats.writing import check_destination, require_no_corrections
from bertie.notes import note, quiet
from bertie.settings import PathLike, ReviewSettings
from bertie.tasks.base import TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.pooled import PooledTask
from bertie.tasks.tag import Tag
from bertie.workflows.review import sheet
from bertie.workflows.review.entities import reviewed_entities
from bertie.workflows.review.findings import Finding
from bertie.workflows.review.groups import grouped_texts
from bertie.workflows.review.labels import reviewed_labels


def review(
    data: Source, *, unlabelled: Source = None, out: PathLike | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """Lists the rows of `data` that deserve a look, the most urgent first.

    If no row has a label, it lists them all, each with the group of texts that it belongs to.
    `unlabelled` holds more texts that could be labelled next. With `out`, it also writes every row
    to that file, ready to be corrected and given to `finetune`. `settings` are the fields of
    `ReviewSettings`.
    """
    options = ReviewSettings.of(settings)
    path = None if out is None else Path(out).expanduser()
    table, kind, dataset = _read(data, options)
    texts = read_texts(kind, unlabelled, options, dataset.columns)
    is_paired = [*dataset.records, *dataset.unlabelled][0].pair is not None
    if any((record.pair is not None) != is_paired for record in texts):
        raise InputError("One file has pairs, and the other single texts. Check --unlabelled.")
    sheet.add_unlabelled(table, dataset, texts)
    is_grouping = not dataset.records and kind is not Tag
    write = sheet.write_grouped_sheet if is_grouping else sheet.write_sheet
    if path is not None:
        suffixes = (*TABLE_SUFFIXES, *JSON_SUFFIXES, *(conll.SUFFIXES_WRITTEN * (kind is Tag)))
        for source in (data, unlabelled):
            check_destination(path, suffixes, source)
        require_no_corrections(path, options.overwrite)
        if path.suffix.lower() in conll.SUFFIXES_WRITTEN:
            sheet.require_place_in_conll(path, dataset)
            write = sheet.write_commented_conll
        elif kind is Tag:
            write = sheet.write_tagged_sheet

    if is_grouping:
        found = grouped_texts(dataset.unlabelled, options)
    else:
        found = _doubtful_and_next(kind, dataset, options)
    if path is not None:
        write(path, table, dataset, found)
    return _first_for_each_reason(found, options.top_k)


def _first_for_each_reason(found: Sequence[Finding], most: int | None) -> list[Finding]:
    places = defaultdict[str, Iterator[int]](count)
    return [entry for entry in found if next(places[entry["reason"]]) < (most or len(found))]


def _read(data: Source, options: ReviewSettings) -> tuple[Table, type[TrainableTask], Dataset]:
    """With --groups, or without a column of labels, every row is unlabelled."""
    source = reopenable(data, options)
    try:
        if options.groups is None:
            return _read_labelled(source, options)
    except InputError as error:
        if options.task or options.label or not _looks_raw(source, options, error):
            raise
    table = without_review_columns(read_table(source, options, labelled=False))
    columns = choose_columns(table, options, labelled=False)
    dataset = table.records(lambda cells: columns.record(cells, True), **columns.by_setting())
    dataset.records = [record for record in dataset.records if any(record.content)]
    accept(dataset, None, options, partly=True)
    if (label := table.find(*map(str, as_list(options.label)), "label")) is not None:
        dataset.columns["label"] = [table.columns[label]]
    return table, Classify, replace(dataset, records=[], unlabelled=dataset.records)


def _looks_raw(source: Source, options: ReviewSettings, error: InputError) -> bool:
    """Whether a file that fails as a labelled one has only texts, beside such things as ids."""
    if isinstance(error, NoLabelsError) or is_plain_text(source, options):
        return True
    with suppress(InputError), quiet():
        table = read_table(source, options, labelled=False)
        columns = (table.values(column) for column in range(len(table.columns)))
        has_classes = any(1 < len(set(map(str, cells))) <= len(cells) / 2 for cells in columns)
        is_flat = not any(isinstance(cell, list | dict) for cell in table.rows[0].cells)
        if is_flat and table.find(*ALL_LABEL_NAMES) is None and not isinstance(error, BadRowsError):
            return not has_classes
    return False


def _read_labelled(
    source: Source, options: ReviewSettings
) -> tuple[Table, type[TrainableTask], Dataset]:
    table = read_table(source, options, labelled=True)
    # An empty cell of a sheet may mean no entity. In JSON that is `[]`, and null asks for tags.
    has_nulls = table.format.startswith("JSON") or table.source == IN_MEMORY
    if has_nulls and Tag.recognises(table, options):
        options = replace(options, empty_labels=options.empty_labels or "unlabelled")
    kind, dataset = read_labelled(table, options, partly=True)
    if not options.label and issubclass(kind, PooledTask) and table.find(*ALL_LABEL_NAMES) is None:
        note("If that column is not your labels, and the texts have none yet, add --groups N.")
    if not issubclass(kind, PooledTask | Tag):
        raise InputError(
            f"review is for classes, sets of labels, numbers and tags, not for {kind.name}."
        )
    return table, kind, dataset


def _doubtful_and_next(
    kind: type[TrainableTask], dataset: Dataset, options: ReviewSettings
) -> list[Finding]:
    if issubclass(kind, PooledTask):
        wrong, label_next = reviewed_labels(kind, dataset, options)
    else:
        wrong, label_next = reviewed_entities(dataset, options)
    wrong = wrong[: options.top_k]
    checked = counted(len(wrong), "row" if kind is Tag else "label")
    note(f"{checked} to check, and {counted(len(label_next), 'row')} to label next.")
    return [*wrong, *label_next]
