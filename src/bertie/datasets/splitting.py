"""Holding out validation rows."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from bertie.tables.records import Record

# Documents are held out whole when there are enough of them for a fair sample.
_FEWEST_DOCUMENTS = 20


def hold_out(
    records: Sequence[Record], strata: Sequence[str], share: float, seed: int
) -> tuple[list[Record], list[Record]]:
    """A stratified split that keeps duplicates together, and every stratum in the first part."""
    groups = _groups(records)
    generator = np.random.default_rng(seed)
    shuffled = [groups[index] for index in generator.permutation(len(groups))]
    left = Counter(strata)
    held: set[int] = set()
    # Walking through the strata in turn and taking a row whenever one is owed gives each its share.
    owed = generator.random()
    for group in sorted(shuffled, key=lambda group: strata[group[0]]):
        owed += share * len(group)
        taken = Counter(strata[index] for index in group)
        if owed >= len(group) and all(left[name] > count for name, count in taken.items()):
            held.update(group)
            left -= taken
            owed -= len(group)
    kept = [record for index, record in enumerate(records) if index not in held]
    return kept, [records[index] for index in sorted(held)]


def _groups(records: Sequence[Record]) -> list[list[int]]:
    by_document = len({record.document for record in records}) >= _FEWEST_DOCUMENTS
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        whole = by_document and record.document is not None
        groups[record.document if whole else record.content].append(index)
    return list(groups.values())
