"""Searching a corpus of texts or of stored vectors, in memory that does not grow with it."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.documents import Document, read_documents
from bertie.datasets.pair_roles import id_column
from bertie.datasets.reading import UNKNOWN, Unlabelled
from bertie.errors import InputError, counted, listed
from bertie.formats.sheets import Survey, distinct_names, finite, write_blocks
from bertie.formats.sources import JSON_SUFFIXES, Expected, Source, as_path, open_table
from bertie.formats.tables.columns import KNOWN_NAMES
from bertie.formats.tables.table import id_text, is_empty
from bertie.formats.writing import seal, to_json, write_objects
from bertie.inference.inputs import Inputs, Listed
from bertie.inference.nearest import Nearest
from bertie.inference.retrieval import Embedder, Reranker, joined, passage_limit
from bertie.inference.runners import Runners
from bertie.inference.stored_vectors import Block, StoredVectors, open_vectors, origin_of
from bertie.model.folder import ModelFolder
from bertie.notes import note, quiet, warn
from bertie.settings import ReadSettings, SearchSettings, flag
from bertie.tasks.embed import Embed

Hit = dict[str, Any]
_DUPLICATE_SCORE = 0.9
_ROUNDING = 1e-5  # by which float32 may put an exact copy's cosine under 1
_HIT_COLUMNS = {"query_id": str, "query": str, "rank": int, "id": str, "text": str, "score": float}


def search(
    folder: ModelFolder,
    runners: Runners,
    given: Inputs | None,
    corpus: Source,
    options: SearchSettings,
) -> list[dict[str, Any]]:
    """Each query's nearest documents. Without queries, the near-duplicates within the corpus."""
    asked: list[Hit] = []
    stored = open_vectors(corpus)
    if given is not None:
        shared = {name: getattr(options, name) for name in ("encoding", "skip_bad_rows")}
        reading = ReadSettings(text=options.query_text, **shared)
        if (
            not stored
            and (header := _shared_header(given.file, reading, corpus, options)) is not None
        ):
            reading, options = replace(reading, header=header), replace(options, header=header)
        if not (asked := _queries(given.open(Embed, reading, UNKNOWN))):
            return []
    reranker = None
    if options.rerank is not None:
        reranker = Reranker(options.rerank, options, options.relevant_label)
    embedder, side = Embedder.of(folder, runners, options), "document" if given else None
    if stored:
        blocks = _checked(stored, folder, embedder, side)
    else:
        documents = read_documents(corpus, options, passage_limit(folder, options))
        blocks = _embedded(documents, embedder, side)
    if given is None:
        least = _DUPLICATE_SCORE if options.min_score is None else options.min_score
        return _duplicates(blocks, options.top_k, least - _ROUNDING)

    queries = [query["query"] for query in asked]
    depth = max(options.top_k, options.rerank_depth if reranker else 0)
    hits = _nearest_hits(embedder.vectors(queries, "query"), blocks, depth)
    if reranker:
        hits = _reranked(reranker, queries, hits)
    least = -np.inf if options.min_score is None else options.min_score - _ROUNDING
    return [
        query
        | {"hits": [hit for hit in best[: options.top_k] if hit["score"] >= least]}
        | ({} if query["query"].strip() else {"empty": True})
        for query, best in zip(asked, hits, strict=True)
    ]


def _shared_header(
    queries: Source, reading: ReadSettings, corpus: Source, options: ReadSettings
) -> bool | None:
    """Whether two files of one layout both have a header. None where each must tell for itself."""
    if not all((path := as_path(file)) and path.is_file() for file in (queries, corpus)):
        return None
    with quiet():
        tables = [
            open_table(*file, Expected(tagged=False))
            for file in ((queries, reading), (corpus, options))
        ]
    if len({(table.format, len(table.header)) for table in tables}) > 1:
        return None
    bare, named = sorted(tables, key=lambda table: table.named)
    if options.header is not None or bare.named == named.named:
        return options.header
    if (top := next(bare.parts(1)).rows[0].cells) == named.header:
        return True
    if any(column.key in KNOWN_NAMES for column in named.columns):
        return None
    raise InputError(
        f"{named.source} seems to start with a header, {listed(named.header, 4)}, and "
        f"{bare.source} with data, {listed(top, 4)}. Add --header or --no-header, for both."
    )


