"""What classification and regression share: one linear layer on the pooled vector."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bertie.batch import FIRST_ROW, Array, Example
from bertie.errors import InputError
from bertie.folders.config import EncoderConfig
from bertie.folders.tokenizer import Tokenizer
from bertie.outputs import Loss, Output
from bertie.sequences.windows import fit_to_length, tokenise_pairs
from bertie.settings import ReadSettings
from bertie.tables.columns import TextColumns, choose_columns
from bertie.tables.records import Dataset, Record, Table
from bertie.tasks.base import LOGITS, Arrays, Encoded, TrainableTask, require_segments

_READS_CLS = {LOGITS: FIRST_ROW}


@dataclass(frozen=True, kw_only=True)
class PooledTask(TrainableTask):
    architecture = "BertForSequenceClassification"
    loss: ClassVar[Loss]
    paired: bool | None = None  # unknown for others' models

    @classmethod
    @abstractmethod
    def label_reader(cls, columns: TextColumns) -> Callable[[list[Any]], Any]:
        """A function from a row's cells to its label."""

    @abstractmethod
    def target(self, label: Any) -> Array:
        """One row of targets."""

    @classmethod
    def read(cls, table: Table, settings: ReadSettings, labelled: bool) -> Dataset:
        if not labelled:
            return super().read(table, settings, labelled)
        columns = choose_columns(table, settings, labelled)
        read_label = cls.label_reader(columns)

        def read_row(cells: list[Any]) -> Record:
            record = columns.record(cells, allow_empty=False)
            record.label = read_label(cells)
            return record

        return table.records(read_row, **columns.by_setting())

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        if self.paired:
            require_segments(config)

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if self.paired and any(record.pair is None for record in records):
            raise InputError(
                f"The model was trained on pairs, but {source} has single texts. Give the second "
                "text with --pair or --text-pair, or as a tuple in Python."
            )
        if self.paired is False and any(record.pair is not None for record in records):
            raise InputError(
                f"The model was trained on single texts, but {source} has pairs. Give one text, "
                "or name its column with --text. In Python, many texts go in a list, not a tuple."
            )

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        size = len(self.labels)
        return self.through_head(
            Output(name=LOGITS, size=size, mixer="pooler", dropout=True, loss=self.loss)
        )

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        items = []
        for record, whole in zip(records, tokenise_pairs(records, tokenizer), strict=True):
            parts, truncated = fit_to_length(whole, self, tokenizer)
            sequences = [tokenizer.sequence(*part, _READS_CLS) for part in parts]
            items.append(Encoded(record, sequences, truncated, empty=not any(whole)))
        return items

    def weight(self, label: Any) -> float:
        return 1.0

    def examples(self, item: Encoded) -> list[Example]:
        """Each window learns the text's label, and a text weighs the same however long it is."""
        targets = {LOGITS: self.target(item.record.label)}
        weights = {
            LOGITS: np.array(
                [self.weight(item.record.label) / len(item.sequences)], dtype=np.float32
            )
        }
        return [Example([sequence], targets, weights) for sequence in item.sequences]


def mean_logits(results: Sequence[Arrays]) -> Array:
    """One text's logits, averaged over its windows."""
    return np.asarray(np.concatenate([r[LOGITS] for r in results]).mean(0, dtype=np.float64))


def single_label_column(columns: TextColumns) -> int:
    if len(columns.label) > 1:
        raise InputError(
            f"{columns.table.source} has its labels in {columns.table.names(columns.label)}. "
            "Name one with --label, or use --task multilabel."
        )
    return columns.label[0]
