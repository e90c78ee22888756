import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge

from bertie.datasets.splitting import Separation, k_folds
from bertie.formats.tables.records import Record
from bertie.tasks.scoring.calibration import sigmoid, softmax
from bertie.training.probes.linear import Rows, fit_head
from bertie.training.probes.probe import Probe
from bertie.training.probes.selection import uncertain_and_varied


@pytest.fixture
def data():
    generator = np.random.default_rng(0)
    x = generator.normal(3, 2, (200, 12))
    signal = x @ generator.normal(0, 0.3, (12, 4)) + generator.normal(0, 1, (200, 4))
    standard = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    return x, standard, signal - signal.mean(0), generator.uniform(0.5, 2, 200)


def test_the_softmax_head_is_scikit_learns_logistic_regression(data):
    x, standard, signal, weights = data
    head = fit_head(Rows(x, signal.argmax(1), weights, 4), "softmax", 0.1)
    theirs = LogisticRegression(C=10, tol=1e-8).fit(standard, signal.argmax(1), weights)
    np.testing.assert_allclose(softmax(head(x)), theirs.predict_proba(standard), atol=0.01)


def test_the_sigmoid_head_is_one_logistic_regression_a_label(data):
    x, standard, signal, weights = data
    head = fit_head(Rows(x, (signal > 0) * 1.0, weights), "sigmoid", 0.1)
    for label in range(4):
        theirs = LogisticRegression(C=10, tol=1e-8).fit(standard, signal[:, label] > 0, weights)
        expected = theirs.predict_proba(standard)[:, 1]
        np.testing.assert_allclose(sigmoid(head(x))[:, label], expected, atol=0.01)


def test_the_squared_head_is_ridge_regression_at_any_scale(data):
    x, standard, signal, weights = data
    prices = 2000 + 5 * signal[:, :1]
    theirs = Ridge(alpha=0.5).fit(standard, prices[:, 0], weights).predict(standard)
    np.testing.assert_allclose(
        fit_head(Rows(x, prices, weights), "squared", 0.5)(x)[:, 0], theirs, atol=0.02
    )


@pytest.mark.parametrize(("noise", "is_higher"), [(6, True), (0, False)])
def test_the_search_moves_the_penalty_the_way_that_the_noise_asks(noise, is_higher):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(120, 30)).astype(np.float32)
    rows = Rows(
        x, x[:, :3].sum(1, keepdims=True) + generator.normal(0, noise, (120, 1)), np.ones(120)
    )
    folds, usual = k_folds(np.arange(120), [""] * 120, 5, 0), Probe("squared")
    ratio = usual.with_best_penalty(rows, folds).penalty / usual.penalty
    assert ratio > 8 if is_higher else ratio < 1 / 8


@pytest.mark.parametrize("rows", [20, 200])
def test_a_warm_start_ends_where_a_cold_one_does(rows):
    x = np.random.default_rng(0).normal(size=(rows, 30)).astype(np.float32)
    data = Rows(x, x[:, :4].argmax(1), np.ones(rows), 4)
    warm = fit_head(data, "softmax", 0.1, start=fit_head(data, "softmax", 0.03))
    np.testing.assert_allclose(
        softmax(warm(x)), softmax(fit_head(data, "softmax", 0.1)(x)), atol=0.01
    )


def test_a_fit_holds_no_matrix_of_all_rows_by_all_classes():
    rows, classes = 12_000, 1000
    x = np.zeros((rows, 2), np.float32)
    fit_head(Rows(x[:4], np.arange(4), np.ones(4), 4), "softmax", 1)  # for the imports
    tracemalloc.start()
    fit_head(Rows(x, np.arange(rows) % classes, np.ones(rows), classes), "softmax", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * classes


def test_rows_to_label_are_uncertain_and_from_different_clusters():
    generator = np.random.default_rng(0)
    clusters = np.repeat(np.arange(8), 20)
    vectors = np.eye(8)[clusters] + generator.normal(0, 0.02, (160, 8))
    chosen = uncertain_and_varied(vectors, np.where(clusters < 4, 0.9, 0.01), 4 * 2)[:4]
    assert sorted(clusters[chosen]) == [0, 1, 2, 3]


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from("abc")), min_size=2), st.integers(2, 6)
)
def test_folds_hold_out_each_row_once_and_keep_duplicates_together(rows, count):
    records = [Record(f"Text {number}", label=label) for number, label in rows]
    folds = k_folds(
        Separation().groups(records), [record.label for record in records], count, seed=0
    )
    assert bool(folds) == (len({number for number, _ in rows}) > 1)
    if folds:
        assert sorted(np.concatenate([fold.held for fold in folds])) == list(range(len(rows)))
    for train, held in folds:
        assert {rows[index][0] for index in train}.isdisjoint(rows[index][0] for index in held)
