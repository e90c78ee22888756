"""Words, their pieces, and their places in the untouched text."""

import re
import string
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter

import numpy as np
from tokenizers.pre_tokenizers import BertPreTokenizer

from bertie.batch import Array, offsets_of
from bertie.formats.tables.records import Record, Span
from bertie.model.tokenizer import Tokenizer, encodable

Offsets = list[tuple[int, int]]

# Three of BERT's words that a tagged corpus would hold as one: a-b, O'Neil, 3.5, U.S, amazon.com.
_COMPOUND = re.compile(r"\w+[-&_@]\w+|\w['\u2019]\w{3,}|\d+[.,:/]\d+|\w\.\w|\w+\.[a-z]+")
# Thai, Lao, Myanmar, Khmer, kana and Hangul. BERT already takes each Chinese character alone.
_JOINED_UP = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u31f0-\u31ff\uac00-\ud7af\uff66-\uff9f]"
)
_UNSPACED = re.compile(f"{_JOINED_UP.pattern}|[\u2e80-\u9fff]")
_IDEOGRAPH = re.compile("[\u3400-\u9fff]")
_LETTER = rf"(?:(?!{_UNSPACED.pattern})\S)"
_WORD_OF_ENTITY = re.compile(rf"{_LETTER}+|\S")
_WORD = re.compile(rf"(?=\w){_LETTER}+(?<![{re.escape(string.punctuation)}])|\S")
_INITIALS = re.compile(r"(\w\.){2,}")


@dataclass(slots=True)
class Words:
    ids: list[int]  # the text's pieces
    firsts: Array  # each word's first piece
    offsets: Offsets  # each word's place in the text

    def means(self, pieces: Array) -> Array:
        """A row for each word, from a row for each piece."""
        if not len(self.firsts):
            return pieces[:0]
        counts = np.diff(self.firsts, append=len(self.ids)).astype(pieces.dtype)
        return np.add.reduceat(pieces, self.firsts) / counts[:, None]

    def for_each_piece(self, rows: Array) -> Array:
        """Rows whose `means` are these."""
        if not len(self.firsts):
            return rows
        return rows[(np.searchsorted(self.firsts, np.arange(len(self.ids)), "right") - 1).clip(0)]

    def covering(self, start: int, end: int) -> tuple[int, int]:
        """The first word that a stretch of the text touches, and one past the last."""
        first = bisect_right(self.offsets, start, key=itemgetter(1))
        return first, bisect_left(self.offsets, end, key=itemgetter(0))


def split_words(
    records: Sequence[Record],
    tokenizer: Tokenizer,
    compounds: bool = False,
    characters: bool = False,
    one_by_one: bool = False,
    tokenizer_words: bool = False,
) -> list[Words]:
    """The words that each record's file gave, or else BERT's own, which end at punctuation.

    With `characters`, text in a script without spaces is split into single characters. With
    `one_by_one`, raw text gets the pieces that it would as a list of words. With
    `tokenizer_words`, words end only where the tokeniser's own do.
    """
    if one_by_one:
        records = [_as_word_list(record, compounds, characters) for record in records]
    elif characters:
        records = [_in_characters(record, tokenizer) for record in records]
    given = [r.text[start:end] for r in records for start, end in r.words or ()]
    pieces_of_given = iter(tokenizer.ids_after_space(given))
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
        if tokenizer.is_wordpiece or tokenizer_words:
            firsts = np.flatnonzero(np.diff(np.array(encoding.word_ids), prepend=-1))
        else:
            firsts = _word_starts(record.text, places)
        ends = np.append(firsts[1:], len(places)) - 1
        offsets = [(places[a][0], places[b][1]) for a, b in zip(firsts, ends, strict=False)]
        words = Words(encoding.ids, firsts, offsets)
        split.append(_with_compounds(words, record.text) if compounds else words)
    return split


def _as_word_list(record: Record, compounds: bool, characters: bool) -> Record:
    """The record with BERT's words, found without a vocabulary."""
    if record.words is not None:
        return record
    text = record.text
    offsets: Offsets = []
    for _, (start, end) in BertPreTokenizer().pre_tokenize_str(encodable(text)):
        inner = [
            place
            for place in range(start + 1, end)
            if _IDEOGRAPH.search(text, place - 1, place + 1)
            or (characters and _is_character_edge(text, place) and _UNSPACED.search(text))
        ]
        offsets += pairwise([start, *inner, end])
    if compounds:
        offsets = _with_compounds(Words([], np.arange(len(offsets)), offsets), text).offsets
    return replace(record, words=offsets)


def words_around(text: str, spans: Sequence[Span]) -> Offsets:
    """Words for a file of tags. Those of an entity end only at spaces, so it reads the same."""
    edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(text)]
    return [
        word.span()
        for part, (start, end) in enumerate(pairwise(edges))
        for word in (_WORD_OF_ENTITY if part % 2 else _WORD).finditer(text, start, end)
    ]


