"""The one `choose` between two candidates, and the one cross-validation that judges them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from bertie.batch import Array
from bertie.datasets.splitting import Fold
from bertie.tasks.scoring.metrics import standard_errors

Answer = TypeVar("Answer")


class Lead(NamedTuple):
    """How far one model is ahead of another, in standard errors of their difference."""

    in_score: float
    in_loss: float  # which tells two models apart on fewer rows


@dataclass(frozen=True, kw_only=True, eq=False)
class Standing:
    """How a candidate does on held-out rows: in all, and row by row where that is known."""

    score: float
    row_scores: Array | None = None
    row_losses: Array | None = None

    def lead_over(self, rival: "Standing") -> Lead:
        """Compares the two on the rows that both have, which are the first."""
        return Lead(
            _errors(self.row_scores, rival.row_scores), _errors(rival.row_losses, self.row_losses)
        )


class Margin(NamedTuple):
    """How far ahead a challenger has to be."""

    errors: float = 1.001  # one row's difference is exactly one standard error, and tells nothing
    loss_errors: float = 2  # which do instead, with any lead in the score
    score: float | None = None  # a difference in the score itself, in place of both


NOISE = Margin()
Judged = TypeVar("Judged", bound=Standing)


def choose(favourite: Judged, challenger: Judged, margin: Margin = NOISE) -> Judged:
    """The favourite, unless the challenger is ahead of it by more than the margin."""
    if margin.score is not None:
        wins = favourite.score < challenger.score - margin.score
    else:
        in_score, in_loss = challenger.lead_over(favourite)
        wins = in_score > margin.errors or (in_score > 0 and in_loss > margin.loss_errors)
    return challenger if wins else favourite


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


def _errors(first: Array | None, second: Array | None) -> float:
    if first is None or second is None:
        return 0.0
    rows = min(len(first), len(second))
    return standard_errors(first[:rows] - second[:rows])
