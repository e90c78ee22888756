"""Copies of a text that each lack some of its words, to see how much those matter."""

import math
from typing import Any, NamedTuple

from bertie.formats.tables.records import Record
from bertie.model.tokenizer import Tokenizer
from bertie.tasks.sequences.windows import LengthLimit, Part, fit_to_length, sentence_parts
from bertie.tasks.sequences.words import split_words

# These bound the cost. A longer text loses several words at a time, and then a window at a time.
MOST_SPANS, MOST_WINDOWS = 64, 4


class Occlusion(NamedTuple):
    """A place in a text, and what the model reads without it."""

    place: dict[str, Any]
    rest: list[Part]  # the text's windows without these words
    window: int | None = None  # or else the one window to leave out, which takes no further run


class _Word(NamedTuple):
    side: str  # text or pair
    start: int
    end: int
    pieces: range  # numbered through both sides


def occlusions(
    record: Record, limit: LengthLimit, tokenizer: Tokenizer, sentences_beyond: int | None
) -> list[Occlusion]:
    """A text's copies. Only what the model reads is left out, and nothing cut takes its place."""
    ids: list[int] = []
    words: list[_Word] = []
    numbered = []
    for side in ("text", "pair")[: 1 + (record.pair is not None)]:
        (split,) = split_words([Record(getattr(record, side))], tokenizer, compounds=True)
        edges = [len(ids) + first for first in (*split.firsts.tolist(), len(split.ids))]
        words += [
            _Word(side, *span, range(*edges[n : n + 2])) for n, span in enumerate(split.offsets)
        ]
        numbered.append(list(range(len(ids), len(ids) + len(split.ids))))
        ids += split.ids
    whole = (numbered[0], numbered[1] if numbered[1:] else None)
    windows = sentence_parts(whole, ids, sentences_beyond, limit, tokenizer)
    windows = windows or fit_to_length(whole, limit, tokenizer)[0]
    if len(windows) > MOST_WINDOWS:
        return _by_window(record, words, windows)

    def without(pieces: range) -> list[Part]:
        return [
            ([ids[n] for n in a if n not in pieces], b and [ids[n] for n in b if n not in pieces])
            for a, b in windows
        ]

    read, found = {n for a, b in windows for n in (*a, *(b or ()))}, []
    for run in _runs([word for word in words if not read.isdisjoint(word.pieces)]):
        text = getattr(record, run[0].side)
        run = [w for w in run if any(map(str.isalnum, text[w.start : w.end]))] or run
        step = math.ceil(len(run) / MOST_SPANS)
        for group in (run[first : first + step] for first in range(0, len(run), step)):
            pieces = range(group[0].pieces.start, group[-1].pieces.stop)
            found.append(Occlusion(_place(record, group[0], group[-1]), without(pieces)))
    return found


def _runs(words: list[_Word]) -> list[list[_Word]]:
    """Stretches of one side with nothing cut out of them."""
    runs: list[list[_Word]] = []
    for before, word in zip([None, *words], words, strict=False):
        if before is None or (before.side, before.pieces.stop) != (word.side, word.pieces.start):
            runs.append([])
        runs[-1].append(word)
    return runs


def _by_window(record: Record, words: list[_Word], windows: list[Part]) -> list[Occlusion]:
    sliding = 0 if windows[0][0] != windows[1][0] else 1
    owners = {piece: word for word in words for piece in word.pieces}
    found = []
    for number, window in enumerate(windows):
        if held := [owners[piece] for piece in window[sliding] or () if piece in owners]:
            found.append(Occlusion(_place(record, held[0], held[-1]), [], number))
    return found


def _place(record: Record, first: _Word, last: _Word) -> dict[str, Any]:
    text = getattr(record, first.side)[first.start : last.end]
    place = {"text": text, "start": first.start, "end": last.end}
    return place | ({"in_pair": True} if first.side == "pair" else {})
