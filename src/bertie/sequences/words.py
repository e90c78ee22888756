"""Words, their pieces, and their places in the untouched text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertie.batch import Array, offsets_of
from bertie.folders.tokenizer import Tokenizer
from bertie.tables.records import Record

Offsets = list[tuple[int, int]]

# Three of BERT's words that a tagged corpus would hold as one: a-b, O'Neil, 3.5, U.S, amazon.com.
_COMPOUND = re.compile(
    r"\w+[-&_@]\w+|\w['\u2019]\w{3,}|\d+[.,:/]\d+|\w\.\w|\w+\.[a-z]+",
)
_INITIALS = re.compile(r"(\w\.){2,}")


@dataclass(slots=True)
class Words:
    ids: list[int]  # the text's pieces
    firsts: Array  # each word's first piece
    offsets: Offsets  # each word's place in the text


def split_words(
    records: Sequence[Record], tokenizer: Tokenizer, compounds: bool = False
) -> list[Words]:
    """The words that each record's file gave, or else BERT's own, which end at punctuation."""
    given = [r.text[start:end] for r in records for start, end in r.words or ()]
    pieces_of_given = iter(tokenizer.ids(given))
    encodings = iter(tokenizer.pieces([r.text for r in records if r.words is None]))
    split = []
    for record in records:
        if record.words is not None:
            # A word of only invisible characters has no piece, but must keep its place.
            pieces = [next(pieces_of_given) or [tokenizer.unknown_id or 0] for _ in record.words]
            firsts = offsets_of([len(word) for word in pieces])[:-1]
            split.append(Words([piece for word in pieces for piece in word], firsts, record.words))
            continue
        encoding = next(encodings)
        places = piece_offsets(record.text, encoding.offsets)
        firsts = np.flatnonzero(np.diff(np.array(encoding.word_ids), prepend=-1))
        ends = np.append(firsts[1:], len(places)) - 1
        offsets = [(places[a][0], places[b][1]) for a, b in zip(firsts, ends, strict=False)]
        words = Words(encoding.ids, firsts, offsets)
        split.append(_with_compounds(words, record.text) if compounds else words)
    return split


def piece_offsets(text: str, offsets: Offsets) -> Offsets:
    """Each piece with the accents that an uncased tokeniser drops, and without a leading space."""
    if text.isascii() and not any(text[start : start + 1] == " " for start, _ in offsets[:20]):
        return offsets
    limits = [start for start, _ in offsets[1:]] + [len(text)]
    adjusted = []
    for (start, end), limit in zip(offsets, limits, strict=False):
        while end < limit and unicodedata.category(text[end]).startswith("M"):
            end += 1
        adjusted.append((start + (end - start > 1 and text[start] == " "), end))
    return adjusted


def has_compounds(records: Sequence[Record]) -> bool:
    words = (r.text[start:end] for r in records for start, end in r.words or ())
    return any(_COMPOUND.search(word) for word in words)


def _with_compounds(words: Words, text: str) -> Words:
    offsets = words.offsets
    joined = [False] * len(offsets)  # to the word before
    for index in range(1, len(offsets) - 1):
        start, end = offsets[index]
        if end - start == 1 and _COMPOUND.fullmatch(
            text, offsets[index - 1][0], offsets[index + 1][1]
        ):
            joined[index] = joined[index + 1] = True
    merged: Offsets = []
    for index, (start, end) in enumerate(offsets):
        last_dot = (
            text[start:end] == "."
            and bool(merged)
            and _INITIALS.fullmatch(text, merged[-1][0], end)
        )
        if joined[index] or last_dot:
            joined[index], merged[-1] = True, (merged[-1][0], end)
        else:
            merged.append((start, end))
    return Words(words.ids, words.firsts[np.logical_not(joined)], merged)
