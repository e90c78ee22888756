"""Pre-training examples, drawn afresh as a pure function of the seed and the step."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from random import Random
from typing import Any

import numpy as np

from bertie.batch import Array, Example
from bertie.corpus.masking import Masker
from bertie.corpus.pairs import Pair, PairMaker, PairShape
from bertie.corpus.shards import Corpus
from bertie.tasks.masked_lm import masked_example

# Pairs are planned and shuffled a block at a time. A block has about this many.
_BLOCK_PAIRS = 30_000


class ExampleSource:
    """An endless row of examples of one shape: pass after pass over some documents.

    With `copies`, the passes repeat after that many, masks included, as the original's files do.
    """

    def __init__(
        self,
        corpus: Corpus,
        documents: Array,
        shape: PairShape,
        masker: Masker,
        seed: int,
        copies: int | None = None,
    ) -> None:
        self._corpus, self._shape, self._masker = corpus, shape, masker
        self._seed, self._copies = seed, copies
        self._maker = PairMaker(corpus, documents, shape)
        sizes = self._maker.part_tokens
        self.corpus_tokens = int(sizes.sum())
        rough_pairs = self.corpus_tokens / shape.room + len(sizes)
        self._blocks_a_pass = min(math.ceil(rough_pairs / _BLOCK_PAIRS), len(sizes))
        # Where each block starts. They can be worked out again, but a long run need not wait.
        self.landmarks = [0]
        self._block = lru_cache(maxsize=2)(self._plan_block)

    def example(self, number: int) -> Example:
        while number >= self.landmarks[-1]:
            self.landmarks.append(self.landmarks[-1] + len(self._block(len(self.landmarks) - 1)))
        block = bisect_right(self.landmarks, number) - 1
        index, pair = self._block(block)[number - self.landmarks[block]]
        first = self._corpus.tokens(pair.first_start, pair.first_end).tolist()
        second = self._corpus.tokens(pair.second_start, pair.second_end).tolist() or None
        sequence = self._masker.tokenizer.sequence(first, second, {})
        generator = np.random.default_rng([*self._keys(block), index])
        rows, originals = self._masker.apply(sequence.ids, generator)
        return masked_example(sequence, rows, originals, pair.is_random if second else None)

    def first_pass(self, most: int) -> list[Example]:
        """The examples of one pass, or the first `most` of them."""
        examples: list[Example] = []
        for block in range(self._blocks_a_pass):
            count = min(len(self._block(block)), most - len(examples))
            examples += map(self.example, range(len(examples), len(examples) + count))
            if len(examples) == most:
                break
        return examples

    @cached_property
    def mean_tokens(self) -> float:
        markers = self._masker.tokenizer.pair_markers if self._shape.paired else 2
        return float(np.mean([pair.tokens for _, pair in self._block(0)])) + markers

    @cached_property
    def examples_a_pass(self) -> int:
        """About how many."""
        return len(self._block(0)) * self._blocks_a_pass

    def _keys(self, block: int) -> tuple[int, ...]:
        sweep, place = divmod(block, self._blocks_a_pass)
        return self._seed, self._shape.room, sweep % self._copies if self._copies else sweep, place

    def _plan_block(self, block: int) -> list[tuple[int, Pair]]:
        *pass_keys, place = keys = self._keys(block)
        order = np.random.default_rng(pass_keys).permutation(len(self._maker.part_tokens))
        random = Random(str(keys))
        parts = order[place :: self._blocks_a_pass].tolist()
        pairs = list(enumerate(pair for part in parts for pair in self._maker.pairs(part, random)))
        Random(str((keys, block))).shuffle(pairs)
        return pairs


@dataclass
class Phase:
    source: ExampleSource
    batch_size: int
    share: float  # of the run's budget


class PhasedStream:
    """Phases in turn, such as the paper's length 128 and then 512."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = phases
        self._begins = np.cumsum([0, *(phase.share for phase in phases[:-1])]) - 1e-9
        self._first_steps: dict[int, int] = {}  # under a time budget, known only once reached

    def examples(self, step: int, progress: float, share: slice = slice(None)) -> list[Example]:
        index = bisect_right(self._begins, progress) - 1
        phase, done = self.phases[index], step - self._first_steps.setdefault(index, step)
        numbers = range(done * phase.batch_size, (done + 1) * phase.batch_size)
        return [phase.source.example(number) for number in numbers[share]]

    def tokens(self, steps: int) -> float:
        return steps * sum(p.share * p.batch_size * p.source.mean_tokens for p in self.phases)

    def position(self) -> Any:
        landmarks = [phase.source.landmarks for phase in self.phases]
        return {"first_steps": list(self._first_steps.items()), "landmarks": landmarks}

    def seek(self, position: Any) -> None:
        self._first_steps = dict(position["first_steps"])
        for phase, landmarks in zip(self.phases, position["landmarks"], strict=True):
            phase.source.landmarks = landmarks
