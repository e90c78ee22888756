"""Training an embedding model, from pairs or plain texts to a sentence-transformers folder."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.datasets.checks import report_overlap
from bertie.datasets.documents import read_documents
from bertie.datasets.pair_files import MOST_MADE_UP, is_beir, read_pairs
from bertie.datasets.pairs import Pairs, Retrieval, ScoredPairs
from bertie.datasets.passages import PassageLimit
from bertie.errors import InputError
from bertie.inference.model_tasks import embedding_task
from bertie.inference.retrieval import (
    Embedder,
    bm25_scores,
    judged_pairs,
    metric_of,
    passage_limit,
    score_pairs,
)
from bertie.inference.trained import TrainedModel
from bertie.model.folder import ModelFolder
from bertie.notes import note, warn
from bertie.outputs import Loss
from bertie.settings import DecodingSettings, EmbedSettings, FinetuneSettings, ReadSettings, flag
from bertie.tasks.classify import Classify
from bertie.tasks.embed import STATES, Embed
from bertie.tasks.scoring.wording import title
from bertie.tasks.tag import Tag
from bertie.training.choice import Margin, Standing, choose
from bertie.training.plan import Plan
from bertie.training.run import Run, digest, digest_of_tensors, digest_of_text
from bertie.workflows.describing import describe, start_of
from bertie.workflows.finetune.pairs import quick_to_score, training_examples, with_mined_negatives
from bertie.workflows.finetune.preparing import Sources
from bertie.workflows.finetune.recipes import plan_of, size_ratio
from bertie.workflows.finetune.starts import AUTO

DEFAULT_MODEL = "minilm"
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 5, 500
_SCORINGS_TO_COME = 3  # the trained model's, and both models' row by row
# Of the settings that fine-tuning adds to those of any training.
_APPLYING = ("model", "valid_share", "baseline", "keep_overlap", "max_minutes")


def train_embedder(sources: Sources, options: FinetuneSettings, run: Run) -> dict[str, Any]:
    """Writes an embedding model to the run's folder, and returns the summary."""
    # Read, check and split.
    _refuse_what_does_not_apply(sources, options)
    name = next((name for name in options.models if name != AUTO), DEFAULT_MODEL)
    folder = ModelFolder(name, options.subfolder, options.revision).without_mean_layer()
    task = _task(folder, options)
    data, held, tested = _read(sources, passage_limit(folder, options), options)
    start = TrainedModel.of(folder, task, options, run.group)
    examples = training_examples(data, task, folder.tokenizer, options)
    plan = _plan(data, len(examples), folder, options, run)
    arrays = (x for e in examples for x in (e.targets[STATES], *(s.ids for s in e.sequences)))
    settings = ("keep_overlap", "hard_negatives", "matryoshka", "dropout")
    if ended := run.begin(
        plan,
        task=task.name,
        data=digest(arrays),
        judged=[digest_of_text([pairs.texts]) for pairs in (held, tested) if pairs],
        model=digest_of_tensors(start.tensors),
        **{name: getattr(options, name) for name in settings},
    ):
        return ended

    # Train.
    from bertie.training.fit import fit_examples  # late, so that faulty input is refused at once

    before = _searcher(start, options)
    if options.hard_negatives and isinstance(data, Retrieval):
        data = with_mined_negatives(data, before, options.hard_negatives)
        examples = training_examples(data, task, folder.tokenizer, options)
    widths = [width for width in options.matryoshka or () if width < task.width(folder.config)]
    loss: Loss = "cosent" if isinstance(data, ScoredPairs) else "contrastive"
    outputs = [task.training_output(loss, widths)]
    started = time.perf_counter()
    scores_before = {
        f"{part}_before": score_pairs(before, pairs)
        for part, pairs in (("valid", held), ("test", tested))
        if pairs
    }
    scoring = run.group.on_main(lambda: time.perf_counter() - started)
    plan = plan.within(run.clock.left() - _SCORINGS_TO_COME * scoring)
    model, facts = fit_examples(start, outputs, examples, plan, run, options.dropout)
    model = replace(model, task=replace(model.task, normalize=True, similarity="cosine"))
    after = _searcher(model, options)
    summary = {"method": "full", "metric": metric_of(held or tested or data), **facts}
    summary |= scores_before

    # Choose between the trained model and the starting one.
    warnings = []
    if held:
        summary["valid"] = score_pairs(after, held)
        is_kept = _is_kept(before, after, held, widths)
        warnings = _verdict(summary, held, is_kept)
        if not is_kept:
            summary |= {"method": "none", "valid_trained": summary["valid"], "kept_step": 0}
            summary["valid"], model = dict(summary["valid_before"]), start
        summary["valid"]["optimistic"] = True
    model.save(run.draft)

    # Score, and report.
    if tested:
        scores = summary["test_before"]
        summary["test"] = dict(scores) if model is start else score_pairs(after, tested)
    for part, pairs in (("valid", held), ("test", tested)):
        if pairs and options.baseline:
            summary[part] |= bm25_scores(pairs)
    summary |= start_of(folder, summary) | {"warnings": warnings}
    for warning in warnings:
        warn(warning)
    describe(run, folder, summary, f"{len(examples):,} pairs", None)
    run.end(summary)
    return summary


