"""One class for each text or pair."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from bertie.formats.tables.records import Conventions, Dataset, Record
from bertie.formats.tables.table import BadRowError, Column, Roles, Table, is_empty, required_text
from bertie.model.config import EncoderConfig
from bertie.outputs import Output
from bertie.settings import FinetuneSettings
from bertie.tasks.base import LOGITS, SCOPE, Arrays, Encoded, Mistake, Prediction, Results
from bertie.tasks.pooled import LabelReader, PooledTask, all_mean_logits, mean_logits
from bertie.tasks.scoring.calibration import (
    FEWEST_TO_CALIBRATE,
    calibration_error,
    closeness,
    fit_temperature,
    log_odds_of,
    softmax,
    thresholds_by_label,
)
from bertie.tasks.scoring.metrics import Metrics, class_scores
from bertie.tasks.scoring.rare import FEWEST_RARE_ROWS, rare_among, rare_threshold
from bertie.tasks.scoring.scope import scope_threshold
from bertie.tasks.scoring.tallies import shares
from bertie.tasks.scoring.wording import title

_PROBABILITY_SHARE = 0.25  # of `in_scope`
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
        report_rare(names, dataset.source)
        counts = Counter(names)
        balanced = {name: len(names) / (len(counts) * count) for name, count in counts.items()}
        return cls(
            labels=sorted_names(names),
            paired=dataset.records[0].pair is not None,
            class_weights=balanced if settings.class_weights else None,
            min_precision=settings.min_precision,
            rare_labels=() if settings.recipe == "paper" else rare_among(counts),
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
        return np.array([self.labels.index(label)], dtype=np.int64)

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
        known, unknown = (np.array([row["in_scope"] for row in rows]) for rows in (inside, outside))
        threshold = scope_threshold(known, unknown, self.in_scope_share)
        return replace(self, out_of_scope_below=threshold)

    def uncertainty(self, logits: Array) -> Array:
        return closeness(softmax(logits))

    def _logits_and_gold(self, items: Sequence[Encoded], results: Results) -> tuple[Array, Array]:
        """A label that the model never saw is -1."""
        numbers = {label: index for index, label in enumerate(self.labels)}
        gold = np.array([numbers.get(item.record.label, -1) for item in items])
        return np.stack([mean_logits(result) for result in results]), gold

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        cosines = Output(name=SCOPE, size=len(self.labels), mixer="pooler")
        return (*super().outputs(config), cosines) if self.centroids else super().outputs(config)

    @property
    def output_names(self) -> tuple[str, ...]:
        return (LOGITS, SCOPE) if self.centroids else (LOGITS,)

    def target_matrix(self, records: Sequence[Record]) -> Array:
        """One-hot. A label that the model never saw has a row of zeros."""
        gold = np.array([record.label for record in records], dtype=object)
        return np.asarray(gold[:, None] == np.array(self.labels, dtype=object), np.float32)

    def answer(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        return next(self._answers([item], [results]))

    def decode_many(self, items: Sequence[Encoded], results: Results) -> Iterable[Prediction]:
        if self.explain or not items:
            return super().decode_many(items, results)
        return self._answers(items, results)

    def _answers(self, items: Sequence[Encoded], results: Results) -> Iterator[Prediction]:
        probabilities = softmax(all_mean_logits(results))
        ranked = self.decided(probabilities)[:, None]
        if self.top_k != 1:  # the answer comes first, even if a common label is likelier
            is_answer = ranked == np.arange(len(self.labels))
            ranked = np.argsort(-probabilities - is_answer, kind="stable")[:, : self.top_k]
        values = np.take_along_axis(probabilities, ranked, 1)
        in_scopes, own_thresholds = probabilities.max(1), self.review_labels_below or {}
        if SCOPE in results[0][0]:
            # The probability alone cannot say "neither": with two labels it is never under a half.
            nearness = all_mean_logits(results, SCOPE).max(1).clip(0, 1)
            in_scopes = (1 - _PROBABILITY_SHARE) * nearness + _PROBABILITY_SHARE * in_scopes
        ranked_names = np.array(self.labels, dtype=object)[ranked].tolist()
        for item, names, scores, in_scope in zip(
            items, ranked_names, values.tolist(), in_scopes.tolist(), strict=True
        ):
            prediction = {"label": names[0], "score": scores[0], "in_scope": in_scope}
            prediction["scores"] = dict(zip(names, scores, strict=True))
            if self.review_below is not None:
                below = own_thresholds.get(names[0], self.review_below)
                prediction["review"] = item.empty or scores[0] <= below
            if self.out_of_scope_below is not None:
                prediction["out_of_scope"] = in_scope < self.out_of_scope_below
            yield prediction

    def support(self, logits: Array, whole: Array) -> float:
        return log_odds_of(logits, int(self.decided(softmax(whole)[None])[0]))

    def tallies(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Array:
        gold, guessed = (
            np.array([r.label for r in records]),
            np.array([p["label"] for p in predictions]),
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
        from sklearn import metrics

        gold, guessed = [r.label for r in records], [p["label"] for p in predictions]
        counts = Counter(gold)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about files with few rows or one class
            matthews = float(metrics.matthews_corrcoef(gold, guessed))
        right = Counter(label for label, guess in zip(gold, guessed, strict=True) if label == guess)
        macro_f1, per_class = class_scores(right, Counter(guessed), counts)
        scores: Metrics = {
            "accuracy": right.total() / len(gold),
            "macro_f1": macro_f1,
            "matthews": matthews,
            "majority_accuracy": max(counts.values()) / len(gold),
            "predicted_classes": len(set(guessed)),
        }
        named = [label for label in self.labels if label_key(label) in ("1", "true", "label_1")]
        shown = [name for name in rare_among(counts) if counts[name] >= FEWEST_RARE_ROWS]
        if len(self.labels) == 2 and named:  # then, as in GLUE, F1 is that of the positive label
            shown = [name for name in shown if name in named]
        if positive := next(iter(self.rare_labels or shown), None):
            scores["rare_label"] = positive
            chances = [prediction.get("scores", {}).get(positive) for prediction in predictions]
            if counts[positive] and None not in chances:
                is_rare = np.array(gold) == positive
                precision = metrics.average_precision_score(is_rare, chances)
                scores["average_precision"] = float(precision)
        elif len(self.labels) == 2:
            positive = named[0] if named else min(reversed(self.labels), key=counts.__getitem__)
        for key in ("f1", "precision", "recall") if positive else ():
            scores[key] = per_class.get(f"{key}/{positive}", 0.0)
        hits = np.array([label == guess for label, guess in zip(gold, guessed, strict=True)])
        if "score" in predictions[0]:
            claimed = np.array([prediction["score"] for prediction in predictions])
            scores["calibration_error"] = calibration_error(claimed, hits)
        if self.review_below is not None:
            sure = np.array([not prediction.get("review") for prediction in predictions])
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


def _flagged_class(columns: list[Column], cells: list[Any]) -> str:
    """The name of the one column that holds a 1."""
    flags = {c.name: not is_empty(cells[c.index]) and flag_value(cells[c.index]) for c in columns}
    names = [name for name, is_on in flags.items() if is_on]
    if len(names) != 1 or None in flags.values():
        raise BadRowError("needs a 1 in one of the label columns, and 0 in the others")
    return names[0]
