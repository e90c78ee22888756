"""Reading pairs: a BEIR folder, or a table of pairs, triplets, scores, classes or plain texts."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.documents import Document, as_rows, beir_file, id_text, read_documents
from bertie.datasets.pair_columns import PairColumns, pair_columns
from bertie.datasets.pairs import (
    Pairs,
    Query,
    Retrieval,
    ScoredPairs,
    names_of,
    of_classes,
    of_documents,
    of_triplets,
    report_unanswered,
    text_key,
)
from bertie.datasets.passages import PassageLimit
from bertie.errors import InputError, counted
from bertie.formats.decoding import InputFile
from bertie.formats.sources import Source, read_table
from bertie.formats.tables.columns import ALL_LABEL_NAMES
from bertie.formats.tables.labels import polarity
from bertie.formats.tables.records import (
    BadRowError,
    Record,
    Table,
    as_structure,
    cell_text,
    column_key,
    is_empty,
    required_text,
)
from bertie.notes import note, quiet, warn
from bertie.settings import ReadSettings
from bertie.tasks.classify import Classify
from bertie.tasks.regress import Regress

MOST_MADE_UP = 4000
_LIKE_AN_ID = re.compile(r"[\w-]*\d[\w-]*|[^.]+\.(md|txt|rst|html?|pdf|docx?)(#\d+)?", re.ASCII)
_GRADE = re.compile(r"-?\d+(\.0*)?")
_QRELS_COLUMNS = ("queryid", "corpusid", "score")


def is_beir(source: Source) -> bool:
    return bool(beir_file(source, "corpus") and beir_file(source, "queries"))


def read_pairs(
    source: Source,
    settings: ReadSettings,
    split: str,
    most_made_up: int = 0,
    seed: int = 0,
    corpus: Sequence[Document] = (),
    limit: PassageLimit | None = None,
) -> Pairs:
    """A source's pairs. `split` names BEIR's qrels. With `most_made_up`, plain texts give some."""
    found = read_pairs_or_documents(source, settings, split, corpus, limit)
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
    source: Source,
    settings: ReadSettings,
    split: str,
    corpus: Sequence[Document] = (),
    limit: PassageLimit | None = None,
) -> Pairs | list[Document]:
    settings = replace(settings, task="embed")
    if beir := _as_beir(source, settings, split):
        return beir
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        return list(read_documents(source, settings, limit))
    table = read_table(as_rows(source), settings, labelled=False, split=split)
    columns = pair_columns(table, settings)
    if columns is None:
        if not settings.label and table.find(*ALL_LABEL_NAMES) is None:
            return list(read_documents(table, settings))
        dataset = Classify.read(table, settings, labelled=True)
        dataset.require_labels()
        dataset.require_usable_rows(settings.skip_bad_rows)
        return of_classes(table.source, dataset.records)

    if columns.score is None:
        return _triplets(table, columns, settings, corpus)
    settings = replace(
        settings, text=columns.first + 1, text_pair=columns.second + 1, label=columns.score + 1
    )
    dataset = Regress.read(table, settings, labelled=True)
    if not dataset.records and dataset.problems:
        raise InputError(
            f"{table.source} labels its pairs with words. For embeddings, give each pair a number "
            "that is higher the more alike its texts are, or true and false."
        )
    dataset.require_labels()
    dataset.require_usable_rows(settings.skip_bad_rows)
    if len({record.label for record in dataset.records}) < 2:
        raise InputError(f"Every pair of {table.source} has the same score. Leave out that column.")
    return ScoredPairs(table.source, dataset.records)


def _triplets(
    table: Table, columns: PairColumns, settings: ReadSettings, corpus: Sequence[Document]
) -> Retrieval:
    def read_row(cells: list[Any]) -> Record:
        if not (positives := _texts(cells[columns.second])):
            raise BadRowError("the positive text is empty")
        negatives = [text for column in columns.negatives for text in _texts(cells[column])]
        if columns.verdict is not None:
            verdict = polarity(required_text(cells[columns.verdict], "label"))
            if verdict != columns.matches_if:
                positives, negatives = [], [*positives, *negatives]
        return Record(required_text(cells[columns.first], "anchor"), label=(positives, negatives))

    dataset = table.records(read_row)
    dataset.require_usable_rows(settings.skip_bad_rows)
    rows = [(record.text, record.label[0], record.label[1]) for record in dataset.records]
    _check_ids(table.source, dataset.records, corpus)
    if not any(positives for _, positives, _ in rows):
        raise InputError(f"No pair of {table.source} is marked as a match. Check --label.")
    return of_triplets(table.source, rows, corpus)


def _check_ids(source: str, records: Sequence[Record], corpus: Sequence[Document]) -> None:
    """An id that names no document must not be taken for a document's text."""
    ids = {name for document in corpus for name in names_of(document)}
    texts = {text_key(document.text) for document in corpus}
    cells = [(record.line, text) for record in records for side in record.label for text in side]
    unknown = [(n, text) for n, text in cells if text not in ids and text_key(text) not in texts]
    like_ids = [(line, text) for line, text in unknown if _LIKE_AN_ID.fullmatch(text)]
    if not corpus and len(like_ids) == len(cells):
        raise InputError(
            f"{source} names its documents, as with {cells[0][1]!r}, and lacks their texts. Give "
            "the documents with --corpus."
        )
    if corpus and like_ids:
        line, name = like_ids[0]
        raise InputError(
            f"{source}, line {line}: --corpus has no document {name!r}. Correct the id."
        )
    if corpus and unknown:
        warn(
            f"{source}: {counted(len(unknown), 'cell')} with neither an id nor a text of --corpus, "
            f"as on line {unknown[0][0]}. Each is taken as the text of one more document."
        )


