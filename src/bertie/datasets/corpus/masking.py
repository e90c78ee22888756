"""Selecting the tokens to predict, and hiding them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertie.batch import Array
from bertie.errors import ModelError
from bertie.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class Masker:
    tokenizer: Tokenizer
    rate: float = 0.15
    mix: tuple[float, ...] = (0.8, 0.1, 0.1)  # [MASK], a random token, the same token
    whole_words: bool = False

    def __post_init__(self) -> None:
        if self.tokenizer.mask_id is None:
            raise ModelError("The vocabulary has no [MASK], so it cannot be used for pre-training.")

    def apply(self, ids: Array, generator: np.random.Generator) -> tuple[Array, Array]:
        """Masks `ids` in place. Returns the selected positions, ascending, and their tokens."""
        tokenizer = self.tokenizer
        candidates = np.flatnonzero((ids != tokenizer.cls_id) & (ids != tokenizer.sep_id))
        # As in the original, [CLS] and [SEP] count towards the length. Here nothing caps the count.
        count = max(1, round(self.rate * len(ids)))
        if self.whole_words:
            chosen = self._whole_words(ids, candidates, count, generator)
        else:
            chosen = generator.permutation(candidates)[:count]
        rows = np.sort(chosen)
        originals, draws = ids[rows].astype(np.int64), generator.random(len(rows))
        replaced = rows[(draws >= self.mix[0]) & (draws < self.mix[0] + self.mix[1])]
        ids[rows[draws < self.mix[0]]] = tokenizer.mask_id
        ids[replaced] = generator.integers(0, tokenizer.size, len(replaced))
        return rows, originals

    def _whole_words(
        self, ids: Array, candidates: Array, count: int, generator: np.random.Generator
    ) -> Array:
        begins = ~self._continues[ids[candidates]] | (np.diff(candidates, prepend=-2) > 1)
        edges = [*np.flatnonzero(begins).tolist(), len(candidates)]
        order = generator.permutation(len(edges) - 1).tolist()
        chosen: list[int] = []
        for word in order:
            if len(chosen) + edges[word + 1] - edges[word] <= count:
                chosen += range(edges[word], edges[word + 1])
            if len(chosen) == count:
                break
        # Where every word is longer than the count, one word is still taken.
        return candidates[chosen or range(edges[order[0]], edges[order[0] + 1])]

    @cached_property
    def _continues(self) -> Array:
        if not self.tokenizer.continues.any():
            raise ModelError("Whole-word masking needs a vocabulary that marks where words start.")
        return self.tokenizer.continues


@dataclass(frozen=True)
class NextTokens:
    """The left-to-right objective: nothing is hidden, and each position predicts the next."""

    tokenizer: Tokenizer

    def apply(self, ids: Array, generator: np.random.Generator) -> tuple[Array, Array]:
        rows = np.flatnonzero(ids[1:] != self.tokenizer.sep_id)  # a special token is never a target
        return rows, ids[rows + 1].astype(np.int64)
