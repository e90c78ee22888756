"""The two heads of a probe for tags: one finds where entities are, and one gives each its type.

Both are linear, so the network is one projection of each piece, and the rest is sums. Each word has
three sets of outputs: for itself, for the word after it, and for the word before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.tags import chunks_of
from bertie.tasks.scoring.calibration import softmax
from bertie.tasks.sequences.paths import (
    BEGINS,
    CONTINUES,
    OUTSIDE,
    RoleChances,
    best_valid_path,
    forbidden_steps,
    role_chances,
)
from bertie.tasks.sequences.words import Offsets
from bertie.words import normalised

PARTS, ROLE_TAGS = 3, ("O", "B", "I")
ROLES = len(ROLE_TAGS)
_FORBIDDEN = forbidden_steps(ROLE_TAGS)
_LOWER_CASE_SHARE = 0.25  # of a name's weight, so that `Will` does not make a name of `will`

Run = tuple[int, int]  # of words: the first, and one past the last


class Match(NamedTuple):
    """A known name in a text."""

    run: Run
    types: Sequence[int]
    weight: float  # what it adds to the logits


class KnownNames:
    """A list of names, which are found whatever their case, spacing and typography."""

    def __init__(self, names: Mapping[str, Sequence[str]], types: Sequence[str]) -> None:
        self._types: dict[str, list[int]] = {}
        self._lower_case: set[str] = set()
        for kind, listed in names.items():
            for name in listed:
                self._types.setdefault(key := _key(name), []).append(types.index(kind))
                if name.islower():
                    self._lower_case.add(key)
        self._longest = max(map(len, self._types), default=0)

    def matches(self, text: str, words: Offsets, weight: float) -> Iterator[Match]:
        """The longest name at each place, from left to right."""
        keys, first = [_key(text[start:end]) for start, end in words], 0
        while first < len(keys):
            joined, name, end = "", "", first + 1
            for last in range(first, len(keys)):
                if len(joined := joined + keys[last]) > self._longest:
                    break
                if joined in self._types:
                    name, end = joined, last + 1
            if name:
                is_lower = text[words[first][0] : words[end - 1][1]].islower()
                share = _LOWER_CASE_SHARE if is_lower and name not in self._lower_case else 1
                yield Match((first, end), self._types[name], share * weight)
            first = end


def _key(name: str) -> str:
    return normalised(name).replace(" ", "")


class SpanScores:
    """What the two heads say of one text."""

    def __init__(self, outputs: Array, matches: Sequence[Match], are_single: bool) -> None:
        """`outputs` has a row for each word. If runs `are_single`, each word is one."""
        parts = outputs.astype(np.float64).reshape(len(outputs), PARTS, outputs.shape[1] // PARTS)
        self._own, self._before, self._after = parts[:, 0], *np.zeros((2, *parts[:, 0].shape))
        self._before[1:], self._after[:-1] = parts[:-1, 1], parts[1:, 2]
        self._matches, self._are_single = {match.run: match for match in matches}, are_single
        self._roles = (self._own + self._before + self._after)[:, :ROLES]
        for (first, end), _, weight in matches:
            self._roles[first, BEGINS] += weight
            self._roles[first + 1 : end, CONTINUES] += weight
            self._roles[end : end + 1, CONTINUES] -= weight

    @cached_property
    def runs(self) -> list[Run]:
        """The likeliest places of the entities."""
        if self._are_single:
            return [(word, word + 1) for word in range(len(self._own))]
        path = best_valid_path(self._roles, _FORBIDDEN)
        return [(first, end) for first, end, _ in chunks_of([ROLE_TAGS[role] for role in path])]

    def chance(self, run: Run) -> float:
        """That exactly these words are an entity, of whatever type."""
        if self._are_single:
            return 1.0
        (first, end), goes_on = run, self._chances.after_entity[:, CONTINUES]
        whole = self._chances.overall[first, BEGINS] * goes_on[first + 1 : end].prod()
        return float(whole * (1 - goes_on[end : end + 1].sum()))

    def type_logits(self, run: Run) -> Array:
        first, end = run
        logits = (self._own[first:end].mean(0) + self._before[first] + self._after[end - 1])[ROLES:]
        if match := self._matches.get(run):
            logits[match.types] += match.weight
        return logits

    def tag_chances(self) -> Array:
        """[words, tags]: O and then B and I of each type, or for single words only the types."""
        types = softmax((self._own + self._before + self._after)[:, ROLES:])
        for first, end in self.runs:
            types[first:end] = softmax(self.type_logits((first, end)))
        if self._are_single:
            return types
        roles = self._chances.overall
        inside = types[:, :, None] * roles[:, None, BEGINS:]
        return np.column_stack([roles[:, OUTSIDE], inside.reshape(len(types), 2 * types.shape[1])])

    @cached_property
    def _chances(self) -> RoleChances:
        return role_chances(self._roles)
