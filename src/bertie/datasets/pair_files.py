"""Reading pairs: a BEIR folder, or a table of pairs, triplets, scores, classes or plain texts."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.documents import Document, beir_file, read_documents
from bertie.datasets.pairs import (
    Pairs,
    Query,
    Retrieval,
    ScoredPairs,
    of_classes,
    of_documents,
    of_triplets,
)
from bertie.errors import InputError, counted, suggestion
from bertie.formats.decoding import InputFile
from bertie.formats.sources import Source, read_table
from bertie.notes import note, quiet, warn
from bertie.settings import ReadSettings
from bertie.tables.columns import LABEL_NAMES, PAIR_NAMES, choose_columns, is_prose
from bertie.tables.records import (
    BadRowError,
    Record,
    Table,
    as_structure,
    cell_text,
    column_key,
    is_empty,
    required_text,
)
from bertie.tasks.classify import Classify
from bertie.tasks.regress import Regress

MOST_MADE_UP = 4000
_SIDES = (
    *(
        (first, second)
        for first in ("anchor", "query", "question")
        for second in ("positive", "pos")
    ),
    *PAIR_NAMES,
    *(("question", second) for second in ("answer", "passage", "context", "document")),
    *(("query", second) for second in ("answer", "text", "context")),
)
_NEGATIVE = re.compile(r"(hard)?neg(atives?)?\d*")


def is_beir(source: Source) -> bool:
    return bool(beir_file(source, "corpus") and beir_file(source, "queries"))


def read_pairs(
    source: Source,
    settings: ReadSettings,
    split: str,
    most_made_up: int = 0,
    seed: int = 0,
    corpus: Sequence[Document] = (),
) -> Pairs:
    """`split` names a BEIR folder's qrels. With `most_made_up`, plain texts are made into pairs."""
    found = read_pairs_or_documents(source, settings, split, corpus)
    if corpus and not (isinstance(found, Retrieval) and found.has_corpus):
        raise InputError("--corpus goes with a table of queries and positives. Leave it out.")
    if isinstance(found, list):
        name = str(source) if isinstance(source, str | os.PathLike) else "the data"
        if not most_made_up:
            raise InputError(
                f"{name} has texts, but nothing that says which belong together. Give a BEIR "
                "folder, or a table of pairs, scored pairs or texts with labels."
            )
        note(f"{name} has no labels, so pairs are made from its {counted(len(found), 'text')}.")
        found = of_documents(name, found, most_made_up, seed)
    if isinstance(found, ScoredPairs):
        note(f"{found.source}: {counted(len(found), 'scored pair')}, task embed.")
    else:
        sizes = f"{len(found):,} queries, {counted(len(found.documents), 'document')}"
        note(f"{found.source}: {sizes}, task embed.")
    return found


def read_pairs_or_documents(
    source: Source, settings: ReadSettings, split: str, corpus: Sequence[Document] = ()
) -> Pairs | list[Document]:
    settings = replace(settings, task="embed")
    return _as_beir(source, settings, split) or _as_table(source, settings, corpus)


def _as_table(
    source: Source, settings: ReadSettings, corpus: Sequence[Document]
) -> Pairs | list[Document]:
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        return list(read_documents(source, settings))
    if isinstance(source, list | tuple) and all(isinstance(text, str) for text in source):
        return list(read_documents(source, settings))
    table = read_table(source, settings, labelled=False)
    sides = _sides(table, settings)
    if not (
        settings.label or table.find(*(name for names in LABEL_NAMES for name in names)) is not None
    ):
        return (
            _triplets(table, *sides, settings, corpus)
            if sides
            else list(read_documents(table, settings))
        )
    if sides:
        settings = replace(settings, text=sides[0] + 1, text_pair=sides[1] + 1)
    dataset = (Regress if sides else Classify).read(table, settings, labelled=True)
    if sides and not dataset.records and dataset.problems:
        raise InputError(
            f"{table.source} labels its pairs with words. For embeddings, give each pair a number "
            "that is higher the more alike its texts are, or keep only the pairs that match."
        )
    dataset.require_labels()
    dataset.require_usable_rows(settings.skip_bad_rows)
    if not sides:
        return of_classes(table.source, dataset.records)
    if len({record.label for record in dataset.records}) < 2:
        raise InputError(f"Every pair of {table.source} has the same score. Leave out that column.")
    return ScoredPairs(table.source, dataset.records)


def _sides(table: Table, settings: ReadSettings) -> tuple[int, int] | None:
    """The columns of a pair's two texts, if the table has pairs."""
    if settings.text or settings.text_pair:
        columns = choose_columns(table, settings, labelled=False)
        return None if columns.pair is None else (columns.text[0], columns.pair)
    for names in _SIDES:
        first, second = map(table.find, names)
        if first is not None and second is not None:
            return first, second
    prose = [index for index in range(len(table.columns)) if is_prose(table, index)]
    if len(prose) > 1 and table.find("title") is None:
        raise InputError(
            f"{table.source} has texts in the columns {table.names(prose)}. Name the query's with "
            "--text, and its document's with --text-pair."
        )
    return None


