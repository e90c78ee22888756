"""Ranking documents for queries with an embedding model, and scoring how well that goes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from bertie.batch import Array, offsets_of, within_budget
from bertie.datasets.pairs import Pairs, Query, Retrieval, ScoredPairs
from bertie.datasets.passages import PassageLimit
from bertie.errors import InputError, ModelError, listed, suggestion
from bertie.formats.tables.labels import affirmative, spelt_as_in
from bertie.formats.tables.records import Record
from bertie.group import ALONE, Group
from bertie.inference.model_tasks import embedding_task, trained_task
from bertie.inference.nearest import BLOCK_ROWS, Nearest
from bertie.inference.predictor import Predictor, encode_all
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.model.tokenizer import Tokenizer
from bertie.runtimes.base import Runner
from bertie.settings import EmbedSettings, InferenceSettings, PathLike, Settings
from bertie.tasks.base import LOGITS
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Stacked
from bertie.tasks.embed import Embed, unit_length
from bertie.tasks.regress import Regress
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.retrieval import DEPTH, METRIC, correlations, query_scores, ranking_scores

_WORD = r"[\u3040-\u9fff]|\b\w\w+\b"  # in Chinese and Japanese, each character


@dataclass(frozen=True)
class Embedder:
    """Gives vectors whose dot product is the model's own similarity."""

    task: Embed
    tokenizer: Tokenizer
    runner: Runner
    group: Group = ALONE

    def __post_init__(self) -> None:
        if self.task.similarity not in ("cosine", "dot"):
            raise ModelError(
                f"The model compares vectors by {self.task.similarity}, and bertie only by cosine "
                "or dot product. Use another model."
            )

    @classmethod
    def of(cls, folder: ModelFolder, runners: Runners, options: Settings) -> Self:
        settings = _searching(options)
        task = embedding_task(folder, settings)
        return cls(task, folder.tokenizer, runners.get(task.outputs(folder.config), settings))

    def comparable(self, vectors: Array) -> Array:
        return unit_length(vectors) if self.task.similarity == "cosine" else vectors

    def blocks(self, texts: Iterable[str], side: str | None) -> Iterator[list[Array]]:
        """Each text's vectors as rows: one, or for a long document one for each window.

        `side` is query or document, for their prompts, and None for texts that are equals.
        """
        task = replace(
            self.task.for_side(side) if side else self.task, each_window=side == "document"
        )
        total = len(texts) if isinstance(texts, Sequence) else None
        rows = Predictor(task, self.tokenizer, self.runner).predict(map(Record, texts), total)
        matrices = (self.comparable(np.atleast_2d(row["embedding"])) for row in rows)
        return within_budget(matrices, len, BLOCK_ROWS)

    def vectors(self, texts: Sequence[str], side: str | None) -> Array:
        return np.concatenate(self._matrices(texts, side))

    def search(self, data: Retrieval, count: int) -> Nearest:
        sides = (None, None) if data.classes is not None else ("query", "document")
        found = Nearest(self.vectors([query.text for query in data.queries], sides[0]), count)
        if self.group.size == 1:
            blocks = self.blocks(data.documents, sides[1])
        else:
            starts = range(0, len(data.documents), BLOCK_ROWS)
            blocks = (self._matrices(data.documents[n : n + BLOCK_ROWS], sides[1]) for n in starts)
        for block in blocks:
            found.add(*joined(block))
        return found

    def _matrices(self, texts: Sequence[str], side: str | None) -> list[Array]:
        return list(self.group.map(lambda few: list(chain(*self.blocks(few, side))), texts))


def joined(matrices: Sequence[Array]) -> tuple[Array, Array]:
    """The rows of all, and where each one's begin."""
    return np.concatenate(matrices), offsets_of(list(map(len, matrices)))[:-1]


def _searching(options: Settings) -> EmbedSettings:
    """A search reads long texts whole, unless it is told to cut them."""
    settings = EmbedSettings.shared_with(options, "layers", "combine")
    return replace(settings, long_text=settings.long_text or "windows")


def passage_limit(folder: ModelFolder, options: Settings) -> PassageLimit:
    """How much of a document the model reads at once."""
    task = embedding_task(folder, _searching(options)).for_side("document")
    room = task.window_room(folder.tokenizer) - task.prompt_length(folder.tokenizer)
    return PassageLimit(folder.tokenizer, max(room, 1))