def _texts(cell: Any) -> list[str]:
    """A cell holds one text, a list of them, or a list of passages with their titles."""
    values = as_structure(cell)
    if isinstance(values, list) and all(isinstance(v, dict) and "text" in v for v in values):
        return [Document("", cell_text(v["text"]), cell_text(v.get("title"))).text for v in values]
    is_list = isinstance(values, list | tuple) and all(isinstance(v, str | int) for v in values)
    return [id_text(cell_text(v)) for v in (values if is_list else [cell]) if not is_empty(v)]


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

    reading = ReadSettings(encoding=settings.encoding, skip_bad_rows=settings.skip_bad_rows)
    with quiet():
        documents = list(read_documents(folder, reading))
        queries = {q.id: q.text for q in read_documents(beir_file(folder, "queries"), reading)}
    numbers = {document.id: number for number, document in enumerate(documents)}
    grades: dict[str, dict[int, int]] = {}
    absent = 0
    for query, document, grade in _judgements(qrels, reading):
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
            is_other = twin is None or twin in relevant or queries[name] not in documents[twin].text
            wrong = tuple(number for number in judged if number not in relevant and number >= 0)
            found.append(Query(queries[name], relevant, wrong, None if is_other else twin))
    report_unanswered(str(qrels), len(grades) - len(found))
    if not any(max(query.relevant) >= 0 for query in found):
        raise InputError(f"{qrels} matches no query to a document of {folder}. Check their ids.")
    return Retrieval(str(qrels), found, [document.text for document in documents])


def _judgements(qrels: Path, settings: ReadSettings) -> Iterator[tuple[str, str, int]]:
    """BEIR's three columns, with or without their header, or TREC's four."""
    query, document, grade = 0, -2, -1
    for line, text in enumerate(InputFile(qrels, settings.encoding).lines(), 1):
        separator = "\t" if "\t" in text else None
        cells = [cell.strip().strip('"') for cell in text.strip().split(separator)]
        keys = list(map(column_key, cells))
        if set(_QRELS_COLUMNS) <= set(keys):
            query, document, grade = map(keys.index, _QRELS_COLUMNS)
        elif len(cells) > max(2, query, document, grade) and _GRADE.fullmatch(cells[grade]):
            yield id_text(cells[query]), id_text(cells[document]), int(float(cells[grade]))
        elif line > 1 and text.strip():
            raise InputError(
                f"{qrels}, line {line}: expected a query's id, a document's id and a whole number, "
                "with tabs between them. Correct it."
            )
