"""Gathering what a finished run's report and model card say."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.formats.tables.records import Record
from bertie.inference.scored import Scored
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.hub import PINNED
from bertie.settings import PretrainSettings
from bertie.tasks.objective import Objective
from bertie.training.log import read_log
from bertie.training.run import Run
from bertie.workflows.reports.facts import RunFacts

_MISTAKES_SHOWN = 25
_PRETRAINING_SHOWN = (
    "sentence_loss",
    "input_format",
    "mask_rate",
    "mask_mix",
    "whole_word_masking",
)


def describe(
    run: Run, start: ModelFolder, summary: Mapping[str, Any], data: str, scored: Scored | None
) -> None:
    """Writes the card and the report of a model that learnt from `data`.

    `scored` are the rows that a task with labels was judged on. An embedding model has none.
    """
    part = next((name for name in ("test", "valid") if summary.get(name, {}).get("examples")), "")
    if scored is None:
        metrics = summary.get(part, {})
        metric = next((n for n in ("ndcg@10", "spearman") if n in metrics), summary["metric"])
        facts = replace(_facts(run, start, summary, {}), task="embed", metric=metric)
    else:
        task, metrics, part = scored.task, summary.get(part) or scored.metrics, part or "training"
        rows = zip(scored.records, scored.predictions, strict=True)
        mistakes = [
            (_line_of(record), wrong) for record, p in rows if (wrong := task.mistake(record, p))
        ]
        stored = task.to_config()["bertie"]
        settings = {k: v for k, v in stored.items() if isinstance(v, str | int | float)}
        facts = replace(
            _facts(run, start, summary, {"recipe": run.recipe} | settings),
            task=task.name,
            metric=task.metric,
            rare_labels=stored.get("rare_labels", ()),
            gold=[record.label for record in scored.records],
            predictions=scored.predictions,
            mistakes=heapq.nlargest(_MISTAKES_SHOWN, mistakes, lambda entry: entry[1].confidence),
        )
    run.group.on_main(lambda: _write(run, replace(facts, data=data, part=part, metrics=metrics)))


def _line_of(record: Record) -> int | str:
    return f"{record.line} of {Path(record.file).name}" if record.file else record.line


def start_of(
    folder: ModelFolder, summary: Mapping[str, Any], compared: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """What a summary says of the start that was kept, and of any that it was `compared` with."""
    layers = folder.config.num_hidden_layers
    score = (summary.get("valid") or {}).get(summary["metric"])
    kept = {"model": public_name(folder), "layers": layers}
    alone = kept | {"score": score, "seconds": summary["seconds"]}
    models = [{**line, "model": _without_path(line["model"])} for line in compared]
    return (
        kept | {"models": models or [alone]} | ({"commit": folder.commit} if folder.commit else {})
    )


def public_name(folder: ModelFolder) -> str:
    """A model's name without its path, since a card or a report is often published."""
    return _without_path(folder.name)


def _without_path(name: str) -> str:
    path = Path(name).expanduser()
    return path.resolve().name if path.is_dir() else name


def describe_pretraining(
    run: Run,
    options: PretrainSettings,
    folder: ModelFolder | None,
    shape: EncoderConfig,
    manifest: Mapping[str, Any],
    summary: Mapping[str, Any],
) -> None:
    shown = {name: getattr(options, name) for name in ("recipe", *_PRETRAINING_SHOWN)}
    shown = {name: value for name, value in shown.items() if value is not None}
    shown |= {
        "layers": shape.num_hidden_layers,
        "hidden_size": shape.hidden_size,
    } | shape.variations
    facts = replace(
        _facts(run, folder, summary, shown),
        metric=Objective(causal=shape.causal).metric,
        data=f"{manifest['documents']:,} documents of {manifest['tokens']:,} tokens",
        part="training" if summary["valid"]["optimistic"] else "held-out",
        metrics=summary["valid"],
    )
    run.group.on_main(lambda: _write(run, facts))


def _facts(
    run: Run, start: ModelFolder | None, summary: Mapping[str, Any], settings: Mapping[str, Any]
) -> RunFacts:
    plan = {}
    if summary["steps"]:
        plan = {name: value for name, value in run.plan.items() if value is not None}
        # Each of these is given either by steps or as a share of the budget.
        del plan["warmup_share" if plan["warmup_steps"] else "warmup_steps"]
        del plan["validations" if plan["validate_every"] else "validate_every"]
    published = PINNED.get(start.name.partition("@")[0]) if start else None
    return RunFacts(
        name=run.out.resolve().name,
        base_model=None if start is None else public_name(start),
        base_is_on_hub=start is not None and not Path(start.name).expanduser().is_dir(),
        base_commit=start.commit if start else None,
        base_licence=published.licence if published else None,
        summary=summary,
        settings={**settings, **plan},
        log=read_log(run.progress_folder) if summary["steps"] else [],
    )


def _write(run: Run, facts: RunFacts) -> None:
    from bertie.workflows.reports.pages import card_name, write_card, write_mistakes, write_report

    if name := card_name(run.out):
        write_card(run.draft / name, facts)
    if run.options.report:
        write_report(run.draft, facts)
        write_mistakes(run.out, facts)
