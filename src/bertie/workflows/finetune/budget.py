"""What each stage of fine-tuning costs, and how much of it fits into `--max-minutes`."""

import time
from dataclasses import replace

import numpy as np

from bertie.batch import spread, within_budget
from bertie.datasets.splitting import Fold, hold_out, k_folds
from bertie.inference.pooling import MeanVectors
from bertie.tasks.base import tokens_in
from bertie.training.clock import reading_cost, training_cost
from bertie.training.migrations import migrated_identity
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.recipes import USUAL_BATCH, Effort, default_steps, efforts

_TIMED_OPERATIONS = 1e11
# All the fits of a probe take as long as so many operations for each row, fold and weight.
_FITTING_OPERATIONS, _FEWEST_OUTPUTS = 5000, 8
_FEWEST_ROWS_A_LABEL, _FEWEST_ROWS = 5, 100
_FEWEST_STEPS = 10
# With fewer rows, fine-tuning gains less over a probe than they could show. See docs/results.md.
_FEWEST_ROWS_TO_TAG, _CHEAP_OPERATIONS = 500, 5e12
_SAFE_SHARE = 0.8  # of the time that is left, since costs are only estimates


def measure_speed(job: Job) -> None:
    """Sets the clock's speed by reading a few rows."""
    config, group = job.folder.config, job.run.group
    items = job.task.encode(spread(job.labelled or job.descriptions, 1000), job.folder.tokenizer)
    most_tokens = int(group.size * _TIMED_OPERATIONS / reading_cost(config, 1))
    items = next(within_budget(items, lambda item: tokens_in([item]), most_tokens))
    read = MeanVectors(job.folder, job.task, job.options, group)
    read(items[: group.size])  # which starts the runtime
    started = time.perf_counter()
    read(items)
    seconds = group.on_main(lambda: time.perf_counter() - started)
    job.run.clock.speed = reading_cost(config, tokens_in(items)) / seconds


def scoring_cost(job: Job) -> float:
    """Of the rows that only the finished model reads."""
    rows = len(job.tested) + len(job.out_of_scope)
    return reading_cost(job.folder.config, rows * job.tokens_a_row) / _SAFE_SHARE


def fitting_cost(job: Job) -> float:
    """Of all the linear heads that a probe takes."""
    weights = job.folder.config.hidden_size * max(len(job.task.labels), _FEWEST_OUTPUTS)
    rows: float = len(job.training) + len(job.unlabelled)
    if not job.task.reads_whole_texts:  # each word is a row, and has few outputs
        weights, rows = job.folder.config.hidden_size * _FEWEST_OUTPUTS, rows * job.tokens_a_row
    return _FITTING_OPERATIONS * weights * rows * max(len(job.folds), 1)


def probing_cost(job: Job) -> float:
    rows = len(job.labelled) + len(job.unlabelled)
    return reading_cost(job.folder.config, rows * job.tokens_a_row) + fitting_cost(job)


def tuning_cost(job: Job, effort: Effort) -> float:
    """Of every fold and the final model, and of reading all the rows before and after."""
    config, row_tokens = job.folder.config, job.tokens_a_row
    tokens = (
        max(len(job.folds), 1)
        * effort.steps
        * effort.batch_size
        * min(row_tokens, job.task.max_length)
    )
    reading = reading_cost(config, 2 * len(job.labelled) * row_tokens)
    return reading + training_cost(config, tokens, effort.frozen)


def efforts_of(job: Job) -> list[Effort]:
    rows, row_tokens = len(job.fine_tuned_rows), job.tokens_a_row
    examples = round(rows * max(row_tokens / job.task.max_length, 1))
    tokens, is_whole = round(rows * row_tokens), job.method == "full"
    return efforts(job.folder.config, examples, tokens, job.options, is_whole)


def fits(job: Job, operations: float) -> bool:
    return job.run.clock.seconds(operations) <= _SAFE_SHARE * job.run.clock.left()


def with_effort(job: Job) -> Job:
    """The job with the cheapest way to go on from its probe, or the best that the limit allows."""
    if job.method == "auto" and not is_worth_tuning(job):
        return replace(job, method="probe")
    if not job.starts_from_probe:
        return job
    if began := migrated_identity(job.run.earlier_identity).get("effort"):
        return replace(job, effort=Effort(**began))
    cheapest, *greater = efforts_of(job)
    greater = greater if job.run.clock.is_limited else []
    fitting = [e for e in greater if fits(job, probing_cost(job) + tuning_cost(job, e))]
    return replace(job, effort=[cheapest, *fitting][-1])


def with_rows_that_fit(job: Job) -> Job:
    """A probe on a sample of the job's rows, if there is no time for one on all of them."""
    clock = job.run.clock
    if not clock.is_limited or job.run.has_checkpoint or fits(job, probing_cost(job)):
        return job
    share = _SAFE_SHARE * clock.left() / clock.seconds(probing_cost(job))
    fewest = max(_FEWEST_ROWS, _FEWEST_ROWS_A_LABEL * len(job.task.label_names))
    training = job.records(job.sample(job.training, max(share, fewest / (len(job.training) or 1))))
    valid = job.labelled[len(job.training) :]
    valid = spread(valid, max(int(share * len(valid)), _FEWEST_ROWS))
    # Split afresh, since a sample may miss the held-out rows, or take nothing else.
    rows, strata, folds = np.arange(len(training)), job.task.strata(training), []
    if valid:
        folds = [Fold(rows, len(rows) + np.arange(len(valid)))]
    elif len(job.folds) == 1 and len(rows) >= 5 * _FEWEST_ROWS:
        folds = [hold_out(training, strata, 0.1, job.options.seed)]
    elif job.folds:
        folds = k_folds(training, strata, 5, job.options.seed)
    unlabelled = job.unlabelled[: int(share * len(job.unlabelled))]
    labelled = [*training, *valid]
    return replace(
        job, method="probe", labelled=labelled, training=rows, folds=folds, unlabelled=unlabelled
    )


def is_worth_tuning(job: Job) -> bool:
    """Whether fine-tuning could beat the probe, and validation could show it."""
    if job.task.reads_whole_texts:
        # Without validation there is no telling which is better, and the likelier winner is taken.
        return bool(job.folds) or not job.starts_from_probe
    if job.keeps_head or (job.folds and len(job.training) >= _FEWEST_ROWS_TO_TAG):
        return True
    config, rows = job.folder.config, len(job.training)
    batch_size = min(USUAL_BATCH, rows)
    tokens = (
        default_steps(config, len(job.task.labels), rows, batch_size)
        * batch_size
        * job.tokens_a_row
    )
    return bool(job.folds) and training_cost(config, tokens) < _CHEAP_OPERATIONS


def has_time_to_tune(job: Job) -> bool:
    """Whether enough of the fine-tuning fits for it to have a chance against the probe."""
    if not job.run.clock.is_limited or job.run.has_checkpoint:
        return True
    effort = job.effort or efforts_of(job)[0]._replace(frozen=0)
    return fits(job, tuning_cost(job, effort._replace(steps=_FEWEST_STEPS)))