def is_unspaced(text: str) -> bool:
    """Whether any of it is in a script that puts no spaces between words."""
    return bool(_UNSPACED.search(text))


def _word_starts(text: str, places: Offsets) -> Array:
    """The pieces at which BERT would start a word, for tokenisers whose own words are longer."""
    firsts: list[int] = []
    reached = 0
    for index, (start, end) in enumerate(places):
        if start >= end:  # only white space
            continue
        around = text[start - 1 : start + 1]
        is_inside = around.isalnum() and not _IDEOGRAPH.search(around)
        is_inside |= unicodedata.category(text[start]).startswith("M")
        is_inside |= text[start].isalnum() and unicodedata.category(text[start - 1]).startswith("M")
        if not firsts or (start >= reached and not is_inside):
            firsts.append(index)
        reached = end
    return np.array(firsts, dtype=np.int64)


def _in_characters(record: Record, tokenizer: Tokenizer) -> Record:
    text = record.text
    if record.words is not None or not _UNSPACED.search(text):
        return record
    words: Offsets = []
    for start, end in split_words([record], tokenizer)[0].offsets:
        inner = [place for place in range(start + 1, end) if _is_character_edge(text, place)]
        words += pairwise([start, *inner, end])
    return replace(record, words=words)


def _is_character_edge(text: str, place: int) -> bool:
    """Such text does not space its Latin names either, so `iPhone12Pro` splits as well."""
    before, after = text[place - 1], text[place]
    if unicodedata.category(after).startswith("M"):
        return False
    is_new_word = (before.islower() and after.isupper()) or before.isdigit() != after.isdigit()
    return is_new_word or bool(_JOINED_UP.search(before + after))


def needs_characters(records: Sequence[Record]) -> bool:
    """Whether entities in text without spaces start or end within what BERT takes for a word."""
    for record in records:
        text = record.text
        if record.words is not None:
            joined = [end - start for start, end in record.words if _JOINED_UP.match(text, start)]
            if len(joined) > 3 and max(joined) == 1:
                return True
        elif _UNSPACED.search(text):
            edges = (place for span in record.label for place in (span.start, span.end))
            inner = (p for p in edges if 0 < p < len(text) and text[p - 1 : p + 1].isalnum())
            if any(_is_character_edge(text, place) for place in inner):
                return True
    return False


def splits_a_word(text: str, place: int) -> bool:
    """Whether a span's edge lies where no word can end."""
    around = text[place - 1 : place + 1] if place else ""
    if len(around) < 2 or not around.isalnum() or _UNSPACED.search(around):
        return False
    return not (_UNSPACED.search(text) and _is_character_edge(text, place))


def piece_offsets(text: str, offsets: Offsets) -> Offsets:
    """Each piece with the accents that an uncased tokeniser drops, and without white space.

    A piece that is only white space starts after it and ends before it, so that no span which
    starts or ends there has a stray space.
    """
    if text.isascii() and all(a < b and text[a] > " " and text[b - 1] > " " for a, b in offsets):
        return offsets
    limits = [start for start, _ in offsets[1:]] + [len(text)]
    adjusted: Offsets = []
    for (start, end), limit in zip(offsets, limits, strict=False):
        while end < limit and unicodedata.category(text[end]).startswith("M"):
            end += 1
        piece = text[start:end]
        if piece.strip():
            adjusted.append((end - len(piece.lstrip()), start + len(piece.rstrip())))
        else:
            adjusted.append((end, adjusted[-1][1] if adjusted else 0))
    for index in reversed(range(len(adjusted) - 1)):
        if adjusted[index][0] >= adjusted[index][1]:
            adjusted[index] = adjusted[index + 1][0], adjusted[index][1]
    return adjusted


def has_compounds(records: Sequence[Record]) -> bool:
    words = (r.text[start:end] for r in records for start, end in r.words or ())
    return any(_COMPOUND.search(word) for word in words)


def _with_compounds(words: Words, text: str) -> Words:
    offsets = words.offsets
    joined = [False] * len(offsets)  # to the word before
    for index in range(1, len(offsets) - 1):
        (first, _), (start, end), (_, last) = offsets[index - 1 : index + 2]
        if end - start == 1 and _COMPOUND.fullmatch(text, first, last):
            joined[index] = joined[index + 1] = True
    merged: Offsets = []
    for index, (start, end) in enumerate(offsets):
        is_dot = text[start:end] == "."
        if joined[index] or (is_dot and merged and _INITIALS.fullmatch(text, merged[-1][0], end)):
            joined[index], merged[-1] = True, (merged[-1][0], end)
        else:
            merged.append((start, end))
    return Words(words.ids, words.firsts[np.logical_not(joined)], merged)