class Reranker:
    """A cross-encoder, which reads a query and a document together."""

    def __init__(self, model: PathLike, options: InferenceSettings, label: str | None) -> None:
        """`label` is the class that means a match, for a model with two."""
        folder = ModelFolder(model)
        task = trained_task(folder)
        if not isinstance(task, Regress | Classify) or len(task.labels) > 2 or task.paired is False:
            raise InputError(
                f"{folder.name} does not give one score for a pair of texts. Give --rerank a "
                "cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        self._task = replace(task, long_text=options.long_text or task.long_text)
        self._label = _matching_label(task.labels, label, folder.name)
        self._predictor = Runners(folder).predictor(self._task, options)

    def scores(self, queries: Sequence[str], documents: Sequence[Sequence[str]]) -> list[Array]:
        """For each query, the score of each of its documents: that of its best window."""
        task, scores = self._task, []
        for query, hits in zip(queries, documents, strict=True):
            if not hits:
                scores.append(np.zeros(0))
                continue
            items = encode_all(
                task, [Record(query, text) for text in hits], self._predictor.tokenizer
            )
            results = Stacked.of(self._predictor.run(items))
            windows = task.answers_to(results.arrays[LOGITS][:, 0])
            each = [
                row["value"] if "value" in row else row["scores"][self._label] for row in windows
            ]
            scores.append(np.maximum.reduceat(each, results.starts[:-1]))
        return scores


def _matching_label(labels: Sequence[str], given: str | None, model: str) -> str:
    if given is not None:
        if spelt_as_in(labels, given) not in labels:
            raise InputError(f"{model} has no label {given!r}. {suggestion(given, labels)}")
        return spelt_as_in(labels, given)
    if (label := labels[0] if len(labels) == 1 else affirmative(labels)) is None:
        raise InputError(
            f"{model} has the labels {listed(labels)}. Name the one that means a match with "
            "--relevant-label."
        )
    return label


def metric_of(data: Pairs) -> str:
    return "spearman" if isinstance(data, ScoredPairs) else METRIC


def score_pairs(
    embedder: Embedder, data: Pairs, reranker: Reranker | None = None, depth: int = DEPTH
) -> Metrics:
    return judged_pairs(embedder, data, reranker, depth)[0]


def judged_pairs(
    embedder: Embedder, data: Pairs, reranker: Reranker | None = None, depth: int = DEPTH
) -> tuple[Metrics, Array]:
    """The metrics, and each query's or pair's part in the main one, by which noise is told apart.

    With a `reranker`, the best `depth` hits are put in its order.
    """
    from scipy import stats

    if isinstance(data, ScoredPairs):
        if reranker:
            raise InputError("--rerank orders the hits of a search, and scored pairs have none.")
        gold, guessed = _gold_and_cosines(embedder, data)
        gaps = stats.zscore(stats.rankdata(gold)) - stats.zscore(stats.rankdata(guessed))
        return {"examples": len(data)} | correlations(gold, guessed), np.nan_to_num(1 - gaps**2 / 2)
    rankings = embedder.search(data, max(DEPTH, depth) + 1).rows
    first = _query_scores(data.queries, rankings)
    if reranker is None:
        return ranking_scores(first), first[:, 0]
    texts = [[data.documents[number] for number in ranking[:depth]] for ranking in rankings]
    again = reranker.scores([query.text for query in data.queries], texts)
    for ranking, own in zip(rankings, again, strict=True):
        ranking[: len(own)] = ranking[np.argsort(-own, kind="stable")]
    each = _query_scores(data.queries, rankings)
    return ranking_scores(each) | {f"first_stage_{METRIC}": float(first[:, 0].mean())}, each[:, 0]


def _gold_and_cosines(embedder: Embedder, data: ScoredPairs) -> tuple[Array, Array]:
    vectors = dict(zip(data.texts, embedder.vectors(data.texts, None), strict=True))
    cosines = np.array([vectors[r.text] @ vectors[r.pair or ""] for r in data.records])
    return np.array([record.label for record in data.records]), cosines


def score_rankings(queries: Sequence[Query], rankings: Array) -> Metrics:
    return ranking_scores(_query_scores(queries, rankings))


def _query_scores(queries: Sequence[Query], rankings: Array) -> Array:
    each = []
    for query, ranking in zip(queries, rankings.tolist(), strict=True):
        grades = {
            number: grade for number, grade in query.relevant.items() if number != query.itself
        }
        each.append(query_scores([number for number in ranking if number != query.itself], grades))
    return np.array(each)


def bm25_rankings(data: Retrieval, count: int) -> Array:
    """Lucene's BM25 on lower-cased words, without English stop words and without stemming."""
    import bm25s

    def words(texts: Iterable[str]) -> Any:
        return bm25s.tokenize(
            list(texts), token_pattern=_WORD, return_ids=False, show_progress=False
        )

    documents, count = words(data.documents), min(count, len(data.documents))
    if not any(documents):
        return np.tile(np.arange(count), (len(data), 1))
    index = bm25s.BM25()
    index.index(documents, show_progress=False)
    queries = words(query.text for query in data.queries)
    return np.asarray(index.retrieve(queries, k=count, show_progress=False).documents)


def bm25_scores(data: Pairs) -> Metrics:
    if isinstance(data, ScoredPairs):
        return {}
    scores = score_rankings(data.queries, bm25_rankings(data, DEPTH + 1))
    return {f"bm25_{name}": scores[name] for name in (METRIC, "mrr@10", "recall@100")}
