"""From the user's files and settings to a `Job`: read, checked, split and encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import Array, spread
from bertie.datasets.checks import (
    apart_from,
    check_rows,
    label_names,
    report_findings,
    vocabulary_fit,
)
from bertie.datasets.descriptions import read_descriptions
from bertie.datasets.reading import read_for, read_labelled, read_texts, task_named
from bertie.datasets.splitting import Fold, hold_out, k_folds
from bertie.errors import InputError, NoLabelsError, NoRowsError, listed
from bertie.formats.sources import Source, read_table
from bertie.formats.tables.labels import sorted_names, spelt_as_in
from bertie.formats.tables.records import Dataset, Record
from bertie.inference.model_tasks import trained_task
from bertie.inference.predictor import encode_all
from bertie.model.folder import ModelFolder
from bertie.model.mean_layer import takes_mean_layer
from bertie.model.names import Tensors
from bertie.notes import note, warn
from bertie.settings import FinetuneSettings, Method, flag
from bertie.tasks.base import Encoded, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.multilabel import Multilabel
from bertie.tasks.pooled import PooledTask
from bertie.tasks.tag import Tag
from bertie.workflows.finetune.recipes import held_out_share
from bertie.workflows.finetune.task import as_update, build_task, with_freezing

_FEWEST_HELD_OUT = 5
_SMALL_FILE_ROWS, _FOLDS = 2000, 5
_MOST_UNLABELLED = 20_000
# To set one of these is to ask for fine-tuning.
_FINE_TUNING_SETTINGS = ("epochs", "lr", "max_steps", "freeze", "head", "layers", "combine")


class Sources(NamedTuple):
    data: Source
    valid: Source = None
    test: Source = None
    unlabelled: Source = None
    label_descriptions: Source = None
    out_of_scope: Source = None


@dataclass(frozen=True, kw_only=True)
class Job:
    options: FinetuneSettings
    method: Method
    folder: ModelFolder
    task: TrainableTask
    columns: Mapping[str, Any]
    conventions: Mapping[str, Any]
    items: list[Encoded]  # the training file's rows, then those of any validation file
    training: Array  # the indices of the former
    folds: Sequence[Fold] = ()
    tested: Sequence[Record] = ()
    unlabelled: Sequence[Record] = ()
    descriptions: Sequence[Record] = ()
    out_of_scope: Sequence[Record] = ()
    keeps_overlap: bool = False

    def rows(self, indices: Array) -> list[Encoded]:
        return [self.items[index] for index in indices]

    @cached_property
    def tensors(self) -> Tensors:
        """The starting weights, read once, since the run may write over their folder."""
        return self.folder.tensors(mapped=True)

    @property
    def flatters_test(self) -> bool:
        """Whether over a hundredth of the test rows are also learnt from, or steer training."""
        seen = {item.record.content for item in self.items}
        return sum(record.content in seen for record in self.tested) > len(self.tested) / 100

    def records(self, indices: Array) -> list[Record]:
        return [self.items[index].record for index in indices]

    def folds_of(self, held_rows: int) -> Sequence[Fold]:
        """The first folds, which hold out so many rows: cross-validation may have stopped early."""
        totals = np.cumsum([len(fold.held) for fold in self.folds])
        return self.folds[: int(np.searchsorted(totals, held_rows)) + 1]

    @property
    def fine_tuned_rows(self) -> Array:
        """The rows that a saved network learns from: all, unless one part steers its training."""
        return self.folds[0].train if len(self.folds) == 1 else self.training

    @property
    def starts_from_probe(self) -> bool:
        """On pairs, or with a model that was not trained to embed, a probe is a poor start."""
        is_fresh = not self.task.continuing(trained_task(self.folder), self.folder.config)
        is_paired = getattr(self.task, "paired", False)
        return self.method == "auto" and self.folder.is_embedder and is_fresh and not is_paired


def prepare_jobs(
    sources: Sources, options: FinetuneSettings, resumed: Mapping[str, Any], out: Path
) -> list[Job]:
    """Reads and checks all input, before weights load, and gives a job for each model named.

    `resumed` is a stopped run's identity.
    """
    descriptions = []
    if sources.label_descriptions is not None:
        descriptions = read_descriptions(sources.label_descriptions, options.encoding)
    kind, data = _read_training(sources.data, options, bool(descriptions))
    if descriptions and kind not in (Classify, Multilabel):
        raise InputError(f"--label-descriptions does not apply to {kind.name}. Leave it out.")
    if sources.out_of_scope is not None and kind is not Classify:
        raise InputError(f"--out-of-scope is for classify, not {kind.name}. Leave it out.")

    if resumed and options.long_text is None:  # it goes on as it began, whatever the default is now
        options = replace(options, long_text=resumed["task"]["bertie"].get("long_text"))
    if resumed and options.max_length is None and "method" not in resumed:
        options = replace(options, max_length=resumed["task"]["bertie"]["max_length"])
    valid_set, test_set = (
        None
        if source is None
        else read_for(
            kind, source, replace(options, split=None), data.columns, data.conventions, split=split
        )
        for source, split in ((sources.valid, "valid"), (sources.test, "test"))
    )
    valid, tested = (own.records if own else [] for own in (valid_set, test_set))
    if not keeps_overlap(options, resumed):
        data.records = apart_from(apart_from(data.records, tested, "--test"), valid, "--valid")
    described = _with_described_labels(data, descriptions, kind)
    starts = [
        _start(kind, described, replace(options, model=model), resumed, out)
        for model in options.models or [kind.default_model]
    ]
    options, method, _, task = starts[0]
    if data.records:
        misfits = [vocabulary_fit(data.records, start[2].tokenizer).findings() for start in starts]
        report_findings(data, [*check_rows(data), *min(misfits, key=len)])
    elif method == "full":
        raise InputError("Fine-tuning needs labelled rows. Label some, or use --method probe.")

    for scored in filter(None, (valid_set, test_set)):
        task.check_records(scored.records, scored.source)
    unlabelled, out_of_scope = (
        read_texts(kind, own, options, data.columns)
        for own in (sources.unlabelled, sources.out_of_scope)
    )
    task.check_records(unlabelled, "the --unlabelled file")
    task.check_records(out_of_scope, "the --out-of-scope file")
    known = {record.content for record in (*data.records, *valid)}
    if not keeps_overlap(options, resumed):
        known |= {record.content for record in tested}
    unlabelled = [r for r in (*data.unlabelled, *unlabelled) if r.content not in known]
    if unlabelled and (method == "full" or kind is not Classify):
        warn(
            f"Only a classifier's probe learns from unlabelled rows: left out {len(unlabelled):,}."
        )
        unlabelled = []
    if descriptions and (method == "full" or getattr(task, "paired", False)):
        raise InputError(
            "Only a probe on single texts learns from --label-descriptions. Leave it out."
        )

    folds = _folds(data.records, len(valid), task, options, method)
    if not folds and (options.min_precision or out_of_scope):
        wanted = "--min-precision" if options.min_precision else "--out-of-scope"
        raise InputError(f"{wanted} needs validation rows. Add --valid, or more rows.")
    if len(starts) > 1 and not (folds and all(_can_probe(t, f) for _, _, f, t in starts)):
        raise InputError(
            "Several models are compared by a probe on held-out rows, which needs classify, "
            "multilabel or regress, and validation rows. Give one --model."
        )
    return [
        Job(
            options=options,
            method=method if data.records else "probe",
            folder=folder,
            task=task,
            columns=data.columns,
            conventions=data.conventions,
            items=encode_all(task, [*data.records, *valid], folder.tokenizer),
            training=np.arange(len(data.records)),
            folds=folds,
            tested=tested,
            unlabelled=list(spread(unlabelled, _MOST_UNLABELLED)),
            descriptions=descriptions,
            out_of_scope=out_of_scope,
            keeps_overlap=keeps_overlap(options, resumed),
        )
        for options, method, folder, task in starts
    ]


def keeps_overlap(options: FinetuneSettings, resumed: Mapping[str, Any]) -> bool:
    """Whether scored rows stay in training: in published splits, and in a run that began so."""
    began_so = bool(resumed) and resumed.get("keep_overlap", True)
    return options.keep_overlap or options.recipe == "paper" or began_so


def _start(
    kind: type[TrainableTask],
    data: Dataset,
    options: FinetuneSettings,
    resumed: Mapping[str, Any],
    out: Path,
) -> tuple[FinetuneSettings, Method, ModelFolder, TrainableTask]:
    """All of a job that depends on its model."""
    folder = ModelFolder(options.models[0], options.subfolder, options.revision)
    options = as_update(options, kind, data, folder, resumed, out)
    task = build_task(kind, data, options, folder)
    if isinstance(task, Tag) and resumed:
        task = replace(
            task, one_by_one=resumed["task"]["bertie"].get("one_by_one", task.one_by_one)
        )
    if isinstance(task, Tag) and resumed and "shared_windows" not in resumed["task"]["bertie"]:
        task = replace(task, shared_windows=False)
    if not task.continuing(trained_task(folder), folder.config):
        folder = folder.without_mean_layer()
    return (
        with_freezing(options, folder.config),
        _method(options, task, folder, resumed),
        folder,
        task,
    )


def _can_probe(task: TrainableTask, folder: ModelFolder) -> bool:
    return isinstance(task, PooledTask) and takes_mean_layer(folder.without_mean_layer().config)


def _read_training(
    source: Source, options: FinetuneSettings, described: bool
) -> tuple[type[TrainableTask], Dataset]:
    """With descriptions of the labels, the file needs no label, and even no row."""
    try:
        if source is None:
            raise NoRowsError("Name a labelled file, or give --label-descriptions.")
        kind, data = read_labelled(source, options, partly=options.recipe != "paper")
    except (NoRowsError, NoLabelsError) as error:
        if not described:
            raise
        kind, data = task_named(options.task or "classify"), Dataset("the descriptions", [])
        if isinstance(error, NoLabelsError):
            data = kind.read(read_table(source, options, False), options, labelled=False)
            data.records, data.unlabelled = [], data.records
    if not (data.records or described):
        raise InputError(
            f"No row of {data.source} has a label. Label some, check --label, or say what the "
            "labels mean with --label-descriptions."
        )
    return kind, data


def _with_described_labels(
    data: Dataset, descriptions: list[Record], kind: type[TrainableTask]
) -> Dataset:
    """Spells the descriptions' labels as the data does. One that the data lacks is a label too."""
    known = sorted_names(name for record in data.records for name in label_names(record))
    new = []
    for record in descriptions:
        name = spelt_as_in(known, record.label)
        record.label = (name,) if kind is Multilabel else name
        if name not in known:
            new.append(record)
    if new and known:
        names = listed(dict.fromkeys(name for record in new for name in label_names(record)))
        warn(f"No row has the labels {names}, so only their descriptions teach them.")
    return replace(data, records=[*data.records, *new]) if new else data


def _method(
    options: FinetuneSettings, task: TrainableTask, folder: ModelFolder, resumed: Mapping[str, Any]
) -> Method:
    asked = [flag(name) for name in _FINE_TUNING_SETTINGS if getattr(options, name) is not None]
    if options.recipe == "paper":
        asked.append("--recipe paper")
    can_probe = _can_probe(task, folder)
    if options.method == "probe" and asked:
        raise InputError(f"{asked[0]} is for fine-tuning. Leave it out, or use --method full.")
    if options.method == "probe" and not can_probe:
        raise InputError(
            f"{folder.name} departs from BERT in {listed(folder.config.variations)}, so no probe "
            "can be built on it. Leave out --method, or use another --model."
            if isinstance(task, PooledTask)
            else f"A probe is for classes, sets of labels and numbers, not for {task.name}. Leave "
            "out --method."
        )
    began_before_probes = resumed and "method" not in resumed
    if asked or not can_probe or began_before_probes:
        return options.method if options.method == "probe" else "full"
    return options.method or "auto"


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
        folds, message = (
            [],
            "Too few rows to hold any out: training on all of them, without validation.",
        )
    note(message)
    return folds
