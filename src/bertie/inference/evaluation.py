"""Scoring one model, or two on the same rows, without those that either has learnt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.datasets.copies import copy_groups
from bertie.datasets.documents import read_documents
from bertie.datasets.fingerprints import are_learnt, read_fingerprints
from bertie.datasets.pair_files import read_pairs
from bertie.datasets.pairs import Pairs, ScoredPairs
from bertie.datasets.reading import accept, read, read_texts
from bertie.errors import InputError, counted
from bertie.formats.sources import Source
from bertie.formats.tables.records import Dataset, Reading, Record
from bertie.inference.model_tasks import apply_settings, no_head, remembered_reading, trained_task
from bertie.inference.retrieval import (
    Embedder,
    Reranker,
    bm25_scores,
    judged_pairs,
    metric_of,
    passage_limit,
)
from bertie.inference.runners import Runners
from bertie.inference.scored import Scored, for_scoring
from bertie.model.folder import ModelFolder, read_run
from bertie.notes import note, warn
from bertie.settings import (
    CorpusEvaluateSettings,
    EmbeddingEvaluateSettings,
    EvaluateSettings,
    ReadSettings,
)
from bertie.tasks.base import TrainableTask
from bertie.tasks.columns import Answers
from bertie.tasks.objective import IS_NEXT, WORDS
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.scope import scope_scores
from bertie.tasks.scoring.tallies import shares


class Opened(NamedTuple):
    folder: ModelFolder
    runners: Runners


@dataclass(frozen=True)
class Judged:
    """One model on the rows, whatever its kind."""

    name: str
    metric: str
    metrics: Metrics
    tallies: Array
    groups: Array  # of near copies
    # Each row's line, texts and label, with the answer. They are worked out only to be written.
    rows: Callable[[], list[tuple[dict[str, Any], Any]]]


def judged_on_task(
    models: Sequence[Opened],
    trained: TrainableTask,
    data: Source,
    out_of_scope: Source,
    options: EvaluateSettings,
) -> list[Judged]:
    """The first model says how the file is read, and which metric counts."""
    first = models[0].folder
    tasks = [apply_settings(_same_task(m.folder, trained), options, m.folder) for m in models]
    like = remembered_reading(first, trained)
    dataset = accept(read(data, options, like, "test,valid"), options)
    foreign = read_texts(type(trained), out_of_scope, options, like)
    copies = [_records_for(model.folder, dataset, like, options) for model in models]
    for model, task, records in zip(models, tasks, copies, strict=True):
        source = (
            dataset.source if model is models[0] else f"{dataset.source}, for {model.folder.name}"
        )
        task.check_records(records, source)
        task.check_records(foreign, "the --out-of-scope file")
    rows, overlap = _unlearnt(models, copies, dataset.source, options.keep_overlap)

    judged = []
    for (folder, runners), task, records in zip(models, tasks, copies, strict=True):
        task = for_scoring(task, records)
        predictor = runners.predictor(task, options)
        # A row that is left out may still be the context of its neighbours.
        scored = Scored(task, records, Answers.joined(list(predictor.answers(records)))).take(rows)
        metrics = scored.with_intervals() | overlap
        if foreign:
            metrics |= scope_scores(scored.predictions, list(predictor.predict(foreign)))
        if reason := task.why_not_learnt(metrics):
            subject = "The model" if len(models) == 1 else folder.name
            warn(f"{subject} does not fit {dataset.source}: {reason}.")
        if folder is not first:
            scored = replace(scored, task=tasks[0])
            metrics[tasks[0].metric] = scored.metrics[tasks[0].metric]
        facts = (tasks[0].metric, metrics, scored.tallies, scored.groups)
        judged.append(Judged(folder.name, *facts, partial(_rows_of, scored)))
    return judged


def _unlearnt(
    models: Sequence[Opened], copies: Sequence[Sequence[Record]], source: str, keeps: bool
) -> tuple[Array, Metrics]:
    """The rows to score, and what the metrics say of the others. Each model has its `copies`."""
    is_learnt, is_checked = np.zeros(len(copies[0]), bool), False
    for (folder, _), records in zip(models, copies, strict=True):
        if fingerprints := read_fingerprints(folder.path):
            is_learnt, is_checked = is_learnt | are_learnt(records, fingerprints), True
        elif folder.own.get("task"):
            note(
                f"Could not check whether {folder.name} has learnt any of these rows, since its "
                "fingerprints do not lie beside its folder."
            )
    shared, every = int(is_learnt.sum()), np.arange(len(is_learnt))
    # The paper's recipe keeps a published split as it is.
    if keeps or all(read_run(model.folder.path).get("recipe") == "paper" for model in models):
        if is_optimistic := shared > len(every) / 100:
            warn(f"{counted(shared, 'row')} also served in training, so the score is optimistic.")
        return every, {"optimistic": True} if is_optimistic else {}
    if shared == len(every):
        raise InputError(
            f"Every row of {source} has been learnt in training, so a score would say nothing of "
            "new text. Give other rows, or to score these anyway add --keep-overlap."
        )
    if shared:
        note(f"Left out {counted(shared, 'row')} that training had too, or nearly.")
    return every[~is_learnt], {"overlap": shared} if is_checked else {}


def _records_for(
    folder: ModelFolder, dataset: Dataset, like: Reading, options: ReadSettings
) -> list[Record]:
    """A model's own copy of the rows. It may spell labels otherwise, and read other columns."""
    own = {r: names for r, names in folder.own.get("columns", like.columns).items() if r != "label"}
    own |= {role: names for role, names in like.columns.items() if role == "label"}
    features = folder.own.get("conventions", {}).get("features")
    if own == like.columns and features in (None, like.conventions.get("features")):
        return [replace(record) for record in dataset.records]
    like = replace(like, columns=own, conventions={**like.conventions, "features": features or {}})
    records = accept(read(dataset.table, options, like), options).records
    if [record.line for record in records] != [record.line for record in dataset.records]:
        raise InputError(
            f"The two models read different rows of {dataset.source}. Name their column with "
            "--text."
        )
    return records


