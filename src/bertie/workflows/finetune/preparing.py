"""From the user's files and settings to a `Job` for each start: read and checked, but not split."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bertie.datasets.checks import check_rows, report_findings, vocabulary_fit
from bertie.datasets.descriptions import with_described_labels
from bertie.datasets.joining import file_facts, joined
from bertie.datasets.names import read_names
from bertie.datasets.reading import accept, read, read_texts, require_labels, task_named
from bertie.errors import InputError, listed
from bertie.formats.sources import Source
from bertie.formats.tables.records import Dataset, Record
from bertie.formats.tables.table import Table
from bertie.inference.model_tasks import trained_task
from bertie.model.folder import ModelFolder
from bertie.notes import quiet, warn
from bertie.settings import FinetuneSettings, Method
from bertie.tasks.base import TrainableTask, stored_fields
from bertie.tasks.tag import Tag
from bertie.training.run import Run
from bertie.workflows.finetune.base_models import (
    BaseModel,
    first_here,
    leans_on_names,
    starting_folders,
)
from bertie.workflows.finetune.compatibility import method_asked
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.side_block import spare_columns
from bertie.workflows.finetune.task import as_update, build_task, with_freezing, with_short_windows

_WITHOUT_LABELS = (
    "If the texts have no labels yet, list their classes with --classes. To find their themes "
    "first, use bertie review."
)


class Sources(NamedTuple):
    data: Source  # already read: each file's rows, or an embedding model's one file or folder
    valid: Source = None
    test: Source = None
    unlabelled: Source = None
    label_descriptions: Source = None
    out_of_scope: Source = None
    corpus: Source = None
    names: Source = None
    described: Sequence[Record] = ()  # the classes that the user names, already read


def prepare_jobs(sources: Sources, options: FinetuneSettings, run: Run) -> tuple[list[Job], Method]:
    """A job for each start, and the method that the user asked for. No weights are loaded yet."""
    descriptions = list(sources.described)
    data = _training_rows(sources.data, options, bool(descriptions))
    kind = task_named(data.reading.task)
    asked = method_asked(kind.name, options, sources._asdict())
    if descriptions and any(r.pair is not None for r in (*data.records, *data.unlabelled)):
        raise InputError(
            "Only single texts learn from --classes or --label-descriptions. Leave it out, or "
            "name one --text."
        )

    if descriptions and options.feature:
        raise InputError("Only labelled rows can teach a --feature. Leave out the classes' names.")

    def read_scored(source: Source, split: str) -> Dataset:
        if source is None:
            return Dataset(Table(""))
        return accept(read(source, replace(options, split=None), data.reading, split), options)

    valid, tested = read_scored(sources.valid, "valid"), read_scored(sources.test, "test")
    if not options.keeps_splits:
        used = run.separation.apart(data.records, valid.records, tested.records)
        data.records = [data.records[row] for row in used.train]
        valid.records = [valid.records[row] for row in used.held]
    unlabelled = read_texts(kind, sources.unlabelled, options, data.reading)
    described = with_described_labels(data, descriptions, kind)
    described.unlabelled = [*data.unlabelled, *unlabelled]
    winner = run.resumed.get("strategy", {}).get("winner")
    favourite, *rivals = starting_folders(
        kind,
        described.texts,
        options,
        winner,
        leans_on_names(described, descriptions, options.label_names),
    )
    jobs = [_job(kind, described, options, *favourite, run)]
    with quiet(logging.ERROR):  # what there is to say of the labels has been said
        jobs += [_job(kind, described, options, *start, run) for start in rivals]
    _require_probes(jobs, options, bool(descriptions))
    if data.records:
        misfits = [vocabulary_fit(data.records, job.folder.tokenizer).findings() for job in jobs]
        report_findings(data, [*check_rows(data), *min(misfits, key=len)])

    task = jobs[0].task
    out_of_scope = read_texts(kind, sources.out_of_scope, options, data.reading)
    for scored in (valid, tested):
        task.check_records(scored.records, scored.source)
    task.check_records(unlabelled, "the --unlabelled file")
    task.check_records(out_of_scope, "the --out-of-scope file")
    labelled = [*data.records, *valid.records]
    can_use = (
        kind.name == "classify" and asked != "full" and jobs[0].can_probe and not options.feature
    )
    shared: dict[str, Any] = {
        "labelled": labelled,
        "training": np.arange(len(data.records)),
        "tested": tested.records,
        "unlabelled": _new_texts([*data.unlabelled, *unlabelled], labelled, can_use),
        "descriptions": [record for record in descriptions if record.text],
        "out_of_scope": out_of_scope,
        "names": _known_names(sources.names, jobs[0], asked),
        "files": file_facts(data),
        "spare": spare_columns(data) if kind.reads_whole_texts and asked != "full" else {},
    }
    return _available([replace(job, **shared) for job in jobs]), asked


def _job(
    kind: type[TrainableTask],
    data: Dataset,
    options: FinetuneSettings,
    start: BaseModel | None,
    folder: ModelFolder,
    run: Run,
) -> Job:
    """All of a job that depends on its model."""
    if start is not None and start.layers:
        # The user did not ask for any labels that it has, so they are not theirs to lose.
        folder = folder.first_layers(folder.config.num_hidden_layers)
        if kind.reads_whole_texts:
            options = with_short_windows(options, data.texts, folder)
    began = run.resumed.get("task")
    began = began["bertie"] if isinstance(began, dict) else {}
    options = as_update(options, kind, data, folder, began, run.out)
    task = build_task(kind, data, options, folder)
    stored = stored_fields(kind, run.resumed.get("strategy", {}).get("task_fields", {}))
    task = replace(task, **{k: v for k, v in stored.items() if not getattr(options, k, None)})
    if not task.continuing(trained_task(folder), folder.config):
        folder = folder.without_probe()
    options = with_freezing(options, folder.config)
    remembered = data.reading.remembered
    return Job(
        run=run, options=options, folder=folder, task=task, listed=start, remembered=remembered
    )


def _available(jobs: list[Job]) -> list[Job]:
    """With the favourite first: the quickest that the user names, or the first that can be had."""
    if jobs[0].listed is None:
        return sorted(jobs, key=lambda job: job.folder.config.dense_weights)
    return jobs[first_here([(job.listed, job.folder) for job in jobs], jobs[0].texts) :]


def _require_probes(jobs: Sequence[Job], options: FinetuneSettings, is_described: bool) -> None:
    """Refuses what needs a probe, where a model or a task can have none."""
    unfit = next((job.folder for job in jobs if not job.can_probe), None)
    if unfit and len(options.models) > 1:
        raise InputError(
            "Several models are compared by a probe, which needs classify, multilabel, regress or "
            "tag. Give one --model."
        )
    if unfit and (options.method == "probe" or is_described or options.feature):
        raise InputError(
            f"{unfit.name} departs from BERT in {listed(unfit.config.variations)}, so no probe "
            "can be built on it. Use another --model, or ask for no probe."
        )


def _new_texts(texts: list[Record], labelled: Sequence[Record], can_use: bool) -> list[Record]:
    known = {record.content for record in labelled} if texts else set()
    texts = [record for record in texts if record.content not in known]
    if texts and not can_use:
        warn(f"Only a classifier's probe learns from unlabelled rows: left out {len(texts):,}.")
    return texts if can_use else []


def _known_names(source: Source, job: Job, asked: Method) -> Mapping[str, Sequence[str]] | None:
    """The user's list, or else that of the tagger which is being updated."""
    if source is not None:
        return read_names(source, job.task.label_names, job.options.encoding)
    earlier = trained_task(job.folder)
    if not (isinstance(earlier, Tag) and earlier.names):
        return None
    if asked == "full":
        warn(f"Only a probe uses known names, so those of {job.folder.name} are left out.")
        return None
    return {kind: names for kind, names in earlier.names.items() if kind in job.task.label_names}


def _training_rows(files: list[Dataset], options: FinetuneSettings, described: bool) -> Dataset:
    """With descriptions of the labels, the file needs no label, and there need be no file."""
    if not (files or described):
        raise InputError("Name a labelled file, or the classes with --classes.")
    for file in files:
        if file.reading.why_unlabelled and len(files) == 1 and not (described or file.unchecked):
            raise InputError(f"{file.reading.why_unlabelled} {_WITHOUT_LABELS}")
        if file.reading.why_unlabelled and (len(files) > 1 or not described):
            require_labels(file)
        accept(file, options, partly=options.recipe != "paper")
    data = joined(files) if files else Dataset(Table("the descriptions"))
    if described:
        data.unlabelled += data.unchecked
    elif not data.records:
        require_labels(data)
        raise InputError(f"No row of {data.source} has a label. Check --label. {_WITHOUT_LABELS}")
    return replace(
        data, reading=replace(data.reading, task=data.reading.task or options.task or "classify")
    )
