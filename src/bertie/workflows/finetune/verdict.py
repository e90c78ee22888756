"""The verdict on a run: how good its model is, against counting words, and what would help."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertie.inference.predictor import Scored
from bertie.tasks.scoring.wording import title
from bertie.tasks.tag import Tag
from bertie.training.estimate import (
    distinct_rows,
    gain_from_more_rows,
    interval,
    optimism,
    threshold_optimism,
)
from bertie.workflows.finetune.budget import is_worth_tuning
from bertie.workflows.finetune.job import Candidate, Job

_GAIN_WORTH_LABELLING = 0.01  # from the last doubling of the rows
_FEWEST_TO_JUDGE, _FEW_ROWS, _FEW_ROWS_WITHOUT_A_CURVE = 10, 100, 500


def estimate_of(
    kept: Candidate,
    candidates: Sequence[Candidate],
    of_the_start: float,
    curve: Sequence[Mapping[str, float]],
    seed: int,
) -> dict[str, float]:
    """The score to expect on new rows: the held-out one, allowing for how it was measured.

    Choices and thresholds flatter it. But the final model learns from more rows than a fold's did.
    """
    if kept.held is None:
        return {}
    judged = [candidate.held for candidate in candidates if candidate.held is not None]
    change = gain_from_more_rows(curve, len(kept.rows)) - of_the_start
    change -= threshold_optimism(kept.held)
    if len(judged) > 1:
        change -= optimism(kept.held, judged, seed)
    low, high = interval(kept.held.scored)
    scores = {"estimate": kept.held.score, "estimate_low": low, "estimate_high": high}
    floor = kept.held.scored.task.lowest_score
    return {name: min(max(score + change, floor), 1.0) for name, score in scores.items()}


def verdict(scored: Scored, summary: Mapping[str, Any], job: Job) -> str:
    """A few plain sentences, from the test rows if there are any."""
    name, rows = title(scored.task.metric), len(scored.records)
    if not ("test" in summary or "estimate" in summary):
        return "No row was held out, so nothing says how good the model is. To know, add --test."
    # A label's only row is judged by a model that has never seen that label.
    has_lone_rows = len(job.folds) > 1 and len(job.training) < 2 * len(scored.task.label_names)
    if distinct_rows(scored) < _FEWEST_TO_JUDGE or (has_lone_rows and "test" not in summary):
        return "There are too few rows to say how good the model is. More of them would help most."
    if "test" in summary:
        score, (low, high) = scored.metrics[scored.task.metric], interval(scored)
        quality = f"The model's {name} is {score:.2f} on the {rows:,} test rows."
        certainty = f"On more rows like them, expect {low:.2f} to {high:.2f}."
        if scored.metrics.get("optimistic"):
            certainty = "It also learnt from some of them, so expect less on new rows."
    else:
        score, low, high = (summary[f"estimate{end}"] for end in ("", "_low", "_high"))
        quality = f"The model's {name} will be about {score:.2f} on new rows like yours."
        certainty = f"That rests on {rows:,} held-out rows, so expect {low:.2f} to {high:.2f}."
    comparison = _against_counting(scored, low, high)
    return " ".join([quality, certainty, *comparison, _advice(scored, summary, job)])


def _against_counting(scored: Scored, low: float, high: float) -> list[str]:
    if (rival := scored.metrics.get(f"tfidf_{scored.task.metric}")) is None:
        return []
    if rival < low:
        return [f"That is clearly better than counting words, which gives {rival:.2f}."]
    if rival > high:
        return [f"That is clearly worse than counting words, which gives {rival:.2f}."]
    return [f"Counting words gives {rival:.2f}, and these rows cannot tell the two apart."]


def _advice(scored: Scored, summary: Mapping[str, Any], job: Job) -> str:
    task, curve = scored.task, summary.get("learning_curve")
    if "cut_short" in summary:
        return "More time would help most, since --max-minutes cut the run short."
    if not len(job.training):
        return "A few labelled rows for each label would help most."
    if task.why_not_learnt(scored.metrics):
        return "It has not learnt the task, so first see with `bertie check` how the file is read."
    if scored.metrics[task.metric] >= 1:
        return "It made no mistake, so only harder rows could show what it lacks."
    if curve and (gain := curve[-1]["score"] - curve[-2]["score"]) >= _GAIN_WORTH_LABELLING:
        return f"More labelled rows would help most: the last doubling gave the probe {gain:.2f}."
    if len(job.training) < (_FEW_ROWS if curve else _FEW_ROWS_WITHOUT_A_CURVE):
        return "With so few labelled rows, more of them are likely to help most."
    if job.method != "full" and not (task.reads_whole_texts or is_worth_tuning(job)):
        return "More labelled rows are likely to help most, and `bertie review` picks them."
    if job.options.method == "probe":
        return "Fine-tuning is likely to help most, so try leaving out --method probe."
    if job.method == "auto" and job.run.clock.is_limited and len(summary["candidates"]) == 1:
        return "More time is likely to help most, since there was none to try fine-tuning."
    if task.reads_whole_texts or isinstance(task, Tag):
        return "Correcting labels is likely to help most, and `bertie review` lists the doubtful."
    return "More labelled rows, or a larger --model, are likely to help most."
