"""Splitting a document into passages that a model reads whole."""

import re
import textwrap
from typing import NamedTuple

from bertie.batch import within_budget
from bertie.model.tokenizer import Tokenizer

_MOST_CHARACTERS = 1000  # even for a model that reads more, since a hit should be one thought
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n")


class PassageLimit(NamedTuple):
    """The most tokens in a passage, as one model counts them."""

    tokenizer: Tokenizer
    tokens: int

    def count(self, text: str) -> int:
        """Its tokens at a passage's start or within it, whichever takes more."""
        forms = [text, f" {text}"] if self.tokenizer.keeps_spaces else [text]
        return max(map(len, self.tokenizer.ids(forms)))

    def fitting(self, text: str) -> list[str]:
        """The text, halved until each part fits."""
        if len(text) < 2 or self.count(text) <= self.tokens:
            return [text]
        halves = textwrap.wrap(text, (len(text) + 1) // 2)
        return [part for half in halves for part in self.fitting(half)]


def split_sentences(text: str) -> list[str]:
    return [" ".join(part.split()) for part in _SENTENCE_END.split(text) if part.strip()]


def split_passages(text: str, limit: PassageLimit | None) -> list[str]:
    """Runs of whole sentences, each short enough to be read without being cut."""
    sentences = split_sentences(text)
    parts = [part for sentence in sentences for part in textwrap.wrap(sentence, _MOST_CHARACTERS)]
    runs = list(within_budget(parts, len, _MOST_CHARACTERS))
    if limit is not None:
        fitting = ([piece for part in run for piece in limit.fitting(part)] for run in runs)
        runs = [short for run in fitting for short in within_budget(run, limit.count, limit.tokens)]
    return [" ".join(run) for run in runs]
