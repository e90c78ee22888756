"""Choosing the unlabelled rows that are most worth labelling."""

import numpy as np

from bertie.batch import Array

_CANDIDATES_A_CHOICE, _MOST_CANDIDATES = 10, 4000


def uncertain_and_varied(vectors: Array, uncertainty: Array, count: int) -> list[int]:
    """Up to `count` rows, best first. Each resembles many uncertain rows, and no earlier one."""
    most = max(min(count * _CANDIDATES_A_CHOICE, _MOST_CANDIDATES), count)
    candidates = np.argsort(-uncertainty, kind="stable")[:most]
    unit = vectors[candidates] - vectors.mean(0)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True).clip(min=1e-12)
    # How much nearer each row would come to a chosen one, if a candidate were chosen.
    gains = (unit @ unit.T).clip(min=0) ** 2 * uncertainty[candidates].astype(np.float32)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        totals = gains.sum(1)
        totals[chosen] = -1
        chosen.append(int(totals.argmax()))
        gains = (gains - gains[chosen[-1]]).clip(min=0)
    return list(candidates[chosen].tolist())
