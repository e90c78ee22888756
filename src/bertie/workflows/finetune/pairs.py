"""From pairs to what the loop learns from, and to a validation set that is quick to score."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np

from bertie.batch import UNIT_WEIGHT, Example, TokenSequence
from bertie.datasets.pairs import Pairs, Query, Retrieval, ScoredPairs
from bertie.errors import counted
from bertie.formats.tables.records import Record
from bertie.inference.retrieval import Embedder, bm25_rankings
from bertie.model.tokenizer import Tokenizer
from bertie.notes import note
from bertie.settings import FinetuneSettings
from bertie.tasks.embed import STATES, Embed
from bertie.words import normalised

_MOST_JUDGED_DOCUMENTS, _DECOYS_A_QUERY = 1000, 5
_MOST_NEGATIVES = 4  # of a query's own, unless more are mined
_CLASS_PAIRS = 2000  # a small file pairs each text with several others of its class
_MINING_DEPTH = 50
_NEGATIVE_MARGIN = 0.05  # a document that scores within this share of the positive may be right too


def training_examples(
    data: Pairs, task: Embed, tokenizer: Tokenizer, options: FinetuneSettings
) -> list[Example]:
    def encoded(texts: Iterable[str], side: str | None) -> dict[str, TokenSequence]:
        distinct, side_task = list(dict.fromkeys(texts)), task.for_side(side) if side else task
        items = side_task.encode(list(map(Record, distinct)), tokenizer)
        if cut := sum(item.truncated for item in items):
            kept = side_task.max_length
            note(f"Of {counted(cut, 'long text')}, training reads the first {kept} tokens.")
        return {text: item.sequences[0] for text, item in zip(distinct, items, strict=True)}

    def example(sequences: list[TokenSequence], targets: list[float]) -> Example:
        return Example(sequences, {STATES: np.array(targets)}, {STATES: UNIT_WEIGHT})

    if isinstance(data, ScoredPairs):
        texts = encoded(data.texts, None)
        return [example([texts[r.text], texts[r.pair or ""]], [r.label]) for r in data.records]

    most = max(options.hard_negatives or 0, _MOST_NEGATIVES)
    rows = [(q, [right, *q.negatives[:most]]) for q, right in _positives(data, options.seed)]
    sides = ("query", "document") if data.classes is None else (None, None)
    queries = encoded((query.text for query, _ in rows), sides[0])
    documents = encoded((data.documents[n] for _, shown in rows for n in shown), sides[1])
    # Documents that are one text, or of one class, have one number.
    numbers = {normalised(text): number for number, text in enumerate(data.documents)}
    keys = (
        [numbers[normalised(text)] for text in data.documents]
        if data.classes is None
        else data.classes.tolist()
    )
    examples = []
    for query, shown in rows:
        right = shown[:1] if data.classes is not None else [n for n in query.relevant if n >= 0]
        answers = [keys[n] for n in (*right, query.itself) if n is not None]
        sequences = [queries[query.text], *(documents[data.documents[n]] for n in shown)]
        examples.append(example(sequences, [-1, *(keys[n] for n in shown), *answers]))
    return examples


def _positives(data: Retrieval, seed: int) -> list[tuple[Query, int]]:
    if data.classes is None:
        return [(query, right) for query in data.queries for right in query.relevant if right >= 0]
    members: dict[int, list[int]] = defaultdict(list)  # without the texts that are held out
    for query in data.queries:
        assert query.itself is not None
        members[data.classes[query.itself]].append(query.itself)
    random, count, pairs = Random(seed), max(_CLASS_PAIRS // len(data), 1), []
    for query in data.queries:
        alike = members[int(data.classes[query.itself])]
        drawn = [n for n in random.sample(alike, min(count + 1, len(alike))) if n != query.itself]
        pairs += [(query, right) for right in drawn[:count]]
    return pairs


def with_mined_negatives(data: Retrieval, embedder: Embedder, count: int) -> Retrieval:
    """Adds the best wrong hits of each query that score clearly below its best right document."""
    found, queries = embedder.search(data, _MINING_DEPTH + count), []
    for query, rows, scores in zip(
        data.queries, found.rows.tolist(), found.scores.tolist(), strict=True
    ):
        hits = {row: score for row, score in zip(rows, scores, strict=True) if row != query.itself}
        right = [score for row, score in hits.items() if row in query.relevant]
        # Where no right document is among the hits, the last of them are the safest.
        limit = right[0] - abs(right[0]) * _NEGATIVE_MARGIN if right else scores[-count:][0]
        wrong = [row for row, score in hits.items() if score <= limit and row not in query.relevant]
        queries.append(
            replace(query, negatives=tuple(dict.fromkeys((*wrong[:count], *query.negatives))))
        )
    return replace(data, queries=queries)


def quick_to_score(data: Pairs, seed: int) -> Pairs:
    """A large corpus cut to the right documents, those that share most words, and random ones."""
    if isinstance(data, ScoredPairs) or len(data.documents) <= 2 * _MOST_JUDGED_DOCUMENTS:
        return data
    kept = {n for query in data.queries for n in islice(query.relevant, 10) if n >= 0}
    kept |= set(bm25_rankings(data, _DECOYS_A_QUERY).ravel().tolist())
    others = Random(seed).sample(range(len(data.documents)), _MOST_JUDGED_DOCUMENTS)
    kept |= set(others[: max(_MOST_JUDGED_DOCUMENTS - len(kept), 0)])
    small = data.among(kept)
    return replace(small, queries=[q for q in small.queries if q.relevant.keys() - {q.itself}])
