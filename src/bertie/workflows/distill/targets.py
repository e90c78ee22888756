"""From the teacher's lessons, and any labels, to the examples that a student learns.

Tags and answers are matched by their places in the text, so the two vocabularies may differ.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Array, Example, offsets_of
from bertie.formats.squad import is_lost
from bertie.tasks.base import LOGITS, Arrays, Encoded, TrainableTask
from bertie.tasks.pooled import PooledTask
from bertie.tasks.qa import SPAN, QuestionAnswering
from bertie.tasks.scoring.calibration import sigmoid, softmax
from bertie.tasks.tag import Tag
from bertie.workflows.distill.teacher import OFFSETS

TEMPERATURE = 2.0  # which brings out what the teacher thinks of the wrong answers
_LABEL_SHARE = 0.3  # of a target, where the row has a label


def student_examples(task: TrainableTask, item: Encoded, lesson: Arrays) -> list[Example]:
    if isinstance(task, Tag):
        return _tagging(task, item, lesson)
    if isinstance(task, QuestionAnswering):
        return _answering(task, item, lesson)
    assert isinstance(task, PooledTask)
    return _pooled(task, item, lesson)


def _mixed(taught: Array, gold: Array | None) -> Array:
    mix = taught if gold is None else (1 - _LABEL_SHARE) * taught + _LABEL_SHARE * gold
    return mix.astype(np.float32)


def _pooled(task: PooledTask, item: Encoded, lesson: Arrays) -> list[Example]:
    logits, gold = lesson[LOGITS], None
    if item.record.label is not None:
        gold = task.target_matrix([item.record])
    if task.loss == "softmax":  # a label that the teacher lacks has a row of zeros
        target = _mixed(
            softmax(logits / TEMPERATURE), gold if gold is not None and gold.any() else None
        )
    else:
        target = _mixed(sigmoid(logits) if task.loss == "sigmoid" else logits, gold)
    targets = {**lesson, LOGITS: target}
    weights = dict.fromkeys(targets, UNIT_WEIGHT / len(item.sequences))
    rows = dict.fromkeys(targets, FIRST_ROW)
    return [
        Example([replace(sequence, rows=rows)], targets, weights) for sequence in item.sequences
    ]


def _tagging(task: Tag, item: Encoded, lesson: Arrays) -> list[Example]:
    """A word that does not start where one of the teacher's does is not learnt."""
    starts, theirs = np.array([start for start, _ in item.layout.offsets]), lesson[OFFSETS][:, 0]
    if not (len(starts) and len(theirs)):
        return []
    matches = np.searchsorted(theirs, starts).clip(max=len(theirs) - 1)
    targets, gold = softmax(lesson[LOGITS][matches] / TEMPERATURE), None
    # Labels become IOB2, which others' models may not use.
    if item.record.label is not None and (task.strict or task.plain):
        with suppress(KeyError):  # a type that the teacher lacks
            tags = np.concatenate([example.targets[LOGITS] for example in task.examples(item)])
            gold = np.eye(len(task.labels))[tags]
    targets, weights = _mixed(targets, gold), (theirs[matches] == starts).astype(np.float32)
    edges = offsets_of([len(sequence.rows[LOGITS]) for sequence in item.sequences])
    return [
        Example([sequence], {LOGITS: targets[start:end]}, {LOGITS: weights[start:end]})
        for sequence, (start, end) in zip(item.sequences, pairwise(edges), strict=True)
    ]


def _answering(task: QuestionAnswering, item: Encoded, lesson: Arrays) -> list[Example]:
    """Whatever probability lies outside a window goes to its `[CLS]`."""
    (offsets, starts, room, shift), theirs = item.layout, lesson[OFFSETS]
    if not len(offsets):
        return []
    taught = softmax(lesson[LOGITS].T / TEMPERATURE)[:, :-1]  # [start or end, the teacher's pieces]
    firsts = np.searchsorted(offsets[:, 1], theirs[:, 0], "right")
    lasts = np.searchsorted(offsets[:, 0], theirs[:, 1]) - 1
    shares = np.stack(
        [
            np.bincount(pieces.clip(0, len(offsets) - 1), own, len(offsets))
            for pieces, own in zip((firsts, lasts), taught, strict=True)
        ],
        1,
    )
    has_gold = item.record.label is not None and not is_lost(item.record)
    golds, examples = task.examples(item) if has_gold else [], []
    for number, (start, window) in enumerate(zip(starts, item.sequences, strict=True)):
        inside, target, gold = shares[start : start + room], np.zeros((len(window), 2)), None
        target[shift : shift + len(inside)] = inside
        target[0] = (1 - inside.sum(0)).clip(min=0)
        if golds:
            gold = np.zeros_like(target)
            gold[golds[number].targets[SPAN][0], [0, 1]] = 1
        examples.append(Example([window], {SPAN: _mixed(target, gold)}, {SPAN: UNIT_WEIGHT}))
    return examples
