"""Any number of labels for each text or pair."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np

from bertie.batch import Array, objects
from bertie.errors import InputError
from bertie.formats.tables.labels import (
    flag_value,
    holds_classes,
    label_set,
    match_names,
    meaning_of_empty,
    multi_hot,
    multi_hot_width,
    one_spelling,
    report_rare,
    sorted_names,
    spelt_as_in,
)
from bertie.formats.tables.records import Conventions, Dataset, Record
from bertie.formats.tables.table import BadRowError, Column, Roles, Table, is_empty
from bertie.notes import note
from bertie.settings import FinetuneSettings
from bertie.tasks.base import LOGITS, Mistake
from bertie.tasks.columns import Answers, Arrays, Encoded, Prediction, Results
from bertie.tasks.pooled import LabelReader, PooledTask, ranked_scores, ranking
from bertie.tasks.scoring.calibration import sigmoid
from bertie.tasks.scoring.metrics import Metrics, micro_scores
from bertie.tasks.scoring.tallies import f1_tallies

# With fewer validation rows than this, a label's own threshold would fit their noise.
_FEWEST_FOR_OWN_THRESHOLD = 20
_CLEAR = 0.9


@dataclass(frozen=True, kw_only=True)
class Multilabel(PooledTask):
    name = "multilabel"
    problem_type = "multi_label_classification"
    metric = "f1"
    loss = "sigmoid"
    answer_key = "labels"
    example_row = '{"text": "It is late and broken", "labels": ["delivery", "damage"]}'
    thresholds: tuple[float, ...] = ()  # one a label; without them, 0.5

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        columns = roles["label"]
        for column in filter(holds_classes, columns if len(columns) > 1 else ()):
            raise InputError(
                f"{table.source}: column {column.name!r} holds values such as "
                f"{column.values[0]!r}, and here several label columns must each be 0 or 1. "
                "Name one with --label, or for a class in each add --task=multitarget."
            )
        empty = meaning_of_empty(table, columns, known)
        return {**super().conventions(table, roles, known), "empty_labels": empty}

    @classmethod
    def label_reader(
        cls, source: str, columns: list[Column], conventions: Conventions
    ) -> LabelReader:
        if len(columns) > 1:
            return lambda cells: sorted_names(
                c.name for c in columns if _is_on(cells[c.index], c.name)
            )
        (column,) = columns
        if width := multi_hot_width(column.values):
            note(f"{source}: each row flags {width} labels, named by position, from 0.")
            return lambda cells: _flagged(cells[column.index], width)
        found: list[str] = []
        for cell in column.values:
            with suppress(BadRowError):  # reported when its row is read
                found += label_set(cell)
        spelling = one_spelling(found, source)
        return lambda cells: sorted_names(spelling[name] for name in label_set(cells[column.index]))

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        names = [name for record in dataset.records for name in record.label]
        if not names:
            raise InputError(f"No row of {dataset.source} has a label. Check --label.")
        report_rare(names, dataset.source)
        return cls(labels=sorted_names(names), paired=dataset.records[0].pair is not None)

    @classmethod
    def for_gold(cls, dataset: Dataset) -> Self:
        return cls(labels=sorted_names(name for record in dataset.records for name in record.label))

    def check_records(self, records: Sequence[Record], source: str) -> None:
        super().check_records(records, source)
        labelled = [record for record in records if record.label]
        names = match_names((name for r in labelled for name in r.label), self.labels, source)
        for record in labelled:
            record.label = sorted_names(names[name] for name in record.label)

    def strata(self, records: Sequence[Record]) -> list[str]:
        """Each record's rarest label."""
        counts = Counter(name for record in records for name in record.label)
        return [min(record.label, key=counts.__getitem__, default="") for record in records]

    def target(self, label: Sequence[str]) -> Array:
        return np.array([[name in label for name in self.labels]], dtype=np.float32)

    def with_thresholds(self, items: Sequence[Encoded], results: Results) -> Self:
        """One threshold for the best micro F1, and its own for each label that is common enough."""
        gold = np.concatenate([self.target(item.record.label) for item in items])
        scores = sigmoid(self.pooled(results)[LOGITS])
        shared = _best_threshold(gold.ravel(), scores.ravel())
        thresholds = [
            _best_threshold(flags, column) if flags.sum() >= _FEWEST_FOR_OWN_THRESHOLD else shared
            for flags, column in zip(gold.T, scores.T, strict=True)
        ]
        return replace(self, thresholds=tuple(thresholds))

    def tallies(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Array:
        guessed = Answers.of(predictions).column("labels")
        return f1_tallies((set(record.label) for record in records), map(set, guessed))

    def answers(self, outputs: Arrays, empty: Sequence[bool]) -> Answers:
        scores = sigmoid(outputs[LOGITS])
        rows, chosen = np.nonzero(scores >= (self.thresholds or 0.5))
        names = iter(
            np.array(self.labels, object)[chosen[np.lexsort((-scores[rows, chosen], rows))]]
        )
        counts = np.bincount(rows, minlength=len(scores)).tolist()
        labels = objects(list(islice(names, count)) for count in counts)
        return Answers({"labels": labels, "scores": scores}, {"scores": self._scores})

    def deciding(self, sentences: Arrays) -> Arrays:
        """A label that one sentence clearly has is kept. Among many, one will lean to any."""
        logits = sentences[LOGITS]
        is_clear = sigmoid(logits.max(0)) > np.maximum(self.thresholds or 0, _CLEAR)
        return {LOGITS: np.where(is_clear, logits.max(0), logits.mean(0))}

    def _scores(self, answers: Answers) -> list[dict[str, float]]:
        chances = answers.columns["scores"]
        return ranked_scores(self.labels, chances, ranking(chances, self.top_k))

    @classmethod
    def label_named(cls, name: str) -> Any:
        return (name,)

    def as_label(self, prediction: Prediction) -> Any:
        return sorted_names(prediction["labels"])

    def parse(self, answer: Any, record: Record) -> Any:
        return [spelt_as_in(self.labels, name) for name in label_set(answer)]

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        found = Answers.of(predictions).column("labels")
        pairs = [(set(r.label), set(labels)) for r, labels in zip(records, found, strict=True)]
        gold = Counter(name for labels, _ in pairs for name in labels)
        guessed = Counter(name for _, labels in pairs for name in labels)
        right = Counter(name for labels, guess in pairs for name in labels & guess)
        overall = {
            "exact_match": sum(labels == guess for labels, guess in pairs) / len(pairs),
            # Of always naming the commonest label, and no other.
            "majority_f1": 2 * max(gold.values(), default=0) / (len(pairs) + gold.total()),
        }
        return overall | micro_scores(right, guessed, gold)

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        found, scores = prediction["labels"], prediction["scores"]
        if not (wrong := set(record.label) ^ set(found)):
            return None
        sureness = max(scores[name] if name in found else 1 - scores.get(name, 0) for name in wrong)
        return Mistake(
            sureness, record.text, ", ".join(record.label), ", ".join(found), record.pair
        )

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        if 0 < metrics["majority_f1"] < 1 and metrics["f1"] <= metrics["majority_f1"]:
            return "its F1 is no better than that of always naming the commonest label"
        return None


def _flagged(cell: Any, width: int) -> tuple[str, ...]:
    flags = multi_hot(cell)
    if flags is None or len(flags) != width:
        raise BadRowError(f"the labels should be {width} flags, each 0 or 1")
    return tuple(str(place) for place, is_on in enumerate(flags) if is_on)


def _is_on(cell: Any, column: str) -> bool:
    value = False if is_empty(cell) else flag_value(cell)
    if value is None:
        raise BadRowError(f"column {column!r} should be 0 or 1, not {cell!r}")
    return value


def _best_threshold(gold: Array, scores: Array) -> float:
    """The middle of the gap between scores at which F1 is highest."""
    if not gold.any():
        return 0.5
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order], 0.0)
    f1 = 2 * np.cumsum(gold[order]) / (np.arange(1, len(gold) + 1) + gold.sum())
    last = np.argmax(np.where(ranked[:-1] > ranked[1:], f1, -1))
    return float(ranked[last] + ranked[last + 1]) / 2
