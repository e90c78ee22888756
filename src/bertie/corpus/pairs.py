"""Choosing the stretches of a corpus that make examples. Only offsets are read, not tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from bertie.batch import Array, pair_lengths
from bertie.corpus.shards import Corpus

# Longer documents are shuffled in parts, so that no book fills a stretch of training alone.
_LONGEST_PART_SENTENCES = 2000


class Pair(NamedTuple):
    """Two ranges of the corpus's tokens. Without a sentence loss the second is empty."""

    first_start: int
    first_end: int
    second_start: int = 0
    second_end: int = 0
    is_random: bool = False

    @property
    def tokens(self) -> int:
        return self.first_end - self.first_start + self.second_end - self.second_start


@dataclass(frozen=True)
class PairShape:
    room: int  # for tokens, between the markers
    paired: bool
    short_share: float


class PairMaker:
    def __init__(self, corpus: Corpus, documents: Array, shape: PairShape) -> None:
        self._corpus, self._documents, self._shape = corpus, documents, shape
        firsts, ends = corpus.document_starts[documents], corpus.document_starts[documents + 1]
        counts = -(-(ends - firsts) // _LONGEST_PART_SENTENCES)
        self._owners = np.repeat(np.arange(len(documents)), counts)
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        self._firsts = firsts[self._owners] + within * _LONGEST_PART_SENTENCES
        self._ends = np.minimum(self._firsts + _LONGEST_PART_SENTENCES, ends[self._owners])
        self.part_tokens = corpus.sentence_starts[self._ends] - corpus.sentence_starts[self._firsts]

    def pairs(self, part: int, random: Random) -> Iterator[Pair]:
        """One pass over a document, or over one part of a very long one."""
        shape = self._shape
        starts = self._corpus.sentence_starts[self._firsts[part] : self._ends[part] + 1].tolist()
        short = random.random() < shape.short_share
        target = random.randint(2, shape.room) if short else shape.room
        if shape.paired:
            return self._segment_pairs(starts, target, int(self._owners[part]), random)
        return _single_segments(starts, target, shape.room)

    def _segment_pairs(
        self, starts: list[int], target: int, owner: int, random: Random
    ) -> Iterator[Pair]:
        """The original's procedure."""
        sentence, count = 0, len(starts) - 1
        while sentence < count:
            end = min(bisect_left(starts, starts[sentence] + target), count)
            split = sentence + random.randint(1, max(end - sentence - 1, 1))
            first = starts[sentence], starts[split]
            is_random = split == end or random.random() < 0.5
            if is_random:
                second = self._random_run(owner, target - (first[1] - first[0]), random)
            else:
                second = starts[split], starts[end]
            yield Pair(*_trimmed(first, second, self._shape.room, random), is_random)
            sentence = split if is_random else end  # unused sentences are put back

    def _random_run(self, owner: int, wanted: int, random: Random) -> tuple[int, int]:
        other = random.randrange(len(self._documents) - 1)
        document = self._documents[other + (other >= owner)]
        first, end = self._corpus.document_starts[document : document + 2].tolist()
        first = random.randrange(first, end)
        starts = self._corpus.sentence_starts[first : end + 1]
        last = min(max(int(starts.searchsorted(starts[0] + wanted)), 1), end - first)
        return int(starts[0]), int(starts[last])


def _trimmed(
    first: tuple[int, int], second: tuple[int, int], room: int, random: Random
) -> tuple[int, int, int, int]:
    """Each token that has to go is taken from the front or the back at random."""

    def trim(start: int, end: int, kept: int) -> tuple[int, int]:
        start += random.getrandbits(end - start - kept).bit_count()
        return start, start + kept

    kept = pair_lengths(first[1] - first[0], second[1] - second[0], room)
    return *trim(*first, kept[0]), *trim(*second, kept[1])


def _single_segments(starts: list[int], target: int, room: int) -> Iterator[Pair]:
    """As many whole sentences as fit. One that is too long alone is cut, and nothing is lost."""
    place = starts[0]
    while place < starts[-1]:
        following = bisect_right(starts, place)
        end = min(starts[max(bisect_right(starts, place + target) - 1, following)], place + room)
        yield Pair(place, end)
        place = end
