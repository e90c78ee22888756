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
        self,
        folder: ModelFolder,
        task: TrainableTask,
        options: RunSettings,
        group: Group = ALONE,
        layers: Sequence[int] = (-1,),
    ) -> None:
        """With several `layers`, their vectors stand side by side."""
        self._runners, self._settings = Runners(folder), group.inference_settings(options)
        self._output = Output(name=STATES, layers=tuple(layers))
        self._config, self._task, self._group = folder.config, task, group

    def __call__(self, items: Sequence[Encoded]) -> Array:
        """[items, H] for each layer. A text in several windows gets their mean."""
        vectors = self._group.map(self._vectors, items) if items else []
        width = self._config.hidden_size * len(self._output.layers)
        return np.array(vectors, np.float32).reshape(-1, width)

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
            layers = np.hsplit(arrays[STATES], len(self._output.layers))
            features = [self._task.frozen_features(states, self._config) for states in layers]
            return {STATES: np.concatenate(features)}

        runner = self._runners.get((self._output,), self._settings)
        with Bar("Embedding") as bar:
            results = iter(run_sequences(runner, sequences, reduce))
        return [np.mean([next(results)[STATES] for _ in item.sequences], 0) for item in items]
