"""The baseline that a classifier must beat to be worth its cost: TF-IDF and a linear SVM."""

import warnings
from collections.abc import Sequence
from typing import Any

from bertie.scoring.metrics import Metrics
from bertie.tables.records import Record
from bertie.tasks.base import TrainableTask
from bertie.tasks.classify import Classify

_MOST_ROWS = 100_000
_MOST_FEATURES = 200_000


def baseline_scores(
    task: TrainableTask, training: Sequence[Record], scored: Sequence[Record]
) -> Metrics:
    """The scores of a word-counting classifier that is trained on the same rows."""
    guesses = _tfidf_guesses(training, scored) if isinstance(task, Classify) else None
    if guesses is None:
        return {}
    scores = task.score(scored, [{"label": label} for label in guesses])
    return {f"tfidf_{key}": scores[key] for key in ("accuracy", "macro_f1")}


def _tfidf_guesses(training: Sequence[Record], scored: Sequence[Record]) -> list[str] | None:
    """None where the training rows hold no words, or one class."""
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    training = training[:: len(training) // _MOST_ROWS + 1]
    texts = [text for record in training for text in (record.text, record.pair) if text]
    # Scripts without spaces have no words to count.
    spaced = sum(text.count(" ") for text in texts) > sum(map(len, texts)) / 30
    vectoriser = TfidfVectorizer(
        analyzer="word" if spaced else "char",
        ngram_range=(1, 2 if spaced else 3),
        sublinear_tf=True,
        max_features=_MOST_FEATURES,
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
