from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from bertie.formats.tables.records import Record
from bertie.tasks.base import LOGITS
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Encoded
from bertie.tasks.multilabel import Multilabel
from bertie.tasks.regress import Regress
from bertie.training.calibration import HeldOut
from bertie.training.choice import NOISE, lead
from bertie.training.estimate import gain_from_more_rows, optimism, with_fair_thresholds
from bertie.training.probes import ridge
from bertie.training.probes.linear import Rows, centroids


def held_out(task, labels, logits):
    items = [Encoded(Record(str(n), label=label), []) for n, label in enumerate(labels)]
    return HeldOut.of(task, items, [[{LOGITS: row[None]}] for row in logits], calibrates=False)


@pytest.mark.parametrize("width", [5, 60])
def test_leaving_one_out_equals_a_fit_for_each_row(width, monkeypatch):
    generator = np.random.default_rng(0)
    x, targets = generator.normal(3, 1, (25, width)), generator.normal(size=(25, 2))
    monkeypatch.setattr(ridge, "_PENALTIES", (0.3,))
    answers, errors = ridge.leave_one_out(Rows(x, targets, np.ones(25)))
    model = Ridge(alpha=0.3 * x.var(0).sum())
    expected = np.concatenate(
        [model.fit(np.delete(x, n, 0), np.delete(targets, n, 0)).predict(x[[n]]) for n in range(25)]
    )
    assert answers == pytest.approx(expected)
    assert errors == pytest.approx(((expected - targets) ** 2).sum(1))


def test_the_best_of_many_guessers_is_expected_only_to_guess():
    generator, task, raw, allowed = np.random.default_rng(0), Classify(labels=("a", "b")), [], []
    for seed in range(4):
        labels = generator.choice(task.labels, 100).tolist()
        sides = [np.eye(2)[generator.integers(2, size=100)] for _ in range(20)]
        guessers = [held_out(task, labels, logits) for logits in sides]
        best = min(guessers, key=lambda held: held.loss)
        raw.append(best.score)
        allowed.append(best.score - optimism(best, guessers, seed))
    assert np.mean(raw) > 0.57
    assert np.mean(allowed) == pytest.approx(0.5, abs=0.04)

    perfect = held_out(task, labels, np.eye(2)[[task.labels.index(name) for name in labels]])
    assert optimism(perfect, [*guessers, perfect], 0) == 0


def test_thresholds_that_were_set_on_the_same_rows_are_allowed_for():
    generator, task = np.random.default_rng(0), Multilabel(labels=tuple("abcdefghijkl"))

    def drawn(rows):
        flags = generator.random((rows, 12)) < 0.12
        labels = [tuple(np.array(task.labels)[row]) for row in flags]
        return labels, flags + generator.normal(-1, 1, flags.shape)

    held, (labels, logits) = held_out(task, *drawn(250)), drawn(3000)
    tuned = held.task
    answers = tuned.answers_to(logits)
    on_new_rows = tuned.score([Record("", label=label) for label in labels], answers)["f1"]
    estimate = with_fair_thresholds(held).score
    assert abs(estimate - on_new_rows) < abs(held.score - on_new_rows)
    assert with_fair_thresholds(replace(held, has_thresholds=False)).score == held.score


def test_the_interval_of_any_metric_holds_the_truth_about_as_often_as_it_says():
    generator, holds, widths = np.random.default_rng(0), [], []
    for _ in range(40):
        signal = generator.normal(size=150)
        labels = (signal + generator.normal(size=150)).tolist()  # so R² is a half
        held = held_out(Regress(), labels, signal[:, None])
        low, high = held.interval(held.tallies)
        holds.append(low < 0.5 < high)
        widths.append(high - low)
    assert np.mean(holds) >= 0.85
    assert np.mean(widths) < 0.3


def test_crowded_cosines_are_stretched_in_their_order():
    generator = np.random.default_rng(0)
    labels = np.arange(90) % 3
    x = 5 + 3 * np.eye(40)[labels] + generator.normal(size=(90, 40))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    rows = Rows(x, labels, np.ones(90), 3)
    plain, stretched = centroids(rows)(x), centroids(rows, 0.1)(x)
    assert np.ptp(plain) < 0.05 < np.ptp(stretched)
    assert roc_auc_score(plain.ravel() > np.median(plain), stretched.ravel()) == pytest.approx(1)


def test_a_learning_curve_is_carried_on_to_all_the_rows():
    def score(rows):
        return 0.95 - 1.2 / rows**0.5

    curve = [{"rows": rows, "score": score(rows)} for rows in (40, 80, 160)]
    assert gain_from_more_rows(curve, 200) == pytest.approx(score(200) - score(160))
    assert gain_from_more_rows(curve[::-1], 200) == gain_from_more_rows([], 200) == 0


def test_one_row_decides_nothing():
    for rows in (20, 240, 1001):
        favourite, one_ahead, five_ahead = (
            held_out(
                Classify(labels=("a", "b")), ["b"] * rows, np.eye(2)[1 * (np.arange(rows) < n)]
            )
            for n in (0, 1, 5)
        )
        assert not lead(one_ahead, favourite).exceeds(NOISE)
        assert lead(five_ahead, favourite).exceeds(NOISE)
