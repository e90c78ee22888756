"""Training an embedding model, from pairs or plain texts to a sentence-transformers folder."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.copies import copy_groups, sketched
from bertie.datasets.documents import read_documents
from bertie.datasets.fingerprints import are_learnt, read_fingerprints
from bertie.datasets.pair_files import MOST_MADE_UP, is_beir, read_pairs
from bertie.datasets.pairs import Pairs, Retrieval, ScoredPairs
from bertie.datasets.passages import PassageLimit
from bertie.datasets.splitting import FEWEST_HELD_OUT, Separation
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
from bertie.settings import EmbedSettings, FinetuneSettings, ReadSettings
from bertie.tasks.embed import STATES, Embed
from bertie.tasks.scoring.tallies import difference, shares
from bertie.tasks.scoring.wording import title
from bertie.training.plan import Plan
from bertie.training.run import Run, digest, digest_of_tensors, digest_of_text
from bertie.workflows.describing import describe, start_of
from bertie.workflows.finetune.base_models import AUTO
from bertie.workflows.finetune.compatibility import method_asked
from bertie.workflows.finetune.pairs import quick_to_score, training_examples, with_mined_negatives
from bertie.workflows.finetune.preparing import Sources
from bertie.workflows.finetune.recipes import plan_of, size_ratio

DEFAULT_MODEL = "minilm"
_MOST_HELD_OUT = 500
_SCORINGS_TO_COME = 3  # the trained model's, and both models' row by row


def train_embedder(sources: Sources, options: FinetuneSettings, run: Run) -> dict[str, Any]:
    """Writes an embedding model to the run's folder, and returns the summary."""
    # Read, check and split.
    method_asked(Embed.name, options, sources._asdict())
    if options.long_text not in (None, "cut"):
        raise InputError("--long-text does not apply to embed. Leave it out.")
    if len(options.models) > 1:
        raise InputError("Embedding models are not compared. Give one --model.")
    name = next((name for name in options.models if name != AUTO), DEFAULT_MODEL)
    folder = ModelFolder(name, options.subfolder, options.revision).without_probe()
    task = _task(folder, options)
    data, held, tested = _read(sources, passage_limit(folder, options), options, run.separation)
    start = TrainedModel.of(folder, task, options, run.group)
    examples = training_examples(data, task, folder.tokenizer, options)
    plan = _plan(data, len(examples), folder, options, run)
    arrays = (x for e in examples for x in (e.targets[STATES], *(s.ids for s in e.sequences)))
    settings = ("keep_overlap", "hard_negatives", "matryoshka", "dropout")
    if ended := run.begin(
        plan,
        task=task.name,
        separation=run.separation.name,
        data=digest(arrays),
        judged=[digest_of_text([pairs.texts]) for pairs in (held, tested) if pairs],
        model=digest_of_tensors(start.tensors),
        **{name: getattr(options, name) for name in settings},
    ):
        return ended
    learnt, overlap = [*read_fingerprints(folder.path), sketched(data.rows)], 0
    if tested and not options.keep_overlap:
        is_learnt = are_learnt(tested.rows, learnt)
        tested, overlap = tested.take(np.flatnonzero(~is_learnt)), int(is_learnt.sum())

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
    if sources.test is not None:
        summary["test"] = summary.get("test", {"examples": 0}) | {"overlap": overlap}
    summary |= start_of(folder, summary) | {"warnings": warnings}
    for warning in warnings:
        warn(warning)
    describe(run, folder, summary, f"{len(examples):,} pairs", None)
    run.end(summary, () if options.keep_overlap or model is start else learnt)
    return summary


def _read(
    sources: Sources, limit: PassageLimit, options: FinetuneSettings, separation: Separation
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
        used = separation.apart(*(pairs.rows if pairs else [] for pairs in (data, held, tested)))
        data, held = data.take(used.train), held and held.take(used.held)
    if held is None:
        data, held = _with_held_out(data, options, separation)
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


def _with_held_out(
    data: Pairs, options: FinetuneSettings, separation: Separation
) -> tuple[Pairs, Pairs | None]:
    share = (
        min(0.1, _MOST_HELD_OUT / len(data)) if options.valid_share is None else options.valid_share
    )
    if options.valid_share is None:  # a small file gives up more, to be checked at all
        share = min(max(share, (FEWEST_HELD_OUT + 1) / len(data)), 0.25)
    rest, held = (
        data.take(rows) for rows in separation.hold_out(data.rows, data.strata, share, options.seed)
    )
    if len(held) < FEWEST_HELD_OUT:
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


def _is_kept(before: Embedder, after: Embedder, held: Pairs, widths: list[int]) -> bool:
    """Whether to keep the trained model. With shorter widths, the shortest count too.

    Training on real pairs nearly always helps, so it stands unless it is worse beyond noise. Pairs
    that were made from the texts often teach nothing, so there it has to be better beyond noise.
    """

    def tallies(embedder: Embedder) -> Array:
        short = [replace(embedder.task, dimensions=width) for width in sorted(widths)[:1]]
        tasks = (embedder.task, *short)
        return shares(np.mean([judged_pairs(replace(embedder, task=t), held)[1] for t in tasks], 0))

    low, high = difference(tallies(after), tallies(before), copy_groups(held.rows)).interval
    return low > 0 if held.is_made_up else high >= 0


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
