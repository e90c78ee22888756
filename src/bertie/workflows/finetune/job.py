"""From the user's files and settings to a `Job`: read, checked, split and encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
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
from bertie.inference.trained import TrainedModel
from bertie.model.folder import ModelFolder
from bertie.model.mean_layer import takes_mean_layer
from bertie.notes import note, warn
from bertie.settings import FinetuneSettings, Method, flag
from bertie.tasks.base import Encoded, Results, TrainableTask
from bertie.training.calibration import HeldOut, Supervised
from bertie.training.migrations import migrated_identity
from bertie.training.plan import Plan, with_dropout
from bertie.training.run import Run, digest, digest_of_records, digest_of_tensors
from bertie.workflows.finetune.recipes import held_out_share, plan_finetuning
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
    corpus: Source = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """The rows, the task and the starting model of one fine-tuning run."""

    run: Run
    options: FinetuneSettings
    method: Method
    folder: ModelFolder
    task: TrainableTask
    remembered: Mapping[str, Any]  # how the file was read, for the model to keep
    items: list[Encoded]  # the training file's rows, then those of any validation file
    training: Array  # the indices of the former
    folds: Sequence[Fold] = ()
    tested: Sequence[Record] = ()
    unlabelled: Sequence[Record] = ()
    descriptions: Sequence[Record] = ()
    out_of_scope: Sequence[Record] = ()

    def rows(self, indices: Array) -> list[Encoded]:
        return [self.items[index] for index in indices]

    @cached_property
    def start(self) -> Supervised:
        """The starting model, read once, since the run may write over its folder."""
        heads = [self.task.outputs(self.folder.config)[0].name] if self.keeps_head else []
        model = TrainedModel.of(self.folder, self.task, self.options, self.run.group, heads)
        return replace(model, remembered=self.remembered)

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
    def steering_rows(self) -> Array:
        return self.folds[0].held if len(self.folds) == 1 else np.arange(0)

    @property
    def starts_from_probe(self) -> bool:
        """On pairs, or with a model that was not trained to embed, a probe is a poor start."""
        is_suited = self.folder.is_embedder and not (self.keeps_head or self.is_paired)
        return self.method == "auto" and is_suited

    @property
    def is_paired(self) -> bool:
        return any(item.record.pair is not None for item in self.items[:1])

    @cached_property
    def keeps_head(self) -> bool:
        """Whether the starting model has a head for these very labels."""
        return bool(self.task.continuing(trained_task(self.folder), self.folder.config))

    def held_out(self, task: TrainableTask, indices: Array, results: Results) -> HeldOut:
        wanted = self.options.calibrate
        calibrates = self.options.recipe == "default" if wanted is None else wanted
        return HeldOut.of(task, self.rows(indices), results, calibrates)

    def plan(self, indices: Array) -> Plan:
        """The plan by which a network learns these rows."""
        options, config = replace(self.options, precision=self.run.precision), self.folder.config
        examples = sum(len(self.task.examples(item)) for item in self.rows(indices))
        budget = self.run.token_budget(config)
        return plan_finetuning(options, self.task, config, examples, budget, self.starts_from_probe)

    def begin(self) -> dict[str, Any] | None:
        """Records what defines the run. Returns its summary if it has already ended."""
        options, items = self.options, self.rows(self.fine_tuned_rows)
        held = self.rows(self.steering_rows)
        examples = [example for item in items for example in self.task.examples(item)]
        return self.run.begin(
            None if self.method == "probe" else self.plan(self.fine_tuned_rows),
            data=digest(sequence.ids for item in (*items, *held) for sequence in item.sequences),
            labels=digest(a for e in examples for a in (*e.targets.values(), *e.weights.values())),
            validation=digest_of_records(item.record for item in held),
            test=digest_of_records(self.tested),
            extras=digest_of_records([*self.unlabelled, *self.descriptions, *self.out_of_scope]),
            model=digest_of_tensors(self.start.tensors),
            task=self.task.to_config(),
            method=self.method,
            folds=len(self.folds),
            **{n: getattr(options, n) for n in ("keep_overlap", "seed", "label_names", "freeze")},
            **asdict(with_dropout(self.folder.config, options.dropout)),
        )


@dataclass(frozen=True)
class Candidate:
    """A model that the run has tried."""

    method: str  # probe or full
    model: Supervised | None  # before calibration; None if it lost before it was finished
    held: HeldOut | None  # None without validation
    rows: Array  # those that it learnt from
    facts: dict[str, Any]  # steps, seconds and the like, for the run's summary


def prepare_jobs(sources: Sources, options: FinetuneSettings, run: Run) -> list[Job]:
    """Reads and checks all input, before weights load, and gives a job for each model named."""
    descriptions = []
    if sources.label_descriptions is not None:
        descriptions = read_descriptions(sources.label_descriptions, options.encoding)
    kind, data = _read_training(sources.data, options, bool(descriptions))
    for name in ("label_descriptions", "out_of_scope", "corpus"):
        if getattr(sources, name) is not None and name not in kind.extra_sources:
            raise InputError(f"{flag(name)} does not apply to {kind.name}. Leave it out.")

    valid_set, test_set = (
        None
        if source is None
        else read_for(
            kind, source, replace(options, split=None), data.columns, data.conventions, split=split
        )
        for source, split in ((sources.valid, "valid"), (sources.test, "test"))
    )
    valid, tested = (own.records if own else [] for own in (valid_set, test_set))
    if not options.keep_overlap:
        data.records = apart_from(apart_from(data.records, tested, "--test"), valid, "--valid")
    described = _with_described_labels(data, descriptions, kind)
    starts = [
        _start(kind, described, replace(options, model=model), run)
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
            run=run,
            options=options,
            method=method if data.records else "probe",
            folder=folder,
            task=task,
            remembered={"columns": dict(data.columns), "conventions": dict(data.conventions)},
            items=encode_all(task, [*data.records, *valid], folder.tokenizer),
            training=np.arange(len(data.records)),
            folds=folds,
            tested=tested,
            unlabelled=list(spread(unlabelled, _MOST_UNLABELLED)),
            descriptions=descriptions,
            out_of_scope=out_of_scope,
        )
        for options, method, folder, task in starts
    ]


def as_resumed(options: FinetuneSettings, run: Run) -> FinetuneSettings:
    """The settings by which a stopped run began, whatever the defaults are now."""
    resumed = migrated_identity(run.earlier_identity())
    began = {"long_text": _resumed_task(run).get("long_text"), **resumed.get("settings", {})}
    options = replace(options, **{k: v for k, v in began.items() if getattr(options, k) is None})
    # Published splits stay as they are.
    keeps = options.keep_overlap or options.recipe == "paper" or resumed.get("keep_overlap", False)
    return replace(options, keep_overlap=keeps)


def _resumed_task(run: Run) -> Mapping[str, Any]:
    """The fields of a stopped run's task. Empty if no such run is being resumed."""
    task = migrated_identity(run.earlier_identity()).get("task")
    return task["bertie"] if isinstance(task, dict) else {}


