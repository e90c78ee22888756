"""Fitting the two heads of a probe for tags, as the one projection that `SpanScores` reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertie.batch import Array, offsets_of
from bertie.tasks.sequences.paths import BEGINS, CONTINUES, OUTSIDE, role_chances
from bertie.tasks.span_heads import PARTS, ROLES
from bertie.training.probes.linear import LinearHead, Rows, fit_head, minimised

# Set by cross-validation on five unlike jobs. A third or three times of each does as well.
_ROLE_PENALTY, _TYPE_PENALTY = 0.03, 0.01
# Beyond so many entities the penalties have to grow, or the heads learn the file's oddities.
_FEW_SPANS, _PENALTY_GROWTH = 600, 0.65
# How large a word itself, the one before and the one after are to each head.
_ROLE_SIZES = np.array([1, 0.6, 0.6], np.float32)
_TYPE_SIZES = np.array([1, 0.4, 0.4], np.float32)
_BIAS_SIZE = 0.3
_RARITY_BONUS = 0.5  # a head that has few rows of a type names it too seldom
_CHAIN = 64  # words, after which the field starts anew from the true role
_MOST_SPANS, _MEASURED_WORDS = 30_000, 20_000


class TaggedWords(NamedTuple):
    """One text."""

    vectors: Array  # [words, H]
    spans: Array  # [entities, 3]: the first word, one past the last, and the type


def fit_span_heads(texts: Sequence[TaggedWords], types: int, are_single: bool) -> LinearHead:
    """If spans `are_single`, each word is one, and only its type is learnt."""
    x = np.concatenate([text.vectors for text in texts], dtype=np.float32)
    offsets = offsets_of([len(text.vectors) for text in texts])
    moved = zip(texts, offsets, strict=False)
    spans = np.concatenate([text.spans + np.array([start, start, 0]) for text, start in moved])
    weight = np.zeros((PARTS, ROLES + types, x.shape[1]), np.float32)
    bias = np.zeros(weight.shape[:2], np.float32)
    if len(spans):
        is_first = np.isin(np.arange(len(x) + 1), offsets)
        sample = x[:: len(x) // _MEASURED_WORDS + 1]
        centre, scale = sample.mean(0), (sample.std(0) + 1e-6) * np.float32(x.shape[1] ** 0.5)
        x -= centre
        x /= scale
        growth = max(min(len(spans), _MOST_SPANS) / _FEW_SPANS, 1) ** _PENALTY_GROWTH
        if not are_single:
            weight[:, :ROLES], bias[0, :ROLES] = _role_head(
                x, is_first, spans, growth * _ROLE_PENALTY
            )
        rows = _span_rows(x, is_first, spans[:: len(spans) // _MOST_SPANS + 1], types)
        del x, sample  # which may take a gigabyte
        weight[:, ROLES:], bias[0, ROLES:] = _type_head(rows, growth * _TYPE_PENALTY)
        weight /= scale
        bias -= weight @ centre
    return LinearHead(weight.reshape(bias.size, -1), bias.ravel())


def _role_head(x: Array, is_first: Array, spans: Array, penalty: float) -> tuple[Array, Array]:
    """A conditional random field over each word's role. Its weights are [parts, roles, H]."""
    words = len(x)
    roles = np.full(-(-words // _CHAIN) * _CHAIN, OUTSIDE)
    for first, end, _ in spans:
        roles[first], roles[first + 1 : end] = BEGINS, CONTINUES
    # The words lie in one rectangle, so that the field runs along all of its chains at once.
    gold = np.eye(ROLES)[roles.reshape(-1, _CHAIN).T]
    was_inside = np.append(False, roles[:-1] != OUTSIDE).reshape(-1, _CHAIN).T
    bans = np.zeros((len(roles), ROLES))
    bans[np.flatnonzero(is_first[:words]), CONTINUES] = bans[words:, BEGINS:] = -np.inf
    follows = ~is_first[1:words, None]

    def unpacked(flat: Array) -> tuple[Array, Array]:
        weight = flat[ROLES:].reshape(PARTS, ROLES, -1).astype(np.float32)
        return weight * _ROLE_SIZES[:, None, None], _BIAS_SIZE * flat[:ROLES]

    def objective(flat: Array) -> tuple[float, Array]:
        weight, bias = unpacked(flat)
        own, to_next, to_last = np.hsplit(x @ weight.reshape(PARTS * ROLES, -1).T, PARTS)
        logits = bans.copy()
        logits[:words] += own + bias
        logits[1:words] += to_next[:-1] * follows
        logits[: words - 1] += to_last[1:] * follows
        chances = role_chances(logits.reshape(-1, _CHAIN, ROLES).swapaxes(0, 1), was_inside[0])
        given = np.where(was_inside[..., None], chances.after_entity, chances.after_gap)
        loss = -np.log((given * gold).sum(-1).clip(min=1e-300)).sum()

        # Rounded, since products of denormal numbers are slow.
        slopes = (chances.overall - gold).swapaxes(0, 1).reshape(-1, ROLES)[:words].round(10)
        by_part = np.zeros((words, PARTS, ROLES), np.float32)
        by_part[:, 0] = slopes
        by_part[:-1, 1], by_part[1:, 2] = slopes[1:] * follows, slopes[:-1] * follows
        of_weight = (by_part * _ROLE_SIZES[:, None]).reshape(words, -1).T @ x
        gradient = np.append(_BIAS_SIZE * slopes.sum(0), of_weight)
        return loss + penalty * flat @ flat / 2, gradient + penalty * flat

    return unpacked(
        minimised(objective, np.zeros(ROLES * (1 + PARTS * x.shape[1])), tolerance=1e-4)
    )


def _span_rows(x: Array, is_first: Array, spans: Array, types: int) -> Rows:
    """For each span, the mean of its words beside the word at each side of it."""
    firsts, ends, kinds = spans.T
    parts = np.empty((len(spans), PARTS, x.shape[1]), np.float32)
    parts[:, 0] = [x[first:end].mean(0) for first, end in zip(firsts, ends, strict=True)]
    parts[:, 1] = x[firsts - 1] * ~is_first[firsts, None]
    parts[:, 2] = x[ends % len(x)] * ~is_first[ends, None]
    parts *= _TYPE_SIZES[:, None]
    return Rows(parts.reshape(len(spans), -1), kinds, np.ones(len(spans)), types)


def _type_head(rows: Rows, penalty: float) -> tuple[Array, Array]:
    """Logistic regression. Its weights are [parts, types, H]."""
    weight, bias = fit_head(rows, "softmax", penalty)
    weight = weight.reshape(len(bias), PARTS, -1).swapaxes(0, 1) * _TYPE_SIZES[:, None, None]
    return weight, bias - _RARITY_BONUS * np.log(
        np.bincount(rows.targets, minlength=rows.classes) + 0.5
    )
