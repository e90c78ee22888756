"""A way to fit a head, and the search for the best one by held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bertie.batch import Array
from bertie.tasks.scoring.losses import HeadLoss
from bertie.training.probes.linear import LinearHead, Rows, fit_head

_FIRST_PENALTY, _PENALTY_STEP, _MOST_STEPS = 1 / 30, 3, 7
_SELF_TRAINING_ROUNDS = 2
_UNLABELLED_WEIGHT = 2  # of all unlabelled rows together, at most, against the labelled ones


@dataclass(frozen=True)
class Probe:
    loss: HeadLoss
    penalty: float = _FIRST_PENALTY
    extra_rows: tuple[Rows, ...] = ()  # such as the labels' names, in every fit
    unlabelled: Array | None = None  # vectors to learn from by self-training

    def fit(self, rows: Rows) -> LinearHead:
        rows = rows.join(*self.extra_rows)
        head = fit_head(rows, self.loss, self.penalty)
        if self.unlabelled is not None:
            for _ in range(_SELF_TRAINING_ROUNDS):
                guessed = _pseudo_labelled(head, self.unlabelled, rows)
                head = fit_head(rows.join(guessed), self.loss, self.penalty)
        return head


def best_penalty(loss_at: Callable[[float], float]) -> float:
    """Walks up or down from the usual penalty for as long as the held-out loss falls."""
    best, lowest = _FIRST_PENALTY, loss_at(_FIRST_PENALTY)
    for factor in (_PENALTY_STEP, 1 / _PENALTY_STEP):
        for _ in range(_MOST_STEPS):
            if (loss := loss_at(best * factor)) >= 0.995 * lowest:
                break
            best, lowest = best * factor, loss
        if best != _FIRST_PENALTY:
            break
    return best


def _pseudo_labelled(head: LinearHead, vectors: Array, labelled: Rows) -> Rows:
    """The head's own guesses. Each class keeps its share, or easy ones would swallow the rest."""
    guesses, classes = head(vectors).argmax(1), labelled.targets.shape[1]
    class_weights = _UNLABELLED_WEIGHT * (labelled.weights @ labelled.targets)
    weights = class_weights[guesses] / np.bincount(guesses, minlength=classes)[guesses]
    return Rows(vectors, np.eye(classes, dtype=np.float32)[guesses], weights.clip(max=0.5))
