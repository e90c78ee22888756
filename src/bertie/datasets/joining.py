"""The rows to learn from, out of any number of files. Where two disagree, the later one wins."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.checks import contradicts
from bertie.datasets.reading import UNKNOWN, parse, read
from bertie.datasets.roles import MAIN_ROLES
from bertie.errors import InputError, counted, listed
from bertie.formats.own_output import holds_predictions
from bertie.formats.sources import IN_MEMORY, Source, as_path
from bertie.formats.tables.columns import LABEL_NAMES, as_list
from bertie.formats.tables.labels import one_spelling, sorted_names
from bertie.formats.tables.records import Dataset, Reading, Record, Span
from bertie.formats.tables.table import Table
from bertie.notes import note
from bertie.settings import ReadSettings

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Single classes are also a set of one, whole numbers, or the one column of several that a file has.
_WIDER_TASKS = ("multitarget", "multilabel", "regress")
_BY_CHANCE, _FEWEST_TO_LACK_A_TYPE = 0.001, 20


def read_each(
    sources: Sequence[Source], settings: ReadSettings, classes: Sequence[str] = ()
) -> list[Dataset]:
    """Each file's own rows, read for one task. No part of that depends on their order.

    Any `classes` that the user has named tell which column has the labels, if one has.
    """
    if len(sources) == 1:
        return [read(sources[0], settings, Reading(labels=classes))]
    tables, without_sheet = list[Table](), replace(settings, sheet=None)
    for number, source in enumerate(sources, 1):
        is_workbook = (as_path(source) or Path()).suffix.lower() in _WORKBOOKS
        table = parse(source, settings if is_workbook else without_sheet, UNKNOWN, "train")
        name = f"table {number}" if table.source == IN_MEMORY else table.source
        tables.append(replace(table, source=name))
    fitted = [_fitted_to_flags(table, tables, settings) for table in tables]

    # A few corrections show little, so the largest file settles what the others leave open.
    sizes = [0 if holds_predictions(table) else len(table.rows) for table in tables]
    lead = sizes.index(max(sizes))
    first = read(*fitted[lead])
    columns = {r: c for r, c in first.reading.columns.items() if r != "label" or len(c) == 1}
    like = Reading(columns=columns, conventions=first.reading.conventions)
    datasets = [first if n == lead else read(*each, like) for n, each in enumerate(fitted)]
    if any(dataset.reading.for_embedding for dataset in datasets):
        raise InputError("An embedding model learns from one file of pairs. Put them all in one.")
    task = _agreed_task(datasets)
    return [
        dataset if dataset.reading.task == task else read(table, replace(own, task=task), like)
        for dataset, (table, own) in zip(datasets, fitted, strict=True)
    ]


def _fitted_to_flags(
    table: Table, tables: Sequence[Table], settings: ReadSettings
) -> tuple[Table, ReadSettings]:
    """A file and its settings. A column that a flag names need only be in one of the files."""
    for role in MAIN_ROLES:
        given = as_list(getattr(settings, role))
        found = [next(filter(None, (t.called(name) for t in tables)), None) for name in given]
        if not all(found):
            continue  # and reading it says which is missing
        if role == "label" and len(given) > 1 and any(map(table.called, given)):
            for name, spelt in zip(given, map(str, found), strict=True):
                own = table.called(name)
                table = table.with_cells(
                    own or spelt, own.cells if own else [None] * len(table.rows)
                )
                table.header[own.index if own else -1] = spelt
        # Any column that repeats could pass for labels, so only a usual name will do for those.
        has_other = role != "label" or table.find(*LABEL_NAMES[0], *LABEL_NAMES[1])
        if len(given) == 1 and not table.called(given[0]) and has_other:
            settings = ReadSettings.shared_with(settings, role)
    return table, settings


def _agreed_task(datasets: Sequence[Dataset]) -> str | None:
    tasks = {
        d.reading.task: d.source
        for d in datasets
        if any(r.label != () for r in d.records) or d.problems
    }
    tasks = tasks or {datasets[0].reading.task: ""}
    names = {name for dataset in datasets for name in dataset.label_names}
    if tasks.keys() == {"classify"} and any(_joins_others(name, names) for name in names):
        return "multilabel"
    if not tasks.keys().isdisjoint(_WIDER_TASKS):
        tasks.pop("classify", None)
    if "multitarget" in tasks:  # of which a file may fill only columns of 0 and 1
        tasks.pop("multilabel", None)
    (task, source), *others = tasks.items()
    if others:
        raise InputError(
            f"{source} is for the task {task}, and {others[0][1]} for {others[0][0]}. Name theirs "
            "with --task, or train a model on each."
        )
    return task


def _joins_others(name: str, names: set[str]) -> bool:
    parts = {part.strip() for part in re.split("[,;|]", name)}
    return len(parts) > 1 and parts <= names


def joined(datasets: Sequence[Dataset]) -> Dataset:
    """One data set, as if the rows were in one file, but for those that a later file overrules."""
    if len(datasets) == 1:
        return datasets[0]
    source, filled = f"the set of {len(datasets)} files", [d for d in datasets if d.records]
    _require_alike(filled)
    spelling = one_spelling((name for d in datasets for name in d.label_names), source)
    for number, dataset in enumerate(datasets):
        for record in (*dataset.records, *dataset.unlabelled):
            record.file, record.label = dataset.source, _respelt(record.label, spelling)
            record.document = record.document and f"{number}/{record.document}"
        if names := sorted_names(dataset.label_names):
            note(f"{dataset.source} has {counted(len(names), 'label')}: {listed(names, 6)}.")

    first = next(iter(filled or datasets))
    if first.reading.task == "tag" and not first.plain_tags:
        _require_all_types(filled)
    conventions = {
        k: v for dataset in datasets for k, v in dataset.reading.conventions.items() if v
    }
    reading = replace(first.reading, conventions={**first.reading.conventions, **conventions})
    whole = Dataset(replace(first.table, source=source), reading, files=list(datasets))
    whole.unlabelled = [record for dataset in datasets for record in dataset.unlabelled]
    whole.unchecked = [record for dataset in datasets for record in dataset.unchecked]
    for dataset in filled:
        _add(whole, dataset)
    if whole.replaced:
        earlier = whole.replaced[0]
        later = next(r for r in reversed(whole.records) if r.content == earlier.content)
        note(
            f"A later file gives {counted(len(whole.replaced), 'row')} another label, and wins, as "
            f"{later.place} does over {earlier.place}."
        )
    if first.reading.task != "tag":
        _require_shared_classes(whole)
    return whole


def file_facts(dataset: Dataset) -> dict[str, Any]:
    """What a summary says of the files that were joined. It may be shared, so it has no paths."""
    files = [
        {
            "file": Path(part.source).name,
            "examples": len(part.records),
            "labels": dict(Counter(part.label_names).most_common()),
        }
        for part in dataset.files
    ]
    return {"files": files, "relabelled": len(dataset.replaced)} if files else {}


def _add(whole: Dataset, later: Dataset) -> None:
    """Adds a file's rows. Of an earlier row's labels, those that it cannot speak of stay."""
    copies, added = defaultdict(list), [replace(record) for record in later.records]
    for record in added:
        copies[record.content].append(record)
    kept, unspoken = [], _unspoken_by(later)
    for record in whole.records:
        found = copies.get(record.content, [])
        if not found or any(_agrees(record, copy, later.reading.task) for copy in found):
            kept.append(record)
            continue
        for copy in found:
            if rest := unspoken(record.label, copy.label):
                copy.label = type(copy.label)(sorted({*copy.label, *rest}))
        if not (rest and set(record.label) <= set(copy.label)):
            whole.replaced.append(record)
    whole.records = kept + added


def _unspoken_by(file: Dataset) -> Callable[[Any, Any], list[Any]]:
    """From an earlier label and this file's, to the columns or types that the file lacks."""
    task, places, types = file.reading.task, file.reading.places["label"], set(file.label_names)
    flags = [c.name for c in file.table.columns if c.index in places and c.values]

    def unspoken(earlier: Any, own: Any) -> list[Any]:
        if task == "multitarget":
            filled = {name.partition("=")[0] for name in own}
            return [name for name in earlier if name.partition("=")[0] not in filled]
        if task == "multilabel" and len(places) > 1:
            return [name for name in earlier if name not in flags]
        if task == "tag" and not file.table.written_by:  # whose reader has seen every type
            if len(file.records) < _FEWEST_TO_LACK_A_TYPE and types <= {s.label for s in earlier}:
                return []  # it adds no type, so it is there to take something away
            apart = (s for s in earlier if all(s.end <= o.start or o.end <= s.start for o in own))
            return [span for span in apart if span.label not in types]
        return []

    return unspoken


