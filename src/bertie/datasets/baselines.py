"""The baseline that a model must beat to be worth its cost: a linear one on TF-IDF."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertie.batch import spread
from bertie.formats.tables.records import Record
from bertie.tasks.base import TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Prediction
from bertie.tasks.pooled import PooledTask
from bertie.words import words

_MOST_ROWS, _MOST_TARGETS = 100_000, 1_000_000
_MOST_FEATURES, _MOST_WEIGHTS = 200_000, 20_000_000


def counted_answers(
    task: TrainableTask, splits: Sequence[tuple[Sequence[Record], Sequence[Record]]]
) -> list[Prediction]:
    """A word-counting model's answers, over pairs of training and held-out rows. Or else none."""
    if not isinstance(task, PooledTask):
        return []
    most = _MOST_ROWS if isinstance(task, Classify) else _MOST_TARGETS // len(task.labels)
    try:
        return [
            answer
            for training, held in splits
            for answer in _tfidf_answers(task, spread(training, min(most, _MOST_ROWS)), held)
        ]
    except ValueError:  # the training rows hold no words, or one class
        return []


def _tfidf_answers(
    task: PooledTask, training: Sequence[Record], scored: Sequence[Record]
) -> list[Prediction]:
    from sklearn.linear_model import Ridge
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import LinearSVC

    learnt, asked = _tfidf_features(training, scored, len(task.labels))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about convergence, or classes of one row
        if isinstance(task, Classify):
            model = LinearSVC(class_weight="balanced" if task.rare_labels else None, random_state=0)
            model.fit(learnt, [record.label for record in training])
            return [{"label": label} for label in model.predict(asked).tolist()]
        if task.loss == "softmaxes":
            model = OneVsRestClassifier(LinearSVC(random_state=0))
            logits = model.fit(learnt, task.target_matrix(training)).decision_function(asked)
        elif task.loss == "sigmoid":
            model = OneVsRestClassifier(LinearSVC(class_weight="balanced", random_state=0))
            flags = model.fit(learnt, task.target_matrix(training)).predict(asked)
            logits = np.where(flags, np.inf, -np.inf)
        else:
            logits = Ridge().fit(learnt, task.target_matrix(training)).predict(asked)
    return list(task.answers_to(logits.reshape(len(scored), -1)))


def _tfidf_features(
    training: Sequence[Record], scored: Sequence[Record], classes: int
) -> tuple[Any, Any]:
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = [text for record in training for text in (record.text, record.pair) if text]
    # Scripts without spaces have no words to count.
    spaced = sum(text.count(" ") for text in texts) > sum(map(len, texts)) / 30
    vectoriser = TfidfVectorizer(
        analyzer="word" if spaced else "char",
        tokenizer=_counted_words if spaced else None,
        token_pattern=None,
        ngram_range=(1, 2 if spaced else 3),
        sublinear_tf=True,
        max_features=min(_MOST_FEATURES, _MOST_WEIGHTS // classes),
    )

    def features(records: Sequence[Record]) -> Any:
        first = vectoriser.transform([record.text for record in records])
        if training[0].pair is None:
            return first
        second = vectoriser.transform([record.pair or "" for record in records])
        shared = first.multiply(second)
        return sparse.hstack([first, second, shared, shared.sum(1)], "csr")

    vectoriser.fit(texts)
    return features(training), features(scored)


def _counted_words(text: str) -> list[str]:
    return [word for word in words(text) if len(word) > 1]
