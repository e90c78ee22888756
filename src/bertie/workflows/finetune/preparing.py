"""From the user's files and settings to a `Job`: read, checked, split and encoded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import spread
from bertie.datasets.checks import (
    apart_from,
    check_rows,
    report_findings,
    vocabulary_fit,
)
from bertie.datasets.descriptions import read_descriptions
from bertie.datasets.joining import file_facts, joined
from bertie.datasets.names import read_names
from bertie.datasets.reading import accept, read, read_texts, require_labels, task_named
from bertie.datasets.splitting import Fold, hold_out, k_folds
from bertie.errors import InputError, listed
from bertie.formats.sources import Source
from bertie.formats.tables.labels import sorted_names, spelt_as_in
from bertie.formats.tables.records import Dataset, Record
from bertie.formats.tables.table import Table
from bertie.inference.model_tasks import trained_task
from bertie.model.folder import ModelFolder
from bertie.model.mean_layer import takes_mean_layer
from bertie.notes import note, quiet, warn
from bertie.settings import FinetuneSettings, Method, flag
from bertie.tasks.base import TrainableTask
from bertie.tasks.tag import Tag
from bertie.training.migrations import migrated_identity
from bertie.training.run import Run
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.recipes import held_out_share
from bertie.workflows.finetune.starts import Start, starting_folders
from bertie.workflows.finetune.task import as_update, build_task, with_freezing, with_short_windows

_FEWEST_HELD_OUT = 5
_SMALL_FILE_ROWS, _FOLDS = 2000, 5
_MOST_UNLABELLED = 20_000
# To set one of these is to ask for fine-tuning.
_FINE_TUNING_SETTINGS = ("epochs", "lr", "max_steps", "freeze", "head", "layers", "combine")


class Sources(NamedTuple):
    data: Source  # already read: each file's rows, or an embedding model's one file or folder
    valid: Source = None
    test: Source = None
    unlabelled: Source = None
    label_descriptions: Source = None
    out_of_scope: Source = None
    corpus: Source = None
    names: Source = None


def prepare_jobs(sources: Sources, options: FinetuneSettings, run: Run) -> list[Job]:
    """Reads and checks all input, before weights load, and gives a job for each model named."""
    descriptions = []
    if sources.label_descriptions is not None:
        descriptions = read_descriptions(sources.label_descriptions, options.encoding)
    data = _training_rows(sources.data, options, bool(descriptions))
    kind = task_named(data.reading.task)
    for name in ("label_descriptions", "out_of_scope", "corpus", "names"):
        if getattr(sources, name) is not None and name not in kind.extra_sources:
            raise InputError(f"{flag(name)} does not apply to {kind.name}. Leave it out.")

    def read_scored(source: Source, split: str) -> Dataset:
        if source is None:
            return Dataset(Table(""))
        return accept(read(source, replace(options, split=None), data.reading, split), options)

    valid_set, test_set = read_scored(sources.valid, "valid"), read_scored(sources.test, "test")
    valid, tested = valid_set.records, test_set.records
    if not options.keep_overlap:
        data.records = apart_from(apart_from(data.records, tested, "--test"), valid, "--valid")
    described = _with_described_labels(data, descriptions, kind)
    resumed = migrated_identity(run.earlier_identity)
    opened = starting_folders(kind, described.records, options, resumed)
    starts = [_start(kind, described, options, *opened[0], run)]
    with quiet(logging.ERROR):  # what there is to say of the labels has been said
        starts += [_start(kind, described, options, *start, run) for start in opened[1:]]
    options, method, _, task = starts[0]
    if data.records:
        misfits = [vocabulary_fit(data.records, start[2].tokenizer).findings() for start in starts]
        report_findings(data, [*check_rows(data), *min(misfits, key=len)])
    elif method == "full":
        raise InputError("Fine-tuning needs labelled rows. Label some, or use --method probe.")

    for scored in (valid_set, test_set):
        task.check_records(scored.records, scored.source)
    unlabelled = read_texts(kind, sources.unlabelled, options, data.reading)
    out_of_scope = read_texts(kind, sources.out_of_scope, options, data.reading)
    task.check_records(unlabelled, "the --unlabelled file")
    task.check_records(out_of_scope, "the --out-of-scope file")
    known = {record.content for record in (*data.records, *valid)}
    if not options.keep_overlap:
        known |= {record.content for record in tested}
    unlabelled = [r for r in (*data.unlabelled, *unlabelled) if r.content not in known]
    if unlabelled and (method == "full" or "unlabelled" not in kind.extra_sources):
        warn(
            f"Only a classifier's probe learns from unlabelled rows: left out {len(unlabelled):,}."
        )
        unlabelled = []
    if descriptions and (method == "full" or any(r.pair is not None for r in data.records)):
        raise InputError(
            "Only a probe on single texts learns from --label-descriptions. Leave it out."
        )

    names = _known_names(sources.names, options, method, starts[0][2], task)

    folds = _folds(data.records, len(valid), task, options, method)
    if not folds and (options.min_precision or out_of_scope):
        wanted = "--min-precision" if options.min_precision else "--out-of-scope"
        raise InputError(f"{wanted} needs validation rows. Add --valid, or more rows.")
    if len(options.models) > 1 and not all(_can_probe(t, f) for _, _, f, t in starts):
        raise InputError(
            "Several models are compared by a probe, which needs classify, multilabel, regress or "
            "tag. Give one --model."
        )
    return [
        Job(
            run=run,
            options=options,
            method=method if data.records else "probe",
            folder=folder,
            task=task,
            listed=listed_start,
            remembered=data.reading.remembered,
            labelled=[*data.records, *valid],
            training=np.arange(len(data.records)),
            folds=folds,
            tested=tested,
            unlabelled=list(spread(unlabelled, _MOST_UNLABELLED)),
            descriptions=descriptions,
            out_of_scope=out_of_scope,
            names=names,
            files=file_facts(data),
        )
        for (listed_start, _), (options, method, folder, task) in zip(opened, starts, strict=True)
    ]


def as_resumed(options: FinetuneSettings, run: Run) -> FinetuneSettings:
    """The settings by which a stopped run began, whatever the defaults are now."""
    resumed = migrated_identity(run.earlier_identity)
    began = {"long_text": _resumed_task(run).get("long_text"), **resumed.get("settings", {})}
    options = replace(options, **{k: v for k, v in began.items() if getattr(options, k) is None})
    # Published splits stay as they are.
    keeps = options.keep_overlap or options.recipe == "paper" or resumed.get("keep_overlap", False)
    return replace(options, keep_overlap=keeps)


def _resumed_task(run: Run) -> Mapping[str, Any]:
    """The fields of a stopped run's task. Empty if no such run is being resumed."""
    task = migrated_identity(run.earlier_identity).get("task")
    return task["bertie"] if isinstance(task, dict) else {}


