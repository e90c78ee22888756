"""Saying plainly whether a trained model is of use."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bertie.errors import counted, listed
from bertie.notes import note, warn
from bertie.progress import duration
from bertie.tasks.base import TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.multitarget import Multitarget
from bertie.tasks.scoring.calibration import FEWEST_TO_CALIBRATE
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.tallies import interval, shares
from bertie.tasks.scoring.wording import title
from bertie.tasks.tag import Tag
from bertie.workflows.finetune.job import Candidate

_MOST_ALIKE = 5


def announcement(probe: Candidate, folder: Path, out: Path) -> str:
    """What to say of a probe as soon as it is saved to `folder`."""
    saved = f"Saved a probe to {folder} after {duration(probe.facts['seconds'])}"
    if probe.held is not None:
        saved += f": held-out {title(probe.held.task.metric)} {probe.held.score:.3f}"
    return f"{saved}." if folder == out else f"{saved}. {out} keeps its model until this run ends."


def assess(
    task: TrainableTask, metrics: Metrics, summary: Mapping[str, Any], has_names: bool = False
) -> list[str]:
    """Gives the warnings that the final scores call for, and returns them."""
    warnings, valid = [], summary.get("valid")
    classifier = task if isinstance(task, Classify) else None
    if summary.get("zero_shot"):
        warnings.append(
            "This is a zero-shot model: it has seen no labelled row, so its scores rank the "
            "classes, and are not probabilities."
        )
    elif reason := task.why_not_learnt(metrics):
        remedy = "a lower --lr, more --epochs"
        if summary["method"] == "probe":
            remedy = "another --model" if len(summary["candidates"]) > 1 else "--method=full"
        warnings.append(f"The model has not learnt the task: {reason}. Try {remedy} or more rows.")
    elif classifier:
        warnings += _classifier_warnings(classifier, metrics)
    for first, second in summary.get("alike_labels", ())[:_MOST_ALIKE]:
        warnings.append(
            f"The model can hardly tell {first!r} from {second!r}. Merge them, rename one, or say "
            "how they differ with --label-descriptions."
        )
    if (
        valid
        and valid["examples"] < FEWEST_TO_CALIBRATE
        and task.label_names
        and task.reads_whole_texts
    ):
        note(
            f"With only {counted(valid['examples'], 'validation row')}, the scores are not "
            f"calibrated, and any threshold is rough. That takes {FEWEST_TO_CALIBRATE} rows."
        )
    if has_names and summary["method"] != "probe":
        warnings.append(
            "The fine-tuned model was kept, and it does not use the known names. For the model "
            "that does, add --method=probe."
        )
    if getattr(task, "side", None):
        other = "" if "features" in summary else " For one that it loads, add --no-text-features."
        note(f"transformers refuses this model, since it has no place for its features.{other}")
    if "cut_short" in summary:
        warnings.append(f"--max-minutes left no time for {summary['cut_short']}. Raise it.")
    if summary.get("test", {}).get("optimistic"):
        warnings.append("Some test rows also served in training, so their score is optimistic.")
    if summary.get("test", {}).get("examples") == 0:
        warnings.append("The model has learnt every row of --test, so they say nothing of it.")
    if classifier and classifier.rare_threshold is not None:
        elsewhere = "" if classifier.side else " In transformers, apply that threshold yourself."
        note(
            f"{listed(classifier.rare_labels)} is rare, so it is the answer from a probability of "
            f"{classifier.rare_threshold:.4g}.{elsewhere}"
        )
    if classifier and valid:
        _describe_scope(classifier, valid)
        warnings += _precision_warnings(classifier, valid, valid["examples"], "row", "rows")
    elif isinstance(task, Multitarget) and valid:
        warnings += _precision_warnings(task, valid, valid["examples"], "row", "rows")
    elif isinstance(task, Tag) and valid:
        found = valid.get("entities_found", 0)
        warnings += _precision_warnings(task, valid, found, "entity", "entities")
        if task.is_probe and not task.calibration:
            note(
                f"The scores are not calibrated. That takes {FEWEST_TO_CALIBRATE} held-out "
                "entities."
            )
    for warning in warnings:
        warn(warning)
    return warnings


def _describe_scope(task: Classify, valid: Metrics) -> None:
    if task.out_of_scope_below is not None:
        kept = valid.get("in_scope_recall", task.in_scope_share)
        note(
            f"Texts with an in_scope under {task.out_of_scope_below:.3f} are flagged out of scope. "
            f"That keeps {kept:.0%} of the validation rows."
        )


def _precision_warnings(
    task: Classify | Multitarget | Tag, valid: Metrics, count: int, one: str, many: str
) -> list[str]:
    """`count` of what is flagged were validated: rows or entities."""
    if not task.min_precision:
        return []
    wanted, covered = (
        f"a precision of {task.min_precision:g}",
        round(valid.get("coverage", 0) * count),
    )
    needed = math.ceil(3 / (1 - task.min_precision))  # to rule out a lower one at 95% confidence
    if not covered:
        cause = f"Too few {many} to promise" if count < needed else "No threshold gives"
        return [
            f"{cause} {wanted} on {count:,} validation {many}, so every {one} will be flagged for "
            "review. Lower --min-precision, or add rows."
        ]
    low, _ = interval(shares(np.arange(covered) < round(valid["covered_precision"] * covered)))
    own = getattr(task, "review_labels_below", None)
    higher = f" So are some higher ones of {listed(own, 4)}, to hold for each label." if own else ""
    note(
        f"For {wanted}, {many} that score up to {task.review_below:.3f} are flagged for review."
        f"{higher} The rest are {valid['coverage']:.0%} of the validation {many}. On new rows "
        f"their precision could be as low as {low:.2f}."
    )
    if covered >= needed:
        return []
    return [f"Too few {many} to promise {wanted}: it rests on {covered:,}, and needs {needed:,}."]


def _classifier_warnings(task: Classify, metrics: Metrics) -> list[str]:
    warnings = []
    ours, rival = metrics[task.metric], metrics.get(f"tfidf_{task.metric}", 0)
    if rival > metrics.get(f"{task.metric}_high", 1):
        warnings.append(
            f"The model's {title(task.metric)}, {ours:.3f}, is below the {rival:.3f} of counting "
            "words. Try more rows, or another --model."
        )
    missed = [n for n in task.labels if metrics.get(f"support/{n}") and not metrics[f"recall/{n}"]]
    if missed:
        warnings.append(f"The model got no row of {listed(missed)} right. Add rows of them.")
    return warnings
