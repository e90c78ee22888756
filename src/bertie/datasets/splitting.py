"""Holding out validation rows, once or in folds, together with their near copies."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertie.batch import Array, offsets_of
from bertie.datasets.copies import copy_groups, sketched
from bertie.datasets.fingerprints import are_learnt
from bertie.errors import InputError, counted
from bertie.formats.tables.records import Record
from bertie.notes import note

FEWEST_HELD_OUT = 5
# Documents are held out whole when there are enough of them for a fair sample.
_FEWEST_DOCUMENTS = 20


class Fold(NamedTuple):
    """Indices of the rows to learn from, and of those to judge on."""

    train: Array
    held: Array


class Separation:
    """Which rows stay together, and which stay apart, so that none is judged by its own copy."""

    name = "near"  # as a run records it

    def copies(self, records: Sequence[Record]) -> Array:
        return copy_groups(records)

    def groups(self, records: Sequence[Record]) -> Array:
        """A number for each record, which those of its document or its near copies share."""
        copies, numbers = self.copies(records), dict[str | int, int]()
        if len({record.document for record in records}) < _FEWEST_DOCUMENTS:
            return copies
        rows = zip(records, copies.tolist(), strict=True)
        keys = (copy if record.document is None else record.document for record, copy in rows)
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

    def hold_out(
        self, records: Sequence[Record], strata: Sequence[str], share: float, seed: int
    ) -> Fold:
        return hold_out(self.groups(records), strata, share, seed)

    def apart(
        self, training: Sequence[Record], valid: Sequence[Record], tested: Sequence[Record]
    ) -> Fold:
        """The rows to use of the first two. `tested` rows decide nothing.

        A row that both have stays in training, or its class might go with it. But where all of
        `valid` is taken from the training rows, the user means to hold those out.
        """
        shared = are_learnt(valid, [sketched(training)] if valid else [])
        if len(valid) and shared.all():
            rest = np.flatnonzero(~are_learnt(training, [sketched(valid)]))
            if not len(rest):
                raise InputError(
                    "Every training row is also in --valid, whose score would say nothing of new "
                    "text. Give --valid other rows, or leave it out."
                )
            left_out = counted(len(training) - len(rest), "row")
            note(f"Left out of training {left_out} that --valid has too.")
            return Fold(rest, np.arange(len(valid)))
        if shared.any():
            note(f"Left out {counted(int(shared.sum()), 'validation row')} that training has too.")
        return Fold(np.arange(len(training)), np.flatnonzero(~shared))


def hold_out(groups: Array, strata: Sequence[str], share: float, seed: int) -> Fold:
    """A stratified split that keeps each group together, and every stratum in the first part."""
    generator = np.random.default_rng(seed)
    members, left = _members_by_stratum(groups, strata, generator), Counter(strata)
    is_held = np.zeros(len(groups), dtype=bool)
    # Walking through the strata in turn and taking a row whenever one is owed gives each its share.
    owed = generator.random()
    for group in members:
        owed += share * len(group)
        if owed < len(group):
            continue
        taken = Counter(strata[index] for index in group)
        if all(left[name] > count for name, count in taken.items()):
            is_held[group] = True
            left.subtract(taken)
            owed -= len(group)
    return Fold(np.flatnonzero(~is_held), np.flatnonzero(is_held))


def k_folds(groups: Array, strata: Sequence[str], count: int, seed: int) -> list[Fold]:
    """Stratified folds that hold out every row once, together with its group."""
    members = _members_by_stratum(groups, strata, np.random.default_rng(seed))
    count, owners = min(count, len(members)), np.zeros(len(groups), dtype=np.int64)
    if count < 2:
        return []
    for place, group in enumerate(members):
        owners[group] = place % count
    return [Fold(np.flatnonzero(owners != k), np.flatnonzero(owners == k)) for k in range(count)]


def stratified_sample(strata: Sequence[str], share: float, seed: int) -> Array:
    """The indices of that share of each stratum, and of at least one row of it."""
    order = np.random.default_rng(seed).permutation(len(strata))
    _, numbers, sizes = np.unique(np.array(strata)[order], return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(numbers, kind="stable")) - offsets_of(sizes)[numbers]
    return np.sort(order[ranks < np.maximum(np.round(share * sizes), 1)[numbers]])


def _members_by_stratum(
    groups: Array, strata: Sequence[str], generator: np.random.Generator
) -> list[list[int]]:
    """The rows of each group, with the groups in a random order within each stratum."""
    members: dict[int, list[int]] = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        members[group].append(index)
    found = list(members.values())
    shuffled = [found[index] for index in generator.permutation(len(found))]
    return sorted(shuffled, key=lambda group: strata[group[0]])
