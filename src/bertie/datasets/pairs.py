"""What an embedding model learns from and is judged on: texts that belong together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Self

import numpy as np

from bertie.batch import Array
from bertie.datasets.documents import Document
from bertie.datasets.passages import split_sentences
from bertie.errors import InputError
from bertie.formats.tables.records import Record
from bertie.notes import note
from bertie.words import normalised

_FEWEST_WORDS = 4  # in a made-up query


@dataclass(frozen=True)
class Query:
    text: str
    relevant: Mapping[int, int]  # each right document's number, and its grade
    negatives: tuple[int, ...] = ()
    itself: int | None = None  # the document that it is, which never counts as a hit


@dataclass(frozen=True)
class Retrieval:
    """Queries, and documents among which some are right for each."""

    source: str
    queries: Sequence[Query]
    documents: Sequence[str]
    classes: Array | None = None  # of the documents, where those of one class belong together
    is_made_up: bool = False  # from texts without labels
    has_corpus: bool = False  # of which the user gave the documents apart

    def __len__(self) -> int:
        return len(self.queries)

    @property
    def rows(self) -> list[Record]:
        """By which copies are told."""
        return [Record(query.text) for query in self.queries]

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys([*(query.text for query in self.queries), *self.documents]))

    @property
    def strata(self) -> list[str]:
        classes = self.classes
        return ["" if classes is None else str(classes[query.itself]) for query in self.queries]

    def take(self, numbers: Array) -> Self:
        return replace(self, queries=[self.queries[number] for number in numbers])

    def among(self, kept: Iterable[int]) -> Self:
        """The same queries over fewer documents. Right ones that are not kept no longer count."""
        order = sorted(kept)
        new: dict[int | None, int] = {old: number for number, old in enumerate(order)}
        queries = []
        for query in self.queries:
            relevant = {new[old]: grade for old, grade in query.relevant.items() if old in new}
            queries.append(Query(query.text, relevant, itself=new.get(query.itself)))
        documents = [self.documents[number] for number in order]
        return replace(self, queries=queries, documents=documents, classes=None)


@dataclass(frozen=True)
class ScoredPairs:
    """Pairs of texts, each with a number that is higher the more alike they are."""

    source: str
    records: Sequence[Record]
    is_made_up: bool = False

    def __len__(self) -> int:
        return len(self.records)

    @property
    def rows(self) -> list[Record]:
        """By which copies are told, in either order."""
        return [Record(min(r.text, r.pair or ""), max(r.text, r.pair or "")) for r in self.records]

    @property
    def strata(self) -> list[str]:
        return [""] * len(self)

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(text for r in self.records for text in (r.text, r.pair or "")))

    def take(self, numbers: Array) -> Self:
        return replace(self, records=[self.records[number] for number in numbers])


Pairs = Retrieval | ScoredPairs


def names_of(document: Document) -> set[str]:
    """Its id, and for a file's passage also the file's name, with and without its suffix."""
    file = document.id.partition("#")[0]
    return {document.id, file, re.sub(r"\.[A-Za-z]{2,4}$", "", file)}


def of_triplets(
    source: str,
    rows: Iterable[tuple[str, Sequence[str], Sequence[str]]],
    corpus: Iterable[Document] = (),
) -> Retrieval:
    """From each anchor with its positives and negatives. A repeated text is one and the same.

    A positive may also name a document of `corpus` by its id, or all the passages of a file.
    """
    documents: list[str] = []
    numbers: dict[str, int] = {}
    named: dict[str, list[int]] = defaultdict(list)

    def number_of(text: str) -> int:
        if numbers.setdefault(normalised(text), len(documents)) == len(documents):
            documents.append(text)
        return numbers[normalised(text)]

    for document in corpus:
        for name in names_of(document):
            named[name].append(number_of(document.text))
    merged: dict[str, tuple[str, dict[int, int], list[int]]] = {}
    for anchor, positives, negatives in rows:
        _, relevant, wrong = merged.setdefault(normalised(anchor), (anchor, {}, []))
        relevant |= {n: 1 for text in positives for n in named.get(text) or [number_of(text)]}
        wrong += [n for text in negatives for n in named.get(text) or [number_of(text)]]
    queries = []
    for key, (anchor, relevant, wrong) in merged.items():
        if relevant:
            only_wrong = tuple(number for number in dict.fromkeys(wrong) if number not in relevant)
            itself = None if numbers.get(key) in relevant else numbers.get(key)
            queries.append(Query(anchor, relevant, only_wrong, itself))
    report_unanswered(source, len(merged) - len(queries))
    return Retrieval(source, queries, documents, has_corpus=bool(named))


def report_unanswered(source: str, queries: int) -> None:
    if queries:
        count = f"{queries:,} {'query' if queries == 1 else 'queries'}"
        note(f"{source}: left out {count} with no right document, which no ranking can score.")


def of_classes(source: str, records: Sequence[Record]) -> Retrieval:
    """Each text looks for the others of its class."""
    records = list({record.content: record for record in records}.values())
    members: dict[str, dict[int, int]] = defaultdict(dict)
    for number, record in enumerate(records):
        members[record.label][number] = 1
    queries = [
        Query(record.text, members[record.label], itself=number)
        for number, record in enumerate(records)
        if len(members[record.label]) > 1
    ]
    if len(members) < 2 or not queries:
        raise InputError(f"{source} needs two classes, and two texts in one of them. Add rows.")
    classes = np.unique([record.label for record in records], return_inverse=True)[1]
    return Retrieval(source, queries, [record.text for record in records], classes)


def of_documents(source: str, documents: Sequence[Document], most: int, seed: int) -> Retrieval:
    """Without labels: a title looks for its text, or else one sentence for the rest."""
    random, rows = Random(seed), []
    titles = Counter(document.title for document in documents)
    for document in random.sample(documents, len(documents)):
        sentences, words = split_sentences(document.body), document.body.split()
        long_ones = [
            n for n, s in enumerate(sentences) if len(s.split()) >= _FEWEST_WORDS or not s.isascii()
        ]
        if document.title and document.body.strip() and titles[document.title] == 1:
            rows.append((document.title, [document.body], ()))
        elif len(sentences) > 1 and long_ones:
            query = sentences.pop(random.choice(long_ones))
            rows.append((query, [" ".join(sentences)], ()))
        elif len(words) >= 2 * _FEWEST_WORDS:
            middle = len(words) // 2
            rows.append((" ".join(words[:middle]), [" ".join(words[middle:])], ()))
    if len(rows) < 2:
        raise InputError(
            f"{source} has too few texts that are long enough to make pairs from. Add more, or "
            "give pairs in the columns 'anchor' and 'positive'."
        )
    return replace(of_triplets(source, rows[:most]), is_made_up=True)
