"""Reviewing classes, sets of labels and numbers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from bertie.batch import Array
from bertie.datasets.splitting import Fold
from bertie.formats.own_output import LABEL_NEXT, LIKELY_WRONG
from bertie.formats.tables.records import Dataset, Record
from bertie.inference.model_tasks import apply_settings
from bertie.inference.pooling import MeanVectors
from bertie.inference.predictor import encode_all
from bertie.model.folder import ModelFolder
from bertie.settings import FinetuneSettings, ReviewSettings
from bertie.tasks.base import LOGITS, Encoded
from bertie.tasks.pooled import PooledTask
from bertie.tasks.scoring.calibration import fit_temperature
from bertie.tasks.scoring.losses import losses_and_slopes
from bertie.training.choice import cross_validate
from bertie.training.probes.linear import Rows
from bertie.training.probes.probe import Probe, best_penalty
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
    embed = MeanVectors(folder, options)
    items = encode_all(task, [*records, *dataset.unlabelled], folder.tokenizer)
    labelled, unlabelled = items[: len(records)], items[len(records) :]

    wrong, head, temperature = [], None, 1.0
    if can_learn:
        rows = labelled_rows(task, labelled, embed(labelled))
        probe, logits, temperature = _out_of_fold(task, records, rows, options)
        wrong = _likely_wrong(task, labelled, logits / temperature, rows.targets)
        head = probe.fit(rows) if unlabelled else None
    else:
        say_too_few()
    if not unlabelled:
        return wrong, []
    vectors = embed(unlabelled)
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

    @cache
    def at(penalty: float) -> tuple[Array, float]:
        def answer(fold: Fold) -> list[Array]:
            head = Probe(task.head_loss, penalty).fit(rows.take(fold.train))
            return list(head(rows.vectors[fold.held]))

        order, answers = cross_validate(folds, answer)
        logits = np.array(answers)[np.argsort(order)]
        gold = rows.targets.argmax(1)
        return logits, fit_temperature(logits, gold) if task.loss == "softmax" else 1.0

    def loss_at(penalty: float) -> float:
        logits, temperature = at(penalty)
        losses, _ = losses_and_slopes(
            logits / np.float64(temperature), rows.targets, task.head_loss
        )
        return float(losses.mean())

    penalty = best_penalty(loss_at)
    return Probe(task.head_loss, penalty), *at(penalty)


def _likely_wrong(
    task: PooledTask, items: Sequence[Encoded], logits: Array, targets: Array
) -> list[Finding]:
    scores, flagged = task.doubts(logits, targets)
    order = [index for index in np.argsort(-scores, kind="stable") if flagged[index]]
    return [_finding(task, items[i], logits[i], scores[i], LIKELY_WRONG) for i in order]


def _finding(
    task: PooledTask, item: Encoded, logits: Array | None, score: float, reason: str
) -> Finding:
    record, suggested = item.record, None
    if logits is not None:
        suggested = task.shown(task.as_label(task.answer(item, [{LOGITS: logits[None]}])), record)
    label = None if record.label is None else task.shown(record.label, record)
    return finding(record, label, suggested, score, reason)
