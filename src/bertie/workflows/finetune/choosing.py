"""Letting the rows choose the starting model, and the layer at which it is cut."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.errors import ModelError, counted, listed
from bertie.notes import note
from bertie.tasks.scoring.wording import title
from bertie.training.calibration import HeldOut
from bertie.training.choice import NOISE, Margin, Standing, choose
from bertie.training.clock import reading_cost
from bertie.training.estimate import optimism
from bertie.training.run import digest_of_tensors
from bertie.workflows.finetune import budget
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.probing import Probing
from bertie.workflows.finetune.starts import is_here
from bertie.workflows.finetune.tag_probing import TagProbing
from bertie.workflows.finetune.text_probing import TextProbing

# Of the sample on which the choice is made. Long texts stop sooner, but not under the usual rows.
_MOST_ROWS, _USUAL_ROWS = 1000, 100
_FEWEST_ROWS, _FEWEST_A_LABEL = 16, 2
_SHARE_OF_TIME = 0.3
_MEGABYTES_A_SECOND = 10  # that a download is assumed to reach


@dataclass(frozen=True)
class Choice:
    """The job that goes on, with what choosing it has found."""

    job: Job
    models: Sequence[Mapping[str, Any]] = ()  # each model's best layer, for the summary
    optimism: float = 0.0  # how far having been chosen flatters the winner's held-out score
    vectors: Mapping[int, Array] = field(default_factory=dict)  # of the rows that it has read


class _Layer(NamedTuple):
    """One layer of one model, judged on the sample."""

    job: Job
    depth: int
    vectors: Sequence[Array]
    held: HeldOut

    @property
    def standing(self) -> Standing:
        return Standing(score=-self.held.loss, row_scores=-np.asarray(self.held.row_losses))


def probing_for(job: Job) -> type[Probing]:
    return TextProbing if job.task.reads_whole_texts else TagProbing


def choose_start(jobs: Sequence[Job]) -> Choice:
    """Reads a sample once with each job's model. An earlier one wins unless beaten beyond noise."""
    if jobs[0].listed is None:
        jobs = sorted(jobs, key=lambda job: job.folder.config.dense_weights)
    if len(jobs) > 1 and (began := jobs[0].run.earlier_identity.get("model")):
        jobs = [job for job in jobs if digest_of_tensors(job.start.tensors) == began][:1] or jobs
    favourite, *rivals = _from_the_first_that_is_here(jobs)
    if favourite.run.clock.is_limited:
        budget.measure_speed(favourite)
    if began := favourite.run.earlier_identity.get("start"):
        return Choice(_cut(favourite, began["layers"]), optimism=began["optimism"])
    if not (
        any(job.layers_to_try for job in (favourite, *rivals))
        or (rivals and favourite.listed is None)
    ):
        return Choice(favourite)

    rivals = [job for job in rivals if _has_time_for(job)]
    rows, flatters = _sample(favourite, rivals)
    if len(rows) < max(_FEWEST_ROWS, _FEWEST_A_LABEL * len(favourite.task.label_names)):
        note(f"Too few rows to compare models on: going on with {favourite.folder.name}.")
        return Choice(favourite)
    best, models, every = None, [], []
    for job in (favourite, *rivals):
        if not is_here(job.listed, job.folder):
            continue
        started, layers = time.perf_counter(), _judged_layers(job, rows)
        top = _best_layer(layers)
        models.append(_line(top, time.perf_counter() - started))
        every += [layer.held for layer in layers]
        standing = top.standing
        # A large model is usually the better, and the user has given the time for it.
        margin = Margin(0) if job.listed and job.listed.is_large else NOISE
        if best is None or choose(best.standing, standing, margin) is standing:
            best = top
    assert best is not None
    note(f"Going on with {counted(best.depth, 'layer')} of {best.job.folder.name}.")
    flattery = optimism(best.held, every, best.job.options.seed) if flatters else 0.0
    vectors = dict(zip(rows.tolist(), best.vectors, strict=True))
    return Choice(_cut(best.job, best.depth), models, flattery, vectors)


def _from_the_first_that_is_here(jobs: Sequence[Job]) -> Sequence[Job]:
    for place, job in enumerate(jobs):
        if is_here(job.listed, job.folder):
            return jobs[place:]
    raise ModelError(
        f"None of {listed(job.folder.name for job in jobs)} is in the cache or could be "
        "downloaded. Check the network, or name a folder with --model."
    )


def _has_time_for(job: Job) -> bool:
    """A large model has to leave time for fine-tuning, which gains more than size does."""
    clock, start = job.run.clock, job.listed
    if not clock.is_limited:
        return True
    cost = budget.probing_cost(job) + budget.scoring_cost(job)
    if start and start.is_large and job.starts_from_probe:
        cost += budget.tuning_cost(job, budget.efforts_of(job)[0])
    if start and not job.folder.is_downloaded:
        cost += start.megabytes / _MEGABYTES_A_SECOND * clock.speed
    if not (has_time := budget.fits(job, cost)):
        note(f"--max-minutes leaves no time to try {job.folder.name}.")
    return has_time


def _sample(job: Job, rivals: Sequence[Job]) -> tuple[Array, bool]:
    """The rows to choose on, without copies, and whether any of them also judges the winner."""
    has_spare_rows = len(job.folds) == 1 and len(job.folds[0].train) >= _MOST_ROWS
    rows = job.folds[0].train if has_spare_rows else np.arange(len(job.labelled))
    rows = np.array([*{job.labelled[row].content: row for row in rows.tolist()}.values()], np.int64)
    if not len(rows):
        return rows, False
    clock, row_tokens = job.run.clock, job.tokens_a_row
    most = min(max(probing_for(job).sample_tokens / row_tokens, _USUAL_ROWS), _MOST_ROWS)
    most = max(most, 5 * _FEWEST_A_LABEL * len(job.task.label_names))
    if clock.is_limited:
        cost = sum(reading_cost(each.folder.config, row_tokens) for each in (job, *rivals))
        most = min(most, _SHARE_OF_TIME * clock.left() / clock.seconds(cost))
    return job.sample(rows, most / len(rows)), not has_spare_rows


def _judged_layers(job: Job, rows: Array) -> list[_Layer]:
    top = job.folder.without_mean_layer().config.num_hidden_layers
    depths = sorted({min(depth, top) for depth in job.layers_to_try}) or [top]
    judged = probing_for(job).judged_layers(job, rows, depths)
    return [_Layer(job, depth, *found) for depth, found in zip(depths, judged, strict=True)]


def _best_layer(layers: Sequence[_Layer]) -> _Layer:
    """A count of wrong entities is noisy, so for tags the deepest has to be beaten clearly."""
    best, deepest = min(layers, key=lambda layer: layer.held.loss), layers[-1]
    if best.job.task.reads_whole_texts:
        return best
    standing = best.standing
    return best if choose(deepest.standing, standing) is standing else deepest


def _line(layer: _Layer, seconds: float) -> dict[str, Any]:
    name, metric, score = layer.job.folder.name, layer.job.task.metric, layer.held.score
    note(f"A probe on {name} does best on layer {layer.depth}: {title(metric)} {score:.3f}.")
    return {"model": name, "layers": layer.depth, "score": score, "seconds": seconds}


def _cut(job: Job, depth: int) -> Job:
    return replace(job, folder=job.folder.first_layers(depth)) if job.layers_to_try else job
