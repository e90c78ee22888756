"""Pre-training examples, drawn afresh as a pure function of the seed and the step."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

import numpy as np

from bertie.batch import Array, Example, Examples, ranges
from bertie.datasets.corpus.excerpts import Excerpt, ExcerptMaker, InputShape
from bertie.datasets.corpus.masking import Masker, NextTokens
from bertie.datasets.corpus.sampling import RivalSampler
from bertie.datasets.corpus.shards import Corpus
from bertie.tasks.objective import WORDS, pretraining_examples

# Excerpts are planned and shuffled a block at a time. A block has about this many.
_BLOCK_EXCERPTS = 30_000
_RAMP_START = 1 / 64  # of the full batch


class ExampleSource:
    """An endless row of examples of one shape: pass after pass over some documents.

    With `copies`, the passes repeat after that many, masks included, as the original's files do.
    """

    def __init__(
        self,
        corpus: Corpus,
        documents: Array,
        shape: InputShape,
        selector: Masker | NextTokens,
        seed: int,
        copies: int | None = None,
    ) -> None:
        self._corpus, self._shape, self._selector = corpus, shape, selector
        self._seed, self._copies = seed, copies
        self._maker = ExcerptMaker(corpus, documents, shape)
        sizes = self._maker.part_tokens
        rough_count = int(sizes.sum()) / shape.room + len(sizes)
        self._blocks_a_pass = min(math.ceil(rough_count / _BLOCK_EXCERPTS), len(sizes))
        # Where each block starts. They can be worked out again, but a long run need not wait.
        self.landmarks = [0]
        self._latest_blocks: dict[int, list[tuple[int, Excerpt]]] = {}

    def examples(self, numbers: range) -> Sequence[Example]:
        """The examples of these numbers, drawn, masked and packed as whole arrays."""
        excerpts, seeds = list[Excerpt](), []
        for number in numbers:
            while number >= self.landmarks[-1]:
                self.landmarks.append(
                    self.landmarks[-1] + len(self._block(len(self.landmarks) - 1))
                )
            block = bisect_right(self.landmarks, number) - 1
            index, excerpt = self._block(block)[number - self.landmarks[block]]
            excerpts.append(excerpt)
            seeds.append((*self._keys(block), index))
        if not excerpts:
            return []
        starts, ends = np.array([span for excerpt in excerpts for span in excerpt.ranges]).T
        pieces = self._corpus.tokens_at(ranges(starts, ends - starts)[0])
        runs = np.array([len(excerpt.ranges) for excerpt in excerpts])
        batch = self._selector.tokenizer.batch_of_runs(
            pieces, ends - starts, runs, self._shape.paired
        )
        rows, words = self._selector.apply(batch, np.array(seeds, np.uint64))
        are_false = np.array([excerpt.is_false for excerpt in excerpts])
        has_loss = self._shape.sentence_loss != "none"
        return pretraining_examples(batch, rows, words, are_false if has_loss else None)

    def first_pass(self, most: int) -> list[Example]:
        """The examples of one pass, or the first `most` of them."""
        count = 0
        for block in range(self._blocks_a_pass):
            if (count := count + len(self._block(block))) >= most:
                break
        return list(self.examples(range(min(count, most))))

    @cached_property
    def mean_tokens(self) -> float:
        excerpts = [excerpt for _, excerpt in self._block(0)]
        specials = float(np.mean([len(excerpt.ranges) for excerpt in excerpts])) + 1
        if self._shape.paired:
            specials = self._selector.tokenizer.pair_special_tokens
        return float(np.mean([excerpt.tokens for excerpt in excerpts])) + specials

    @cached_property
    def examples_a_pass(self) -> int:
        """The number of examples in one pass, estimated from its first block."""
        return len(self._block(0)) * self._blocks_a_pass

    def _keys(self, block: int) -> tuple[int, ...]:
        sweep, place = divmod(block, self._blocks_a_pass)
        return self._seed, self._shape.room, sweep % self._copies if self._copies else sweep, place

    def _block(self, block: int) -> list[tuple[int, Excerpt]]:
        """A block's excerpts, shuffled, each with its place before the shuffle."""
        # An lru_cache would hold `self` in a cycle, and so keep the corpus mapped after a run.
        if block not in self._latest_blocks:
            last = list(self._latest_blocks.items())[-1:]
            self._latest_blocks = dict([*last, (block, self._plan_block(block))])
        return self._latest_blocks[block]

    def _plan_block(self, block: int) -> list[tuple[int, Excerpt]]:
        *pass_keys, place = keys = self._keys(block)
        order = np.random.default_rng(pass_keys).permutation(len(self._maker.part_tokens))
        random = Random(str(keys))
        parts = order[place :: self._blocks_a_pass].tolist()
        excerpts = list(enumerate(self._maker.excerpts(parts, random)))
        Random(str((keys, block))).shuffle(excerpts)
        return excerpts