def _start(
    kind: type[TrainableTask], data: Dataset, options: FinetuneSettings, run: Run
) -> tuple[FinetuneSettings, Method, ModelFolder, TrainableTask]:
    """All of a job that depends on its model."""
    folder = ModelFolder(options.models[0], options.subfolder, options.revision)
    began = _resumed_task(run)
    options = as_update(options, kind, data, folder, began, run.out)
    task = build_task(kind, data, options, folder)
    task = replace(task, **{name: began[name] for name in task.fixed_at_start if name in began})
    if not task.continuing(trained_task(folder), folder.config):
        folder = folder.without_mean_layer()
    return with_freezing(options, folder.config), _method(options, task, folder), folder, task


def _can_probe(task: TrainableTask, folder: ModelFolder) -> bool:
    return task.reads_whole_texts and takes_mean_layer(folder.without_mean_layer().config)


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
        record.label = kind.label_named(name)
        if name not in known:
            new.append(record)
    if new and known:
        names = listed(dict.fromkeys(name for record in new for name in label_names(record)))
        warn(f"No row has the labels {names}, so only their descriptions teach them.")
    return replace(data, records=[*data.records, *new]) if new else data


def _method(options: FinetuneSettings, task: TrainableTask, folder: ModelFolder) -> Method:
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
            if task.reads_whole_texts
            else f"A probe is for classes, sets of labels and numbers, not for {task.name}. Leave "
            "out --method."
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
        folds, message = (
            [],
            "Too few rows to hold any out: training on all of them, without validation.",
        )
    note(message)
    return folds
