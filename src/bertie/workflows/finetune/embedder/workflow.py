"""Training an embedding model, from pairs or plain texts to a sentence-transformers folder."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.checks import report_overlap
from bertie.datasets.documents import read_documents
from bertie.datasets.pair_files import MOST_MADE_UP, is_beir, read_pairs
from bertie.datasets.pairs import Pairs, Retrieval, ScoredPairs
from bertie.errors import InputError
from bertie.formats.sources import Source
from bertie.inference.model_tasks import embedding_task
from bertie.inference.retrieval import (
    Embedder,
    bm25_scores,
    metric_of,
    passage_limit,
    row_scores,
    score_pairs,
)
from bertie.model.folder import ModelFolder
from bertie.notes import note, warn
from bertie.outputs import Loss
from bertie.settings import DecodingSettings, EmbedSettings, FinetuneSettings, ReadSettings, flag
from bertie.tasks.embed import STATES, Embed
from bertie.tasks.scoring.metrics import standard_errors
from bertie.tasks.scoring.wording import title
from bertie.training.plan import Plan
from bertie.training.run import Run, digest
from bertie.workflows.describing import describe_embedder
from bertie.workflows.finetune.embedder.examples import (
    quick_to_score,
    training_examples,
    with_mined_negatives,
)
from bertie.workflows.finetune.job import Sources, keeps_overlap
from bertie.workflows.finetune.recipes import plan_of, size_ratio

DEFAULT_MODEL = "minilm"
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 5, 500
_APPLYING = (
    "model",
    "valid_share",
    "baseline",
    "keep_overlap",
)  # of the settings that fine-tuning adds


def train_embedder(
    sources: Sources, corpus: Source, options: FinetuneSettings, run: Run
) -> dict[str, Any]:
    """Writes the model to the run's folder, and returns the summary."""
    # Read, check and split.
    _refuse_what_does_not_apply(sources, options)
    plain = ReadSettings(encoding=options.encoding, skip_bad_rows=options.skip_bad_rows)
    folder = ModelFolder(
        next(iter(options.models), DEFAULT_MODEL), options.subfolder, options.revision
    )
    folder = folder.without_mean_layer()
    task, limit = _task(folder, options), passage_limit(folder, options)
    documents = [] if corpus is None else list(read_documents(corpus, plain, limit))
    most = options.most_pairs or MOST_MADE_UP
    data = read_pairs(
        sources.data, options, options.split or "train", most, options.seed, documents, limit
    )
    held, tested = (
        None
        if source is None
        else read_pairs(
            source,
            plain if is_beir(sources.data) else replace(options, split=None),
            split,
            corpus=documents,
        )
        for source, split in ((sources.valid, "dev"), (sources.test, "test"))
    )
    if not (keeping := keeps_overlap(options, run.earlier_identity())):
        data = _apart_from(_apart_from(data, tested, "--test"), held, "--valid")
    if held is None:
        data, held = _with_held_out(data, options)
    held = held and quick_to_score(held, options.seed)
    if options.hard_negatives and isinstance(data, ScoredPairs):
        raise InputError("Scored pairs have no negatives to mine. Leave out --hard-negatives.")

    from bertie.workflows.finetune.embedder import fitting

    tensors = {n: x for n, x in folder.tensors().items() if not n.startswith("heads.")}
    before = fitting.embedder_of(folder, task, tensors, options, run.group)
    examples = training_examples(data, task, folder.tokenizer, options)
    plan = _plan(data, len(examples), folder, options, run)
    if ended := run.begin(
        plan,
        task=task.name,
        keep_overlap=keeping,
        data=digest(
            x for e in examples for x in (e.targets[STATES], *(s.ids for s in e.sequences))
        ),
        judged=[
            digest(np.frombuffer(ascii(own.texts).encode(), np.uint8)[None])
            for own in (held, tested)
            if own
        ],
        model=digest(tensors[name] for name in sorted(tensors)),
        **{name: getattr(options, name) for name in ("hard_negatives", "matryoshka", "dropout")},
    ):
        return ended

    # Train.
    if options.hard_negatives and isinstance(data, Retrieval):
        data = with_mined_negatives(data, before, options.hard_negatives)
        examples = training_examples(data, task, folder.tokenizer, options)
    loss: Loss = "cosent" if isinstance(data, ScoredPairs) else "contrastive"
    widths = [width for width in options.matryoshka or () if width < task.width(folder.config)]
    network = fitting.EmbeddingNetwork(
        folder, task, fitting.vector_output(task, loss, widths), options, run.group
    )
    summary: dict[str, Any] = {"method": "full", "metric": metric_of(held or tested or data)}
    summary |= fitting.fit(network.network, examples, plan, folder.name, options, run)
    trained_task, trained = network.weights()
    trained_task = replace(trained_task, normalize=True, similarity="cosine")
    after = fitting.embedder_of(folder, trained_task, trained, options, run.group)

    # Choose between the trained model and the starting one.
    warnings = []
    if held:
        summary |= {"valid_before": score_pairs(before, held), "valid": score_pairs(after, held)}
        scores = [summary[key][metric_of(held)] for key in ("valid_before", "valid")]
        change = f"Training took {title(metric_of(held))} from {scores[0]:.3f} to {scores[1]:.3f}"
        if _is_kept(before, after, held, widths):
            if scores[1] <= scores[0]:
                note(f"{change}. These rows show no real loss, so the trained model is kept.")
        else:
            reason = "no gain beyond noise" if held.is_made_up else "a loss beyond noise"
            warnings.append(
                f"{change}, which is {reason}, so the starting model is kept. More pairs, or a "
                "lower --lr, may help."
            )
            summary |= {"method": "none", "valid_trained": summary["valid"], "kept_step": 0}
            summary["valid"], after, trained = dict(summary["valid_before"]), before, tensors
        summary["valid"]["optimistic"] = True
    if held and held.is_made_up:
        warnings.append(
            "The score is on pairs that were made from the texts, and may rise even where real "
            "queries gain nothing. To be sure, give real queries with --valid."
        )
    fitting.save_embedder(folder, after.task, trained, run)

    # Score, and report.
    if tested:
        summary["test_before"] = score_pairs(before, tested)
        summary["test"] = (
            dict(summary["test_before"]) if after is before else score_pairs(after, tested)
        )
    for part, own in (("valid", held), ("test", tested)):
        if own and options.baseline:
            summary[part] |= bm25_scores(own)
    summary["warnings"] = warnings
    for warning in warnings:
        warn(warning)
    run.group.on_main(
        lambda: describe_embedder(run, options, folder, summary, f"{len(examples):,} pairs")
    )
    run.end(options.recipe, summary)
    return summary