def _same_task(folder: ModelFolder, wanted: TrainableTask) -> TrainableTask:
    if (task := trained_task(folder)) is None:
        raise no_head(folder)
    if task.name != wanted.name:
        raise InputError(
            f"{folder.name} was trained for {task.name}, not {wanted.name}. Give --against a "
            "model for the same task."
        )
    return task


def _rows_of(scored: Scored) -> list[tuple[dict[str, Any], Any]]:
    task = scored.task
    return [
        (
            _as_input(record) | {"label": task.shown(record.label, record)},
            task.shown(task.as_label(prediction), record),
        )
        for record, prediction in zip(scored.records, scored.predictions, strict=True)
    ]


def _as_input(record: Record) -> dict[str, Any]:
    pair = {} if record.pair is None else {"text_pair": record.pair}
    return {"line": record.line, "text": record.text, **pair}


def judged_on_pairs(
    models: Sequence[Opened], data: Source, corpus: Source, options: EmbeddingEvaluateSettings
) -> list[Judged]:
    plain = ReadSettings(encoding=options.encoding, skip_bad_rows=options.skip_bad_rows)
    limit = passage_limit(models[0].folder, options)
    documents = [] if corpus is None else list(read_documents(corpus, plain, limit))
    pairs = read_pairs(data, options, options.split or "test,dev", corpus=documents)
    copies = [pairs.rows] * len(models)
    rows, overlap = _unlearnt(models, copies, pairs.source, options.keep_overlap)
    pairs, reranker = pairs.take(rows), None
    if options.rerank is not None:
        reranker = Reranker(options.rerank, options, options.relevant_label)
    baseline, judged = bm25_scores(pairs) if options.baseline else {}, []
    for folder, runners in models:
        embedder = Embedder.of(folder, runners, options)
        metrics, scores = judged_pairs(embedder, pairs, reranker, options.rerank_depth)
        facts = (metrics | baseline | overlap, shares(scores), copy_groups(pairs.rows))
        shown = partial(_rows_of_pairs, pairs, scores)
        judged.append(Judged(folder.name, metric_of(pairs), *facts, shown))
    return judged


def _rows_of_pairs(pairs: Pairs, scores: Array) -> list[tuple[dict[str, Any], Any]]:
    """An embedding model's answer is how well it did on the row."""
    if isinstance(pairs, ScoredPairs):
        inputs = [_as_input(record) | {"label": record.label} for record in pairs.records]
    else:
        inputs = [{"text": query.text} for query in pairs.queries]
    return list(zip(inputs, scores.tolist(), strict=True))


def scored_on_corpus(model: Opened, data: Source, options: CorpusEvaluateSettings) -> Metrics:
    from bertie.inference.corpus_scoring import evaluate_on_corpus

    folder, runners = model
    if options.task or options.label or not runners.has_head(WORDS):
        raise no_head(folder)
    runner_of = partial(runners.get, options=options)
    return evaluate_on_corpus(folder, data, options, runners.has_head(IS_NEXT), runner_of)
