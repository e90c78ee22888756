"""The baseline that a classifier must beat to be worth its cost: TF-IDF and a linear SVM."""

import warnings
from collections.abc import Sequence
from typing import Any

from bertie.batch import spread
from bertie.formats.tables.records import Record
from bertie.tasks.base import Prediction, TrainableTask
from bertie.tasks.scoring.metrics import Metrics

_MOST_ROWS = 100_000
_MOST_FEATURES, _MOST_WEIGHTS = 200_000, 20_000_000


def baseline_scores(
    task: TrainableTask, splits: Sequence[tuple[Sequence[Record], Sequence[Record]]]
) -> Metrics:
    """The scores of a word-counting classifier, over some pairs of training and held-out rows."""
    if not task.ranks_classes:
        return {}
    records: list[Record] = []
    predictions: list[Prediction] = []
    for training, held in splits:
        if (guesses := _tfidf_guesses(training, held)) is None:
            return {}
        records += held
        predictions += [{"label": label} for label in guesses]
    scores = task.score(records, predictions)
    return {f"tfidf_{key}": scores[key] for key in ("accuracy", "macro_f1")}


def _tfidf_guesses(training: Sequence[Record], scored: Sequence[Record]) -> list[str] | None:
    """None where the training rows hold no words, or one class."""
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    training = spread(training, _MOST_ROWS)
    classes = max(len({record.label for record in training}), 1)
    texts = [text for record in training for text in (record.text, record.pair) if text]
    # Scripts without spaces have no words to count.
    spaced = sum(text.count(" ") for text in texts) > sum(map(len, texts)) / 30
    vectoriser = TfidfVectorizer(
        analyzer="word" if spaced else "char",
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

    try:
        vectoriser.fit(texts)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about convergence, or classes of one row
            model = LinearSVC(random_state=0).fit(features(training), [r.label for r in training])
    except ValueError:
        return None
    return list(model.predict(features(scored)).tolist())
