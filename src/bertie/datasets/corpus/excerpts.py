"""Choosing the stretches of a corpus that make examples. Only offsets are read, not tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, Self

import numpy as np

from bertie.batch import Array, pair_lengths
from bertie.datasets.corpus.shards import Corpus
from bertie.model.tokenizer import Tokenizer
from bertie.settings import PAIRED_FORMATS

# Longer documents are shuffled in parts, so that no book fills a stretch of training alone.
_LONGEST_PART_SENTENCES = 2000

Range = tuple[int, int]


class Excerpt(NamedTuple):
    """Ranges of the corpus's tokens: a pair's two segments, or one from each document."""

    ranges: tuple[Range, ...]
    is_false: bool = False  # the second segment is random, or the two are swapped

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.ranges)


@dataclass(frozen=True)
class InputShape:
    format: str
    room: int  # for tokens, and for any separators between documents
    sentence_loss: str = "none"
    short_share: float = 0.0

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        length: int,
        format: str,
        sentence_loss: str,
        short_share: float | None = None,
    ) -> Self:
        usual = 0.1 if format == "segment-pairs" else 0.0
        room = length - (tokenizer.pair_special_tokens if format in PAIRED_FORMATS else 2)
        return cls(format, room, sentence_loss, usual if short_share is None else short_share)

    @property
    def paired(self) -> bool:
        return self.format in PAIRED_FORMATS


class ExcerptMaker:
    def __init__(self, corpus: Corpus, documents: Array, shape: InputShape) -> None:
        self._corpus, self._documents, self._shape = corpus, documents, shape
        firsts, ends = corpus.document_starts[documents], corpus.document_starts[documents + 1]
        counts = -(-(ends - firsts) // _LONGEST_PART_SENTENCES)
        self._owners = np.repeat(np.arange(len(documents)), counts)
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        self._firsts = firsts[self._owners] + within * _LONGEST_PART_SENTENCES
        self._ends = np.minimum(self._firsts + _LONGEST_PART_SENTENCES, ends[self._owners])
        self.part_tokens = corpus.sentence_starts[self._ends] - corpus.sentence_starts[self._firsts]

    def excerpts(self, parts: Iterable[int], random: Random) -> Iterator[Excerpt]:
        """The excerpts of one pass over some documents, or parts of very long ones."""
        shape = self._shape
        if shape.format in ("full-sentences", "packed"):
            yield from _across(map(self._starts, parts), shape.room, shape.format == "packed")
            return
        for part in parts:
            short = random.random() < shape.short_share
            target = random.randint(2, shape.room) if short else shape.room
            if not shape.paired:
                yield from _within(self._starts(part), target, shape.room)
            elif shape.sentence_loss == "sop":
                yield from self._ordered_pairs(self._starts(part), target, random)
            else:
                yield from self._pairs(self._starts(part), target, int(self._owners[part]), random)

    def _starts(self, part: int) -> list[int]:
        """Where each of its sentences starts, and then where the last ends."""
        return self._corpus.sentence_starts[self._firsts[part] : self._ends[part] + 1].tolist()

    def _gathered(
        self, starts: list[int], sentence: int, target: int, fewest: int, random: Random
    ) -> tuple[int, int]:
        """The sentence at which the second segment would begin, and the one after its end."""
        wanted = bisect_left(starts, starts[sentence] + target)
        if self._shape.format == "sentence-pairs":
            wanted = sentence + 2
        end = min(max(wanted, sentence + fewest), len(starts) - 1)
        return sentence + random.randint(1, max(end - sentence - 1, 1)), end

    def _pairs(
        self, starts: list[int], target: int, owner: int, random: Random
    ) -> Iterator[Excerpt]:
        """Next-sentence pairs, by the original's procedure."""
        sentence = 0
        while sentence < len(starts) - 1:
            split, end = self._gathered(starts, sentence, target, 1, random)
            first = starts[sentence], starts[split]
            is_random = split == end or random.random() < 0.5
            if is_random:
                wanted = target - (first[1] - first[0])
                is_segment = self._shape.format == "segment-pairs"
                second = self._random_run(owner, wanted if is_segment else 0, random)
            else:
                second = starts[split], starts[end]
            yield Excerpt(_trimmed(first, second, self._shape.room, random), is_random)
            sentence = split if is_random else end  # unused sentences are put back

    def _ordered_pairs(self, starts: list[int], target: int, random: Random) -> Iterator[Excerpt]:
        """Two consecutive segments, swapped half the time. A lone sentence is cut in two."""
        sentence = 0
        while sentence < len(starts) - 1 and starts[-1] - starts[sentence] > 1:
            split, end = self._gathered(starts, sentence, target, 2, random)
            start, stop = starts[sentence], starts[end]
            middle = starts[split] if split < end else random.randrange(start + 1, stop)
            swapped = random.random() < 0.5
            # Swapped before they are trimmed, so that their lengths give nothing away.
            first, second = (start, middle), (middle, stop)
            if swapped:
                first, second = second, first
            yield Excerpt(_trimmed(first, second, self._shape.room, random), swapped)
            sentence = end

    def _random_run(self, owner: int, wanted: int, random: Random) -> Range:
        """A range of at least one sentence, from another document."""
        other = random.randrange(len(self._documents) - 1)
        document = self._documents[other + (other >= owner)]
        first, end = self._corpus.document_starts[document : document + 2].tolist()
        first = random.randrange(first, end)
        starts = self._corpus.sentence_starts[first : end + 1]
        last = min(max(int(starts.searchsorted(starts[0] + wanted)), 1), end - first)
        return int(starts[0]), int(starts[last])


def _trimmed(first: Range, second: Range, room: int, random: Random) -> tuple[Range, Range]:
    """The pair, cut to fit. Each token that goes is taken from the front or back at random."""

    def trim(start: int, end: int, kept: int) -> Range:
        start += random.getrandbits(end - start - kept).bit_count()
        return start, start + kept

    kept = pair_lengths(first[1] - first[0], second[1] - second[0], room)
    return trim(*first, kept[0]), trim(*second, kept[1])


def _within(starts: list[int], target: int, room: int) -> Iterator[Excerpt]:
    """Excerpts of as many whole sentences as fit. A longer sentence is split among several."""
    place = starts[0]
    while place < starts[-1]:
        following = bisect_right(starts, place)
        end = min(starts[max(bisect_right(starts, place + target) - 1, following)], place + room)
        yield Excerpt(((place, end),))
        place = end


def _across(documents: Iterable[list[int]], room: int, cuts: bool) -> Iterator[Excerpt]:
    """Excerpts that span documents, with separators. With `cuts`, they may end mid-sentence."""
    ranges: list[Range] = []
    free = room
    for starts in documents:
        place = starts[0]
        while place < starts[-1]:
            end = min(place + free, starts[-1])
            whole = starts[bisect_right(starts, end) - 1]
            if not cuts and (whole > place or ranges):
                end = whole
            if end > place:
                ranges.append((place, end))
                free, place = free - (end - place) - 1, end
            if place < starts[-1] or free < 1:
                yield Excerpt(tuple(ranges))
                ranges, free = [], room
    if ranges:
        yield Excerpt(tuple(ranges))
