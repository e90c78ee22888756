"""The pre-training objective: its examples, its outputs and its scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Array, Example, TokenSequence
from bertie.config import EncoderConfig
from bertie.outputs import Output
from bertie.tasks.base import Arrays, Metrics

WORDS, IS_NEXT = "words", "is_next"
NEXT_SENTENCE_OUTPUT = Output(name=IS_NEXT, size=2, mixer="pooler", loss="softmax")


def words_output(config: EncoderConfig) -> Output:
    return Output(name=WORDS, size=config.vocab_size, mixer="transform", loss="softmax")


def masked_example(
    sequence: TokenSequence, rows: Array, originals: Array, is_random: bool | None
) -> Example:
    """`is_random` is None without a sentence loss. Class 0 is the true next segment."""
    read, targets = {WORDS: rows}, {WORDS: originals}
    weights = {WORDS: np.ones(len(rows), dtype=np.float32)}
    if is_random is not None:
        read[IS_NEXT], weights[IS_NEXT] = FIRST_ROW, UNIT_WEIGHT
        targets[IS_NEXT] = np.array([is_random], dtype=np.int64)
    sequence.rows = read
    return Example([sequence], targets, weights)


@dataclass(frozen=True)
class MaskedLm:
    next_sentence: bool

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return (words_output(config), *([NEXT_SENTENCE_OUTPUT] * self.next_sentence))

    def reduce(self, example: Example, arrays: Arrays) -> Arrays:
        """Each target's loss and whether it was hit. The logits are not kept."""
        kept = {}
        for name, targets in example.targets.items():
            logits = arrays[name] - arrays[name].max(1, keepdims=True)
            own = logits[np.arange(len(targets)), targets]
            hits = logits.argmax(1) == targets
            kept[name] = np.stack([np.log(np.exp(logits, out=logits).sum(1)) - own, hits], 1)
        return kept

    def score(
        self,
        examples: Sequence[Example],
        results: Sequence[Arrays],
        mask_id: Any,
        unigram: Array | None,
    ) -> Metrics:
        """`mask_loss` counts only positions that show `[MASK]`, and so does `unigram_loss`."""
        scores: Metrics = {"examples": len(examples)}
        tables = {
            name: np.concatenate([r[name] for r in results], dtype=np.float64)
            for name in results[0]
        }
        for name, table in tables.items():
            prefix = "mlm" if name == WORDS else "nsp"
            scores[f"{prefix}_loss"], scores[f"{prefix}_accuracy"] = table.mean(0).tolist()
        shown = np.concatenate([s.ids[s.rows[WORDS]] for e in examples for s in e.sequences])
        if (hidden := shown == mask_id).any():
            scores["mask_loss"] = float(tables[WORDS][hidden, 0].mean())
            if unigram is not None:
                targets = np.concatenate([example.targets[WORDS] for example in examples])
                scores["unigram_loss"] = float(-unigram[targets[hidden]].mean())
        return scores
