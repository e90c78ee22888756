"""SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertie.formats.tables.records import Record
from bertie.tasks.scoring.metrics import Metrics

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_words(answer: str | None) -> list[str]:
    """SQuAD's normalisation: lower case, without punctuation or articles."""
    plain = (answer or "").lower().translate(_NO_PUNCTUATION)
    return re.sub(r"\b(?:an?|the)\b", " ", plain).split()


def gold_answers(record: Record, squad_1: bool) -> list[list[str]]:
    """The words of each right answer. Only the 2.0 scorer drops those that normalise to nothing."""
    answers = [answer_words(answer.text) for answer in record.label]
    return [words for words in answers if words or squad_1] or [[]]


def answer_f1(answer: str | None, gold: list[list[str]]) -> float:
    words = answer_words(answer)
    if not words:
        return float([] in gold)
    return max(2 * (Counter(words) & Counter(g)).total() / (len(words) + len(g)) for g in gold)


def squad_scores(records: Sequence[Record], predictions: Sequence[Mapping[str, Any]]) -> Metrics:
    """The official scorers. A prediction that lacks an `answer` key is wrong."""
    answerable = np.array([bool(record.label) for record in records])
    squad_1 = bool(answerable.all())
    exact, f1 = np.zeros((2, len(records)))
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        if "answer" in prediction:
            gold, words = gold_answers(record, squad_1), answer_words(prediction["answer"])
            exact[index] = words in gold
            f1[index] = answer_f1(prediction["answer"], gold) if words or not squad_1 else 0
    scores = {"exact_match": float(exact.mean()), "f1": float(f1.mean())}
    if answerable.any() and not squad_1:
        scores |= {
            "has_answer_exact_match": float(exact[answerable].mean()),
            "has_answer_f1": float(f1[answerable].mean()),
            "no_answer_accuracy": float(exact[~answerable].mean()),
            "never_answering_f1": float(1 - answerable.mean()),
        }
    return scores
