"""The vectors that a probe reads: the mean of a frozen model's states, over a text or a word."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.batch import Array, Batch, reduced, within_budget
from bertie.group import ALONE, Group
from bertie.inference.batching import run_batches, run_sequences
from bertie.inference.runners import Runners, is_cpu, settings_in_run
from bertie.model.folder import ModelFolder
from bertie.model.probe_pooler import pooled_mean
from bertie.outputs import Output
from bertie.progress import Bar
from bertie.runtimes.native.runner import kernel_for
from bertie.settings import RunSettings
from bertie.tasks.base import LOGITS, tokens_in
from bertie.tasks.columns import Arrays, Chunk, Encoded
from bertie.tasks.embed import STATES

_TOKENS_AT_ONCE = 20_000


class MeanVectors:
    """Gives what a probe's pooler would, without adding it to the model."""

    def __init__(
        self,
        folder: ModelFolder,
        options: RunSettings,
        group: Group = ALONE,
        layers: Sequence[int] = (-1,),
        int8: bool = False,
    ) -> None:
        """With several `layers`, their vectors stand side by side. `int8` holds where it can."""
        self._runners, self._settings = Runners(folder), settings_in_run(group, options)
        if int8 and is_cpu(self._settings.device) and kernel_for(folder.config):
            self._settings = replace(self._settings, int8=True)
        self._output = Output(name=STATES, layers=tuple(layers))
        self._config, self._group = folder.config, group

    def __call__(self, items: Sequence[Encoded]) -> Array:
        """[items, H] for each layer. A text in several windows gets their mean."""
        vectors = self._group.map(self._vectors, items) if items else []
        width = self._config.hidden_size * len(self._output.layers)
        return np.asarray(vectors, np.float32).reshape(-1, width)

    def _vectors(self, items: Sequence[Encoded]) -> Any:
        chunk, layers = Chunk.of(items), len(self._output.layers)
        total, done = len(chunk.batch.ids), 0

        def pooled(members: Array, batch: Batch, outputs: Arrays) -> Arrays:
            nonlocal done
            done += len(batch.ids)
            bar.show(done / total, f"{done:,} of {total:,} tokens")
            states, shape = outputs[STATES], (len(members), layers, -1)
            firsts, means = states[batch.offsets[:-1]], reduced(states, batch.offsets)
            vectors = pooled_mean(firsts.reshape(shape), means.reshape(shape), self._config)
            return {STATES: vectors.reshape(len(members), -1)}

        if not total:
            return []
        runner = self._runners.get((self._output,), self._settings)
        with Bar("Embedding") as bar:
            vectors = run_batches(runner, chunk.batch.reading([STATES]), pooled)[STATES]
        return reduced(vectors, chunk.starts)


class WordVectors:
    """Gives each word the mean of its pieces, in the sum of some layers."""

    def __init__(
        self,
        folder: ModelFolder,
        sums: Sequence[Sequence[int]],
        options: RunSettings,
        group: Group = ALONE,
    ) -> None:
        """With several `sums` of layers, their vectors stand side by side."""
        self._runners, self._settings = Runners(folder), settings_in_run(group, options)
        layers = sorted({layer for summed in sums for layer in summed})
        self._output = Output(name=LOGITS, layers=tuple(layers))
        self._sums = [[layers.index(layer) for layer in summed] for summed in sums]
        self._width, self._group = folder.config.hidden_size, group

    def __call__(self, items: Sequence[Encoded]) -> list[Array]:
        """[words, H] for each sum, of items that are encoded to read every piece."""
        return list(self._group.map(self._vectors, items)) if items else []

    def _vectors(self, items: Sequence[Encoded]) -> list[Array]:
        def summed(index: int, arrays: Arrays) -> Arrays:
            layers = arrays[LOGITS].reshape(len(arrays[LOGITS]), -1, self._width)
            return {LOGITS: np.hstack([layers[:, places].sum(1) for places in self._sums])}

        runner = self._runners.get((self._output,), self._settings)
        no_pieces = np.zeros((0, self._width * len(self._sums)), np.float32)
        vectors: list[Array] = []
        with Bar("Embedding") as bar:
            for part in within_budget(items, lambda item: tokens_in([item]), _TOKENS_AT_ONCE):
                sequences = [sequence for item in part for sequence in item.sequences]
                results = iter(run_sequences(runner, sequences, summed))
                for item in part:
                    windows = [next(results)[LOGITS] for _ in item.sequences]
                    vectors.append(item.layout.means(np.concatenate([no_pieces, *windows])))
                bar.show(len(vectors) / len(items), f"{len(vectors):,} of {len(items):,} rows")
        return vectors
