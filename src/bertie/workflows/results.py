"""Writing what `predict` and `embed` give, in the form that `--out` asks for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import offsets_of
from bertie.errors import counted
from bertie.files import write_json
from bertie.formats import writing
from bertie.formats.records import Record, Table
from bertie.formats.sources import JSON_SUFFIXES
from bertie.formats.squad import prediction_files
from bertie.notes import note
from bertie.tasks.base import Prediction, Task
from bertie.tasks.qa import QuestionAnswering

EMBEDDING_SUFFIXES = (*JSON_SUFFIXES, ".npy")


def prediction_suffixes(task: Task) -> tuple[str, ...]:
    """No suffix is a folder, for SQuAD's three files."""
    folder = ("",) if isinstance(task, QuestionAnswering) else ()
    return (*JSON_SUFFIXES, *writing.TABLE_SUFFIXES, *folder)


def write_predictions(
    out: Path, task: Task, table: Table | None, records: list[Record], predictions: list[Prediction]
) -> None:
    suffix = out.suffix.lower()
    if isinstance(task, QuestionAnswering) and suffix == ".json":
        write_json(out, prediction_files(predictions)["predictions.json"])
    elif not suffix:
        for name, content in prediction_files(predictions).items():
            write_json(out / name, content)
    elif suffix in JSON_SUFFIXES:
        writing.write_objects(out, predictions)
    elif table is None:
        paired = any(record.pair is not None for record in records)
        rows = [[record.text, record.pair][: 1 + paired] for record in records]
        writing.write_table(out, ["text", "text_pair"][: 1 + paired], rows, predictions)
    else:
        cells = dict(table.rows)
        writing.write_table(out, table.columns, [cells[r.line] for r in records], predictions)
    note(f"Wrote {counted(len(predictions), 'prediction')} to {out}.")


def stacked(results: Sequence[Prediction], width: int) -> Any:
    return np.vstack([np.zeros((0, width), np.float32), *(r["embedding"] for r in results)])


def write_embeddings(out: Path, results: Sequence[Prediction], width: int) -> None:
    """A matrix of tokens or words comes with a list of which rows belong to which text."""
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
    note(f"Wrote the vectors of {counted(len(results), 'text')} to {out}.")
