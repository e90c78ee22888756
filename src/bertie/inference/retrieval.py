"""Ranking documents for queries with an embedding model, and scoring how well that goes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from bertie.batch import Array
from bertie.datasets.pairs import Pairs, Query, Retrieval, ScoredPairs
from bertie.errors import InputError, ModelError
from bertie.folders.folder import ModelFolder
from bertie.folders.tokenizer import Tokenizer
from bertie.inference.batching import Runner
from bertie.inference.model_tasks import embedding_task, trained_task
from bertie.inference.nearest import BLOCK_ROWS, Nearest
from bertie.inference.predictor import Predictor
from bertie.inference.runners import Runners
from bertie.scoring.metrics import Metrics
from bertie.scoring.retrieval import DEPTH, METRIC, correlations, query_scores, ranking_scores
from bertie.settings import EmbedSettings, InferenceSettings, PathLike, Settings
from bertie.tables.records import Record
from bertie.tasks.classify import Classify
from bertie.tasks.embed import Embed, unit_length
from bertie.tasks.regress import Regress
from bertie.training.group import ALONE, Group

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
        settings = EmbedSettings.shared_with(options, "layers", "combine")
        task = embedding_task(folder, settings)
        return cls(task, folder.tokenizer, runners.get(task.outputs(folder.config), settings))

    def comparable(self, vectors: Array) -> Array:
        return unit_length(vectors) if self.task.similarity == "cosine" else vectors

    def blocks(self, texts: Iterable[str], side: str | None) -> Iterator[Array]:
        """`side` is query or document, for their prompts, and None for texts that are equals."""
        task = self.task.for_side(side) if side else self.task
        total = len(texts) if isinstance(texts, Sequence) else None
        rows = Predictor(task, self.tokenizer, self.runner).predict(map(Record, texts), total)
        while block := [row["embedding"] for row in islice(rows, BLOCK_ROWS)]:
            yield self.comparable(np.stack(block))

    def vectors(self, texts: Sequence[str], side: str | None) -> Array:
        def own_share(own: Sequence[str]) -> list[Array]:
            return [vector for block in self.blocks(own, side) for vector in block]

        return np.stack(self.group.map(own_share, texts))

    def search(self, data: Retrieval, count: int) -> Nearest:
        sides = (None, None) if data.classes is not None else ("query", "document")
        found = Nearest(self.vectors([query.text for query in data.queries], sides[0]), count)
        if self.group.size == 1:
            blocks = self.blocks(data.documents, sides[1])
        else:
            starts = range(0, len(data.documents), BLOCK_ROWS)
            blocks = (self.vectors(data.documents[n : n + BLOCK_ROWS], sides[1]) for n in starts)
        for block in blocks:
            found.add(block)
        return found


class Reranker:
    """A cross-encoder, which reads a query and a document together."""

    def __init__(self, model: PathLike, options: InferenceSettings) -> None:
        folder = ModelFolder(model)
        task = trained_task(folder)
        if not isinstance(task, Regress | Classify) or len(task.labels) > 2 or task.paired is False:
            raise InputError(
                f"{folder.name} does not give one score for a pair of texts. Give --rerank a "
                "cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        self._predictor, self._best = Runners(folder).predictor(task, options), task.labels[-1]

    def scores(self, queries: Sequence[str], documents: Sequence[Sequence[str]]) -> list[Array]:
        """For each query, the score of each of its documents."""
        pairs = [Record(q, text) for q, own in zip(queries, documents, strict=True) for text in own]
        answers = self._predictor.predict(pairs)
        scores = [row["value"] if "value" in row else row["scores"][self._best] for row in answers]
        return np.split(
            np.array(scores), np.cumsum([len(own) for own in documents[:-1]], dtype=int)
        )


def metric_of(data: Pairs) -> str:
    return "spearman" if isinstance(data, ScoredPairs) else METRIC


def score_pairs(
    embedder: Embedder, data: Pairs, reranker: Reranker | None = None, depth: int = DEPTH
) -> Metrics:
    """With a `reranker`, the best `depth` hits are put in its order."""
    if isinstance(data, ScoredPairs):
        if reranker:
            raise InputError("--rerank orders the hits of a search, and scored pairs have none.")
        vectors = dict(zip(data.texts, embedder.vectors(data.texts, None), strict=True))
        guessed = np.array([vectors[r.text] @ vectors[r.pair or ""] for r in data.records])
        gold = np.array([record.label for record in data.records])
        return {"examples": len(data)} | correlations(gold, guessed)
    rankings = embedder.search(data, max(DEPTH, depth) + 1).rows
    scores = score_rankings(data.queries, rankings)
    if reranker is None:
        return scores
    texts = [[data.documents[number] for number in ranking[:depth]] for ranking in rankings]
    again = reranker.scores([query.text for query in data.queries], texts)
    for ranking, own in zip(rankings, again, strict=True):
        ranking[: len(own)] = ranking[np.argsort(-own, kind="stable")]
    return score_rankings(data.queries, rankings) | {f"first_stage_{METRIC}": scores[METRIC]}


def score_rankings(queries: Sequence[Query], rankings: Array) -> Metrics:
    each = []
    for query, ranking in zip(queries, rankings.tolist(), strict=True):
        grades = {
            number: grade for number, grade in query.relevant.items() if number != query.itself
        }
        each.append(query_scores([number for number in ranking if number != query.itself], grades))
    return ranking_scores(np.array(each))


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
