"""A run's report and its model card."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from bertie.batch import Array
from bertie.errors import InputError
from bertie.files import whole_file
from bertie.model.saving import CARD_MARK, CARD_NAMES, REPORT_NAME, is_our_card
from bertie.notes import note
from bertie.progress import duration
from bertie.tasks.scoring.calibration import reliability
from bertie.tasks.scoring.entities import NO_ENTITY, entity_outcomes, types_by_place
from bertie.tasks.scoring.wording import (
    candidate_table,
    label_scores,
    start_table,
    student_table,
    title,
)
from bertie.version import __version__
from bertie.workflows.reports import tables
from bertie.workflows.reports.facts import RunFacts


def write_report(folder: Path, facts: RunFacts) -> None:
    from bertie.workflows.reports import plots

    metrics, figures = facts.metrics, {}
    if losses := [(line["step"], line["loss"]) for line in facts.log if "loss" in line]:
        figures["Training loss"] = plots.curve(losses, "loss")
    if checks := [line for line in facts.log if "valid" in line]:
        levels = {"word frequencies": metrics["unigram_loss"]} if "unigram_loss" in metrics else {}
        name = "mask_loss" if levels and "mask_loss" in metrics else facts.metric
        kept = facts.summary["kept_step"] if facts.settings.get("keep_best") else None
        points = [(line["step"], line["valid"][name]) for line in checks]
        figures["Validation"] = plots.curve(points, title(name), kept, levels)

    extras: dict[str, Any] = {"figures": figures}
    if students := facts.summary.get("students"):
        extras["students"] = student_table(facts.summary)
        extras["speeds"] = plots.score_against_speed(title(facts.summary["metric"]), students)
    elif len(facts.summary.get("candidates", ())) > 1:
        extras["candidates"] = candidate_table(facts.summary)
    if len(facts.summary.get("models", ())) > 1:
        extras["starts"] = start_table(facts.summary)
    if curve := facts.summary.get("learning_curve"):
        sizes = [(point["rows"], point["score"]) for point in curve]
        extras["learning_curve"] = plots.curve(sizes, title(facts.metric), along="labelled rows")
    if facts.task == "classify":
        guessed = [prediction["label"] for prediction in facts.predictions]
        claimed = np.array([prediction["score"] for prediction in facts.predictions])
        extras |= _of_scores(claimed, np.array(guessed) == facts.gold)
        extras["confusions"] = tables.confusions(facts.gold, guessed)
        extras["lookalikes"] = tables.lookalikes(facts.gold, guessed)
        if "average_precision" in metrics:
            rare = metrics["rare_label"]
            chances = [prediction["scores"][rare] for prediction in facts.predictions]
            chosen = metrics["recall"], metrics["precision"]
            extras["finds"] = plots.precision_recall(np.array(facts.gold) == rare, chances, chosen)
    elif facts.task == "tag":
        true, guessed = types_by_place(facts.gold, facts.predictions)
        extras |= _of_scores(*entity_outcomes(facts.gold, facts.predictions))
        extras["confusions"] = tables.confusions(true, guessed) if true else None
        pairs = tables.lookalikes(true, guessed)
        extras["lookalikes"] = [pair for pair in pairs if NO_ENTITY not in pair]
    elif facts.task == "regress":
        values = [prediction["value"] for prediction in facts.predictions]
        figures["Predictions against labels"] = plots.scatter(facts.gold, values)
    extras["mistakes"] = tables.mistakes_by_line(facts)
    _render("report.html", folder / REPORT_NAME, facts, **extras)


def _of_scores(claimed: Array, right: Array) -> dict[str, Any]:
    from bertie.workflows.reports import plots

    if not len(claimed):
        return {}
    return {
        "review": tables.review_choices(claimed, right),
        "calibration": plots.reliability(*reliability(claimed, right)),
    }


def write_mistakes(folder: Path, facts: RunFacts) -> None:
    """Quotes the worst mistakes in a page beside the model's folder, which is often shared."""
    path = folder.resolve().with_name(f"{folder.resolve().name}-mistakes.html")
    mistakes = [tables.mistake(line, wrong) for line, wrong in facts.mistakes]
    if path.exists() and not is_our_card(path):
        note(f"{path} is not ours to replace, so the mistakes are given only by line.")
    elif not mistakes:
        path.unlink(missing_ok=True)  # an earlier model's
    else:
        try:
            _render("mistakes.html", path, facts, mistakes=mistakes, mark=CARD_MARK)
        except InputError:
            note(f"{path} cannot be written, so the mistakes are given only by line.")
        else:
            note(f"The worst mistakes are quoted in {path.name}, beside the model's folder.")


def card_name(folder: Path) -> str | None:
    """The name for a model card that replaces nobody else's file, if there is one."""
    for name in CARD_NAMES:
        if not (folder / name).exists() or is_our_card(folder / name):
            return name
        note(f"{folder} has a {name} of its own, which the model card does not replace.")
    return None


def write_card(path: Path, facts: RunFacts) -> None:
    _render("card.md", path, facts, mark=CARD_MARK)


def _render(template: str, path: Path, facts: RunFacts, **values: Any) -> None:
    scores, classes = tables.scores(facts), label_scores(facts.metrics)
    values["settings"] = [[title(name), value] for name, value in facts.settings.items()]
    write_page(template, path, run=facts, scores=scores, classes=classes, **values)


def write_page(template: str, path: Path, **values: Any) -> None:
    text = _templates().get_template(template + ".j2").render(version=__version__, **values)
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="\n")


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bertie.workflows.reports"),
        autoescape=True,  # the card too, as Markdown passes HTML through
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "figure": _figure,
        "duration": duration,
        "worded": title,
        "as_text": _as_markdown_text,
    }
    return environment


def _figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else str(value)


def _as_markdown_text(value: Any) -> str:
    """A user's words with nothing in them that Markdown would turn into a link or a style."""
    text = " ".join(_figure(value).split())
    return re.sub(r"[\\`*\[\]|~$!@]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