def _triplets(
    table: Table, anchor: int, positive: int, settings: ReadSettings, corpus: Sequence[Document]
) -> Retrieval:
    negative = [n for n, name in enumerate(table.columns) if _NEGATIVE.fullmatch(column_key(name))]

    def read_row(cells: list[Any]) -> Record:
        if not (positives := _texts(cells[positive])):
            raise BadRowError("the positive text is empty")
        negatives = [text for column in negative for text in _texts(cells[column])]
        return Record(required_text(cells[anchor], "anchor"), label=(positives, negatives))

    dataset = table.records(read_row)
    dataset.require_usable_rows(settings.skip_bad_rows)
    rows = [(record.text, record.label[0], record.label[1]) for record in dataset.records]
    if corpus:
        _refuse_unknown_ids(table.source, dataset.records, corpus)
    return of_triplets(table.source, rows, corpus)


def _refuse_unknown_ids(source: str, records: Sequence[Record], corpus: Sequence[Document]) -> None:
    """Where most positives are ids, a misspelt one must not be taken for a document's text."""
    ids = {name for document in corpus for name in (document.id, document.id.partition("#")[0])}
    unknown = [(r.line, text) for r in records for text in r.label[0] if text not in ids]
    looks_like_ids = all(len(text.split()) == 1 and text.isascii() for _, text in unknown)
    if unknown and (looks_like_ids or len(unknown) < len(records) / 2):
        line, name = unknown[0]
        raise InputError(
            f"{source}, line {line}: --corpus has no document {name!r:.80}. {suggestion(name, ids)}"
        )


def _texts(cell: Any) -> list[str]:
    """A cell holds one text, or a list of them."""
    values = as_structure(cell)
    is_list = isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)
    return [cell_text(value) for value in (values if is_list else [cell]) if not is_empty(value)]


def _as_beir(source: Source, settings: ReadSettings, split: str) -> Retrieval | None:
    """From a folder, or from one file of its qrels."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser().absolute()
    if path.parent.name == "qrels" and is_beir(path.parents[1]):
        folder, qrels = path.parents[1], path
    elif is_beir(path):
        splits = {file.name.partition(".")[0]: file for file in sorted(path.glob("qrels/*.tsv*"))}
        chosen = next((name for name in split.split(",") if name in splits), None)
        if chosen is None:
            raise InputError(
                f"{source} has no qrels/{split.partition(',')[0]}.tsv. Name another file of its "
                "qrels, or to train without labels, its corpus file."
            )
        folder, qrels = path, splits[chosen]
    else:
        return None

    own = ReadSettings(encoding=settings.encoding, skip_bad_rows=settings.skip_bad_rows)
    with quiet():
        documents = list(read_documents(folder, own))
        queries = {q.id: q.text for q in read_documents(beir_file(folder, "queries"), own)}
    numbers = {document.id: number for number, document in enumerate(documents)}
    grades: dict[str, dict[int, int]] = {}
    absent = 0
    for query, document, grade in _judgements(qrels, own):
        absent += query not in queries or (grade > 0 and document not in numbers)
        if query in queries:
            # A right document that the corpus lacks can never be found, and still counts.
            grades.setdefault(query, {})[numbers.get(document, -absent - 1)] = grade
    if absent:
        warn(f"{qrels}: {counted(absent, 'row')} with a query or a document that the folder lacks.")

    found = []
    for name, judged in grades.items():
        if relevant := {number: grade for number, grade in judged.items() if grade > 0}:
            twin = numbers.get(name)  # in some sets each query is in the corpus too
            is_twin = (
                twin is not None and twin not in relevant and queries[name] in documents[twin].text
            )
            wrong = tuple(number for number in judged if number not in relevant and number >= 0)
            found.append(Query(queries[name], relevant, wrong, twin if is_twin else None))
    if not any(max(query.relevant) >= 0 for query in found):
        raise InputError(f"{qrels} matches no query to a document of {folder}. Check their ids.")
    return Retrieval(str(qrels), found, [document.text for document in documents])


def _judgements(qrels: Path, settings: ReadSettings) -> Iterator[tuple[str, str, int]]:
    """BEIR's three columns, with or without their header, or TREC's four."""
    for line, text in enumerate(InputFile(qrels, settings.encoding).lines(), 1):
        cells = [cell.strip().strip('"') for cell in text.split("\t" if "\t" in text else None)]
        if len(cells) in (3, 4) and re.fullmatch(r"-?\d+(\.0*)?", cells[-1]):
            yield cells[0], cells[-2], int(float(cells[-1]))
        elif line > 1 and text.strip():
            raise InputError(
                f"{qrels}, line {line}: expected a query's id, a document's id and a whole number, "
                "with tabs between them. Correct it."
            )
