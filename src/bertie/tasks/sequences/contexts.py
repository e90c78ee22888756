"""The windows in which a tagger reads a sentence: alone, or amid its document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bertie.batch import Array, TokenSequence
from bertie.model.tokenizer import Tokenizer
from bertie.tasks.sequences.windows import best_windows, window_starts
from bertie.tasks.sequences.words import Words


@dataclass(frozen=True, kw_only=True)
class WordWindows:
    tokenizer: Tokenizer
    output: str  # the name of what reads the words
    room: int  # pieces in a window
    stride: int | None
    are_shared: bool  # or else each sentence has a window centred on it
    marks_sentences: bool  # in a document, each ends with [SEP], as it does alone
    reads_every_piece: bool  # or else only each word's first

    def alone(self, words: Words) -> list[TokenSequence]:
        return self._between([], words, [])

    def in_document(self, sentences: Sequence[Words]) -> Iterator[list[TokenSequence]]:
        """Each sentence amid as much of its document as fits, about evenly before and after."""
        mark = [self.tokenizer.sep_id] if self.marks_sentences else []
        whole = [piece for words in sentences for piece in (*mark, *words.ids)][len(mark) :]
        start = 0
        arrays: dict[int, Array] = {}  # by a window's start: those that hold one array run as one
        for words in sentences:
            end = start + len(words.ids)
            spare = max(self.room - len(words.ids), 0)
            first = start - min(start, max(spare // 2, spare - (len(whole) - end)))
            if self.are_shared:
                first = self._shared_start(first, start - spare, start, len(whole))
            after = whole[end : end + spare - (start - first)]
            sequences = self._between(whole[first:start], words, after)
            if len(sequences) == 1 and spare:
                sequences[0].ids = arrays.setdefault(first, sequences[0].ids)
            yield sequences
            start = end + len(mark)

    def _shared_start(self, centred: int, earliest: int, latest: int, length: int) -> int:
        """The nearest start that holds the sentence, of a few that lie half a window apart."""
        step = max(self.room // 2, 1)
        below = centred - centred % step
        above = min(below + step, max(length - self.room, 0))
        fitting = [start for start in (below, above) if earliest <= start <= latest]
        return min(fitting, key=lambda start: abs(start - centred), default=centred)

    def _between(self, before: list[int], words: Words, after: list[int]) -> list[TokenSequence]:
        """Each piece is read once, in the window where it has the most context."""
        if not len(words.firsts):
            return []
        read = np.arange(len(words.ids)) if self.reads_every_piece else words.firsts
        ids, read, room = before + words.ids + after, read + len(before), self.room
        if len(ids) <= room:
            return [self.tokenizer.sequence(ids, None, {self.output: read + 1})]
        starts = window_starts(len(ids), room, self.stride or room // 2)
        owners = np.maximum.accumulate(best_windows(len(ids), starts, room)[read])
        owned = np.split(read, np.searchsorted(owners, np.arange(1, len(starts))))
        return [
            self.tokenizer.sequence(ids[at : at + room], None, {self.output: rows - at + 1})
            for at, rows in zip(starts, owned, strict=True)
            if len(rows)
        ]
