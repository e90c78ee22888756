"""One class in each of several columns, from one pass of the encoder and a head for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, Self

import numpy as np

from bertie.batch import Array, Example, objects
from bertie.errors import InputError, listed
from bertie.formats.tables.labels import (
    class_reader,
    match_names,
    missing_label,
    report_rare,
    sorted_names,
    spelt_as_in,
)
from bertie.formats.tables.records import Conventions, Dataset, Record
from bertie.formats.tables.table import BadRowError, Column, Roles, Table, as_structure
from bertie.model.config import OWN_MODEL_TYPE, EncoderConfig
from bertie.notes import note
from bertie.outputs import Output
from bertie.settings import FinetuneSettings
from bertie.tasks.base import LOGITS, Mistake, TrainableTask
from bertie.tasks.columns import Answers, Arrays, Encoded, Prediction, Results
from bertie.tasks.hierarchy import NONE, Tree, allowed_pairs, trees_of
from bertie.tasks.pooled import (
    CHANCE_WORTH_A_LOOK,
    LEAST_WRONG,
    LabelReader,
    PooledTask,
    all_mean_logits,
)
from bertie.tasks.scoring.calibration import (
    FEWEST_TO_CALIBRATE,
    best_temperature,
    closeness,
    fit_temperature,
    log_odds_of,
    softmax,
    threshold_for,
)
from bertie.tasks.scoring.losses import HeadLoss, split_parts
from bertie.tasks.scoring.metrics import Metrics, class_scores
from bertie.tasks.scoring.noise import chances_of_wrong_labels
from bertie.tasks.scoring.tallies import shares
from bertie.tasks.teaching import SOFT_TEMPERATURE

_LEAST_CHANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class Multitarget(PooledTask):
    """Each of its `labels` is `column=class`. A record has one for each column that it fills."""

    name = "multitarget"
    metric = "accuracy"
    loss = "softmaxes"
    answer_key = "targets"
    targets: tuple[str, ...] = ()  # the columns
    pairs: tuple[Sequence[str], ...] = ()  # a finer label, and a coarser one that it may go with
    min_precision: float | None = None
    review_below: float | None = None  # rows that score no higher are flagged

    @property
    def flags(self) -> tuple[str, ...]:
        return super().flags if self.review_below is None else ("review", *super().flags)

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        marks = (missing_label(table, column) for column in roles["label"])
        missing = known["missing_label"] if "missing_label" in known else max(marks)
        return {**super().conventions(table, roles, known), "missing_label": missing}

    @classmethod
    def label_reader(
        cls, source: str, columns: list[Column], conventions: Conventions
    ) -> LabelReader:
        readers = {c.name: class_reader(source, c, conventions["missing_label"]) for c in columns}

        def read(cells: list[Any]) -> tuple[str, ...] | None:
            found = {column: class_of(cells) for column, class_of in readers.items()}
            return (
                sorted_names(f"{column}={name}" for column, name in found.items() if name) or None
            )

        return read

    @classmethod
    def for_gold(cls, dataset: Dataset) -> Self:
        task = cls(targets=tuple(dataset.reading.names("label")))
        found = [task._parted(name) for name in {n for r in dataset.records for n in r.label}]
        by_column = {c: sorted_names(n for column, n in found if column == c) for c in task.targets}
        return replace(
            task, labels=tuple(f"{c}={n}" for c, names in by_column.items() for n in names)
        )

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        task, records = cls.for_gold(dataset), dataset.records
        if poor := [
            column for column, size in zip(task.targets, task._sizes, strict=True) if size < 2
        ]:
            raise InputError(
                f"{dataset.source}: column {listed(poor)} has fewer than two labels. Add rows, or "
                "leave it out of --label."
            )
        report_rare((name for record in records for name in record.label), dataset.source)
        pairs = sorted(allowed_pairs(task._numbered(records)))
        for fine, coarse in dict.fromkeys(tuple(task._owners[list(pair)]) for pair in pairs):
            note(
                f"{task.targets[fine]!r} narrows down {task.targets[coarse]!r}, so their answers "
                "will always go together."
            )
        return replace(
            task,
            pairs=tuple((task.labels[child], task.labels[parent]) for child, parent in pairs),
            paired=records[0].pair is not None,
            min_precision=settings.min_precision,
        )

    def to_config(self) -> dict[str, Any]:
        # transformers would take one softmax over the labels of all columns.
        return super().to_config() | {"model_type": OWN_MODEL_TYPE}

    def continuing(self, earlier: TrainableTask | None, config: EncoderConfig) -> Self | None:
        is_alike = isinstance(earlier, Multitarget) and earlier.labels == self.labels
        return super().continuing(earlier, config) if is_alike else None

    def check_records(self, records: Sequence[Record], source: str) -> None:
        super().check_records(records, source)
        labelled = [record for record in records if record.label]
        names = match_names((name for r in labelled for name in r.label), self.labels, source)
        for record in labelled:
            record.label = sorted_names(names[name] for name in record.label)
        if foreign := [
            name for name in names.values() if self._parted(name)[0] not in self.targets
        ]:
            raise InputError(
                f"{source} has the label {foreign[0]!r}, and the model's columns are "
                f"{listed(self.targets)}. Rename the file's columns, or check --label."
            )

    def strata(self, records: Sequence[Record]) -> list[str]:
        return ["\n".join(record.label) for record in records]

    @property
    def head_loss(self) -> HeadLoss:
        return self._sizes

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        (output,) = super().outputs(config)
        return (replace(output, parts=self._sizes, exported_name="target_logits"),)

    def target(self, label: Sequence[str]) -> Array:
        row = np.zeros((1, len(self.labels)), np.float32)
        row[0, [self._numbers[name] for name in label if name in self._numbers]] = 1
        return row

    def named_labels(self) -> list[tuple[str, Any]]:
        return [(self._parted(name)[1], (name,)) for name in self.labels]

    def soft_answer(self, logits: Array) -> Array:
        return self._chances(logits.astype(np.float64) / SOFT_TEMPERATURE)

    def soft_examples(self, item: Encoded, taught: Arrays) -> list[Example]:
        examples = super().soft_examples(item, taught)
        for part in split_parts(examples[0].targets[LOGITS], self._sizes):
            part /= part.sum().clip(min=_LEAST_CHANCE)  # where the row lacks that column's label
        return examples

    def temperature(self, items: Sequence[Encoded], results: Results) -> Array:
        """Tied columns share one."""
        logits, gold = all_mean_logits(results), self.target_matrix([item.record for item in items])
        temperatures = np.ones(len(self.labels))
        for tree in self._trees:
            is_own = np.isin(self._owners, tree.columns)
            rows = gold[:, is_own].any(1)
            if rows.sum() >= FEWEST_TO_CALIBRATE:
                temperatures[is_own] = self._temperature_of(tree, logits[rows], gold[rows] * is_own)
        return temperatures

    def _temperature_of(self, tree: Tree, logits: Array, gold: Array) -> float:
        # As if one more row had been a guess. Without it, a perfect score would ask for certainty.
        wanted = gold + np.isin(self._owners, tree.columns) / np.bincount(self._owners)[
            self._owners
        ] / len(gold)

        def loss(temperature: float) -> float:
            chances = tree.chances(self._log_chances(logits / temperature))[1]
            return float(-(wanted * np.log(chances.clip(min=1e-300))).sum())

        return best_temperature(loss)

    def with_thresholds(self, items: Sequence[Encoded], results: Results) -> Self:
        if self.min_precision is None:
            return self
        predictions = list(self.decode_many(items, results))
        right = [self.mistake(i.record, p) is None for i, p in zip(items, predictions, strict=True)]
        scores = np.array([prediction["score"] for prediction in predictions])
        return replace(
            self, review_below=threshold_for(self.min_precision, scores, np.array(right))
        )

    def row_losses(self, records: Sequence[Record], results: Results) -> Array:
        chances = self._chances(all_mean_logits(results)).clip(min=_LEAST_CHANCE)
        return -(self.target_matrix(records) * np.log(chances)).sum(1)

    def doubts(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        scores, disputed = np.zeros(len(logits)), np.zeros(len(logits), bool)
        for own, wanted in zip(
            *(split_parts(x, self._sizes) for x in (logits, targets)), strict=True
        ):
            rows = wanted.any(1)
            calibrated = own[rows] / fit_temperature(own[rows], wanted[rows].argmax(1))
            wrong = chances_of_wrong_labels(calibrated, wanted[rows].argmax(1), LEAST_WRONG)
            scores[rows] = np.maximum(scores[rows], wrong)
            disputed[rows] |= (wrong > CHANCE_WORTH_A_LOOK) & (own.argmax(1) != wanted.argmax(1))[
                rows
            ]
        return scores, disputed

    def uncertainty(self, logits: Array) -> Array:
        return np.max([closeness(softmax(part)) for part in split_parts(logits, self._sizes)], 0)

    def support(self, logits: Array, whole: Array) -> float:
        parts = zip(split_parts(logits, self._sizes), split_parts(whole, self._sizes), strict=True)
        return sum(log_odds_of(own, int(of_whole.argmax())) for own, of_whole in parts)

    def answers(self, outputs: Arrays, empty: Sequence[bool]) -> Answers:
        """`score` is the chance that every column is right."""
        logs, rows = self._log_chances(outputs[LOGITS]), np.arange(len(empty))
        by_column, whole = {}, np.ones(len(empty))
        for tree in self._trees:
            of_answers, of_labels = tree.chances(logs)
            best = tree.best(of_labels)
            whole *= of_answers[rows, best]
            for column, chosen in zip(tree.columns, tree.answers[best].T, strict=True):
                by_column[column] = self._column_answers(column, chosen, of_labels)
        by_row = zip(*(by_column[column] for column in range(len(self.targets))), strict=True)
        targets = objects(dict(zip(self.targets, row, strict=True)) for row in by_row)
        columns = {"targets": targets, "score": whole}
        if self.review_below is not None:
            columns["review"] = (whole <= self.review_below) | np.array(empty)
        return Answers(columns)

    def _column_answers(self, column: int, chosen: Array, of_labels: Array) -> list[Prediction]:
        own = np.flatnonzero(self._owners == column)
        chances, names = of_labels[:, own], self._classes[own]
        # The answer comes first, even if another label is likelier but goes with no good answer.
        ranked = np.argsort(-chances - (own == chosen[:, None]), kind="stable")[:, : self.top_k]
        rows = zip(
            chosen.tolist(),
            names[ranked].tolist(),
            np.take_along_axis(chances, ranked, 1).tolist(),
            strict=True,
        )
        of_none = (1 - chances.sum(1)).clip(0, 1).tolist()
        return [
            {
                "label": None if number == NONE else labels[0],
                "score": rest if number == NONE else scores[0],
                "scores": dict(zip(labels, scores, strict=True)),
            }
            for (number, labels, scores), rest in zip(rows, of_none, strict=True)
        ]

    def as_cells(self, prediction: Prediction) -> Prediction:
        """A prediction as the columns of a sheet."""
        cells = {key: value for key, value in prediction.items() if key not in ("targets", "score")}
        answers: Prediction = {}
        for column, answer in prediction["targets"].items():
            answers |= {column: answer["label"] or "", f"{column}_score": answer["score"]}
            answers |= {f"{column}_scores": answer["scores"]} if self.top_k else {}
        return answers | cells

    def as_label(self, prediction: Prediction) -> Any:
        answers = prediction["targets"].items()
        return sorted_names(f"{column}={a['label']}" for column, a in answers if a["label"])

    def shown(self, label: Any, record: Record) -> Any:
        return dict.fromkeys(self.targets) | dict(map(self._parted, label))

    def parse(self, answer: Any, record: Record) -> Any:
        targets = as_structure(answer)
        if not (isinstance(targets, dict) and all(isinstance(a, dict) for a in targets.values())):
            raise BadRowError("the targets should give each column an object with a label")
        names = (
            spelt_as_in(self.labels, f"{c}={a['label']}")
            for c, a in targets.items()
            if a.get("label")
        )
        return {column: {"label": name} for column, name in map(self._parted, names)}

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        right = np.array([not self._wrong(r, p) for r, p in zip(records, predictions, strict=True)])
        commonest = max(Counter(record.label for record in records).values())
        scores: Metrics = {
            "accuracy": float(right.mean()),
            "majority_accuracy": commonest / len(records),
        }
        if self.review_below is not None:
            sure = np.array([not prediction.get("review") for prediction in predictions])
            scores["coverage"] = float(sure.mean())
            scores |= {"covered_precision": float(right[sure].mean())} if sure.any() else {}
        pairs: dict[str, list[tuple[str, str]]] = {column: [] for column in self.targets}
        for record, prediction in zip(records, predictions, strict=True):
            for column, name in map(self._parted, record.label):
                guess = prediction["targets"].get(column, {}).get("label")
                pairs[column].append((f"{column}={name}", f"{column}={guess or ''}"))
        per_class: Metrics = {}
        for column, found in filter(itemgetter(1), pairs.items()):
            hits = Counter(gold for gold, guess in found if gold == guess)
            gold_counts, guesses = map(Counter, zip(*found, strict=True))
            macro_f1, of_column = class_scores(hits, guesses, gold_counts)
            scores |= {
                f"accuracy/{column}": hits.total() / len(found),
                f"macro_f1/{column}": macro_f1,
            }
            per_class |= of_column
        return scores | per_class

    def tallies(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Array:
        return shares([not self._wrong(r, p) for r, p in zip(records, predictions, strict=True)])

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        if not self._wrong(record, prediction):
            return None
        expected, found = (", ".join(label) for label in (record.label, self.as_label(prediction)))
        return Mistake(prediction["score"], record.text, expected, found, record.pair)

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        if metrics["accuracy"] <= metrics["majority_accuracy"] < 1:
            return "its accuracy is no better than that of always giving the commonest answer"
        return None

    def _wrong(self, record: Record, prediction: Prediction) -> set[str]:
        return set(record.label) - set(self.as_label(prediction))

    def _log_chances(self, logits: Array) -> Array:
        parts = split_parts(logits, self._sizes)
        return np.log(np.hstack([softmax(part) for part in parts]).clip(min=1e-300))

    def _chances(self, logits: Array) -> Array:
        """Of each label, given what all the heads say."""
        logs = self._log_chances(logits)
        return np.sum([tree.chances(logs)[1] for tree in self._trees], 0)

    def _parted(self, name: str) -> tuple[str, str]:
        """A label's column and its class. Either may hold an equals sign itself."""
        fitting = [c for c in self.targets if name.casefold().startswith(f"{c}=".casefold())]
        column = max(fitting, key=len, default=name.partition("=")[0])
        return column, name[len(column) + 1 :]

    def _numbered(self, records: Sequence[Record]) -> Array:
        rows = np.full((len(records), len(self.targets)), NONE)
        for row, record in zip(rows, records, strict=True):
            numbers = [self._numbers[name] for name in record.label]
            row[self._owners[numbers]] = numbers
        return rows

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    @cached_property
    def _owners(self) -> Array:
        """The number of each label's column."""
        return np.array([self.targets.index(self._parted(name)[0]) for name in self.labels], int)

    @cached_property
    def _classes(self) -> Array:
        return np.array([self._parted(name)[1] for name in self.labels], object)

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(np.bincount(self._owners, minlength=len(self.targets)).tolist())

    @cached_property
    def _trees(self) -> list[Tree]:
        pairs = [(self._numbers[child], self._numbers[parent]) for child, parent in self.pairs]
        return trees_of(self._owners, pairs)
