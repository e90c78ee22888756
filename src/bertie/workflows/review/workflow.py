"""`review`, from the user's file to the rows that deserve a look."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from bertie.datasets.reading import UNKNOWN, accept, parse, read, read_texts, task_named
from bertie.errors import InputError, counted
from bertie.formats import conll
from bertie.formats.own_output import LABEL_NEXT
from bertie.formats.sheets import TABLE_SUFFIXES
from bertie.formats.sources import IN_MEMORY, JSON_SUFFIXES, Source
from bertie.formats.splits import EVERY_ROW
from bertie.formats.tables.columns import ALL_LABEL_NAMES
from bertie.formats.tables.records import Dataset, Reading
from bertie.formats.writing import check_destination, require_no_corrections
from bertie.notes import note
from bertie.settings import PathLike, ReviewSettings
from bertie.staging import locked_file
from bertie.tasks.base import TrainableTask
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

    If no row has a label, it lists them all, each with the group of texts that it belongs to, or
    with the likeliest of any `classes`.
    `unlabelled` holds more texts that could be labelled next. With `out`, it also writes every row
    to that file, ready to be corrected and given to `finetune`. `settings` are the fields of
    `ReviewSettings`.
    """
    options = ReviewSettings.of(settings)
    path = None if out is None else Path(out).expanduser()
    dataset = _read(data, options)
    kind = task_named(dataset.reading.task)
    if not issubclass(kind, PooledTask | Tag):
        raise InputError(
            f"review is for classes, sets of labels, numbers and tags, not for {kind.name}."
        )
    texts = read_texts(kind, unlabelled, options, dataset.reading)
    is_paired = "text_pair" in dataset.reading.columns
    if any((record.pair is not None) != is_paired for record in texts):
        raise InputError("One file has pairs, and the other single texts. Check --unlabelled.")
    sheet.add_unlabelled(dataset, texts)
    if options.classes and (
        kind.name != "classify" or is_paired or options.groups or options.feature
    ):
        raise InputError("--classes is for texts alone with one class each, and not for --groups.")
    if options.feature and (kind is Tag or not dataset.records):
        raise InputError("--feature needs rows with classes or numbers. Leave it out.")
    is_grouping = not (dataset.records or options.classes) and kind is not Tag
    write = sheet.write_sheet if dataset.records else sheet.write_unlabelled_sheet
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

    with locked_file(path):
        if is_grouping:
            found = grouped_texts(dataset.unlabelled, options)
        else:
            found = _doubtful_and_next(kind, dataset, options)
        if path is not None:
            write(path, dataset, found)
    return _first_for_each_reason(found, options.top_k)


def _first_for_each_reason(found: Sequence[Finding], most: int | None) -> list[Finding]:
    places = defaultdict[str, Iterator[int]](count)
    return [entry for entry in found if next(places[entry["reason"]]) < (most or len(found))]


def _read(data: Source, options: ReviewSettings) -> Dataset:
    """With --groups, or without a column of labels, every row is unlabelled."""
    table = parse(data, options, UNKNOWN, EVERY_ROW)
    # An empty cell of a sheet may mean no entity. In JSON that is `[]`, and null asks for tags.
    has_nulls = table.format.startswith("JSON") or table.source == IN_MEMORY
    conventions = {"empty_labels": "unlabelled"} if has_nulls else {}
    like = Reading(conventions=conventions, labels=options.classes or ())
    dataset = None if options.groups else read(table, options, like)
    if dataset is None or dataset.reading.for_embedding:
        dataset = read(table, replace(options, task=None), labelled=False)
    if dataset.reading.why_unlabelled and options.task and not options.groups:
        raise InputError(dataset.reading.why_unlabelled)
    accept(dataset, options, partly=True)
    is_guessed = not (options.label or table.annotations or dataset.table.find(*ALL_LABEL_NAMES))
    if dataset.records and is_guessed and dataset.reading.task != Tag.name:
        note("If that column is not your labels, and the texts have none yet, add --groups N.")
    unlabelled = sorted([*dataset.unlabelled, *dataset.unchecked], key=lambda record: record.line)
    reading = replace(dataset.reading, task=dataset.reading.task or "classify")
    return replace(dataset, reading=reading, unlabelled=unlabelled)


def _doubtful_and_next(
    kind: type[TrainableTask], dataset: Dataset, options: ReviewSettings
) -> list[Finding]:
    if issubclass(kind, PooledTask):
        wrong, label_next = reviewed_labels(kind, dataset, options)
    else:
        wrong, label_next = reviewed_entities(dataset, options)
    wrong = wrong[: options.top_k]
    checked = counted(len(wrong), "row" if kind is Tag else "label")
    first = sum(entry["reason"] == LABEL_NEXT for entry in label_next)
    to_check = f"{checked} to check, and " if dataset.records else ""
    note(f"{to_check}{counted(first, 'row')} to label next.")
    return [*wrong, *label_next]