def _start(
    kind: type[TrainableTask],
    data: Dataset,
    options: FinetuneSettings,
    listed_start: Start | None,
    folder: ModelFolder,
    run: Run,
) -> tuple[FinetuneSettings, Method, ModelFolder, TrainableTask]:
    """All of a job that depends on its model."""
    began = _resumed_task(run)
    if listed_start is not None and listed_start.layers:
        # The user did not ask for any labels that it has, so they are not theirs to lose.
        folder = folder.first_layers(folder.config.num_hidden_layers)
        if kind.reads_whole_texts:
            options = with_short_windows(options, data.records, folder)
    options = as_update(options, kind, data, folder, began, run.out)
    task = build_task(kind, data, options, folder)
    task = replace(task, **{name: began[name] for name in task.fixed_at_start if name in began})
    if began and not options.max_length:
        # An earlier release may have let the run read more positions than it would today.
        task = replace(task, max_length=max(task.max_length, began["max_length"]))
    if not task.continuing(trained_task(folder), folder.config):
        folder = folder.without_mean_layer()
    return with_freezing(options, folder.config), _method(options, task, folder), folder, task


def _can_probe(task: TrainableTask, folder: ModelFolder) -> bool:
    takes_mean = task.reads_whole_texts and takes_mean_layer(folder.without_mean_layer().config)
    return takes_mean or isinstance(task, Tag)


