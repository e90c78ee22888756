"""Running a window once for all the sentences that are read in it.

Such sequences hold the very same array of ids, and each names rows of its own.
"""

from collections.abc import Sequence

import numpy as np

from bertie.batch import Array, Example, TokenSequence, objects


class SharedWindows:
    def __init__(self, sequences: Sequence[TokenSequence], output: str) -> None:
        self._sequences, self._output = sequences, output
        groups: dict[int, list[int]] = {}
        for index, sequence in enumerate(sequences):
            groups.setdefault(id(sequence.ids), []).append(index)
        self._groups = [sorted(group, key=lambda i: self._rows(i)[0]) for group in groups.values()]
        self.windows = [self._window(group) for group in self._groups]

    def joined(self, examples: Sequence[Example]) -> list[Example]:
        """An example for each window, from one for each sequence."""
        name, joined = self._output, []
        for window, group in zip(self.windows, self._groups, strict=True):
            targets = np.concatenate([examples[index].targets[name] for index in group])
            weights = np.concatenate([examples[index].weights[name] for index in group])
            joined.append(Example([window], {name: targets}, {name: weights}))
        return joined

    def parted(self, outputs: Array) -> Array:
        """The output of each sequence, from that of each window."""
        parts: dict[int, Array] = {}
        for rows, group in zip(outputs, self._groups, strict=True):
            ends = np.cumsum([len(self._rows(index)) for index in group])
            parts.update(zip(group, np.split(rows, ends[:-1]), strict=True))
        return objects(parts[index] for index in range(len(parts)))

    def _rows(self, index: int) -> Array:
        return self._sequences[index].rows[self._output]

    def _window(self, group: list[int]) -> TokenSequence:
        first = self._sequences[group[0]]
        rows = np.concatenate([self._rows(index) for index in group])
        return TokenSequence(first.ids, first.second_start, {self._output: rows})
