"""The pre-training objective: its examples, its outputs and its scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertie.batch import Array, Batch, Example, Examples
from bertie.model.config import EncoderConfig
from bertie.outputs import Output
from bertie.tasks.columns import Arrays
from bertie.tasks.scoring.metrics import Metrics

WORDS, IS_NEXT = "words", "is_next"
NEXT_SENTENCE_OUTPUT = Output(name=IS_NEXT, size=2, mixer="pooler", loss="softmax")


def words_output(config: EncoderConfig) -> Output:
    return Output(name=WORDS, size=config.vocab_size, mixer="transform", loss="softmax")


def pretraining_examples(
    batch: Batch, rows: Array, words: Array, are_false: Array | None
) -> Examples:
    """`are_false` is None without a sentence loss. Class 0 is the true next segment."""
    batch.rows[WORDS], batch.row_offsets[WORDS] = rows, rows.searchsorted(batch.offsets)
    batch.targets[WORDS] = words
    if are_false is not None:
        batch.rows[IS_NEXT], batch.row_offsets[IS_NEXT] = (
            batch.offsets[:-1],
            np.arange(len(batch.offsets)),
        )
        batch.targets[IS_NEXT] = are_false.astype(np.int64)
    batch.weights = {name: np.ones(len(x), np.float32) for name, x in batch.targets.items()}
    return Examples(batch)


@dataclass(frozen=True)
class Objective:
    sentence_loss: str = "nsp"
    causal: bool = False

    @property
    def metric(self) -> str:
        """Predicting the next token is another task than filling a mask, so it has its own name."""
        return "lm_loss" if self.causal else "mlm_loss"

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        if self.sentence_loss == "none":
            return (words_output(config),)
        return words_output(config), NEXT_SENTENCE_OUTPUT

    def reduce(self, example: Example, arrays: Arrays) -> Arrays:
        """Each target's loss and whether it was hit. The logits are not kept."""
        kept = {}
        for name, targets in example.targets.items():
            logits = arrays[name] - arrays[name].max(1, keepdims=True)
            right = logits[np.arange(len(targets)), targets]
            hits = logits.argmax(1) == targets
            kept[name] = np.stack([np.log(np.exp(logits, out=logits).sum(1)) - right, hits], 1)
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
            prefix = self.metric.removesuffix("_loss") if name == WORDS else self.sentence_loss
            scores[f"{prefix}_loss"], scores[f"{prefix}_accuracy"] = table.mean(0).tolist()
        shown, targets = _shown_and_targets(examples)
        hidden = (shown == mask_id) | self.causal
        if hidden.any() and not self.causal:
            scores["mask_loss"] = float(tables[WORDS][hidden, 0].mean())
        if hidden.any() and unigram is not None:
            scores["unigram_loss"] = float(-unigram[targets[hidden]].mean())
        return scores


def achieved_masking(examples: Sequence[Example], mask_id: Any) -> dict[str, float]:
    """The share of all tokens that are selected, and what the selected ones show."""
    shown, targets = _shown_and_targets(examples)
    masked, same = shown == mask_id, shown == targets
    return {
        "rate": len(shown) / sum(example.tokens for example in examples),
        "mask": float(masked.mean()),
        "random": float((~masked & ~same).mean()),
        "same": float((~masked & same).mean()),
    }


def _shown_and_targets(examples: Sequence[Example]) -> tuple[Array, Array]:
    shown = np.concatenate([s.ids[s.rows[WORDS]] for e in examples for s in e.sequences])
    return shown, np.concatenate([example.targets[WORDS] for example in examples])