def _queries(source: Unlabelled | Listed) -> list[Hit]:
    """Each query with its id, and with the other columns of its row."""
    table, key = source.table, id_column(source.table)
    kept = [c for c in table.columns if c is not key and c.name not in source.text_columns]
    names = distinct_names(
        [*_HIT_COLUMNS, "hits", "empty"], [column.name for column in kept], "query_"
    )
    return [
        ({} if key is None or is_empty(cells[key.index]) else {"id": id_text(cells[key.index])})
        | {
            name: finite(cells[c.index])
            for name, c in zip(names[len(names) - len(kept) :], kept, strict=True)
        }
        | {"query": record.text}
        for record, cells in source.checked_rows()
    ]


def _embedded(
    documents: Iterable[Document], embedder: Embedder, side: str | None
) -> Iterator[Block]:
    for_texts, for_hits = tee(documents)
    for matrices in embedder.blocks((document.text for document in for_texts), side):
        hits = [{"id": d.id, "text": d.text} for d in islice(for_hits, len(matrices))]
        vectors, firsts = joined(matrices)
        yield Block(vectors, hits.__getitem__, firsts)


def _stored_texts(stored: StoredVectors, prompt: str) -> Iterator[Document]:
    """The texts of vectors that lack the documents' `prompt`, to be embedded again."""
    theirs = stored.origin["prompt"]
    fault = f"{stored.name} was embedded with the prompt {theirs!r}, and documents take {prompt!r}."
    remedy = f"Embed it again with --document-prompt {prompt!r}."
    for number, block in enumerate(stored.blocks()):
        rows = list(map(block.describe, range(block.size)))
        if any(row["text"] is None for row in rows):
            raise InputError(f"{fault} {remedy} Or search with --document-prompt {theirs!r}.")
        if not number:
            note(f"{fault} So its texts are searched, which is slower. {remedy}")
        yield from (Document(row["id"], row["text"]) for row in rows)


def _checked(
    stored: StoredVectors, folder: ModelFolder, embedder: Embedder, side: str | None
) -> Iterator[Block]:
    """The stored vectors, once it is clear that the queries' can be compared with them."""
    task = embedder.task.for_side(side) if side else embedder.task
    ours, theirs, width = origin_of(folder, task), stored.origin, task.width(folder.config)
    remedy = "Search with the model that wrote it, or embed the texts again."
    if not theirs:
        warn(f"{stored.name} does not say which model wrote it. Only {folder.name}'s vectors fit.")
    elif theirs["model_sha"] != ours["model_sha"]:
        raise InputError(
            f"{stored.name} holds the vectors of another model, {theirs['model']}. {remedy}"
        )
    elif changed := [key for key in ("pooling", "layers", "combine") if theirs[key] != ours[key]]:
        raise InputError(
            f"{stored.name} was written with its own {flag(changed[0])}. Embed it without."
        )
    elif side and theirs["prompt"] != ours["prompt"]:
        yield from _embedded(_stored_texts(stored, task.prompt), embedder, side)
        return
    is_whole = task.long_text == "windows" and theirs.get("prompt") == task.prompt
    if is_whole and theirs.get("truncated") and stored.name.lower().endswith(".npy"):
        warn(
            f"{stored.name} has only the start of {counted(theirs['truncated'], 'long text')}, and "
            "not their words. For those to be searched whole, embed to a .parquet file."
        )
    for vectors, describe, _, truncated in stored.blocks():
        if vectors.shape[1] != width and not (theirs and vectors.shape[1] > width):
            cut = f"Add --dimensions {vectors.shape[1]}." if theirs else remedy
            raise InputError(
                f"{stored.name} has vectors of {vectors.shape[1]} dimensions, and the model's have "
                f"{width}. {cut}"
            )
        if not np.isfinite(vectors).all():
            raise InputError(
                f"{stored.name} has vectors that are not finite. Embed the texts again."
            )
        if len(vectors):
            block = Block(embedder.comparable(vectors[:, :width]), describe, None, truncated)
            yield _with_whole_texts(block, embedder, side) if is_whole else block