def _read(
    sources: Sources, limit: PassageLimit, options: FinetuneSettings
) -> tuple[Pairs, Pairs | None, Pairs | None]:
    """The pairs to learn from, to validate on and to test on."""
    plain = ReadSettings(encoding=options.encoding, skip_bad_rows=options.skip_bad_rows)
    documents = [] if sources.corpus is None else list(read_documents(sources.corpus, plain, limit))
    split, most = options.split or "train", options.most_pairs or MOST_MADE_UP
    data = read_pairs(sources.data, options, split, most, options.seed, documents, limit)
    reading = plain if is_beir(sources.data) else replace(options, split=None)
    held, tested = (
        None if source is None else read_pairs(source, reading, split, corpus=documents)
        for source, split in ((sources.valid, "dev"), (sources.test, "test"))
    )
    if not options.keep_overlap:
        data = _apart_from(_apart_from(data, tested, "--test"), held, "--valid")
    if held is None:
        data, held = _with_held_out(data, options)
    if options.hard_negatives and isinstance(data, ScoredPairs):
        raise InputError("Scored pairs have no negatives to mine. Leave out --hard-negatives.")
    return data, held and quick_to_score(held, options.seed), tested


def _searcher(model: TrainedModel[Embed], options: FinetuneSettings) -> Embedder:
    """The model as a search runs it, although training sees only the start of a long text."""
    task = replace(model.task, long_text=options.long_text or "windows")
    return Embedder(task, model.tokenizer, model.runner(), model.group)


def _verdict(summary: Mapping[str, Any], held: Pairs, is_kept: bool) -> list[str]:
    """The warnings that the held-out scores call for."""
    before, after = (summary[part][metric_of(held)] for part in ("valid_before", "valid"))
    change = f"Training took {title(metric_of(held))} from {before:.3f} to {after:.3f}"
    warnings = []
    if not is_kept:
        reason = "no gain beyond noise" if held.is_made_up else "a loss beyond noise"
        warnings.append(
            f"{change}, which is {reason}, so the starting model is kept. More pairs, or a "
            "lower --lr, may help."
        )
    elif after <= before:
        note(f"{change}. These rows show no real loss, so the trained model is kept.")
    if held.is_made_up:
        warnings.append(
            "The score is on pairs that were made from the texts, and may rise even where real "
            "queries gain nothing. To be sure, give real queries with --valid."
        )
    return warnings


def _refuse_what_does_not_apply(sources: Sources, options: FinetuneSettings) -> None:
    names = [*FinetuneSettings.__annotations__, *DecodingSettings.__annotations__]
    given = [n for n in names if getattr(options, n) != getattr(FinetuneSettings, n)]
    given = [name for name in given if name not in _APPLYING]
    extras = (*Classify.extra_sources, *Tag.extra_sources)
    given += [name for name in extras if getattr(sources, name) is not None]
    if options.long_text not in (None, "cut"):
        given.append("long_text")
    if given := [name for name in given if (name, options.method) != ("method", "full")]:
        raise InputError(f"{flag(given[0])} does not apply to embed. Leave it out.")
    if len(options.models) > 1:
        raise InputError("Embedding models are not compared. Give one --model.")


def _with_held_out(data: Pairs, options: FinetuneSettings) -> tuple[Pairs, Pairs | None]:
    share = (
        min(0.1, _MOST_HELD_OUT / len(data)) if options.valid_share is None else options.valid_share
    )
    if options.valid_share is None:  # a small file gives up more, to be checked at all
        share = min(max(share, (_FEWEST_HELD_OUT + 1) / len(data)), 0.25)
    rest, held = data.split(share, options.seed)
    if len(held) < _FEWEST_HELD_OUT:
        note(
            "Training on all of the pairs, so nothing checks that it helps. For that, add --valid."
        )
        return data, None
    note(f"Holding out {len(held):,} of {len(data):,} for validation.")
    return rest, held


def _task(folder: ModelFolder, options: FinetuneSettings) -> Embed:
    task = embedding_task(folder, EmbedSettings.shared_with(options))
    width = task.width(folder.config)
    if any(not 0 < short <= width for short in options.matryoshka or ()):
        raise InputError(f"--matryoshka takes widths from 1 to the model's {width}.")
    return task


def _apart_from(data: Pairs, scored: Pairs | None, flag: str) -> Pairs:
    """The training queries or pairs, without those that are scored."""
    if scored is None:
        return data
    known = set(scored.keys)
    rest = data.take(np.flatnonzero([key not in known for key in data.keys]))
    report_overlap(len(data) - len(rest), len(data), flag)
    return rest


def _is_kept(before: Embedder, after: Embedder, held: Pairs, widths: list[int]) -> bool:
    """Whether to keep the trained model. With shorter widths, the shortest count too.

    Training on real pairs nearly always helps, so it stands unless it is worse beyond noise. Pairs
    that were made from the texts often teach nothing, so there it has to be better beyond noise.
    """
    from scipy import stats

    def standing(embedder: Embedder) -> Standing:
        short = [replace(embedder.task, dimensions=width) for width in sorted(widths)[:1]]
        each = [
            judged_pairs(replace(embedder, task=task), held)[1] for task in (embedder.task, *short)
        ]
        return Standing(score=float(np.mean(each)), row_scores=np.sum(each, 0))

    trained, start = standing(after), standing(before)
    noise = Margin(stats.t.ppf(0.975, max(len(held) - 1, 1)))
    favourite, challenger = (start, trained) if held.is_made_up else (trained, start)
    return choose(favourite, challenger, noise) is trained


def _plan(
    data: Pairs, examples: int, folder: ModelFolder, options: FinetuneSettings, run: Run
) -> Plan:
    if examples < 2:
        raise InputError(f"{data.source} has too few pairs to learn from. Add rows.")
    batch_size = min(options.batch_size or 32, examples)
    epochs = options.epochs or (1 if data.is_made_up else min(max(20_000 / examples, 1), 3))
    steps = max(math.ceil(epochs * examples / batch_size), 1 if options.epochs else 20)
    budget = run.token_budget(folder.config, splits_cost=True)
    return plan_of(run, steps, batch_size, 3e-5 * size_ratio(folder.config) ** 0.45, budget)