def _refuse_what_does_not_apply(sources: Sources, options: FinetuneSettings) -> None:
    own = [*FinetuneSettings.__annotations__, *DecodingSettings.__annotations__]
    given = [
        n for n in own if n not in _APPLYING and getattr(options, n) != getattr(FinetuneSettings, n)
    ]
    given += [name for name in sources._fields[3:] if getattr(sources, name) is not None]
    if options.long_text not in (None, "cut"):
        given.append("long_text")
    if given := [name for name in given if (name, options.method) != ("method", "full")]:
        raise InputError(f"{flag(given[0])} does not apply to embed. Leave it out.")
    if len(options.models) > 1:
        raise InputError("Only classifiers and regression compare models. Give one --model.")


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
    if any(not 0 < own <= width for own in options.matryoshka or ()):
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

    def scores(embedder: Embedder) -> Array:
        short = [replace(embedder.task, dimensions=width) for width in sorted(widths)[:1]]
        return np.sum(
            [row_scores(replace(embedder, task=t), held) for t in (embedder.task, *short)], 0
        )

    gains = scores(after) - scores(before)
    lead, noise = standard_errors(gains), stats.t.ppf(0.975, max(len(gains) - 1, 1))
    return bool(lead > noise if held.is_made_up else lead >= -noise)


def _plan(
    data: Pairs, examples: int, folder: ModelFolder, options: FinetuneSettings, run: Run
) -> Plan:
    from bertie.nn.device import pick_device, token_budget

    if examples < 2:
        raise InputError(f"{data.source} has too few pairs to learn from. Add rows.")
    config, device = folder.config, pick_device(run.group.device_name(options.device))
    batch_size = min(options.batch_size or 32, examples)
    epochs = options.epochs or (1 if data.is_made_up else min(max(20_000 / examples, 1), 3))
    steps = max(math.ceil(epochs * examples / batch_size), 1 if options.epochs else 20)
    budget = token_budget(config, device, options.checkpoint_activations, splits_cost=True)
    return plan_of(options, device, steps, batch_size, 3e-5 * size_ratio(config) ** 0.45, budget)
