"""Putting a strategy into effect: what it is told of the jobs, and the rows that it leaves them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.batch import spread, within_budget
from bertie.datasets.splitting import FEWEST_HELD_OUT, Fold, hold_out, k_folds
from bertie.errors import InputError
from bertie.formats.tables.records import Record
from bertie.inference.pooling import MeanVectors
from bertie.notes import note
from bertie.settings import Method
from bertie.tasks.base import tokens_in
from bertie.training.clock import reading_cost
from bertie.workflows.finetune.budget import Workload
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.strategy import Contender, Strategy, strategy_for

_TIMED_OPERATIONS = 1e11


def planned(jobs: Sequence[Job], asked: Method) -> Strategy:
    """The strategy for these jobs, or that of the stopped run which they resume."""
    job, run = jobs[0], jobs[0].run
    contenders, given = list(map(_contender, jobs)), _workload(job)
    if run.clock.is_limited:
        run.clock.speed = measured_speed(job)
    if stored := run.resumed.get("strategy"):
        asked = "full" if stored["winner"]["method"] == "full" else asked
        return strategy_for(contenders, given, asked, job.options).as_stored(stored)
    seconds = run.clock.left()
    strategy = strategy_for(contenders, given, asked, job.options, seconds, run.clock.speed)
    for rival in jobs:
        if all(course.model != rival.name for course in strategy.courses):
            note(f"--max-minutes leaves no time to try {rival.folder.name}.")
    if (most := strategy.workload.unlabelled_rows) < given.unlabelled_rows:
        note(f"Learning from {most:,} of the {given.unlabelled_rows:,} unlabelled rows.")
    return strategy


def measured_speed(job: Job) -> float:
    """Operations a second, from reading a few rows."""
    config, group = job.folder.config, job.run.group
    items = job.task.encode(spread(job.texts, 1000), job.folder.tokenizer)
    most_tokens = int(group.size * _TIMED_OPERATIONS / reading_cost(config, 1))
    items = next(within_budget(items, lambda item: tokens_in([item]), most_tokens))
    read = MeanVectors(job.folder, job.options, group)
    read(items[: group.size])  # which starts the runtime
    started = time.perf_counter()
    read(items)
    seconds = group.on_main(lambda: time.perf_counter() - started)
    return reading_cost(config, tokens_in(items)) / seconds


def with_split(jobs: Sequence[Job], work: Workload) -> list[Job]:
    """The jobs with the sample of rows that the strategy reads, grouped and split."""
    job, seed = jobs[0], jobs[0].options.seed
    training = job.records(job.sample(job.training, work.rows / max(len(job.training), 1)))
    valid = _evenly(job.labelled[len(job.training) :], work.valid_rows)
    rows, strata = np.arange(len(training)), job.task.strata(training)
    groups, folds = job.run.separation.groups(training), []
    if valid:
        folds = [Fold(rows, len(rows) + np.arange(len(valid)))]
    elif work.folds > 1:
        folds = k_folds(groups, strata, work.folds, seed)
    elif work.folds:
        folds = [hold_out(groups, strata, work.held_share, seed)]
    held = sum(len(fold.held) for fold in folds)
    if (
        training
        and not valid
        and held < FEWEST_HELD_OUT
        and (work.folds or len(rows) < FEWEST_HELD_OUT)
    ):
        note("Too few rows to hold any out: training on all of them, without validation.")
        folds = []
    elif len(folds) > 1:
        note(f"Judging by {len(folds)}-fold cross-validation, then learning from all rows.")
    elif folds and not valid:
        note(f"Holding out {held:,} of {len(rows):,} rows for validation.")
    if not folds and (job.options.min_precision or job.out_of_scope):
        wanted = "--min-precision" if job.options.min_precision else "--out-of-scope"
        raise InputError(f"{wanted} needs validation rows. Add --valid, or more rows.")
    groups = np.append(groups, len(rows) + np.arange(len(valid)))
    split: dict[str, Any] = {
        "labelled": [*training, *valid],
        "training": rows,
        "groups": groups,
        "folds": folds,
    }
    unlabelled = _evenly(job.unlabelled, work.unlabelled_rows)
    return [replace(each, **split, unlabelled=unlabelled) for each in jobs]


def _evenly(records: Sequence[Record], count: int) -> list[Record]:
    return [records[row] for row in np.linspace(0, len(records), count, False).astype(int)]


def _workload(job: Job) -> Workload:
    return Workload(
        rows=len(job.training),
        valid_rows=len(job.labelled) - len(job.training),
        unlabelled_rows=len(job.unlabelled),
        scored_rows=len(job.tested) + len(job.out_of_scope),
        outputs=len(job.task.labels),
        labels=len(job.task.label_names),
        reads_whole_texts=job.task.reads_whole_texts,
    )


def _contender(job: Job) -> Contender:
    folder, start = job.folder, job.listed
    top = folder.config.num_hidden_layers
    depths = sorted({min(depth, top) for depth in job.layers_to_try})
    return Contender(
        name=job.name,
        configs=[folder.first_layers(depth).config for depth in depths] or [folder.config],
        row_tokens=job.tokens_a_row,
        max_length=job.task.max_length,
        is_listed=start is not None,
        can_probe=job.can_probe,
        suits_probe=job.suits_probe,
        keeps_head=job.keeps_head,
        is_large=bool(start and start.is_large),
        megabytes=start.megabytes if start and not folder.is_downloaded else 0,
    )
