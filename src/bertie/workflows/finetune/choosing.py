"""Letting the rows choose among a strategy's courses: the starting model, and its last layer."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.errors import counted
from bertie.notes import note
from bertie.tasks.scoring.tallies import difference, shares
from bertie.tasks.scoring.wording import title
from bertie.training.calibration import HeldOut
from bertie.training.choice import NOISE
from bertie.training.estimate import optimism
from bertie.workflows.finetune.base_models import is_here
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.probing import Probing
from bertie.workflows.finetune.strategy import Course, Strategy
from bertie.workflows.finetune.tag_probing import TagProbing
from bertie.workflows.finetune.text_probing import TextProbing

_FEWEST_ROWS, _FEWEST_A_LABEL = 16, 2
_SPARE_ROWS = 1000  # with so many, the choice needs none of those that judge the winner


@dataclass(frozen=True)
class Choice:
    """The job that goes on, with what choosing it has found."""

    job: Job
    models: Sequence[Mapping[str, Any]] = ()  # each model's best layer, for the summary
    vectors: Mapping[int, Array] = field(default_factory=dict)  # of the rows that it has read


class _Tried(NamedTuple):
    """One course, judged on the sample."""

    job: Job
    course: Course
    vectors: Sequence[Array]
    held: HeldOut

    def lead_over(self, rival: "_Tried") -> float:
        """In standard errors of the loss, which unlike accuracy hides no class."""
        return difference(shares(rival.held.row_losses), shares(self.held.row_losses)).in_errors


def probing_for(job: Job) -> type[Probing]:
    return TextProbing if job.task.reads_whole_texts else TagProbing


def choose_base_model(jobs: Sequence[Job], strategy: Strategy) -> Choice:
    """Reads a sample once with each job's model. An earlier one wins unless beaten beyond noise."""
    favourite = jobs[0]
    if strategy.winner is not None:  # among models that the user names, its weights tell which
        began = favourite.run.resumed["model"]
        same = (job for job in jobs if len(jobs) > 1 and job.digest == began)
        return Choice(next(same, favourite).following(strategy))
    entered = [(job, [c for c in strategy.courses if c.model == job.name]) for job in jobs]
    deepest = replace(strategy, winner=entered[0][1][-1])
    # Listed starts that have no layers to try are only fallbacks for the favourite.
    are_named = len(jobs) > 1 and favourite.listed is None
    if not (are_named or any(job.layers_to_try for job in jobs)):
        return Choice(favourite.following(deepest))
    rows, is_optimistic = _sample(favourite, strategy.choosing_rows)
    if len(rows) < max(_FEWEST_ROWS, _FEWEST_A_LABEL * len(favourite.task.label_names)):
        few = "Too few labelled rows" if len(rows) else "No labelled rows"
        note(f"{few} to compare models on: going on with {favourite.folder.name}.")
        return Choice(favourite.following(deepest))

    best, models, every = None, [], []
    for job, courses in entered:
        if not (courses and is_here(job.listed, job.folder)):
            continue
        started, depths = time.perf_counter(), [course.layers or 0 for course in courses]
        judged = probing_for(job).judged_layers(job, rows, depths)
        layers = [
            _Tried(job, course, *found) for course, found in zip(courses, judged, strict=True)
        ]
        top = _best_layer(layers)
        models.append(_line(top, time.perf_counter() - started))
        every += [layer.held for layer in layers]
        # A large model is usually the better, and a rare class has too few rows to clear a margin.
        needs_no_margin = job.has_rare_class or (job.listed and job.listed.is_large)
        if best is None or top.lead_over(best) > (0 if needs_no_margin else NOISE):
            best = top
    assert best is not None
    said = f"Going on with {counted(best.course.layers or 0, 'layer')} of {best.job.folder.name}."
    if best.held.score < max(line["score"] for line in models):
        said += " On so few rows the loss tells more than the score, and it favours no other."
    note(said)
    if best.job is favourite and len(favourite.layers_to_try) == 1:  # it only held its place
        is_optimistic = False
    bias = optimism(best.held, every, best.job.options.seed) if is_optimistic else 0.0
    job = best.job.following(replace(strategy, winner=best.course, optimism=bias))
    return Choice(job, models, dict(zip(rows.tolist(), best.vectors, strict=True)))


def _sample(job: Job, most: int) -> tuple[Array, bool]:
    """The rows to choose on, without copies, and whether any of them also judges the winner."""
    has_spare_rows = len(job.folds) == 1 and len(job.folds[0].train) >= _SPARE_ROWS
    rows = job.folds[0].train if has_spare_rows else np.arange(len(job.labelled))
    copies = job.run.separation.copies(job.records(rows))
    rows = rows[np.sort(np.unique(copies, return_index=True)[1])]
    return job.sample(rows, most / max(len(rows), 1)), not has_spare_rows


def _best_layer(layers: Sequence[_Tried]) -> _Tried:
    """Wrong entities and rare rows are few, so with them the deepest has to be beaten clearly."""
    best, deepest = min(layers, key=lambda layer: layer.held.loss), layers[-1]
    is_noisy = best.job.has_rare_class or not best.job.task.reads_whole_texts
    return deepest if is_noisy and best.lead_over(deepest) <= NOISE else best


def _line(tried: _Tried, seconds: float) -> dict[str, Any]:
    name, depth, score = tried.job.folder.name, tried.course.layers, tried.held.score
    note(
        f"A probe on {name} does best on layer {depth}: {title(tried.job.task.metric)} {score:.3f}."
    )
    return {"model": name, "layers": depth, "score": score, "seconds": seconds}
