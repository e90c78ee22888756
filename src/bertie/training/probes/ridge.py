"""Ridge regression's leave-one-out answers, which judge some vectors with no fit for each row."""

import numpy as np

from bertie.batch import Array
from bertie.tasks.scoring.losses import one_hot
from bertie.training.probes.linear import Rows

# For vectors that are centred, and one long on average.
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


def leave_one_out(rows: Rows) -> tuple[Array, Array]:
    """Each row's answer by a head that learnt from all the others, and its squared error.

    One decomposition serves every penalty, and the one with the least error is taken.
    """
    x = rows.vectors - rows.vectors.mean(0, dtype=np.float64)
    x /= np.sqrt(x.var(0).sum()) or 1.0
    targets = one_hot(rows.targets, rows.classes)
    centred = targets - targets.mean(0, dtype=np.float64)
    axes, lengths, _ = np.linalg.svd(x, full_matrices=False)
    along_axes, tried = axes.T @ centred, []
    for penalty in _PENALTIES:
        kept = lengths**2 / (lengths**2 + penalty)
        leverages = axes**2 @ kept + 1 / len(x)
        residuals = (centred - (axes * kept) @ along_axes) / (1 - leverages)[:, None]
        tried.append((targets - residuals, rows.weights * (residuals**2).sum(1)))
    return min(tried, key=lambda answers_and_errors: answers_and_errors[1].sum())
