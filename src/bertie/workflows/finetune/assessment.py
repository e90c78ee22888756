"""Saying plainly whether a trained model is of use."""

from bertie.errors import listed
from bertie.notes import note, warn
from bertie.scoring.metrics import Metrics
from bertie.scoring.wording import title
from bertie.tasks.base import TrainableTask
from bertie.tasks.classify import Classify


def assess(task: TrainableTask, metrics: Metrics, valid: Metrics | None) -> list[str]:
    """Gives the warnings that the final scores call for, and returns them."""
    warnings = []
    if reason := task.why_not_learnt(metrics):
        warnings.append(
            f"The model has not learnt the task: {reason}. Try a lower --lr, more --epochs or "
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
    for warning in warnings:
        warn(warning)
    return warnings


def _classifier_warnings(task: Classify, metrics: Metrics) -> list[str]:
    warnings = []
    ours, rival = metrics[task.metric], metrics.get(f"tfidf_{task.metric}", 0)
    if ours < rival:
        close = task.metric == "accuracy" and rival <= metrics["accuracy_high"]
        caveat = ", though within noise" if close else ""
        warnings.append(
            f"The model's {title(task.metric)}, {ours:.3f}, is below the {rival:.3f} of a TF-IDF "
            f"baseline{caveat}. Try a larger --model, or more rows."
        )
    missed = [n for n in task.labels if metrics.get(f"support/{n}") and not metrics[f"recall/{n}"]]
    if missed:
        remedy = "Add rows" if task.class_weights else "Add rows, or try --class-weights"
        warnings.append(f"The model got no row of these classes right: {listed(missed)}. {remedy}.")
    return warnings
