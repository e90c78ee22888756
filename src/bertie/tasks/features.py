"""The feature-based approach: hidden states for each token, or for each word's first piece."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bertie.formats.tables.records import Dataset, Reading, Record
from bertie.formats.tables.table import Table
from bertie.formats.tables.tagged import read_tagged
from bertie.model.tokenizer import Tokenizer
from bertie.tasks.columns import Arrays, Encoded, Prediction, Results
from bertie.tasks.embed import STATES, Embed
from bertie.tasks.sequences.windows import read_each_once
from bertie.tasks.sequences.words import split_words

PAIR_SEPARATOR = " ||| "


@dataclass(frozen=True, kw_only=True)
class Features(Embed):
    """Pooling `none` gives every token, special tokens included, and `words` every word."""

    name = "features"
    reads_whole_texts = False

    @classmethod
    def read(cls, table: Table, reading: Reading) -> Dataset:
        return read_tagged(table, reading)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        seconds = [Record(record.pair or "") for record in records]
        split = zip(split_words(records, tokenizer), split_words(seconds, tokenizer), strict=True)
        items = []
        for record, (first, second) in zip(records, split, strict=True):
            part = (first.ids, None if record.pair is None else second.ids)
            ids = tokenizer.sequence(*part, {}).ids.tolist()
            if self.pooling == "none":
                names = dict(enumerate(map(tokenizer.token, ids)))
            else:
                sides = (
                    (first, record.text, 1),
                    (second, record.pair or "", len(ids) - 1 - len(second.ids)),
                )
                names = {
                    shift + piece: text[start:end]
                    for words, text, shift in sides
                    for piece, (start, end) in zip(
                        words.firsts.tolist(), words.offsets, strict=True
                    )
                }
            wanted = np.isin(np.arange(len(ids)), list(names))
            sequences, places, truncated = read_each_once(part, wanted, STATES, self, tokenizer)
            items.append(Encoded(record, sequences, truncated, not any(part), (names, places)))
        return items

    def decode_many(self, items: Sequence[Encoded], results: Results) -> Sequence[Prediction]:
        return list(map(self.decode, items, results))

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        names, places = item.layout
        vectors = np.concatenate([result[STATES] for result in results])[np.argsort(places)]
        return {
            self._unit: [names[place] for place in sorted(places)],
            "embedding": self.finished(vectors),
        }

    @property
    def _unit(self) -> str:
        return "tokens" if self.pooling == "none" else "words"

    def as_original(self, index: int, result: Prediction) -> dict[str, Any]:
        """One line of the original's `extract_features.py`."""
        names = result[self._unit]
        features = []
        for name, vector in zip(names, result["embedding"], strict=True):
            values = np.split(vector.astype(np.float64).round(6), len(self.layers))
            layers = [{"index": i, "values": v} for i, v in zip(self.layers, values, strict=True)]
            features.append({"token": name, "layers": layers})
        flags = {key: result[key] for key in ("truncated", "empty") if key in result}
        return {"linex_index": index, "features": features} | flags


def split_at_separator(record: Record) -> Record:
    """Reads a pair as the original's input has it, with ` ||| ` between the halves."""
    if record.pair is not None or record.words is not None or PAIR_SEPARATOR not in record.text:
        return record
    text, _, pair = record.text.rpartition(PAIR_SEPARATOR)
    return replace(record, text=text, pair=pair)
