"""Gathering what a finished run's report and model card say."""

import heapq
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.inference.predictor import Scored
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.settings import FinetuneSettings, PretrainSettings, TrainSettings
from bertie.tasks.base import TrainableTask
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


def describe_finetuning(
    run: Run,
    options: FinetuneSettings,
    folder: ModelFolder,
    task: TrainableTask,
    summary: Mapping[str, Any],
    part: str,
    scored: Scored,
    training_rows: int,
) -> None:
    """`part` says which rows were `scored`: test, valid or training."""
    pairs = list(zip(scored.records, scored.predictions, strict=True))
    mistakes = [(record.line, wrong) for record, p in pairs if (wrong := task.mistake(record, p))]
    own = {k: v for k, v in task.to_config()["bertie"].items() if isinstance(v, str | int | float)}
    facts = replace(
        _facts(run, options, folder, summary, {"recipe": options.recipe} | own),
        task=task.name,
        metric=task.metric,
        data=f"{training_rows:,} rows",
        part=part,
        metrics=scored.metrics,
        gold=[record.label for record in scored.records],
        predictions=scored.predictions,
        mistakes=heapq.nlargest(_MISTAKES_SHOWN, mistakes, lambda entry: entry[1].confidence),
    )
    _write(run, options, facts)


def describe_embedder(
    run: Run, options: TrainSettings, folder: ModelFolder, summary: Mapping[str, Any], data: str
) -> None:
    part = next((name for name in ("test", "valid") if name in summary), "")
    metrics = summary.get(part, {})
    facts = replace(
        _facts(run, options, folder, summary, {}),
        task="embed",
        metric=next(
            (name for name in ("ndcg@10", "spearman") if name in metrics), summary["metric"]
        ),
        data=data,
        part=part,
        metrics=metrics,
    )
    _write(run, options, facts)


def describe_pretraining(
    run: Run,
    options: PretrainSettings,
    folder: ModelFolder | None,
    shape: EncoderConfig,
    manifest: Mapping[str, Any],
    summary: Mapping[str, Any],
) -> None:
    own = {name: getattr(options, name) for name in ("recipe", *_PRETRAINING_SHOWN)}
    own = {name: value for name, value in own.items() if value is not None}
    own |= {"layers": shape.num_hidden_layers, "hidden_size": shape.hidden_size} | shape.variations
    facts = replace(
        _facts(run, options, folder, summary, own),
        metric=Objective(causal=shape.causal).metric,
        data=f"{manifest['documents']:,} documents of {manifest['tokens']:,} tokens",
        part="training" if summary["valid"]["optimistic"] else "held-out",
        metrics=summary["valid"],
    )
    _write(run, options, facts)


def _facts(
    run: Run,
    options: TrainSettings,
    folder: ModelFolder | None,
    summary: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> RunFacts:
    base, is_local = None, False
    if folder is not None:
        # A card is often published, so it names a local model without its path.
        is_local = Path(folder.name).expanduser().is_dir()
        base = folder.path.resolve().name if is_local else folder.name
    plan = {}
    if summary["steps"]:
        plan = {name: value for name, value in run.plan.items() if value is not None}
        # Each of these is given either by steps or as a share of the budget.
        del plan["warmup_share" if plan["warmup_steps"] else "warmup_steps"]
        del plan["validations" if plan["validate_every"] else "validate_every"]
    return RunFacts(
        name=run.out.resolve().name,
        base_model=base,
        base_is_on_hub=folder is not None and not is_local,
        summary=summary,
        settings={**settings, **plan},
        log=read_log(run.progress_folder) if summary["steps"] else [],
    )


def _write(run: Run, options: TrainSettings, facts: RunFacts) -> None:
    from bertie.workflows.reports.pages import card_name, write_card, write_mistakes, write_report

    if name := card_name(run.out):
        write_card(run.draft / name, facts)
    if options.report:
        write_report(run.draft, facts)
        write_mistakes(run.out, facts)