def _with_whole_texts(block: Block, embedder: Embedder, side: str | None) -> Block:
    """The block with its long texts read again, since `embed` gave a vector of their start."""
    rows = [] if block.truncated is None else np.flatnonzero(block.truncated).tolist()
    texts = {row: text for row in rows if (text := block.describe(row)["text"])}
    if not texts:
        return block
    note(
        f"Reading {counted(len(texts), 'long text')} whole. To use the stored vectors of their "
        "starts, which is quicker, add --long-text cut."
    )
    matrices = chain.from_iterable(embedder.blocks(list(texts.values()), side))
    whole = dict(zip(texts, matrices, strict=True))
    by_row = [whole.get(row, vector[None]) for row, vector in enumerate(block.vectors)]
    vectors, firsts = joined(by_row)
    return Block(vectors, block.describe, firsts)


def _nearest_hits(queries: Array, blocks: Iterator[Block], count: int) -> list[list[Hit]]:
    """Each query's best hits. Only the ids and texts of the best rows so far are kept."""
    found, first = Nearest(queries, count), 0
    known: dict[int, Hit] = {}
    for block in blocks:
        found.add(block.vectors, block.firsts)
        best = np.unique(found.rows).tolist()
        known = {row: known[row] if row < first else block.describe(row - first) for row in best}
        first += block.size
    if not first:
        raise InputError("The corpus has no text. Check the file, and for a table --text.")
    return [
        [known[row] | {"score": score} for row, score in zip(rows, scores, strict=True)]
        for rows, scores in zip(found.rows.tolist(), found.scores.tolist(), strict=True)
    ]


def _reranked(reranker: Reranker, queries: Sequence[str], hits: list[list[Hit]]) -> list[list[Hit]]:
    if hits[0][0]["text"] is None:
        raise InputError("--rerank reads the documents' texts. Embed them to a .parquet file.")
    scores = reranker.scores(queries, [[hit["text"] for hit in row] for row in hits])
    return [
        [row[place] | {"score": float(again[place])} for place in np.argsort(-again, kind="stable")]
        for row, again in zip(hits, scores, strict=True)
    ]


def _duplicates(blocks: Iterator[Block], count: int, least: float) -> list[dict[str, Any]]:
    """Each block against itself and those after it, which wait in a file."""
    results = []
    with tempfile.TemporaryFile() as spool:
        starts = []
        for vectors, describe, *_ in blocks:
            starts.append(spool.tell())
            np.save(spool, vectors)
            spool.write(to_json([describe(row) for row in range(len(vectors))]).encode() + b"\n")

        def read(start: int) -> tuple[Array, list[Hit]]:
            spool.seek(start)
            return np.load(spool), json.loads(spool.readline())

        for number, start in enumerate(starts):
            vectors, rows = read(start)
            hits: dict[int, list[Hit]] = defaultdict(list)
            for later_start in starts[number:]:
                later_vectors, later_rows = read(later_start)
                scores = vectors @ later_vectors.T
                alike = np.triu(scores >= least, 1) if later_start == start else scores >= least
                for row in np.flatnonzero(alike.any(1)).tolist():
                    columns = np.flatnonzero(alike[row])
                    best = columns[np.argsort(-scores[row, columns], kind="stable")[:count]]
                    hits[row] += [later_rows[c] | {"score": float(scores[row, c])} for c in best]
                    hits[row] = sorted(hits[row], key=lambda hit: -hit["score"])[:count]
            results += [
                {"id": rows[r]["id"], "query": rows[r]["text"], "hits": hits[r]}
                for r in sorted(hits)
            ]
    return results


def write_hits(out: Path, results: Sequence[dict[str, Any]]) -> None:
    """JSON has an object for each query, and a table a row for each hit."""
    if out.suffix.lower() in JSON_SUFFIXES:
        write_objects(out, results)
    else:
        kept = [
            name for name in next(iter(results), ()) if name not in ("id", "query", "hits", "empty")
        ]
        survey, rows = Survey(len(kept)), []
        survey.add([[result[name] for name in kept] for result in results])
        for n, result in enumerate(results):
            query, own = (result.get("id", str(n)), result["query"]), [result.get(k) for k in kept]
            for rank, hit in enumerate(result["hits"], 1):
                rows.append([*query, rank, hit["id"], hit["text"], hit["score"], *own])
        kinds, blocks = [*_HIT_COLUMNS.values(), *survey.kinds()], [list(zip(*rows, strict=True))]
        write_blocks(out, [*_HIT_COLUMNS, *kept], blocks if rows else [], kinds, None)
    seal(out, "search")
    note(f"Wrote {counted(sum(len(result['hits']) for result in results), 'hit')} to {out}.")
