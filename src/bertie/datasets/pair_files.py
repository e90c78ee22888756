"""Pairs for an embedding model, from a BEIR folder, a folder of documents or any table's rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bertie.datasets import pairs
from bertie.datasets.documents import Document, beir_file, read_documents
from bertie.datasets.pairs import Pairs, Query, Retrieval, ScoredPairs
from bertie.datasets.passages import PassageLimit
from bertie.datasets.reading import accept, read
from bertie.errors import InputError, counted
from bertie.formats.decoding import InputFile
from bertie.formats.sources import IN_MEMORY, Source, as_path
from bertie.formats.tables.records import Dataset, Record
from bertie.formats.tables.table import column_key, id_text
from bertie.notes import note, quiet, warn
from bertie.settings import ReadSettings
from bertie.words import normalised

MOST_MADE_UP = 4000
_LIKE_AN_ID = re.compile(r"[\w-]*\d[\w-]*|[^.]+\.(md|txt|rst|html?|pdf|docx?)(#\d+)?", re.ASCII)
_GRADE = re.compile(r"-?\d+(\.0*)?")
_QRELS_COLUMNS = ("queryid", "corpusid", "score")


def is_beir(source: Source) -> bool:
    return bool(beir_file(source, "corpus") and beir_file(source, "queries"))


def is_table(source: Source) -> bool:
    """False for a folder, and for one file of BEIR's qrels."""
    path = as_path(source)
    return not (path and (path.is_dir() or _is_qrels(path.absolute())))


def read_pairs(
    source: Source,
    settings: ReadSettings,
    split: str,
    most_made_up: int = 0,
    seed: int = 0,
    corpus: Sequence[Document] = (),
    limit: PassageLimit | None = None,
) -> Pairs:
    """A source's pairs, or a data set's. With `most_made_up`, plain texts give some."""
    found = read_pairs_or_documents(source, settings, split, corpus, limit)
    if corpus and not (isinstance(found, Retrieval) and found.has_corpus):
        raise InputError("--corpus goes with a table of queries and positives. Leave it out.")
    if isinstance(found, list):
        name = source.source if isinstance(source, Dataset) else str(as_path(source) or IN_MEMORY)
        if not most_made_up:
            raise InputError(
                f"{name} has texts, but nothing that says which belong together. Give a BEIR "
                "folder, or a table of pairs, scored pairs or texts with labels."
            )
        note(f"{name} has no labels, so pairs are made from its {counted(len(found), 'text')}.")
        found = pairs.of_documents(name, found, most_made_up, seed)
    sizes = counted(len(found), "scored pair")
    if isinstance(found, Retrieval):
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
    if not is_table(source):
        return _as_beir(source, settings, split) or list(read_documents(source, settings, limit))
    dataset = source
    if not isinstance(source, Dataset):
        dataset = read(source, replace(settings, task="embed"), split=split)
    if dataset.reading.why_unlabelled:
        return list(read_documents(dataset.table, settings))
    name, records = dataset.source, accept(dataset, settings).records
    if dataset.reading.task == "classify":
        return pairs.of_classes(name, records)
    if dataset.reading.task == "regress":
        if len({record.label for record in records}) < 2:
            raise InputError(f"Every pair of {name} has the same score. Leave out that column.")
        return ScoredPairs(name, records)
    _check_ids(name, records, corpus)
    if not any(record.label[0] for record in records):
        raise InputError(f"No pair of {name} is marked as a match. Check --label.")
    return pairs.of_triplets(name, [(r.text, r.label[0], r.label[1]) for r in records], corpus)


def _check_ids(source: str, records: Sequence[Record], corpus: Sequence[Document]) -> None:
    """An id that names no document must not be taken for a document's text."""
    ids = {name for document in corpus for name in pairs.names_of(document)}
    texts = {normalised(document.text) for document in corpus}
    cells = [(record.line, text) for record in records for side in record.label for text in side]
    unknown = [(n, text) for n, text in cells if text not in ids and normalised(text) not in texts]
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


def _is_qrels(path: Path) -> bool:
    return path.parent.name == "qrels" and is_beir(path.parents[1])


def _as_beir(source: Source, settings: ReadSettings, split: str) -> Retrieval | None:
    """From a folder, or from one file of its qrels."""
    path = Path(source).expanduser().absolute()
    if _is_qrels(path):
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
    pairs.report_unanswered(str(qrels), len(grades) - len(found))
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
