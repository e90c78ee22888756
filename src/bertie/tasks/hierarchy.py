"""Class columns of which one determines another, as a subcategory does its category."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from bertie.batch import Array
from bertie.tasks.scoring.calibration import softmax

NONE = -1  # in place of a label's number
# Knowing the finer label must spare this share of the mistakes of always naming the commonest.
_LEAST_SPARED, _FEWEST_SPARED = 0.75, 5
_LEAST_RULED_OUT = 0.2  # of the rows
_NOISE_SHARE, _FEWEST_TO_OUTVOTE = 0.02, 3

Pair = tuple[int, int]  # a finer label, and a coarser one that it may go with


def allowed_pairs(rows: Array) -> Iterator[Pair]:
    """From [rows, columns] of label numbers: the pairs that go together, in tied columns."""
    is_filled = rows != NONE
    for columns in combinations(range(rows.shape[1]), 2):
        both = rows[is_filled[:, columns].all(1)]
        # The finer column has more labels, or else is empty more often, or else comes later.
        coarse, fine = sorted(columns, key=lambda c: (len(set(both[:, c])), -is_filled[:, c].sum()))
        parents: dict[int, Counter[int]] = defaultdict(Counter)
        for child, parent in both[:, [fine, coarse]].tolist():
            parents[child][parent] += 1
        if _tells_parent(parents) or _rules_out_pairs(parents):
            for child, counts in parents.items():
                most = max(counts.values())
                noise = max(_NOISE_SHARE * most, most >= _FEWEST_TO_OUTVOTE)
                yield from ((child, parent) for parent, count in counts.items() if count > noise)


def _tells_parent(parents: dict[int, Counter[int]]) -> bool:
    """A label's first row agrees with it whatever the truth, so only its others count."""
    overall = sum(parents.values(), Counter[int]())
    further_rows = overall.total() - len(parents)
    by_chance = further_rows * (1 - max(overall.values(), default=0) / max(overall.total(), 1))
    spared = by_chance - sum(counts.total() - max(counts.values()) for counts in parents.values())
    return spared >= max(_LEAST_SPARED * by_chance, _FEWEST_SPARED)


def _rules_out_pairs(parents: dict[int, Counter[int]]) -> bool:
    """Whether many rows would have pairs that none has, were the columns independent.

    That holds even where a label such as "other" has several parents. About as many pairs as were
    seen once are missing by chance (Good 1953).
    """
    overall = sum(parents.values(), Counter[int]())
    unseen = sum(
        counts.total() * overall[parent] / overall.total()
        for counts in parents.values()
        for parent in overall.keys() - counts.keys()
    )
    seen_once = sum(count == 1 for counts in parents.values() for count in counts.values())
    return unseen - 3 * seen_once >= max(_LEAST_RULED_OUT * overall.total(), _FEWEST_SPARED)


class Tree:
    """Some tied columns, or a single one, with every answer that does not contradict itself."""

    def __init__(self, columns: Sequence[int], owners: Array, pairs: Sequence[Pair]) -> None:
        """`owners` has each label's column. Each of `columns` is tied to an earlier one."""
        self.columns, self._owners = columns, owners
        # For each label, those of each other column that it may go with.
        self._partners: dict[tuple[int, int], set[int]] = defaultdict(set)
        for child, parent in pairs:
            self._partners[child, owners[parent]].add(parent)
            self._partners[parent, owners[child]].add(child)
        self._ties = {(owners[child], owners[parent]) for child, parent in pairs}
        answers: list[tuple[int, ...]] = [()]
        for column in columns:
            answers = [
                (*so_far, label) for so_far in answers for label in self._next(so_far, column)
            ]
        self.answers = np.array(answers)  # [answers, columns]
        self._members = (self.answers[:, :, None] == np.arange(len(owners))).any(1).astype(float)
        # An answer that lacks a label counts its others for more, or it would have an advantage.
        self._weights = len(columns) / self._members.sum(1)

    def _next(self, so_far: Sequence[int], column: int) -> list[int]:
        """A category without any subcategory has none for an answer."""
        labels = set(np.flatnonzero(self._owners == column).tolist())
        for label in so_far:
            owner = self._owners[label]
            if label != NONE and (column, owner) in self._ties:
                unplaced = {other for other in labels if (other, owner) not in self._partners}
                labels &= self._partners.get((label, column), set()) | unplaced
            elif label != NONE and (owner, column) in self._ties:
                labels &= self._partners.get((label, column), labels)
        return sorted(labels) or [NONE]

    def chances(self, log_chances: Array) -> tuple[Array, Array]:
        """From each head's own opinion: the chance of each answer, and of each label."""
        of_answers = softmax((log_chances @ self._members.T) * self._weights)
        return of_answers, of_answers @ self._members

    def best(self, of_labels: Array) -> Array:
        """For each row, the answer that has the most labels right on average."""
        return ((of_labels @ self._members.T) * self._weights).argmax(1)


def trees_of(owners: Array, pairs: Sequence[Pair]) -> list[Tree]:
    """Each begins with its column of the fewest labels, which is the coarsest."""
    ties = {frozenset(owners[list(pair)].tolist()) for pair in pairs}
    waiting, trees = np.argsort(np.bincount(owners), kind="stable").tolist(), []
    while waiting:
        columns = [waiting.pop(0)]
        while tied := [c for c in waiting if any({c, other} in ties for other in columns)]:
            columns.append(tied[0])
            waiting.remove(tied[0])
        trees.append(Tree(columns, owners, pairs))
    return trees