def _known_names(
    source: Source,
    options: FinetuneSettings,
    method: Method,
    folder: ModelFolder,
    task: TrainableTask,
) -> Mapping[str, Sequence[str]] | None:
    """The user's list, or else that of the tagger which is being updated."""
    if source is not None and method == "full":
        raise InputError(
            "Only a probe uses --names, and a setting such as --epochs, --lr or --method full asks "
            "for fine-tuning. Leave out one or the other."
        )
    if source is not None:
        return read_names(source, task.label_names, options.encoding)
    earlier = trained_task(folder)
    if not (isinstance(earlier, Tag) and earlier.names):
        return None
    if method == "full":
        warn(f"Only a probe uses known names, so those of {folder.name} are left out.")
        return None
    return {kind: names for kind, names in earlier.names.items() if kind in task.label_names}


def _training_rows(files: list[Dataset], options: FinetuneSettings, described: bool) -> Dataset:
    """With descriptions of the labels, the file needs no label, and there need be no file."""
    if not (files or described):
        raise InputError("Name a labelled file, or give --label-descriptions.")
    for file in files:
        if file.reading.why_unlabelled and (len(files) > 1 or not described):
            require_labels(file)
        accept(file, options, partly=options.recipe != "paper")
    data = joined(files) if files else Dataset(Table("the descriptions"))
    if not data.records and described:
        data.unlabelled += data.unchecked
    elif not data.records:
        require_labels(data)
        raise InputError(
            f"No row of {data.source} has a label. Label some, check --label, or say what the "
            "labels mean with --label-descriptions."
        )
    return replace(
        data, reading=replace(data.reading, task=data.reading.task or options.task or "classify")
    )


def _with_described_labels(
    data: Dataset, descriptions: list[Record], kind: type[TrainableTask]
) -> Dataset:
    """Spells the descriptions' labels as the data does. One that the data lacks is a label too."""
    known = sorted_names(data.label_names)
    new = []
    for record in descriptions:
        name = spelt_as_in(known, record.label)
        record.label = kind.label_named(name)
        if name not in known:
            new.append(record)
    if new and known:
        names = listed(dict.fromkeys(name for record in new for name in record.label_names))
        warn(f"No row has the labels {names}, so only their descriptions teach them.")
    return replace(data, records=[*data.records, *new]) if new else data


def _method(options: FinetuneSettings, task: TrainableTask, folder: ModelFolder) -> Method:
    asked = [flag(name) for name in _FINE_TUNING_SETTINGS if getattr(options, name) is not None]
    if options.recipe == "paper":
        asked.append("--recipe paper")
    if options.document_context:
        asked.append("--document-context")
    can_probe = _can_probe(task, folder)
    if options.method == "probe" and asked:
        raise InputError(f"{asked[0]} is for fine-tuning. Leave it out, or use --method full.")
    if options.method == "probe" and not can_probe:
        raise InputError(
            f"{folder.name} departs from BERT in {listed(folder.config.variations)}, so no probe "
            "can be built on it. Leave out --method, or use another --model."
            if task.reads_whole_texts
            else f"A probe is for classes, sets of labels, numbers and tags, not for {task.name}. "
            "Leave out --method."
        )
    return "full" if asked or not can_probe else options.method or "auto"


def _folds(
    records: list[Record],
    valid_rows: int,
    task: TrainableTask,
    options: FinetuneSettings,
    method: Method,
) -> list[Fold]:
    """How models are judged: on a validation file, by cross-validation, or on a held-out part."""
    rows = len(records)
    if options.folds and (valid_rows or options.valid_share is not None):
        raise InputError("--folds holds out every row in turn. Leave out --valid and valid_share.")
    if valid_rows:
        return [Fold(np.arange(rows), rows + np.arange(valid_rows))]
    if not rows or not (options.folds or held_out_share(options, rows)):
        return []
    strata = task.strata(records)
    is_small = rows < _SMALL_FILE_ROWS and method != "full" and options.valid_share is None
    if options.folds or is_small:
        folds = k_folds(records, strata, options.folds or _FOLDS, options.seed)
        message = f"Judging by {len(folds)}-fold cross-validation, then learning from all rows."
    else:
        folds = [hold_out(records, strata, held_out_share(options, rows), options.seed)]
        message = f"Holding out {len(folds[0].held):,} of {rows:,} rows for validation."
    if sum(len(fold.held) for fold in folds) < _FEWEST_HELD_OUT:
        note("Too few rows to hold any out: training on all of them, without validation.")
        return []
    note(message)
    return folds
