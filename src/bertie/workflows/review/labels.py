"""Reviewing classes, sets of labels and numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bertie.batch import Array, objects
from bertie.datasets.descriptions import named_classes, with_described_labels
from bertie.formats.own_output import LABEL_LATER, LABEL_NEXT, LIKELY_WRONG
from bertie.formats.tables.records import Dataset, Record
from bertie.inference.model_tasks import apply_settings
from bertie.inference.pooling import MeanVectors
from bertie.inference.predictor import encode_all
from bertie.model.folder import ModelFolder
from bertie.settings import FinetuneSettings, ReviewSettings
from bertie.tasks.columns import Prediction
from bertie.tasks.pooled import PooledTask
from bertie.training.probes.linear import Rows, labelled_rows
from bertie.training.probes.names import name_records, with_names
from bertie.training.probes.probe import Probe, held_out_logits, temperature_for
from bertie.workflows.finetune.base_models import favourite_base_model, leans_on_names
from bertie.workflows.finetune.side_block import column_inputs
from bertie.workflows.review.findings import (
    FEWEST_LABELLED,
    Finding,
    finding,
    folds_of,
    say_too_few,
    worth_labelling,
)


def reviewed_labels(
    kind: type[PooledTask], dataset: Dataset, options: ReviewSettings
) -> tuple[list[Finding], list[Finding]]:
    """The labels to check, and the rows to label next."""
    records, unlabelled = dataset.records, dataset.unlabelled
    classes = named_classes(options.classes) if options.classes else []
    described = with_described_labels(dataset, classes, kind)
    if options.model is None and classes:
        folder = favourite_base_model(kind, described.texts, leans_on_names(described, classes))
    else:
        folder = ModelFolder(options.model or "minilm", options.subfolder, options.revision)
        folder = folder.without_probe()
    can_judge = len(records) >= FEWEST_LABELLED and len({r.label for r in records}) > 1
    can_learn = can_judge or bool(classes)
    task = kind.for_training(described, FinetuneSettings()) if can_learn else kind.for_gold(dataset)
    task = replace(task, max_length=min(task.max_length, folder.longest_text))
    task = apply_settings(task, replace(options, top_k=None), folder)
    read = MeanVectors(folder, options, int8=True)

    def embed(texts: Sequence[Record]) -> Array:
        return read(encode_all(task, texts, folder.tokenizer))

    every, wrong, temperature = embed([*records, *unlabelled]), [], 1.0
    probe = Probe(task.head_loss, side_inputs=column_inputs(dataset.reading.conventions))
    vectors = every[len(records) :]
    if classes:
        probe = with_names(probe, task, name_records(task, classes, True), records, every, embed)
    rows = labelled_rows(task, records, every[: len(records)])
    if can_judge:
        probe, logits, temperature = _out_of_fold(probe, task, records, rows, options)
        wrong = _likely_wrong(task, records, logits / temperature, rows.targets)
    elif not can_learn:
        say_too_few()
    if not unlabelled:
        return wrong, []
    waiting = Rows(vectors, np.zeros(len(vectors)), np.ones(len(vectors)), 0, objects(unlabelled))
    guesses = probe.fitted(rows)(waiting) / temperature if can_learn else None
    uncertainty = None if guesses is None else task.uncertainty(guesses)
    chosen = dict(worth_labelling(vectors, uncertainty, options))
    # With classes, the other rows get a suggestion too.
    order = [*chosen, *(row for row in range(len(vectors)) if classes and row not in chosen)]
    answers = [None] * len(order) if guesses is None else task.answers_to(guesses[order])
    scores = {} if uncertainty is None else dict(enumerate(uncertainty))
    return wrong, [
        _finding(
            task,
            unlabelled[row],
            answer,
            chosen.get(row, scores.get(row, 0)),
            LABEL_NEXT if row in chosen else LABEL_LATER,
        )
        for row, answer in zip(order, answers, strict=True)
    ]


def _out_of_fold(
    probe: Probe, task: PooledTask, records: Sequence[Record], rows: Rows, options: ReviewSettings
) -> tuple[Probe, Array, float]:
    """The best probe, each row's logits from a head that did not see it, and their temperature."""
    folds = folds_of(task, records, options)

    probe = probe.with_best_penalty(rows, folds)
    logits = held_out_logits(probe.fit_folds(rows, folds), rows, folds)
    logits = logits[np.argsort(np.concatenate([fold.held for fold in folds]))]
    return probe, logits, temperature_for(logits, rows.targets, task.loss)


def _likely_wrong(
    task: PooledTask, records: Sequence[Record], logits: Array, targets: Array
) -> list[Finding]:
    scores, flagged = task.doubts(logits, targets)
    order = [index for index in np.argsort(-scores, kind="stable") if flagged[index]]
    rows = zip(order, task.answers_to(logits[order]) if order else (), strict=True)
    return [_finding(task, records[i], answer, scores[i], LIKELY_WRONG) for i, answer in rows]


def _finding(
    task: PooledTask, record: Record, answer: Prediction | None, score: float, reason: str
) -> Finding:
    suggested = None if answer is None else task.shown(task.as_label(answer), record)
    label = None if record.label is None else task.shown(record.label, record)
    return finding(record, label, suggested, score, reason)
