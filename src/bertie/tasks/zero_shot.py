"""Classes from their names alone: a linear head on vectors, which no labelled row has taught.

A text's score for a class is its product with that class's name, measured from a centre. The mean
of the user's own texts is the best centre where the classes are even, but would spread an uneven
file evenly. So where one class dominates, the centre moves to that of texts of many kinds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import resources

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Record
from bertie.tasks.columns import Answers, Encoded, Prediction, Results
from bertie.tasks.embed import Embed, unit_length
from bertie.tasks.pooled import ranked_scores, ranking
from bertie.tasks.scoring.calibration import softmax

SHARPNESS = 2.5  # logits for each standard deviation of the scores
_ROUNDS, _BALANCING_STEPS = 5, 30
_SHARE_OF_TEXTS = 0.75  # in a class's direction, beside its name
# The largest class's lead over an even share, from which it counts, and counts in full.
_EVEN, _DOMINANT = 0.1, 0.5
_OVERSHOOT = 2.0  # since shares that are read off unsure scores are too even
_FEWEST_TEXTS, _TEXTS_A_CLASS = 20, 5  # for the texts to count in full


def background_texts() -> list[Record]:
    """Sentences of many kinds, which a language model wrote for this package."""
    text = resources.files("bertie.tasks").joinpath("background.txt").read_text(encoding="utf-8")
    return list(map(Record, text.splitlines()))


def named_head(names: Array, background: Array, texts: Array) -> tuple[Array, Array]:
    """A weight and a bias, from the vectors of each class's name and of any texts to sort.

    Over those texts, the scores have a deviation of about 1.
    """
    names, classes = unit_length(names.astype(np.float64)), len(names)
    trust = min(len(texts) / (_FEWEST_TEXTS + _TEXTS_A_CLASS * classes), 1.0)
    texts = texts if len(texts) > 1 else background
    centre = texts.mean(0, dtype=np.float64)
    centred = texts - centre

    def scaled(directions: Array) -> Array:
        directions = unit_length(directions)
        return directions / max((centred @ directions.T).std(), 1e-9)

    weight = of_names = scaled(names - names.mean(0))
    scores, offset = centred @ weight.T, weight @ (centre - background.mean(0))
    largest = softmax(SHARPNESS * (scores + offset)).mean(0).max()
    dominance = (largest * classes - 1) / (classes - 1)
    unevenness = np.clip((dominance - _EVEN) / (_DOMINANT - _EVEN), 0, 1)
    bias = offset * (trust * _OVERSHOOT * unevenness + 1 - trust)
    shares = softmax(SHARPNESS * (scores + bias)).mean(0).clip(min=1e-12)

    # Each class turns towards the texts that it has, and keeps the share that the names gave it.
    for _ in range(_ROUNDS if trust else 0):
        of_texts = scaled(softmax(SHARPNESS * (scores + bias)).T @ centred)
        weight = of_names + trust * _SHARE_OF_TEXTS * (of_texts - of_names)
        scores = centred @ weight.T
        odds, factors = softmax(SHARPNESS * scores), np.ones(classes)
        for _ in range(_BALANCING_STEPS):
            factors = shares * len(odds) / (1 / (odds @ factors) @ odds).clip(min=1e-300)
        bias = np.log(factors) / SHARPNESS
        bias -= bias.mean()
    return weight.astype(np.float32), (bias - weight @ centre).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class ZeroShot(Embed):
    """An embedding model as a classifier. No text's answer depends on the others."""

    name = "classify"
    answer_key = "label"
    labels: tuple[str, ...]
    head: tuple[Array, Array] = field(compare=False)

    @classmethod
    def of(
        cls, embed: Embed, labels: Sequence[str], names: Array, background: Array, top_k: int | None
    ) -> "ZeroShot":
        """From the vectors that `embed` gives the labels' names and the background texts."""
        head = named_head(names, unit_length(background), background[:0])
        return replace(cls(**vars(embed), labels=tuple(labels), head=head), top_k=top_k)

    def decode_many(self, items: Sequence[Encoded], results: Results) -> Sequence[Prediction]:
        if not items:
            return []
        vectors = Answers.of(super().decode_many(items, results)).columns["embedding"]
        chances = softmax(SHARPNESS * (unit_length(vectors) @ self.head[0].T + self.head[1]))
        labels = np.array(self.labels, object)[chances.argmax(1)]
        columns = {"label": labels, "score": chances.max(1), "scores": chances}
        return Answers(columns, {"scores": self._scores})

    def ranking(self, chances: Array) -> Array:
        return ranking(chances, self.top_k)

    def _scores(self, answers: Answers) -> list[dict[str, float]]:
        chances = answers.columns["scores"]
        return ranked_scores(self.labels, chances, self.ranking(chances))
