"""The one choice between two candidates, and the one cross-validation that judges them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bertie.batch import Array
from bertie.datasets.splitting import Fold
from bertie.tasks.scoring.tallies import difference, shares
from bertie.training.calibration import HeldOut

NOISE = 1.001  # one row's difference is exactly one standard error, and tells nothing
CLEAR = 2.0

Answer = TypeVar("Answer")


class Lead(NamedTuple):
    """How far one model is ahead of another, in standard errors of their difference."""

    in_score: float
    in_loss: float  # which tells two models apart on fewer rows

    def exceeds(self, errors: float) -> bool:
        """A clear lead in the loss will do instead, with any lead in the score."""
        return self.in_score > errors or (self.in_score > 0 and self.in_loss > CLEAR)


def lead(ours: HeldOut, theirs: HeldOut) -> Lead:
    """On the rows that both have, which are the first."""
    fewer = min(ours, theirs, key=lambda held: len(held.records))
    more, less = (shares(held.row_losses[: len(fewer.records)]) for held in (theirs, ours))
    return Lead(ours.ahead_of(theirs).in_errors, difference(more, less, fewer.groups).in_errors)


def cross_validate(
    folds: Sequence[Fold],
    answer: Callable[[Fold], Sequence[Answer]],
    is_enough: Callable[[Array, list[Answer]], bool] = lambda rows, answers: False,
) -> tuple[Array, list[Answer]]:
    """The held-out rows of one fold after another, and the `answer` to each by its fold's model."""
    rows = np.zeros(0, np.int64)
    answers: list[Answer] = []
    for fold in folds:
        rows = np.append(rows, fold.held)
        answers += answer(fold)
        if is_enough(rows, answers):
            break
    return rows, answers
