"""What classification and regression share: one linear layer on the pooled vector."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Array, Example, objects
from bertie.errors import PairingError, counted
from bertie.formats.tables.labels import label_key
from bertie.formats.tables.markup import is_markup
from bertie.formats.tables.records import (
    Conventions,
    Dataset,
    Reading,
    Record,
    records_of,
    text_record,
)
from bertie.formats.tables.table import BadRowError, Column, Roles, Table
from bertie.model.config import OWN_MODEL_TYPE, EncoderConfig
from bertie.model.folder import FORMAT_WITH_SIDE, ModelFolder
from bertie.model.tokenizer import Tokenizer
from bertie.notes import note
from bertie.outputs import Loss, Output
from bertie.settings import LongText
from bertie.tasks.base import LOGITS, TrainableTask, require_segments, through_head
from bertie.tasks.columns import Answers, Arrays, Chunk, Encoded, Prediction, Results, Stacked
from bertie.tasks.scoring.calibration import sigmoid, softmax
from bertie.tasks.scoring.losses import HeadLoss, losses_and_slopes, one_hot
from bertie.tasks.scoring.noise import chances_of_wrong_labels
from bertie.tasks.sequences.occlusion import occlusions
from bertie.tasks.sequences.windows import fitted_chunk
from bertie.tasks.side import Side, side_logits
from bertie.tasks.teaching import SOFT_TEMPERATURE, Teachable, mixed_target

LabelReader = Callable[[list[Any]], Any]

_MOST_EVIDENCE = 10
LEAST_WRONG = 0.02  # the share of a file's labels, even where its rows show none
CHANCE_WORTH_A_LOOK = 0.25
_WRONG_DEVIATIONS = 2.5  # of a number


@dataclass(frozen=True, kw_only=True)
class PooledTask(TrainableTask, Teachable):
    architecture = "BertForSequenceClassification"
    reads_whole_texts = True
    loss: ClassVar[Loss]  # softmax for one class, sigmoid for a set of them, or squared
    long_text: LongText = "windows"
    paired: bool | None = None  # unknown for others' models
    explain: bool = False
    # A model that has learnt from short texts reads one of more tokens a sentence at a time.
    sentences_beyond: int | None = None
    side: Side | None = None  # whose logits are added to the network's

    @classmethod
    @abstractmethod
    def label_reader(
        cls, source: str, columns: list[Column], conventions: Conventions
    ) -> LabelReader:
        """A function from a row's cells to its label, which is None where it has none."""

    @abstractmethod
    def target(self, label: Any) -> Array:
        """One row of targets."""

    @abstractmethod
    def answers(self, outputs: Arrays, empty: Sequence[bool]) -> Sequence[Prediction]:
        """The predictions that some texts' outputs come to, given a row for each text."""

    def answers_to(self, logits: Array) -> Sequence[Prediction]:
        return self.answers({LOGITS: logits}, [False] * len(logits))

    def logits(self, results: Sequence[Arrays]) -> Array:
        """One text's outputs, as transformers would give them."""
        return self.pooled([results])[LOGITS][0]

    def pooled(self, results: Results) -> dict[str, Array]:
        """Each output, with a row for each text: the mean of its windows, or what decides it."""
        stacked = Stacked.of(results)
        pooled = {name: stacked.means(name) for name in stacked.arrays}
        for row in np.flatnonzero(np.diff(stacked.starts) > 1) if self.sentences_beyond else ():
            own = slice(*stacked.starts[row : row + 2])
            for name, x in self.deciding({n: x[own, 0] for n, x in stacked.arrays.items()}).items():
                pooled[name][row] = x
        return pooled

    def deciding(self, sentences: Arrays) -> Arrays:
        """The outputs that differ from the mean, from those of each sentence of one text."""
        return {}

    def support(self, logits: Array, whole: Array) -> float:
        """How strongly some logits speak for the answer that those of the `whole` text give."""
        return float(logits[whole.argmax()])

    @property
    def head_loss(self) -> HeadLoss:
        """What a probe minimises."""
        return self.loss

    @classmethod
    def label_named(cls, name: str) -> Any:
        """The label of a row that has just this class."""
        return name

    def named_labels(self) -> list[tuple[str, Any]]:
        """Each class's name, and the label of a row that has just that class."""
        return [(name, self.label_named(name)) for name in self.label_names]

    def soft_answer(self, logits: Array) -> Array:
        """A teacher's logits as the targets that a student learns."""
        if self.loss == "softmax":
            return softmax(logits / SOFT_TEMPERATURE)
        return sigmoid(logits) if self.loss == "sigmoid" else logits

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        texts = (
            cell for column in roles["text"] for cell in column.values if isinstance(cell, str)
        )
        return {
            "markup": any(map(is_markup, texts)) or None,
            "missing_label": known.get("missing_label"),
        }

    @classmethod
    def read(cls, table: Table, reading: Reading) -> Dataset:
        if reading.why_unlabelled:
            return super().read(table, reading)
        columns = [table.columns[place] for place in reading.places["label"]]
        label_of = cls.label_reader(table.source, columns, reading.conventions)
        missing = label_key(reading.conventions.get("missing_label", ""))

        def read_label(cells: list[Any], record: Record) -> Any:
            if not ((record.text + (record.pair or "")).strip() or record.features):
                raise BadRowError("the text is empty")
            is_marked = missing and all(label_key(str(cells[c.index])) == missing for c in columns)
            return None if is_marked else label_of(cells)

        dataset = records_of(
            table, reading, lambda cells: text_record(cells, reading, True), read_label
        )
        if marked := len(dataset.unlabelled) - len(dataset.empty_labels):
            note(
                f"{table.source}: {counted(marked, 'row')} marked {missing!r}, taken as having no "
                "label. If that is a class, add --missing-label=none."
            )
        return dataset

    def at_usual_length(self, config: EncoderConfig) -> Self:
        return replace(self, max_length=min(config.usual_length, config.max_position_embeddings))

    def suited_to(self, dataset: Dataset, folder: ModelFolder) -> Self:
        usual = super().suited_to(dataset, folder).max_length
        return replace(self, max_length=min(usual, folder.longest_text))

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        if self.paired:
            require_segments(config, tokenizer)

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if self.paired and any(record.pair is None for record in records):
            raise PairingError(
                f"The model was trained on pairs, but {source} has single texts. Give the second "
                "text with --pair or --text-pair, or as a tuple in Python."
            )
        if self.paired is False and any(record.pair is not None for record in records):
            raise PairingError(
                f"The model was trained on single texts, but {source} has pairs. Give one text, "
                "or name its column with --text. In Python, many texts go in a list, not a tuple."
            )

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        size = len(self.labels)
        output = Output(name=LOGITS, size=size, mixer="pooler", dropout=True, loss=self.loss)
        return through_head(
            self, replace(output, exported_name="text_logits") if self.side else output
        )

    def to_config(self) -> dict[str, Any]:
        # transformers, and a bertie that knows only the first format, would leave the side out.
        stored = super().to_config()
        if self.side:
            stored["model_type"], stored["bertie"]["format"] = OWN_MODEL_TYPE, FORMAT_WITH_SIDE
        return stored

    def continuing(self, earlier: TrainableTask | None, config: EncoderConfig) -> Self | None:
        is_partial = isinstance(earlier, PooledTask) and earlier.side
        return None if is_partial else super().continuing(earlier, config)

    def with_side(self, results: Stacked, records: Sequence[Record]) -> Stacked:
        """The network's results, with what the side block adds to every window of each record."""
        if not (self.side and records):
            return results
        added = side_logits(self.side, records).repeat(np.diff(results.starts), 0)[:, None]
        return replace(results, arrays={**results.arrays, LOGITS: results.arrays[LOGITS] + added})

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> Sequence[Encoded]:
        """To explain, each item also holds the sequences of its text without each word."""
        chunk = fitted_chunk(records, self, tokenizer, 0, self.sentences_beyond)
        chunk.batch = chunk.batch.reading(self.output_names, most=1)
        if not self.explain:
            return chunk
        for item in chunk:
            variants, rows = (
                occlusions(item.record, self, tokenizer, self.sentences_beyond),
                item.sequences[0].rows,
            )
            item.layout = (len(item.sequences), variants)
            item.sequences += [tokenizer.sequence(*p, rows) for v in variants for p in v.rest]
        return list(chunk)

    @property
    def output_names(self) -> tuple[str, ...]:
        return (LOGITS,)

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        return self.decode_many([item], [results])[0]

    def decode_many(self, items: Sequence[Encoded], results: Results) -> Sequence[Prediction]:
        if not items:
            return []
        rows = zip(items, results, strict=True)
        read = [own[: item.layout[0]] for item, own in rows] if self.explain else results
        answers = Answers.of(self.answers(self.pooled(read), Chunk.of(items).empty))
        if not self.explain:
            return answers
        evidence = objects(map(self._evidence, items, results))
        return replace(answers, columns={**answers.columns, "evidence": evidence})

    def _evidence(self, item: Encoded, results: Sequence[Arrays]) -> list[dict[str, Any]]:
        windows, variants = item.layout
        own, evidence = Stacked.of([results[:windows]]).arrays, []
        whole = self.pooled([results[:windows]])[LOGITS][0]
        for number, (place, _, window) in enumerate(variants, 1):
            if window is None:
                copy = results[number * windows : (number + 1) * windows]
                rest = self.pooled([copy])[LOGITS][0]
            else:
                others = {name: np.delete(x, window, 0) for name, x in own.items()}
                rest = self.pooled(Stacked(others, np.array([0, windows - 1])))[LOGITS][0]
            evidence.append(
                place | {"weight": self.support(whole, whole) - self.support(rest, whole)}
            )
        if self.loss != "squared":  # a number has no side to speak against
            evidence = [word for word in evidence if word["weight"] > 0]
        evidence.sort(key=lambda word: -abs(word["weight"]))
        return evidence[:_MOST_EVIDENCE]

    def target_matrix(self, records: Sequence[Record]) -> Array:
        """What a linear head learns: [rows, outputs], or for one class its number."""
        rows = [self.target(record.label) for record in records]
        return np.concatenate([np.zeros((0, len(self.labels)), np.float32), *rows])

    def weight(self, label: Any) -> float:
        return 1.0

    def examples(self, item: Encoded) -> list[Example]:
        """Each window learns the text's label, and a text weighs the same however long it is."""
        targets = {LOGITS: self.target(item.record.label)}
        weight = self.weight(item.record.label) / len(item.sequences)
        weights = {LOGITS: np.array([weight], dtype=np.float32)}
        added = side_logits(self.side, [item.record]).astype(np.float32) if self.side else None
        return [Example([sequence], targets, weights, added=added) for sequence in item.sequences]

    def row_losses(self, records: Sequence[Record], results: Results) -> Array:
        logits = self.pooled(results)[LOGITS]
        weights = [self.weight(record.label) for record in records]
        return losses_and_slopes(logits, self.target_matrix(records), self.head_loss)[0] * weights

    def doubts(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        """How doubtful each row's label is, and whether it deserves a look.

        That is the chance that the label is wrong, or a number's error in deviations.
        """
        if self.loss == "softmax":
            scores = chances_of_wrong_labels(logits, targets, LEAST_WRONG)
            return scores, (scores > CHANCE_WORTH_A_LOOK) & (logits.argmax(1) != targets)
        if self.loss == "sigmoid" and np.isin(targets, (0, 1)).all():
            # Each label of each row is a choice between two classes: off and on.
            two_logits = np.column_stack([np.zeros(logits.size), logits.ravel()])
            each = chances_of_wrong_labels(
                two_logits, targets.ravel().astype(int), LEAST_WRONG / targets.shape[1]
            )
            scores = 1 - np.prod(1 - each.reshape(targets.shape), axis=1)
            return scores, (scores > CHANCE_WORTH_A_LOOK) & (logits.max(1) > 0)
        answers = sigmoid(logits) if self.loss == "sigmoid" else logits
        errors = np.abs(answers - targets).mean(1, dtype=np.float64)
        scores = errors / max(np.sqrt(np.mean(errors**2)), 1e-12)
        return scores, scores > _WRONG_DEVIATIONS

    def uncertainty(self, logits: Array) -> Array | None:
        """How unsure each unlabelled row's answer is, where the logits tell."""
        return None

    def soft_targets(self, item: Encoded, results: Sequence[Arrays]) -> Arrays:
        return {name: mean_logits(results, name)[None].astype(np.float32) for name in results[0]}

    def soft_examples(self, item: Encoded, taught: Arrays) -> list[Example]:
        answer = self.soft_answer(taught[LOGITS])
        gold = None if item.record.label is None else self.target_matrix([item.record])
        if self.loss == "softmax" and gold is not None:  # which may be a label that it lacks
            gold = one_hot(gold, len(self.labels)) if gold[0] >= 0 else None
        targets = {**taught, LOGITS: mixed_target(answer, gold)}
        weights = dict.fromkeys(targets, UNIT_WEIGHT / len(item.sequences))
        rows = dict.fromkeys(targets, FIRST_ROW)
        return [Example([replace(one, rows=rows)], targets, weights) for one in item.sequences]


def mean_logits(results: Sequence[Arrays], name: str = LOGITS) -> Array:
    """One text's logits, averaged over its windows."""
    return np.asarray(np.concatenate([r[name] for r in results]).mean(0, dtype=np.float64))


def all_mean_logits(results: Results, name: str = LOGITS) -> Array:
    """[texts, outputs]."""
    return Stacked.of(results).means(name)


def ranking(chances: Array, top_k: int | None, first: Array | None = None) -> Array:
    """The numbers of each row's labels, the best first unless another is to come `first`."""
    boost = 0 if first is None else first[:, None] == np.arange(chances.shape[1])
    return np.argsort(-chances - boost, kind="stable")[:, :top_k]


def ranked_scores(labels: Sequence[str], chances: Array, ranked: Array) -> list[dict[str, float]]:
    """Each row's labels with their scores, in the order of a `ranking`."""
    names, values = np.array(labels, object)[ranked], np.take_along_axis(chances, ranked, 1)
    return list(map(dict, map(zip, names.tolist(), values.tolist())))
