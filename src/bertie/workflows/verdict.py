"""Saying plainly whether a trained model is of use."""

from collections.abc import Sequence
from typing import NamedTuple

from bertie.errors import listed
from bertie.formats.records import Record
from bertie.notes import note, warn
from bertie.tasks.base import Metrics, Prediction, TrainableTask
from bertie.tasks.classify import Classify


class Judged(NamedTuple):
    records: Sequence[Record]
    predictions: Sequence[Prediction]
    metrics: Metrics


def verdict(task: TrainableTask, metrics: Metrics, valid: Metrics | None) -> list[str]:
    """Gives the warnings that the final scores call for, and returns them."""
    warnings = []
    if doubt := task.doubt(metrics):
        warnings.append(
            f"The model has not learnt the task: {doubt}. Try a lower --lr, more --epochs or "
            "more rows."
        )
    elif isinstance(task, Classify):
        warnings += _classifier_warnings(task, metrics)
    if isinstance(task, Classify) and task.min_precision and valid:
        if valid["coverage"]:
            note(
                f"For a precision of {task.min_precision:g}, rows that score up to "
                f"{task.review_below:.3f} are flagged for review. The rest are "
                f"{valid['coverage']:.0%} of the validation rows."
            )
        else:
            warnings.append(
                f"No threshold gives a precision of {task.min_precision:g} on "
                f"{valid['examples']:,} validation rows, so every row will be flagged for review. "
                "Lower --min-precision, or add rows."
            )
    return _given(warnings)


def pretraining_verdict(before: Metrics, after: Metrics, metric: str) -> list[str]:
    if after[metric] >= before[metric]:
        rival = "it was before"
    elif "unigram_loss" in after and after.get("mask_loss", after[metric]) >= after["unigram_loss"]:
        rival = "word frequencies"
    else:
        return []
    return _given([f"The model is no better than {rival}. Try a larger budget or a lower --lr."])


def _classifier_warnings(task: Classify, metrics: Metrics) -> list[str]:
    warnings = []
    ours, rival = metrics[task.metric], metrics.get(f"tfidf_{task.metric}", 0)
    if ours < rival:
        close = task.metric == "accuracy" and rival <= metrics["accuracy_high"]
        warnings.append(
            f"The model's {task.metric}, {ours:.3f}, is below the {rival:.3f} of a TF-IDF "
            f"baseline{', though within noise' * close}. Try a larger --model, or more rows."
        )
    missed = [n for n in task.labels if metrics.get(f"support/{n}") and not metrics[f"recall/{n}"]]
    if missed:
        remedy = "Add rows" + ", or try --class-weights" * (not task.class_weights)
        warnings.append(f"The model got no row of these classes right: {listed(missed)}. {remedy}.")
    return warnings


def _given(warnings: list[str]) -> list[str]:
    for warning in warnings:
        warn(warning)
    return warnings
