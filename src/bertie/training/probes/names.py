"""What the names and descriptions of the classes teach a probe, from no labelled row to many."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.descriptions import name_as_words
from bertie.formats.tables.records import Record
from bertie.tasks.classify import Classify
from bertie.tasks.pooled import PooledTask
from bertie.tasks.zero_shot import SHARPNESS, background_texts, named_head
from bertie.training.probes.linear import LinearHead, Rows, labelled_rows
from bertie.training.probes.probe import Probe

_ROWS_IN_FULL = 6  # a class, up to which the names count in full
_TYPICAL_TEXTS, _ALIKE = 3, 0.8


def name_records(
    task: PooledTask, descriptions: Sequence[Record], uses_names: bool
) -> list[Record]:
    """Each class's descriptions, or else its name, if that is in words."""
    names = {label: name_as_words(name) or "" for name, label in task.named_labels()}
    every = [record for record in descriptions if record.text != names.get(record.label)]
    described, asked = ({r.label for r in records} for records in (every, descriptions))
    every += [
        Record(words, label=label)
        for label, words in names.items()
        if label not in described and (uses_names or label in asked)
    ]
    return [record for record in every if record.text]


def with_names(
    probe: Probe,
    task: PooledTask,
    names: Sequence[Record],
    labelled: Sequence[Record],
    texts: Array,
    embed: Callable[[Sequence[Record]], Array],
) -> Probe:
    """The probe with each name as one more row. `texts` are the vectors of all the user's texts,
    the labelled ones first.

    Where every class has a name, those also give a head of their own. It counts for less and less
    as the rows grow.
    """
    rows, usual = labelled_rows(task, names, embed(names)), len(labelled) / len(task.labels)
    if not isinstance(task, Classify) or len(set(rows.targets)) < len(task.labels):
        return replace(probe, extra_rows=(rows,))
    means = np.array([rows.vectors[rows.targets == n].mean(0) for n in range(rows.classes)])
    head = LinearHead(*named_head(means, embed(background_texts()), texts))
    # The others' rows would drown a class that has none, so it gets the texts that suit it best.
    unlabelled = texts[len(labelled) :]
    for number in (
        np.setdiff1d(range(rows.classes), task.target_matrix(labelled)) if labelled else ()
    ):
        own = unlabelled[_surest(head(unlabelled), number)[: math.ceil(usual)]]
        rows = rows.join(Rows(own, np.full(len(own), number), np.ones(len(own))))
    strength = min((_ROWS_IN_FULL / usual) ** 0.5, 1) if usual else SHARPNESS
    return replace(probe, extra_rows=(rows,), prior=head.times(strength))


def _surest(logits: Array, number: int) -> Array:
    """The rows that go to a class, in the order of their lead over the next best."""
    own = np.flatnonzero(logits.argmax(1) == number)
    second, first = np.sort(logits[own], 1)[:, -2:].T
    return own[np.argsort(second - first, kind="stable")]


def sorting_of(logits: Array, labels: Sequence[str], texts: Sequence[Record]) -> dict[str, Any]:
    """What can be said without labels of how a head sorts some texts."""
    chosen, typical = logits.argmax(1), {}
    for number, label in enumerate(labels):
        own = dict.fromkeys(texts[row].text for row in _surest(logits, number)[:100])
        typical[label] = list(own)[:_TYPICAL_TEXTS]
    # With two classes, one's score is always the opposite of the other's.
    with np.errstate(all="ignore"):
        alike = np.corrcoef(logits.T) > _ALIKE if len(texts) > 2 else np.eye(len(labels))
    shares = np.bincount(chosen, minlength=len(labels)) / len(texts)
    return {
        "label_shares": dict(zip(labels, shares.tolist(), strict=True)),
        "alike_labels": [
            [labels[a], labels[b]] for a, b in combinations(range(len(labels)), 2) if alike[a, b]
        ],
        "typical_texts": typical,
    }
