"""Writing what `embed` gives, in the form that `--out` asks for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import offsets_of
from bertie.errors import counted
from bertie.formats import writing
from bertie.formats.sources import JSON_SUFFIXES
from bertie.notes import note
from bertie.tasks.base import Prediction

EMBEDDING_SUFFIXES = (*JSON_SUFFIXES, ".npy")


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
