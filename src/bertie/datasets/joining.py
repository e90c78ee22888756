"""The rows to learn from, out of any number of files. Where two disagree, the later one wins."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.checks import contradicts, label_names
from bertie.datasets.reading import read_with_problems, remembered_names, with_columns
from bertie.errors import InputError, counted, listed
from bertie.formats.predictions import checked_rows, is_of_predictions
from bertie.formats.sources import IN_MEMORY, Source, open_table, read_table
from bertie.formats.tables.columns import LABEL_NAMES, as_list
from bertie.formats.tables.labels import one_spelling, sorted_names
from bertie.formats.tables.records import Dataset, OpenTable, Record, Row, Span, Table, column_key
from bertie.notes import note
from bertie.settings import ReadSettings
from bertie.tasks.base import TrainableTask
from bertie.tasks.multitarget import Multitarget

_USUAL_LABELS = {column_key(name) for names in LABEL_NAMES[:2] for name in names}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_each(
    sources: Sequence[Source], settings: ReadSettings
) -> tuple[type[TrainableTask], list[Dataset]]:
    """The first file shows the task, and its columns are looked for in the others."""
    kind, datasets = None, list[Dataset]()
    for number, source in enumerate(sources, 1):
        options = reading_settings(source, settings, len(sources))
        if kind is not None:
            source, options = _opened_after(datasets[0], source, replace(options, task=kind.name))
        table = source if isinstance(source, Table) else read_table(source, options, labelled=True)
        if table.source == IN_MEMORY and len(sources) > 1:
            table = replace(table, source=f"table {number}")
        remembered = datasets[0].columns if datasets else {}
        if is_of_predictions(table):
            labels = as_list(settings.label or remembered.get("label"))
            table = checked_rows(table, [name for name in map(str, labels) if not name.isdecimal()])
        if kind is Multitarget:
            table = _with_class_columns(table, remembered["label"])
        elif len(remembered.get("label", ())) > 1:  # of 0 and 1, and this file may have more
            remembered = {role: names for role, names in remembered.items() if role != "label"}
        if table.rows or table.problems:
            kind, dataset = read_with_problems(table, with_columns(options, remembered, table))
            datasets.append(dataset)
    if kind is None:
        raise InputError(
            "No row has a label from a person. Correct or confirm some, or check --label."
        )
    return kind, datasets


def reading_settings(source: Source, settings: ReadSettings, files: int) -> ReadSettings:
    """Among files of several formats, --sheet is for the workbooks."""
    is_workbook = isinstance(source, str | Path) and Path(source).suffix.lower() in _WORKBOOKS
    return settings if is_workbook or files == 1 else replace(settings, sheet=None)


def _opened_after(
    first: Dataset, source: Source, settings: ReadSettings
) -> tuple[OpenTable, ReadSettings]:
    """A later file, and how to read it. A column that a flag names may be called something else."""
    changes = {k: v for k, v in first.conventions.items() if getattr(settings, k) is None}
    table = open_table(source, settings, True, remembered_names(first.columns))
    for role in ("text", "text_pair", "label"):
        given = [str(name) for name in as_list(getattr(settings, role))]
        is_absent = all(column_key(name) not in map(column_key, table.columns) for name in given)
        # Any column that repeats could pass for labels, so only a usual name will do for those.
        has_other = role != "label" or not _USUAL_LABELS.isdisjoint(map(column_key, table.columns))
        if len(given) == 1 and is_absent and has_other and not given[0].isdecimal():
            changes[role] = None
    return table, replace(settings, **changes)


def _with_class_columns(table: Table, names: Sequence[str]) -> Table:
    """The table with the first file's spelling of each, and with any that it lacks left empty."""
    places = {place: name for name in names if (place := table.find(name)) is not None}
    lacking = [name for name in names if name not in places.values()] if places else []
    columns = [places.get(place, name) for place, name in enumerate(table.columns)]
    rows = [Row(line, [*cells, *[None] * len(lacking)]) for line, cells in table.rows]
    return replace(table, columns=columns + lacking, rows=rows)


def joined(kind: type[TrainableTask], datasets: Sequence[Dataset]) -> Dataset:
    """One data set, as if the rows were in one file, but for those that a later file overrules."""
    first, source = datasets[0], f"the set of {len(datasets)} files"
    if len(datasets) == 1:
        return first
    _require_alike([dataset for dataset in datasets if dataset.records])
    spelling = one_spelling(
        (n for d in datasets for r in d.records for n in label_names(r)), source
    )
    for number, dataset in enumerate(datasets):
        for record in (*dataset.records, *dataset.unlabelled):
            record.file, record.label = dataset.source, _respelt(record.label, spelling)
            record.document = record.document and f"{number}/{record.document}"
        counts = Counter(name for record in dataset.records for name in label_names(record))
        if counts:
            note(
                f"{dataset.source} has {counted(len(counts), 'label')}: "
                f"{listed(sorted_names(counts), 6)}."
            )

    differ = Multitarget.for_gold(first).contradicts if kind is Multitarget else contradicts
    records: list[Record] = []
    overruled: list[tuple[Record, Record]] = []
    for dataset in datasets:
        beaten = list(_overruled(records, dataset.records, differ))
        gone = {id(earlier) for earlier, _ in beaten}
        records = [record for record in records if id(record) not in gone] + dataset.records
        overruled += beaten
    if overruled:
        earlier, later = overruled[0]
        note(
            f"A later file gives {counted(len(overruled), 'row')} another label, and wins, as "
            f"{later.place} does over {earlier.place}."
        )
    unlabelled = [record for dataset in datasets for record in dataset.unlabelled]
    whole = replace(first, source=source, records=records, unlabelled=unlabelled, problems=[])
    return replace(whole, files=list(datasets), relabelled=len(overruled))


def file_facts(dataset: Dataset) -> dict[str, Any]:
    """What a summary says of the files that were joined. It may be shared, so it has no paths."""
    files = [
        {
            "file": Path(part.source).name,
            "examples": len(part.records),
            "labels": dict(Counter(n for r in part.records for n in label_names(r)).most_common()),
        }
        for part in dataset.files
    ]
    return {"files": files, "relabelled": dataset.relabelled} if files else {}


def _overruled(
    earlier: Sequence[Record], later: Sequence[Record], differ: Callable[[Record, Record], bool]
) -> Iterator[tuple[Record, Record]]:
    copies = defaultdict(list)
    for record in later:
        copies[record.content].append(record)
    for record in earlier:
        if (found := copies.get(record.content)) and all(differ(record, r) for r in found):
            yield record, found[0]


def _require_alike(datasets: Sequence[Dataset]) -> None:
    paired = {dataset.records[0].pair is not None: dataset.source for dataset in datasets}
    plain = {dataset.plain_tags: dataset.source for dataset in datasets}
    if len(paired) > 1:
        raise InputError(
            f"{paired[True]} has pairs, and {paired[False]} single texts. Check --text and "
            "--text-pair, or train a model on each."
        )
    if len(plain) > 1:
        raise InputError(
            f"{plain[True]} has a tag for every word, and {plain[False]} marks entities. Train a "
            "model on each."
        )


def _respelt(label: Any, spelling: Mapping[str, str]) -> Any:
    if isinstance(label, str):
        return spelling[label]
    if isinstance(label, tuple):
        return sorted_names(spelling[name] for name in label)
    if isinstance(label, list):
        return [p._replace(label=spelling[p.label]) if isinstance(p, Span) else p for p in label]
    return label
