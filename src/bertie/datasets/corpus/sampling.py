"""Drawing the words that stand for the whole vocabulary in one step's softmax.

In a small model, scoring every word costs more than the encoder does. Common words are always
scored, and a rare one only now and then, when it counts for as many as it stands for. So the
softmax's denominator is right on average (Jean et al. 2015).
"""

import numpy as np

from bertie.batch import Array, Rivals

_FLATTENING = 0.5  # a power of the frequency, since rare words are often the closest rivals
_STREAM = 2**32  # keeps these draws apart from those of the examples


class RivalSampler:
    """Draws `count` words a step, fewer than all. `unigram` holds their log-probabilities."""

    def __init__(self, unigram: Array, count: int, seed: int) -> None:
        chances = _chances(np.exp(_FLATTENING * unigram), count)
        self._log_chances = np.log(chances).astype(np.float32)
        self._certain, self._others = np.flatnonzero(chances == 1), np.flatnonzero(chances < 1)
        self._starts = np.cumsum(chances[self._others]) - chances[self._others]
        self._draws, self._seed = count - len(self._certain), seed

    def draw(self, step: int) -> Rivals:
        """The words for one step."""
        # With the chances laid end to end, points 1 apart always hit as many distinct words.
        offset = np.random.default_rng([self._seed, _STREAM, step]).random()
        hit = np.searchsorted(self._starts, offset + np.arange(self._draws), "right") - 1
        drawn = np.union1d(self._certain, self._others[hit])
        return Rivals(drawn, self._log_chances[drawn])


def _chances(weights: Array, count: int) -> Array:
    """Each word's chance: in proportion to its weight but at most 1, and `count` in all."""
    ordered = np.sort(weights)[::-1]
    remaining = np.cumsum(ordered[::-1])[::-1]
    # The factor for the others, if the first 0, 1, 2... are certain.
    factors = (count - np.arange(count)) / remaining[:count]
    factor = factors[np.argmax(factors * ordered[:count] <= 1)]
    return np.minimum(factor * weights, 1)
