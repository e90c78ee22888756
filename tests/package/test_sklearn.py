import gc
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from support import TOPICS, close, topic_rows

import bertie
from bertie.sklearn import Classifier, Embedder

TEXTS = [row["text"] for row in topic_rows(60)]
NUMBERS = np.array([list(TOPICS).index(row["label"]) for row in topic_rows(60)])


@pytest.mark.parametrize(
    "classes", [[10, 2, -1], ["Bug", "bug", "a,b"], [1.0, 2.0, 3.0], [True, False, False]]
)
def test_labels_keep_their_type_and_their_order(classes, embedder):
    y = np.array(classes)[NUMBERS]
    model = Classifier(embedder, method="probe").fit(pd.Series(TEXTS), y)
    assert model.predict(TEXTS).dtype == y.dtype
    assert list(model.classes_) == sorted(set(classes))
    assert model.predict_proba(TEXTS).sum(1) == pytest.approx(1)
    assert model.score(TEXTS, y) > 0.9


def test_cross_validation_and_grid_search(embedder):
    model = Classifier(embedder, method="probe")
    assert cross_val_score(make_pipeline(model), TEXTS, NUMBERS, cv=2).min() > 0.8
    search = GridSearchCV(model, {"max_length": [8, 64]}, cv=2, scoring="neg_log_loss")
    assert search.fit(TEXTS, NUMBERS).best_estimator_.score(TEXTS, NUMBERS) > 0.9
    with pytest.raises(NotFittedError):
        clone(search.best_estimator_).predict(TEXTS)


def test_a_pickle_outlives_the_folder_that_it_was_trained_in(embedder):
    model = Classifier(embedder, method="probe").fit(TEXTS, NUMBERS)
    expected, stored, folder = model.predict_proba(TEXTS), pickle.dumps(model), model.model_.path
    del model
    gc.collect()
    assert not folder.exists()
    np.testing.assert_array_equal(pickle.loads(stored).predict_proba(TEXTS), expected)


def test_the_embedder_gives_embeds_vectors_in_a_pipeline_that_pickles(embedder):
    np.testing.assert_array_equal(
        Embedder(embedder).fit_transform(TEXTS), bertie.embed(embedder, TEXTS)
    )
    frame, columns = (
        pd.DataFrame({"body": TEXTS}),
        ColumnTransformer([("text", Embedder(embedder), "body")]),
    )
    pipeline = make_pipeline(columns, LogisticRegression(C=30)).fit(frame, NUMBERS)
    assert pickle.loads(pickle.dumps(pipeline)).score(frame, NUMBERS) > 0.9


def test_the_estimator_takes_every_label_as_a_class(embedder):
    texts = [row["text"] for row in topic_rows(24)]
    for labels in ([-1, 0, 1, 2] * 6, ["-", "a", "b"] * 8):
        estimator = Classifier(embedder, method="probe").fit(texts, labels)
        assert estimator.predict_proba(texts).shape == (24, len(set(labels)))


def test_an_embedder_follows_its_parameters(embedder, pretrained):
    estimator = Embedder(embedder).fit(["my van"]).set_params(model=pretrained)
    assert close(estimator.transform(["my van"]), clone(estimator).transform(["my van"]))


def test_a_missing_text_is_left_out_of_a_fit_and_gets_an_answer(embedder):
    texts, labels = map(list, zip(*(row.values() for row in topic_rows(30)), strict=True))
    texts[3], texts[4] = None, float("nan")
    assert len(Classifier(embedder, method="probe").fit(texts, labels).predict(texts)) == 30