def _agrees(earlier: Record, later: Record, task: str | None) -> bool:
    if task == "multitarget":  # whose rows may each leave columns open
        return set(later.label) <= set(earlier.label)
    return not contradicts(earlier, later)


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


def _require_all_types(datasets: Sequence[Dataset]) -> None:
    """A file in which nobody tagged a type would teach that it is no entity."""
    texts = [{record.text for record in dataset.records} for dataset in datasets]
    types = [Counter(n for r in d.records for n in set(r.label_names)) for d in datasets]
    lacking = defaultdict(list)
    for name, rows in sum(types, Counter()).items():
        tagged = set().union(*(own for own, has in zip(texts, types, strict=True) if name in has))
        for dataset, own in zip(datasets, texts, strict=True):
            is_by_chance = (len(tagged) / len(tagged | own)) ** rows > _BY_CHANCE
            if not (is_by_chance or dataset.table.written_by == "predict"):
                lacking[dataset.source].append(name)
    if lacking:
        faults = ", and ".join(f"{file} has no {listed(names)}" for file, names in lacking.items())
        raise InputError(
            f"{faults}, so the tagger would learn that those are no entities. Tag every type in "
            "each file, or if its texts really have none, put all the rows in one file."
        )


def _require_shared_classes(whole: Dataset) -> None:
    """Files that have no class in common probably name the same ones differently."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for record in whole.records:
        for name in record.label_names:
            column = name.partition("=")[0] if whole.reading.task == "multitarget" else ""
            found[column][record.file].add(name)
    for by_file in found.values():
        for file, names in by_file.items():
            others = {name: own for name, own in by_file.items() if name != file}
            other = next((name for name, own in others.items() if len(own) > 1), None)
            if other and len(names) > 1 and all(map(names.isdisjoint, others.values())):
                raise InputError(
                    f"{file} has the labels {listed(sorted_names(names), 4)}, and {other} has "
                    f"{listed(sorted_names(others[other]), 4)}: they share none. If they mean the "
                    "same, spell them alike. If not, put all the rows in one file."
                )


def _respelt(label: Any, spelling: Mapping[str, str]) -> Any:
    if isinstance(label, str):
        return spelling[label]
    if isinstance(label, tuple):
        return sorted_names(spelling[name] for name in label)
    if isinstance(label, list):
        return [p._replace(label=spelling[p.label]) if isinstance(p, Span) else p for p in label]
    return label
