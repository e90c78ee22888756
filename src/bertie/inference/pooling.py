"""The vectors that a probe reads: the mean of a frozen model's last hidden states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bertie.batch import Array
from bertie.group import ALONE, Group
from bertie.inference.batching import run_sequences
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.outputs import Output
from bertie.progress import Bar
from bertie.settings import RunSettings
from bertie.tasks.base import Arrays, Encoded, TrainableTask
from bertie.tasks.embed import STATES


class MeanVectors:
    """Gives what a mean layer and its pooler would, without adding them to the model."""

    def __init__(
        self, folder: ModelFolder, task: TrainableTask, options: RunSettings, group: Group = ALONE
    ) -> None:
        settings = group.inference_settings(options)
        self._runner = Runners(folder).get((Output(name=STATES),), settings)
        self._config, self._task, self._group = folder.config, task, group
        self.tokens = 0

    def __call__(self, items: Sequence[Encoded]) -> Array:
        """[items, H]. A text in several windows gets their mean."""
        self.tokens += sum(len(sequence) for item in items for sequence in item.sequences)
        vectors = self._group.map(self._vectors, items)
        return np.array(vectors, np.float32).reshape(-1, self._config.hidden_size)

    def _vectors(self, items: Sequence[Encoded]) -> list[Array]:
        sequences = [
            replace(sequence, rows={STATES: np.arange(len(sequence))})
            for item in items
            for sequence in item.sequences
        ]
        total, done = sum(map(len, sequences)), 0

        def reduce(index: int, arrays: Arrays) -> Arrays:
            nonlocal done
            done += len(sequences[index])
            bar.show(done / total, f"{done:,} of {total:,} tokens")
            return {STATES: self._task.frozen_features(arrays[STATES], self._config)}

        with Bar("Embedding") as bar:
            results = iter(run_sequences(self._runner, sequences, reduce))
        return [np.mean([next(results)[STATES] for _ in item.sequences], 0) for item in items]
