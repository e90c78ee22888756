"""Judging the model that a run keeps: its estimate, its test score and the baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertie.batch import spread
from bertie.datasets.baselines import counted_answers
from bertie.datasets.copies import sketched
from bertie.datasets.fingerprints import Fingerprints, are_learnt
from bertie.formats.tables.records import Record
from bertie.inference.predictor import decode_all, encode_all
from bertie.inference.scored import Scored
from bertie.tasks.classify import Classify
from bertie.training.calibration import Supervised
from bertie.training.estimate import estimate, gain_from_more_rows, optimism, with_fair_thresholds
from bertie.workflows.finetune.assessment import assess
from bertie.workflows.finetune.job import Candidate, Job
from bertie.workflows.finetune.probing import Probing
from bertie.workflows.finetune.verdict import verdict

_SELF_CHECK_ROWS = 1000
_OF_A_RARE_LABEL = ("rare_label", "average_precision", "precision", "recall", "f1")


def judged(
    job: Job,
    model: Supervised,
    candidates: Sequence[Candidate],
    probing: Probing | None,
    learnt: Fingerprints,
    summary: dict[str, Any],
) -> tuple[Scored, dict[str, Any]]:
    """The rows that the report is about, and the summary with all that they show."""
    kept = [candidate for candidate in candidates if candidate.model][-1]
    rows, splits, metrics = job.records(kept.rows), [], {}
    if kept.held is not None:
        shown: Scored = Scored(model.task, kept.held.records, kept.held.predictions)
        scored, metrics = with_fair_thresholds(kept.held), summary["valid"]
        summary |= _estimated(job, scored, kept, candidates, probing)
        folds = job.folds_of(len(scored.records))
        splits = [(job.records(train), job.records(held)) for train, held in folds]
    if job.tested:
        tested, summary["test"] = _tested(job, model, kept, learnt)
    if job.tested and tested.records:
        shown = scored = tested
        metrics, splits = summary["test"], [(rows, list(tested.records))]
    elif kept.held is None:
        shown = scored = _answered(model, spread(rows or job.descriptions, _SELF_CHECK_ROWS))
        metrics = scored.metrics

    counting = None
    if job.options.baseline and splits and job.run.clock.left():
        answers = job.run.group.on_main(lambda: counted_answers(model.task, splits))
        counting = Scored(model.task, scored.records, answers) if answers else None
    if counting is not None:
        names = {model.task.metric, *(("accuracy", "macro_f1") * isinstance(model.task, Classify))}
        metrics |= {f"tfidf_{name}": counting.metrics[name] for name in sorted(names)}
    if isinstance(model.task, Classify) and model.task.rare_labels and splits:
        summary |= {name: metrics[name] for name in _OF_A_RARE_LABEL if name in metrics}
        summary["rare_threshold"] = model.task.rare_threshold
    summary["warnings"] = assess(model.task, metrics, summary, bool(job.names))
    return shown, {"verdict": verdict(scored, counting, summary, job)} | summary


def _estimated(
    job: Job,
    held: Scored,
    kept: Candidate,
    candidates: Sequence[Candidate],
    probing: Probing | None,
) -> dict[str, Any]:
    """The score to expect on new rows: the held-out one, allowing for how it was measured.

    Choosing makes it optimistic. But the final model learns from more rows than a fold's did.
    """
    assert job.strategy is not None
    assert kept.held is not None
    curve = []
    if probing and len(kept.rows) and (probed := probing.candidate.held):
        seconds = job.run.group.on_main(lambda: probing.candidate.facts["seconds"])
        if job.run.clock.left() > seconds / 2:
            curve = job.run.group.on_main(lambda: probing.learning_curve(probed))
    change = gain_from_more_rows(curve, len(kept.rows)) - job.strategy.optimism
    if len(judged := [c.held for c in candidates if c.held is not None]) > 1:
        change -= optimism(kept.held, judged, job.options.seed)
    return ({"learning_curve": curve} if curve else {}) | estimate(held, change)


def _tested(
    job: Job, model: Supervised, kept: Candidate, learnt: Fingerprints
) -> tuple[Scored, dict[str, Any]]:
    """The test rows that the model has not learnt, and their metrics."""
    scored, is_learnt = _answered(model, job.tested), are_learnt(job.tested, learnt)
    others = job.records(np.setdiff1d(np.arange(len(job.labelled)), kept.rows))
    is_seen = is_learnt | are_learnt(job.tested, [sketched(others)])  # as they steered training
    if job.options.keeps_splits:
        is_learnt = np.zeros_like(is_learnt)
    scored = scored.take(np.flatnonzero(~is_learnt))
    metrics = scored.with_intervals() if scored.records else {"examples": 0}
    is_optimistic = np.sum(is_seen & ~is_learnt) > len(scored.records) / 100
    metrics |= {"overlap": int(is_learnt.sum())} | ({"optimistic": True} if is_optimistic else {})
    return scored, metrics


def _answered(model: Supervised, records: Sequence[Record]) -> Scored:
    items = encode_all(model.task, records, model.tokenizer)
    return Scored(model.task, records, decode_all(model.task, items, model.run(items)))
