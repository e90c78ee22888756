"""Holding out validation rows, and finding what would make a score lie."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from bertie.errors import counted
from bertie.formats.records import Dataset, Record
from bertie.notes import warn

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


def report_conflicts(dataset: Dataset) -> None:
    first: dict[Hashable, Record] = {}
    conflicts: dict[int, int] = {}
    for record in dataset.records:
        earlier = first.setdefault(record.content, record)
        # Spans are places in a text, so only an exact copy can contradict them.
        comparable = not isinstance(record.label, list) or earlier.text == record.text
        if comparable and earlier.label != record.label:
            conflicts.setdefault(earlier.line, record.line)
    if conflicts:
        lines = next(iter(conflicts.items()))
        warn(
            f"{dataset.source}: {counted(len(conflicts), 'text')} with more than one label, "
            f"as on lines {lines[0]} and {lines[1]}."
        )


def report_overlap(training: Dataset, other: Dataset) -> None:
    seen = {record.content for record in training.records}
    if shared := [record.line for record in other.records if record.content in seen]:
        warn(
            f"{other.source}: {counted(len(shared), 'row')} also in the training data, as on "
            f"line {shared[0]}. Such rows flatter the score."
        )
