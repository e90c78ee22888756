"""A way to fit a head, and the search for the best one by held-out rows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np
from numpy.random import default_rng

from bertie.batch import Array
from bertie.cpu import core_count
from bertie.datasets.splitting import Fold
from bertie.formats.tables.records import Record
from bertie.tasks.scoring.calibration import best_temperature, fit_temperature
from bertie.tasks.scoring.losses import HeadLoss, losses_and_slopes
from bertie.tasks.side import Input, Side, fitted_input, side_logits, side_matrix
from bertie.training.probes.linear import LinearHead, Rows, fit_head, one_blas_thread

_FIRST_PENALTY, _PENALTY_STEP, _MOST_STEPS = 1 / 30, 3, 7
_HELD_TO_SEARCH, _ROWS_TO_SEARCH, _ROWS_A_CLASS = 2000, 5000, 4
_MOST_THREADS = 4  # each holds a copy of its fold
_SELF_TRAINING_ROUNDS = 2
_UNLABELLED_WEIGHT = 2  # of all unlabelled rows together, at most, against the labelled ones


class Fitted(NamedTuple):
    """A head on the vectors, and any that was fitted with it on a side block."""

    head: LinearHead
    side: Side | None = None

    def __call__(self, rows: Rows) -> Array:
        logits = self.head(rows.vectors)
        return logits + side_logits(self.side, _records(rows)) if self.side else logits


@dataclass(frozen=True)
class Probe:
    loss: HeadLoss
    penalty: float = _FIRST_PENALTY
    extra_rows: tuple[Rows, ...] = ()  # such as the labels' names, in every fit
    prior: LinearHead | None = None  # what the names of the classes say, which is added
    unlabelled: Array | None = None  # vectors to learn from by self-training
    side_inputs: tuple[Input, ...] = ()
    side_size: float = 1.0  # the length of their block, beside the vector's

    def fitted(self, rows: Rows, start: LinearHead | None = None) -> Fitted:
        """As `fit`, with the side block too. Its preprocessing sees these rows alone."""
        if not self.side_inputs:
            return Fitted(self.fit(rows, start))
        inputs = [fitted_input(given, _records(rows)) for given in self.side_inputs]
        block, width = side_matrix(inputs, _records(rows)), rows.vectors.shape[1]
        spreads = [float(x.var(0).sum()) ** 0.5 or 1.0 for x in (rows.vectors, block)]
        scale, varies = self.side_size * spreads[0] / spreads[1], np.ptp(block, axis=0) > 0
        both = rows._replace(
            vectors=np.hstack([rows.vectors, scale * (block - block.mean(0))[:, varies]])
        )
        # The vector's own weights then have the penalty that they would have alone.
        weight, bias = fit_head(both, self.loss, self.penalty / (1 + self.side_size**2))
        own = np.zeros((len(weight), len(varies)))
        own[:, varies] = scale * weight[:, width:]
        side = {"inputs": inputs, "weight": own.tolist(), "bias": (-own @ block.mean(0)).tolist()}
        return Fitted(LinearHead(np.ascontiguousarray(weight[:, :width]), bias), side)

    def fit(self, rows: Rows, start: LinearHead | None = None) -> LinearHead:
        if self.prior is not None and not len(rows.vectors):
            return self.prior
        rows = rows.join(*self.extra_rows)
        head = fit_head(rows, self.loss, self.penalty, start)
        whole = head.plus(self.prior)
        if self.unlabelled is not None:
            # The guesses teach what the names say, which must not count a second time.
            share = len(rows.vectors) / (len(rows.vectors) + len(self.unlabelled))
            for _ in range(_SELF_TRAINING_ROUNDS):
                guessed = _pseudo_labelled(whole, self.unlabelled, rows)
                head = fit_head(rows.join(guessed), self.loss, self.penalty, head)
                whole = head.plus(self.prior and self.prior.times(share))
        return whole

    def fit_folds(
        self, rows: Rows, folds: Sequence[Fold], starts: Sequence[Fitted] = ()
    ) -> list[Fitted]:
        """A head for each fold, with a fold on each core."""
        parts = zip_longest(folds, (start.head for start in starts))
        with one_blas_thread(), ThreadPoolExecutor(min(core_count(), _MOST_THREADS)) as pool:
            return list(
                pool.map(lambda part: self.fitted(rows.take(part[0].train), part[1]), parts)
            )

    def with_best_penalty(self, rows: Rows, folds: Sequence[Fold]) -> Self:
        """Walks up or down from the usual penalty for as long as the held-out loss falls.

        The best penalty hardly depends on the number of rows, so a sample of many will do.
        """
        enough = np.searchsorted(np.cumsum([len(fold.held) for fold in folds]), _HELD_TO_SEARCH)
        most, shuffled = (
            max(_ROWS_TO_SEARCH, _ROWS_A_CLASS * rows.outputs),
            default_rng(0).permutation,
        )
        folds = [
            Fold(np.sort(shuffled(train)[:most]), held) for train, held in folds[: int(enough) + 1]
        ]
        held = rows.take(np.concatenate([fold.held for fold in folds]))

        def tried(penalty: float, starts: Sequence[Fitted]) -> _Trial:
            heads = replace(self, penalty=penalty).fit_folds(rows, folds, starts)
            logits = held_out_logits(heads, rows, folds).astype(np.float64)
            logits /= temperature_for(logits, held.targets, self.loss)
            losses = losses_and_slopes(logits, held.targets, self.loss)[0]
            return _Trial(penalty, float(losses @ held.weights), heads)

        best = tried(_FIRST_PENALTY, ())
        for factor in (_PENALTY_STEP, 1 / _PENALTY_STEP):
            for _ in range(_MOST_STEPS):
                if (trial := tried(best.penalty * factor, best.heads)).loss >= 0.995 * best.loss:
                    break
                best = trial
            if best.penalty != _FIRST_PENALTY:
                break
        return replace(self, penalty=best.penalty)


class _Trial(NamedTuple):
    penalty: float
    loss: float
    heads: Sequence[Fitted]


def held_out_logits(heads: Sequence[Fitted], rows: Rows, folds: Sequence[Fold]) -> Array:
    """What each fold's head gives its held-out rows, one fold after another."""
    pairs = zip(heads, folds, strict=True)
    return np.concatenate([head(rows.take(fold.held)) for head, fold in pairs])


def _records(rows: Rows) -> list[Record]:
    assert rows.records is not None
    return list(rows.records)


def temperature_for(logits: Array, targets: Array, loss: HeadLoss) -> float:
    if isinstance(loss, tuple):
        return best_temperature(lambda t: losses_and_slopes(logits / t, targets, loss)[0].sum())
    return (
        fit_temperature(logits[targets >= 0], targets[targets >= 0]) if loss == "softmax" else 1.0
    )


def _pseudo_labelled(head: LinearHead, vectors: Array, labelled: Rows) -> Rows:
    """The head's own guesses. Each class keeps its share, or easy ones would swallow the rest."""
    guesses, classes = head(vectors).argmax(1), labelled.classes
    class_weights = _UNLABELLED_WEIGHT * np.bincount(labelled.targets, labelled.weights, classes)
    weights = class_weights[guesses] / np.bincount(guesses, minlength=classes)[guesses]
    return Rows(vectors, guesses, weights.clip(max=0.5), classes)
