"""Reviewing classes, sets of labels and numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bertie.batch import Array
from bertie.formats.own_output import LABEL_NEXT, LIKELY_WRONG
from bertie.formats.tables.records import Dataset, Record
from bertie.inference.model_tasks import apply_settings
from bertie.inference.pooling import MeanVectors
from bertie.inference.predictor import encode_all
from bertie.model.folder import ModelFolder
from bertie.settings import FinetuneSettings, ReviewSettings
from bertie.tasks.pooled import PooledTask
from bertie.training.probes.linear import Rows
from bertie.training.probes.probe import Probe, held_out_logits, temperature_for
from bertie.workflows.finetune.text_probing import labelled_rows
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
    folder = ModelFolder(options.model or "minilm", options.subfolder, options.revision)
    folder, records = folder.without_probe(), dataset.records
    can_learn = len(records) >= FEWEST_LABELLED and len({r.label for r in records}) > 1
    task = kind.for_training(dataset, FinetuneSettings()) if can_learn else kind.for_gold(dataset)
    task = replace(task, max_length=min(task.max_length, folder.longest_text))
    task = apply_settings(task, replace(options, top_k=None), folder)
    embed = MeanVectors(folder, options, int8=True)
    unlabelled = dataset.unlabelled
    every = embed(encode_all(task, [*records, *unlabelled], folder.tokenizer))

    wrong, head, temperature = [], None, 1.0
    if can_learn:
        rows = labelled_rows(task, records, every[: len(records)])
        probe, logits, temperature = _out_of_fold(task, records, rows, options)
        wrong = _likely_wrong(task, records, logits / temperature, rows.targets)
        head = probe.fit(rows) if unlabelled else None
    else:
        say_too_few()
    if not unlabelled:
        return wrong, []
    vectors = every[len(records) :]
    guesses = None if head is None else head(vectors) / temperature
    chosen = worth_labelling(
        vectors, None if guesses is None else task.uncertainty(guesses), options
    )
    return wrong, [
        _finding(
            task, unlabelled[row], None if guesses is None else guesses[row], score, LABEL_NEXT
        )
        for row, score in chosen
    ]


def _out_of_fold(
    task: PooledTask, records: Sequence[Record], rows: Rows, options: ReviewSettings
) -> tuple[Probe, Array, float]:
    """The best probe, each row's logits from a head that did not see it, and their temperature."""
    folds = folds_of(task, records, options)

    probe = Probe(task.head_loss).with_best_penalty(rows, folds)
    logits = held_out_logits(probe.fit_folds(rows, folds), rows, folds)
    logits = logits[np.argsort(np.concatenate([fold.held for fold in folds]))]
    return probe, logits, temperature_for(logits, rows.targets, task.loss)


def _likely_wrong(
    task: PooledTask, records: Sequence[Record], logits: Array, targets: Array
) -> list[Finding]:
    scores, flagged = task.doubts(logits, targets)
    order = [index for index in np.argsort(-scores, kind="stable") if flagged[index]]
    return [_finding(task, records[i], logits[i], scores[i], LIKELY_WRONG) for i in order]


def _finding(
    task: PooledTask, record: Record, logits: Array | None, score: float, reason: str
) -> Finding:
    suggested = None
    if logits is not None:
        suggested = task.shown(task.as_label(task.answers_to(logits[None])[0]), record)
    label = None if record.label is None else task.shown(record.label, record)
    return finding(record, label, suggested, score, reason)
