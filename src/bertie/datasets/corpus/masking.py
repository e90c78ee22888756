"""Selecting the tokens to predict, and hiding them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from bertie.batch import Array, Batch, offsets_of, ranges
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

    def apply(self, batch: Batch, seeds: Array) -> tuple[Array, Array]:
        """Masks the batch in place. Returns the selected rows, ascending, and their tokens.

        `seeds` has a row of numbers for each sequence, which alone decide its masks.
        """
        ids, tokenizer, keys = batch.ids, self.tokenizer, np.zeros(len(seeds), np.uint64)
        for column in seeds.T:
            keys = _mixed(keys + column.astype(np.uint64))
        bits = _mixed(keys.repeat(batch.lengths) + batch.positions.astype(np.uint64))
        rows = self._selected(batch, bits)
        originals, more_bits = ids[rows], _mixed(bits[rows])
        draws = (more_bits >> 32) / 2**32
        words = ((more_bits & 2**32 - 1) * np.uint64(tokenizer.size) >> 32).astype(np.int64)
        shown = np.where(draws < self.mix[0] + self.mix[1], words, originals)
        ids[rows] = np.where(draws < self.mix[0], tokenizer.mask_id or 0, shown)
        return rows, originals

    def _selected(self, batch: Batch, bits: Array) -> Array:
        """Each sequence takes its words in a random order, but for any that are too long."""
        ids, sequences = batch.ids, len(batch.lengths)
        candidates = np.flatnonzero((ids != self.tokenizer.cls_id) & (ids != self.tokenizer.sep_id))
        starts, sizes = candidates, np.ones(len(candidates), np.int64)
        if self.whole_words:
            begins = ~self._continues[ids[candidates]] | (np.diff(candidates, prepend=-2) > 1)
            starts, sizes = candidates[begins], np.diff(np.flatnonzero(np.append(begins, True)))
        owners = np.arange(sequences).repeat(batch.lengths)[starts]
        order = np.argsort(owners << 32 | (bits[starts] >> 32).astype(np.int64))
        starts, sizes = starts[order], sizes[order]
        # As in the original, [CLS] and [SEP] count towards the length. Here nothing caps the count.
        left = np.maximum(np.round(self.rate * batch.lengths), 1).astype(np.int64)
        is_taken = np.zeros(len(starts), bool)
        while len(fitting := np.flatnonzero(~is_taken & (sizes <= left[owners]))):
            totals, own = offsets_of(sizes[fitting]), owners[fitting]
            so_far = totals[1:] - totals[own.searchsorted(np.arange(sequences))][own]
            is_taken[taken := fitting[so_far <= left[own]]] = True
            left -= np.bincount(owners[taken], sizes[taken], sequences).astype(np.int64)
        # Where every word is longer than the count, one word is still taken.
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        is_taken[firsts[~np.isin(owners[firsts], owners[is_taken])]] = True
        return np.sort(ranges(starts[is_taken], sizes[is_taken])[0])

    @cached_property
    def _continues(self) -> Array:
        if not self.tokenizer.continues.any():
            raise ModelError("Whole-word masking needs a vocabulary that marks where words start.")
        return self.tokenizer.continues


class ScoringMasker(Masker):
    """The masks that models are scored on. They never change, so that all stored scores compare."""

    def apply(self, batch: Batch, seeds: Array) -> tuple[Array, Array]:
        tokenizer, originals, chosen = self.tokenizer, batch.ids.copy(), []
        for (start, end), seed in zip(pairwise(batch.offsets), seeds.tolist(), strict=True):
            ids, generator = batch.ids[start:end], np.random.default_rng(seed)
            candidates = np.flatnonzero((ids != tokenizer.cls_id) & (ids != tokenizer.sep_id))
            rows = np.sort(generator.permutation(candidates)[: max(1, round(self.rate * len(ids)))])
            kinds = np.cumsum(self.mix).searchsorted(generator.random(len(rows)), "right")
            ids[rows[kinds == 0]] = tokenizer.mask_id
            ids[rows[kinds == 1]] = generator.integers(0, tokenizer.size, (kinds == 1).sum())
            chosen.append(start + rows)
        return np.concatenate(chosen), originals[np.concatenate(chosen)]


@dataclass(frozen=True)
class NextTokens:
    """The left-to-right objective: nothing is hidden, and each position predicts the next."""

    tokenizer: Tokenizer

    def apply(self, batch: Batch, seeds: Array) -> tuple[Array, Array]:
        following = batch.ids[1:]  # a special token is never a target
        rows = np.flatnonzero((following != self.tokenizer.sep_id) & (batch.positions[1:] > 0))
        return rows, following[rows]


def _mixed(values: Array) -> Array:
    """64 random bits for each value, by SplitMix64 (Steele et al. 2014)."""
    x = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
