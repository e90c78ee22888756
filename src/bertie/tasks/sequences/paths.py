"""Sequences of tags that obey the one rule: an entity is continued only after it has begun."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.tags import split_tag

OUTSIDE, BEGINS, CONTINUES = range(3)  # a word's roles
_LOWEST_LOGIT = -50  # under the highest, so that no product of chances is 0


def forbidden_steps(labels: Sequence[str]) -> Array:
    """[previous, next]: I-X follows only B-X or I-X. The last row is the start of the text."""
    tags = [split_tag(label) for label in labels]
    before = [*(kind for _, kind in tags), ""]
    return np.array([[role == "I" and kind != last for role, kind in tags] for last in before])


def best_valid_path(logits: Array, forbidden: Array) -> Array:
    """Viterbi, with no transition scores but the bans."""
    path = logits.argmax(1)
    if not forbidden[np.append(-1, path)[:-1], path].any():
        return path
    penalty = np.where(forbidden, -np.inf, 0.0)
    totals, origins = penalty[-1] + logits[0], []
    for row in logits[1:]:
        candidates = totals[:, None] + penalty[:-1]
        origins.append(candidates.argmax(0))
        totals = candidates.max(0) + row
    path[-1] = totals.argmax()
    for index in reversed(range(len(origins))):
        path[index] = origins[index][path[index + 1]]
    return path


class RoleChances(NamedTuple):
    """Each word's chance of each role, over all the valid paths of a conditional random field."""

    overall: Array
    after_entity: Array  # if the word before is in an entity
    after_gap: Array  # and if it is not


def role_chances(logits: Array, starts_inside: Array | float = 0.0) -> RoleChances:
    """The forward-backward algorithm on [words, ..., roles]. With one ban, a state is one number.

    `starts_inside` is 1 where the word before the first is in an entity.
    """
    relative = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    weights = np.exp(relative.clip(min=_LOWEST_LOGIT))
    outside, begins, continues = np.moveaxis(weights, -1, 0)
    # How much likelier the rest of the text is, if this word is in an entity.
    odds = np.ones(outside.shape)
    for word in reversed(range(1, len(odds))):
        odds[word - 1] += continues[word] / (outside[word] / odds[word] + begins[word])
    weights[..., BEGINS:] *= odds[..., None]
    after_entity, after_gap = (w / w.sum(-1, keepdims=True) for w in (weights, weights * [1, 1, 0]))

    leaves, stays_out = after_entity[..., OUTSIDE], after_gap[..., OUTSIDE]
    was_inside = np.zeros(odds.shape) + starts_inside
    for word in range(len(odds) - 1):
        inside = was_inside[word]
        was_inside[word + 1] = 1 - inside * leaves[word] - (1 - inside) * stays_out[word]
    share = was_inside.clip(0, 1)[..., None]
    return RoleChances(share * after_entity + (1 - share) * after_gap, after_entity, after_gap)