@dataclass
class Phase:
    source: ExampleSource
    batch_size: int
    share: float  # of the run's budget


class PhasedStream:
    """Phases in turn, such as the paper's length 128 and then 512.

    Over the first share `ramp` of the budget, the batch grows to its full size.
    """

    def __init__(
        self, phases: Sequence[Phase], ramp: float = 0.0, sampler: RivalSampler | None = None
    ) -> None:
        self.phases, self._ramp, self._sampler = phases, ramp, sampler
        self._begins = np.cumsum([0, *(phase.share for phase in phases[:-1])]) - 1e-9
        self._first_steps: dict[int, int] = {}  # under a time budget, known only once reached
        self._last = (-1, 0, 0)  # on a ramp: the last step drawn, and its first and end numbers
        # One thread does all the drawing, and guesses what the next step will ask for.
        self._drawer = ThreadPoolExecutor(1, "bertie-drawer")
        self._ahead: dict[tuple[int, range], Future[Sequence[Example]]] = {}

    def examples(self, step: int, progress: float, share: slice = slice(None)) -> Sequence[Example]:
        index = bisect_right(self._begins, progress) - 1
        phase, done = self.phases[index], step - self._first_steps.setdefault(index, step)
        first, size = done * phase.batch_size, phase.batch_size
        if self._ramp:
            grown = min(_RAMP_START + (1 - _RAMP_START) * progress / self._ramp, 1)
            last_step, last_first, last_end = self._last
            first = 0 if not done else last_first if step == last_step else last_end
            size = math.ceil(size * grown)
            self._last = (step, first, first + size)
        numbers, following = (range(start, start + size)[share] for start in (first, first + size))
        drawn = self._ahead.pop((index, numbers), None)
        drawn = drawn or self._drawer.submit(phase.source.examples, numbers)
        if size == phase.batch_size:
            self._ahead = {
                (index, following): self._drawer.submit(phase.source.examples, following)
            }
        examples = drawn.result()
        if self._sampler and isinstance(examples, Examples):
            examples.batch.rivals = {WORDS: self._sampler.draw(step)}
        return examples

    def sample(self, count: int) -> list[Example]:
        """The first examples of each phase, in about the shares in which a run sees them."""
        drawn = np.array([phase.share * phase.batch_size for phase in self.phases])
        counts = np.ceil(count * drawn / drawn.sum()).astype(int)
        return [
            example
            for phase, phase_count in zip(self.phases, counts, strict=True)
            for example in self._drawer.submit(phase.source.examples, range(phase_count)).result()
        ]

    def tokens(self, steps: int) -> float:
        return steps * sum(self._examples_a_step(p) * p.source.mean_tokens for p in self.phases)

    def passes(self, steps: int) -> float:
        return steps * sum(self._examples_a_step(p) / p.source.examples_a_pass for p in self.phases)

    def position(self) -> Any:
        return {
            "first_steps": list(self._first_steps.items()),
            "landmarks": self._drawer.submit(
                lambda: [list(p.source.landmarks) for p in self.phases]
            ).result(),
            "last": self._last,
        }

    def seek(self, position: Any) -> None:
        wait(self._ahead.values())
        self._first_steps = dict(position["first_steps"])
        self._last = position.get("last", self._last)
        for phase, landmarks in zip(self.phases, position["landmarks"], strict=True):
            phase.source.landmarks = landmarks

    def _examples_a_step(self, phase: Phase) -> float:
        return phase.share * phase.batch_size * (1 - self._ramp * (1 - _RAMP_START) / 2)
