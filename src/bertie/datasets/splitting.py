"""Holding out validation rows, once or in folds."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Record

# Documents are held out whole when there are enough of them for a fair sample.
_FEWEST_DOCUMENTS = 20


class Fold(NamedTuple):
    """Indices of the rows to learn from, and of those to judge on."""

    train: Array
    held: Array


def hold_out(records: Sequence[Record], strata: Sequence[str], share: float, seed: int) -> Fold:
    """A stratified split that keeps duplicates together, and every stratum in the first part."""
    generator = np.random.default_rng(seed)
    groups, left = _groups_by_stratum(records, strata, generator), Counter(strata)
    is_held = np.zeros(len(records), dtype=bool)
    # Walking through the strata in turn and taking a row whenever one is owed gives each its share.
    owed = generator.random()
    for group in groups:
        owed += share * len(group)
        taken = Counter(strata[index] for index in group)
        if owed >= len(group) and all(left[name] > count for name, count in taken.items()):
            is_held[group] = True
            left.subtract(taken)
            owed -= len(group)
    return Fold(np.flatnonzero(~is_held), np.flatnonzero(is_held))


def k_folds(records: Sequence[Record], strata: Sequence[str], count: int, seed: int) -> list[Fold]:
    """Stratified folds that hold out every row once, together with its duplicates."""
    groups = _groups_by_stratum(records, strata, np.random.default_rng(seed))
    count, owners = min(count, len(groups)), np.zeros(len(records), dtype=np.int64)
    if count < 2:
        return []
    for place, group in enumerate(groups):
        owners[group] = place % count
    return [Fold(np.flatnonzero(owners != k), np.flatnonzero(owners == k)) for k in range(count)]


def _groups_by_stratum(
    records: Sequence[Record], strata: Sequence[str], generator: np.random.Generator
) -> list[list[int]]:
    """Rows that must stay together, in a random order within each stratum."""
    by_document = len({record.document for record in records}) >= _FEWEST_DOCUMENTS
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        whole = by_document and record.document is not None
        groups[record.document if whole else record.content].append(index)
    found = list(groups.values())
    shuffled = [found[index] for index in generator.permutation(len(found))]
    return sorted(shuffled, key=lambda group: strata[group[0]])
