"""The verdict on a run. It says only what the rows show."""

from collections.abc import Mapping
from typing import Any

from bertie.errors import counted
from bertie.inference.scored import Scored
from bertie.tasks.classify import Classify
from bertie.tasks.scoring.wording import title
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.side_block import offer_in_words

_FEWEST_TO_JUDGE = 10


def verdict(scored: Scored, counting: Scored | None, summary: Mapping[str, Any], job: Job) -> str:
    """A few plain sentences on the test rows, or else on the held-out ones.

    `counting` has the answers of a word-counting model to the same rows.
    """
    is_tested = bool(summary.get("test", {}).get("examples"))
    if summary.get("zero_shot") and not (is_tested or "estimate" in summary):
        return (
            "No row has a label, so nothing says how good the model is. To find out, label a few "
            "dozen rows at random, and give them as --test. Rows that you label in the file itself "
            "teach the model too."
        )
    if not (is_tested or "estimate" in summary):
        return "No row was held out, so nothing says how good the model is. To know, add --test."
    # A label's only row is judged by a model that has never seen that label.
    has_lone_rows = len(job.folds) > 1 and len(job.training) < 2 * len(scored.task.label_names)
    if scored.independent_rows < _FEWEST_TO_JUDGE or (has_lone_rows and not is_tested):
        return "There are too few rows to say how good the model is. More of them would help most."
    sentences = [
        _rare_finds(scored, "test" if is_tested else "held-out"),
        _on_test(scored, summary["test"]) if is_tested else _on_new_rows(scored, summary),
        _without_names(summary),
        _against_counting(scored, counting),
        _without_features(summary),
        offer_in_words(summary) or _advice(scored, summary, job),
    ]
    return " ".join(filter(None, sentences))


def _rare_finds(scored: Scored, part: str) -> str:
    if not (isinstance(scored.task, Classify) and scored.task.rare_labels):
        return ""
    rare = scored.task.rare_labels[0]
    gold = [record.label == rare for record in scored.records]
    named = [
        is_rare for is_rare, p in zip(gold, scored.predictions, strict=True) if p["label"] == rare
    ]
    rows, right = counted(sum(gold), f"{part} row"), sum(named)
    if not any(gold):
        return f"No {part} row is {rare!r}, so nothing shows whether that rare label is found."
    if not right:
        return f"The model found none of the {rows} with the rare label {rare!r}."
    return (
        f"The model found {right:,} of the {rows} with the rare label {rare!r} "
        f"({right / sum(gold):.0%}), and {right:,} of its {counted(len(named), 'find')} "
        f"{'was' if right == 1 else 'were'} right ({right / len(named):.0%})."
    )


def _on_test(scored: Scored, test: Mapping[str, Any]) -> str:
    metric, rows = scored.task.metric, counted(len(scored.records), "test row")
    left_out = (
        f", leaving out {test['overlap']:,} that it has learnt" if test.get("overlap") else ""
    )
    quality = f"The model's {title(metric)} is {test[metric]:.2f} on the {rows}{left_out}."
    if test.get("optimistic"):
        return f"{quality} It also learnt from some of them, so expect less on new rows."
    low, high = test[f"{metric}_low"], test[f"{metric}_high"]
    return f"{quality} On more rows like them, expect {low:.2f} to {high:.2f}."


def _on_new_rows(scored: Scored, summary: Mapping[str, Any]) -> str:
    score, low, high = (summary[f"estimate{end}"] for end in ("", "_low", "_high"))
    rows = f"{len(scored.records):,} held-out rows"
    if scored.independent_rows < 0.9 * len(scored.records):
        rows += f", which are copies of {scored.independent_rows:,}"
    return (
        f"The model's {title(scored.task.metric)} will be about {score:.2f} on new rows like "
        f"yours. That rests on {rows}, so expect {low:.2f} to {high:.2f}."
    )


def _without_names(summary: Mapping[str, Any]) -> str:
    if (score := summary.get("score_without_names")) is None:
        return ""
    return f"That counts on your list: for names that are not in it, expect about {score:.2f}."


def _without_features(summary: Mapping[str, Any]) -> str:
    """Both scores are of the same rows, which the test score and the estimate are not."""
    if (without := summary.get("estimate_without_features")) is None:
        return ""
    with_them = summary["candidates"][0]["valid"][summary["metric"]]
    return (
        f"On held-out rows, a probe gives {with_them:.2f} with the side columns, and "
        f"{without:.2f} without."
    )


def _against_counting(scored: Scored, counting: Scored | None) -> str:
    if counting is None:
        return ""
    low, high = scored.ahead_of(counting).interval
    if high < 0:
        return f"That is clearly worse than counting words, which gives {counting.score:.2f}."
    if low <= 0:
        return (
            f"Counting words gives {counting.score:.2f}, and these rows cannot tell the two apart."
        )
    if scored.task.why_not_learnt(scored.metrics):  # and then beating it is no merit
        return f"Counting words gives {counting.score:.2f}."
    return f"That is clearly better than counting words, which gives {counting.score:.2f}."


def _advice(scored: Scored, summary: Mapping[str, Any], job: Job) -> str:
    """Only what is certain, or what the rows show beyond noise."""
    if "cut_short" in summary:
        return "More time would help most, since --max-minutes cut the run short."
    if not len(job.training):
        return "A few labelled rows for each label would help most."
    if reason := scored.task.why_not_learnt(scored.metrics):
        return f"It has not learnt the task: {reason}."
    if scored.score >= 1:
        return "It made no mistake, so only harder rows could show what it lacks."
    last = summary.get("learning_curve", [{}])[-1]
    if last.get("gain_low", 0) > 0:
        return (
            f"More labelled rows would help: the last doubling gave the probe {last['gain']:.2f}."
        )
    return ""
