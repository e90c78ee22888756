"""Writing what `embed` gives, in the form that `--out` asks for."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import offsets_of
from bertie.datasets.reading import Unlabelled
from bertie.errors import counted
from bertie.formats import writing
from bertie.formats.sheets import Survey, distinct_names, finite, write_blocks
from bertie.formats.sources import JSON_SUFFIXES
from bertie.formats.tables.records import Record
from bertie.inference.bulk import answered
from bertie.inference.inputs import Listed
from bertie.inference.predictor import Predictor
from bertie.inference.stored_vectors import COLUMN
from bertie.notes import note
from bertie.tasks.columns import Answers, Prediction

EMBEDDING_SUFFIXES = (*JSON_SUFFIXES, ".npy", ".parquet")


def stacked(results: Sequence[Prediction], width: int) -> Any:
    vectors = Answers.of(results).columns.get("embedding", np.zeros(0))
    return vectors if vectors.ndim == 2 else np.vstack([np.zeros((0, width), np.float32), *vectors])


def beside(
    source: Unlabelled | Listed,
    rows: Sequence[tuple[Record, list[Any]]],
    results: Sequence[Prediction],
) -> list[Prediction]:
    """Each result after the columns of its row."""
    names = distinct_names(source.table.header, [])
    return [
        dict(zip(names, map(finite, cells), strict=True)) | result
        for (_, cells), result in zip(rows, results, strict=True)
    ]


def write_embeddings(out: Path, results: Sequence[Prediction], width: int) -> None:
    """Writes the vectors. A matrix of tokens or words comes with a list of each text's rows."""
    if out.suffix.lower() != ".npy":
        writing.write_objects(out, results)
    else:
        writing.write_matrix(out, stacked(results, width))
        if results and results[0]["embedding"].ndim == 2:
            edges = offsets_of([len(result["embedding"]) for result in results]).tolist()
            index = [
                {"rows": edges[number : number + 2]}
                | {k: v for k, v in r.items() if k != "embedding"}
                for number, r in enumerate(results)
            ]
            writing.write_objects(out.with_suffix(".rows.jsonl"), index)
    writing.seal(out, "embed")
    note(f"Wrote the vectors of {counted(len(results), 'text')} to {out}.")


def write_table(
    out: Path,
    source: Unlabelled | Listed,
    predictor_for: Callable[[], Predictor],
    origin: dict[str, Any],
) -> None:
    """Every input column and each row's vector, streamed to Parquet. All rows are checked first."""
    table, survey = source.table, Survey(len(source.table.header))
    for part in source.checked_parts():
        survey.add(part.cells)
    names = distinct_names(table.header, [COLUMN, "truncated"])
    blocks = (
        [
            *zip(*part.cells, strict=True),
            found.columns["embedding"],
            found.column("truncated", False),
        ]
        for part, found in answered(source, predictor_for(), survey.rows)
    )
    metadata = {"bertie": json.dumps(origin | {"column": names[-2], "text": source.text_columns})}
    write_blocks(out, names, blocks, [*survey.kinds(), np.ndarray, bool], table.schema, metadata)
    writing.seal(out, "embed")
    note(f"Wrote the vectors of {counted(survey.rows, 'text')} to {out}.")
