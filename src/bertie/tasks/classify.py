"""One class for each text or pair."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError
from bertie.formats.tables.labels import (
    class_reader,
    flag_value,
    label_key,
    match_names,
    missing_label,
    report_rare,
    sorted_names,
    spelt_as_in,
)
from bertie.formats.tables.records import NO_ROW, Conventions, Dataset, Record
from bertie.formats.tables.table import BadRowError, Column, Roles, Table, is_empty, required_text
from bertie.model.config import EncoderConfig
from bertie.outputs import Output
from bertie.settings import FinetuneSettings
from bertie.tasks.base import LOGITS, SCOPE, Mistake
from bertie.tasks.columns import Answers, Arrays, Chunk, Encoded, Prediction, Results
from bertie.tasks.pooled import LabelReader, PooledTask, ranked_scores, ranking
from bertie.tasks.scoring.calibration import (
    FEWEST_TO_CALIBRATE,
    calibration_error,
    closeness,
    fit_temperature,
    log_odds_of,
    softmax,
    thresholds_by_label,
)
from bertie.tasks.scoring.metrics import Metrics, class_scores, matthews
from bertie.tasks.scoring.rare import FEWEST_RARE_ROWS, rare_among, rare_threshold
from bertie.tasks.scoring.scope import scope_threshold
from bertie.tasks.scoring.tallies import shares
from bertie.tasks.scoring.wording import title

_PROBABILITY_SHARE = 0.25  # of `in_scope`
_DECIDING_SENTENCES, _DECIDING_SHARPNESS = 5, 50
_USUAL_SPREAD = 0.45  # MiniLM's, on the texts of one job


@dataclass(frozen=True, kw_only=True)
class Classify(PooledTask):
    name = "classify"
    problem_type = "single_label_classification"
    loss = "softmax"
    answer_key = "label"
    class_weights: Mapping[str, float] | None = None
    min_precision: float | None = None
    review_below: float | None = None  # rows that score no higher are flagged
    review_labels_below: Mapping[str, float] | None = None  # for labels that need a higher score
    rare_labels: tuple[str, ...] = ()  # that accuracy would hide, the rarest first
    rare_threshold: float | None = None  # the score from which one of those is the answer
    centroids: bool = False  # whether the model has the output `SCOPE`
    least_spread: float = 0.0  # of the cosines that `SCOPE` gives
    in_scope_share: float = 0.95  # of known texts, which the threshold keeps
    out_of_scope_below: float | None = None

    @property
    def metric(self) -> str:  # type: ignore[override]
        if self.class_weights or (self.rare_labels and len(self.labels) > 2):
            return "macro_f1"
        return "f1" if self.rare_labels else "accuracy"

    @property
    def flags(self) -> tuple[str, ...]:
        thresholds = {"review": self.review_below, "out_of_scope": self.out_of_scope_below}
        return (*(flag for flag, at in thresholds.items() if at is not None), *super().flags)

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        missing = (
            known["missing_label"]
            if "missing_label" in known
            else missing_label(table, roles["label"][0])
        )
        return {**super().conventions(table, roles, known), "missing_label": missing}

    @classmethod
    def label_reader(
        cls, source: str, columns: list[Column], conventions: Conventions
    ) -> LabelReader:
        if len(columns) > 1:
            return partial(_flagged_class, columns)
        return class_reader(source, columns[0], conventions["missing_label"])

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        names = [record.label for record in dataset.records]
        if len(set(names)) < 2:
            raise InputError(
                f"Every row of {dataset.source} has the label {names[0]!r}. A classifier needs "
                "two or more: add rows, or check --label."
            )
        of_rows = Counter(r.label for r in dataset.records if r.line != NO_ROW)
        report_rare(of_rows.elements(), dataset.source)
        counts = Counter(names)
        balanced = {name: len(names) / (len(counts) * count) for name, count in counts.items()}
        return cls(
            labels=sorted_names(names),
            paired=dataset.records[0].pair is not None,
            class_weights=balanced if settings.class_weights else None,
            min_precision=settings.min_precision,
            rare_labels=() if settings.recipe == "paper" else rare_among(of_rows),
            least_spread=_USUAL_SPREAD,
            in_scope_share=settings.in_scope_share or cls.in_scope_share,
        )

    @classmethod
    def for_gold(cls, dataset: Dataset) -> Self:
        return cls(labels=sorted_names(record.label for record in dataset.records))

    def check_records(self, records: Sequence[Record], source: str) -> None:
        super().check_records(records, source)
        labelled = [record for record in records if record.label is not None]
        names = match_names((record.label for record in labelled), self.labels, source)
        for record in labelled:
            record.label = names[record.label]

    def strata(self, records: Sequence[Record]) -> list[str]:
        return [record.label for record in records]

    def target(self, label: str) -> Array:
        return np.array([self._numbers[label]], dtype=np.int64)

    def weight(self, label: str) -> float:
        return self.class_weights.get(label, 1.0) if self.class_weights else 1.0

    def temperature(self, items: Sequence[Encoded], results: Results) -> float:
        logits, gold = self._logits_and_gold(items, results)
        return fit_temperature(logits[gold >= 0], gold[gold >= 0])

    def with_thresholds(self, items: Sequence[Encoded], results: Results) -> Self:
        if not (self.rare_labels or self.min_precision):
            return self
        task, (logits, gold) = self, self._logits_and_gold(items, results)
        chances, rows = softmax(logits), np.arange(len(gold))
        if self.rare_labels:
            rare = self._likeliest(chances, rare=True)
            task = replace(task, rare_threshold=rare_threshold(chances[rows, rare], rare == gold))
        if self.min_precision:
            chosen = task.decided(chances)
            outcomes = (chances[rows, chosen], chosen == gold, np.array(self.labels)[chosen])
            shared, own = thresholds_by_label(self.min_precision, *outcomes, self.labels)
            task = replace(task, review_below=shared, review_labels_below=own)
        return task

    def decided(self, chances: Array) -> Array:
        """The number of each row's answer. A rare label need only reach its threshold."""
        if self.rare_threshold is None:
            return np.asarray(chances.argmax(1))
        rare = self._likeliest(chances, rare=True)
        is_found = chances[np.arange(len(chances)), rare] >= self.rare_threshold
        return np.where(is_found, rare, self._likeliest(chances, rare=False))

    def _likeliest(self, chances: Array, rare: bool) -> Array:
        return np.asarray(np.where(self._is_rare == rare, chances, -1).argmax(1))

    @property
    def _is_rare(self) -> Array:
        return np.isin(self.labels, self.rare_labels)

    def with_scope(self, inside: Sequence[Prediction], outside: Sequence[Prediction]) -> Self:
        """The task with a threshold that tells texts of its own kind from those `outside`."""
        if len(inside) < FEWEST_TO_CALIBRATE and not outside:
            return self
        known, unknown = (np.array(Answers.of(x).column("in_scope")) for x in (inside, outside))
        threshold = scope_threshold(known, unknown, self.in_scope_share)
        return replace(self, out_of_scope_below=threshold)

    def uncertainty(self, logits: Array) -> Array:
        return closeness(softmax(logits))

    def _logits_and_gold(self, items: Sequence[Encoded], results: Results) -> tuple[Array, Array]:
        return self.pooled(results)[LOGITS], self.target_matrix(Chunk.of(items).records)

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        cosines = Output(name=SCOPE, size=len(self.labels), mixer="pooler")
        return (*super().outputs(config), cosines) if self.centroids else super().outputs(config)

    @property
    def output_names(self) -> tuple[str, ...]:
        return (LOGITS, SCOPE) if self.centroids else (LOGITS,)

    def target_matrix(self, records: Sequence[Record]) -> Array:
        """A label that the model never saw is -1."""
        return np.array([self._numbers.get(record.label, -1) for record in records], np.int64)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def answers(self, outputs: Arrays, empty: Sequence[bool]) -> Answers:
        chances = softmax(outputs[LOGITS])
        chosen, in_scope = self.decided(chances), _in_scope(chances, outputs)
        names, scores = (
            np.array(self.labels, object)[chosen],
            chances[np.arange(len(chosen)), chosen],
        )
        columns = {"label": names, "score": scores, "in_scope": in_scope, "scores": chances}
        if self.review_below is not None:
            own = self.review_labels_below or {}
            below = np.array([own.get(name, self.review_below) for name in names])
            columns["review"] = (scores <= below) | np.array(empty)
        if self.out_of_scope_below is not None:
            columns["out_of_scope"] = in_scope < self.out_of_scope_below
        return Answers(columns, {"scores": self._scores})

    def deciding(self, sentences: Arrays) -> Arrays:
        """Those that are most like the training rows decide, however many others there are."""
        in_scope = _in_scope(softmax(sentences[LOGITS]), sentences)
        best = np.unique(-in_scope.round(4), return_index=True)[1][:_DECIDING_SENTENCES]
        weights = softmax(_DECIDING_SHARPNESS * in_scope[best])
        return {name: weights @ x[best] for name, x in sentences.items()}

    def ranking(self, chances: Array) -> Array:
        """The answer comes first, even if a common label is likelier."""
        first = None if self.rare_threshold is None else self.decided(chances)
        return ranking(chances, self.top_k, first)

    def _scores(self, answers: Answers) -> list[dict[str, float]]:
        chances = answers.columns["scores"]
        return ranked_scores(self.labels, chances, self.ranking(chances))

    def _chances_of(self, label: str, answers: Answers) -> list[float | None]:
        if "scores" in answers.shown and label in self._numbers:
            return list(answers.columns["scores"][:, self._numbers[label]].tolist())
        return [scores.get(label) for scores in answers.column("scores", {})]

    def support(self, logits: Array, whole: Array) -> float:
        return log_odds_of(logits, int(self.decided(softmax(whole)[None])[0]))

    def tallies(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Array:
        gold, guessed = (
            np.array([r.label for r in records]),
            np.array(Answers.of(predictions).column("label")),
        )
        if self.metric == "accuracy":
            return shares(gold == guessed)
        names = np.union1d(gold, guessed)
        if self.metric == "f1":  # as the rows spell it, which may be another model's way
            names = np.array([spelt_as_in(names.tolist(), self.rare_labels[0])])
        is_gold, is_guessed = ((side[:, None] == names).astype(np.int8) for side in (gold, guessed))
        return np.stack([2 * is_gold * is_guessed, is_gold + is_guessed], -1)

    def parse(self, answer: Any, record: Record) -> Any:
        return spelt_as_in(self.labels, required_text(answer, "label"))

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        answers = Answers.of(predictions)
        gold, guessed = [record.label for record in records], answers.column("label")
        counts = Counter(gold)
        right = Counter(label for label, guess in zip(gold, guessed, strict=True) if label == guess)
        macro_f1, per_class = class_scores(right, Counter(guessed), counts)
        scores: Metrics = {
            "accuracy": right.total() / len(gold),
            "macro_f1": macro_f1,
            "matthews": matthews(right.total(), Counter(guessed), counts),
            "majority_accuracy": max(counts.values()) / len(gold),
            "predicted_classes": len(set(guessed)),
        }
        named = [label for label in self.labels if label_key(label) in ("1", "true", "label_1")]
        shown = [name for name in rare_among(counts) if counts[name] >= FEWEST_RARE_ROWS]
        if len(self.labels) == 2 and named:  # then, as in GLUE, F1 is that of the positive label
            shown = [name for name in shown if name in named]
        if positive := next(iter(self.rare_labels or shown), None):
            scores["rare_label"] = positive
            chances = self._chances_of(positive, answers)
            if counts[positive] and None not in chances:
                from sklearn.metrics import average_precision_score

                precision = average_precision_score(np.array(gold) == positive, chances)
                scores["average_precision"] = float(precision)
        elif len(self.labels) == 2:
            positive = named[0] if named else min(reversed(self.labels), key=counts.__getitem__)
        for key in ("f1", "precision", "recall") if positive else ():
            scores[key] = per_class.get(f"{key}/{positive}", 0.0)
        hits = np.array([label == guess for label, guess in zip(gold, guessed, strict=True)])
        if None not in (claimed := answers.column("score")):
            scores["calibration_error"] = calibration_error(np.array(claimed), hits)
        if self.review_below is not None:
            sure = np.logical_not(answers.column("review", False))
            scores["coverage"] = float(sure.mean())
            scores |= {"covered_precision": float(hits[sure].mean())} if sure.any() else {}
        return scores | per_class

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        if prediction["label"] == record.label:
            return None
        return Mistake(
            prediction["score"], record.text, record.label, prediction["label"], record.pair
        )

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        if metrics["majority_accuracy"] == 1:
            return None
        if metrics["predicted_classes"] == 1:
            return "it predicts the same class for every row"
        share, classes = metrics["majority_accuracy"], sum(k.startswith("f1/") for k in metrics)
        trivial, named = share, "the commonest class"
        if self.metric == "macro_f1":
            trivial = 2 * share / (1 + share) / classes
        elif self.metric == "f1":
            rare = metrics.get(f"support/{self.rare_labels[0]}", 0) / metrics["examples"]
            trivial, named = 2 * rare / (1 + rare), repr(self.rare_labels[0])
        if metrics[self.metric] <= trivial:
            name = title(self.metric)
            return f"its {name} is no better than the {trivial:.3f} of always naming {named}"
        return None


def _in_scope(chances: Array, outputs: Arrays) -> Array:
    """The probability alone cannot say "neither": with two labels it is never under a half."""
    if SCOPE not in outputs:
        return np.asarray(chances.max(1))
    nearness = outputs[SCOPE].max(1).clip(0, 1)
    return (1 - _PROBABILITY_SHARE) * nearness + _PROBABILITY_SHARE * chances.max(1)


def _flagged_class(columns: list[Column], cells: list[Any]) -> str:
    """The name of the one column that holds a 1."""
    flags = {c.name: not is_empty(cells[c.index]) and flag_value(cells[c.index]) for c in columns}
    names = [name for name, is_on in flags.items() if is_on]
    if len(names) != 1 or None in flags.values():
        raise BadRowError("needs a 1 in one of the label columns, and 0 in the others")
    return names[0]
