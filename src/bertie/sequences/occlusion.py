"""Copies of a text that each lack one word, to see how much the word matters."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from bertie.folders.tokenizer import Tokenizer
from bertie.sequences.words import split_words
from bertie.tables.records import Record

MOST_SPANS = 64  # a longer text loses several words at a time, which bounds the cost


class Occlusion(NamedTuple):
    place: dict[str, Any]  # the words that are left out, and where they are
    rest: Record


def occlusions(record: Record, tokenizer: Tokenizer) -> list[Occlusion]:
    found = []
    for side in ("text", "pair"):
        text = getattr(record, side) or ""
        (words,) = split_words([Record(text)], tokenizer, compounds=True)
        spans = [span for span in words.offsets if any(map(str.isalnum, text[slice(*span)]))]
        spans = spans or words.offsets
        step = max(math.ceil(len(spans) / MOST_SPANS), 1)
        for first in range(0, len(spans), step):
            start, end = spans[first][0], spans[first : first + step][-1][1]
            place: dict[str, Any] = {"text": text[start:end], "start": start, "end": end}
            if side == "pair":
                place["in_pair"] = True
            rest: dict[str, Any] = {side: f"{text[:start]} {text[end:]}"}
            found.append(Occlusion(place, replace(record, **rest)))
    return found
