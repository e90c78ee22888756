"""`review`, from the user's file to the rows that deserve a look."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.reading import read_labelled, read_texts
from bertie.errors import InputError, counted
from bertie.formats import conll
from bertie.formats.sheets import TABLE_SUFFIXES
from bertie.formats.sources import IN_MEMORY, JSON_SUFFIXES, Source, read_table
from bertie.formats.writing import check_destination, require_no_corrections
from bertie.notes import note
from bertie.settings import PathLike, ReviewSettings
from bertie.tasks.pooled import PooledTask
from bertie.tasks.tag import Tag
from bertie.workflows.review import sheet
from bertie.workflows.review.entities import reviewed_entities
from bertie.workflows.review.labels import reviewed_labels


def review(
    data: Source, *, unlabelled: Source = None, out: PathLike | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """Lists the rows of `data` that deserve a look, the most urgent first.

    `unlabelled` holds more texts that could be labelled next. With `out`, it also writes every row
    to that file, ready to be corrected and given to `finetune`. `settings` are the fields of
    `ReviewSettings`.
    """
    options = ReviewSettings.of(settings)
    path = None if out is None else Path(out).expanduser()
    table = read_table(data, options, labelled=True)
    # An empty cell of a sheet may mean no entity. In JSON that is `[]`, and null asks for tags.
    has_nulls = table.format.startswith("JSON") or table.source == IN_MEMORY
    if has_nulls and Tag.recognises(table, options):
        options = replace(options, empty_labels=options.empty_labels or "unlabelled")
    kind, dataset = read_labelled(table, options, partly=True)
    if not issubclass(kind, PooledTask | Tag):
        raise InputError(
            f"review is for classes, sets of labels, numbers and tags, not for {kind.name}."
        )
    texts = read_texts(kind, unlabelled, options, dataset.columns)
    is_paired = [*dataset.records, *dataset.unlabelled][0].pair is not None
    if any((record.pair is not None) != is_paired for record in texts):
        raise InputError("One file has pairs, and the other single texts. Check --unlabelled.")
    sheet.add_unlabelled(table, dataset, texts)
    is_conll = path is not None and path.suffix.lower() in conll.SUFFIXES_WRITTEN
    if path is not None:
        suffixes = (*TABLE_SUFFIXES, *JSON_SUFFIXES, *(conll.SUFFIXES_WRITTEN * (kind is Tag)))
        for source in (data, unlabelled):
            check_destination(path, suffixes, source)
        require_no_corrections(path, options.overwrite)
        if is_conll:
            sheet.require_place_in_conll(path, dataset)

    if issubclass(kind, PooledTask):
        wrong, label_next = reviewed_labels(kind, dataset, options)
    else:
        wrong, label_next = reviewed_entities(dataset, options)
    wrong = wrong[: options.top_k]
    checked = counted(len(wrong), "row" if kind is Tag else "label")
    note(f"{checked} to check, and {counted(len(label_next), 'row')} to label next.")
    found = [*wrong, *label_next]
    if path is not None and is_conll:
        sheet.write_commented_conll(path, dataset, found)
    elif path is not None:
        (sheet.write_tagged_sheet if kind is Tag else sheet.write_sheet)(
            path, table, dataset, found
        )
    return found
