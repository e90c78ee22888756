"""Vectors in files: writing them with a record of their model, and reading them back in blocks."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.datasets.pair_roles import id_column
from bertie.errors import InputError
from bertie.files import read_json_object, write_json
from bertie.formats.sources import JSON_SUFFIXES, Expected, open_table
from bertie.formats.tables.table import Table, id_text, is_empty
from bertie.inference.nearest import BLOCK_ROWS
from bertie.model.folder import ModelFolder
from bertie.settings import ReadSettings
from bertie.tasks.embed import Embed

FORMAT_VERSION = 1
COLUMN = "embedding"
_KEY = b"bertie"


class Block(NamedTuple):
    """The vectors of some documents."""

    vectors: Array
    describe: Callable[[int], dict[str, Any]]  # a document's id and text
    firsts: Array | None = None  # each document's first vector, where some have several
    truncated: Array | None = None  # whether each document's vector is of its start alone

    @property
    def size(self) -> int:
        return len(self.vectors if self.firsts is None else self.firsts)

    def only(self, kept: Array) -> "Block":
        rows = np.flatnonzero(kept)
        truncated = None if self.truncated is None else self.truncated[rows]
        return Block(self.vectors[rows], lambda row: self.describe(int(rows[row])), None, truncated)


@dataclass(frozen=True)
class StoredVectors:
    name: str
    origin: Mapping[str, Any]  # empty where the file does not say what made it
    blocks: Callable[[], Iterator[Block]]


def origin_of(folder: ModelFolder, task: Embed) -> dict[str, Any]:
    """What decides a text's vector. An export counts as the model that it was made from."""
    return {
        "format": FORMAT_VERSION,
        "model": folder.path.resolve().name if Path(folder.name).is_dir() else folder.name,
        "model_sha": (folder.exported or {}).get("source") or folder.digest,
        "pooling": task.pooling,
        "layers": folder.stored_layers(task.outputs(folder.config)[0]),
        "combine": task.combine,
        "prompt": task.prompt,
    }


def write_origin(out: Path, origin: Mapping[str, Any]) -> None:
    """Writes beside a file what made its vectors. Only Parquet has room for that within."""
    write_json(origin_path(out), origin)


def origin_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.bertie.json")


def open_vectors(source: Any) -> StoredVectors | None:
    """The vectors that a source holds. None for one that holds only texts."""
    if not isinstance(source, str | os.PathLike) or not Path(source).expanduser().is_file():
        return None
    path = Path(source).expanduser()
    found = None
    with _explained(path):
        if path.suffix.lower() == ".parquet":
            found = _open_parquet(path)
        elif path.suffix.lower() == ".npy":
            origin = read_json_object(origin_path(path))
            blocks = partial(_matrix_blocks, path, origin.get("empty", []))
            found = StoredVectors(str(path), origin, blocks)
        elif (
            path.suffix.lower() in JSON_SUFFIXES
            and COLUMN in (table := open_table(path, ReadSettings(), Expected())).header
        ):
            origin = read_json_object(origin_path(path))
            found = StoredVectors(str(path), origin, lambda: _table_blocks(table, path, origin))
    if found and found.origin.get("format", 0) > FORMAT_VERSION:
        raise InputError(f"{path} is from a newer bertie. Upgrade to search it.")
    return found


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(
            f"{path} cannot be read as one vector a row ({error}). Embed the texts again."
        ) from error


def _described(columns: Sequence[str], origin: Mapping[str, Any]) -> tuple[int | None, list[int]]:
    """The column of the ids, and those of the text."""
    texts = [columns.index(name) for name in origin.get("text", ["text"]) if name in columns]
    key = id_column(Table("", list(columns)))
    return None if key is None else key.index, texts


def _hit(number: int, name: Any, texts: Sequence[Any]) -> dict[str, Any]:
    text = " ".join(str(part) for part in texts if not is_empty(part))
    return {"id": id_text(number if is_empty(name) else name), "text": text if texts else None}


def _open_parquet(path: Path) -> StoredVectors | None:
    from pyarrow import parquet

    schema = parquet.read_schema(path)
    origin = json.loads((schema.metadata or {}).get(_KEY, "{}"))
    column = origin.get("column", COLUMN)
    if column not in schema.names:
        return None
    key, texts = _described(schema.names, origin)
    flags = schema.names[-1:] if origin and schema.names[-1].endswith("truncated") else []
    described = [schema.names[index] for index in (*texts, key) if index is not None]
    wanted = list(dict.fromkeys([column, *flags, *described]))

    def blocks() -> Iterator[Block]:
        first = 0
        # With a buffer, even one huge row group is read a page at a time.
        with (
            _explained(path),
            parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(BLOCK_ROWS, columns=wanted, use_threads=False):
                values = batch[column].flatten().to_numpy().astype(np.float32, copy=False)
                truncated = np.array(batch[flags[0]].to_pylist(), bool) if flags else None
                vectors = values.reshape(len(batch), -1)
                block = Block(vectors, partial(describe, batch, first), None, truncated)
                cells = zip(*(batch[schema.names[n]].to_pylist() for n in texts), strict=True)
                has_text = np.array([not all(map(is_empty, row)) for row in cells], bool)
                yield block if has_text.all() else block.only(has_text)
                first += len(batch)

    def describe(batch: Any, first: int, row: int) -> dict[str, Any]:
        name = None if key is None else batch[schema.names[key]][row].as_py()
        return _hit(first + row, name, [batch[schema.names[index]][row].as_py() for index in texts])

    return StoredVectors(str(path), origin, blocks)


def _matrix_blocks(path: Path, empty: Sequence[int]) -> Iterator[Block]:
    with _explained(path):
        rows, _ = np.load(path, mmap_mode="r").shape
        for first in range(0, rows, BLOCK_ROWS):
            # Mapped anew for each block, or every page that was read would stay in memory.
            vectors = np.array(np.load(path, mmap_mode="r")[first : first + BLOCK_ROWS], np.float32)
            has_text = ~np.isin(first + np.arange(len(vectors)), empty)
            yield Block(vectors, partial(_numbered, first)).only(has_text)


def _numbered(first: int, row: int) -> dict[str, Any]:
    return _hit(first + row, None, [])


def _table_blocks(table: Table, path: Path, origin: Mapping[str, Any]) -> Iterator[Block]:
    (key, texts), column, first = _described(table.header, origin), table.header.index(COLUMN), 0
    for part in table.parts(BLOCK_ROWS):
        part.require_whole()
        hits = [
            _hit(first + number, None if key is None else cells[key], [cells[n] for n in texts])
            for number, (_, cells) in enumerate(part.rows)
        ]
        with _explained(path):
            vectors = np.array([cells[column] for _, cells in part.rows], np.float32)
            vectors = vectors.reshape(len(hits), vectors.shape[-1])
        truncated = np.array([row.get("truncated") is True for _, row in part.objects()])
        has_text = np.array([hit["text"] != "" for hit in hits])
        yield Block(vectors, hits.__getitem__, None, truncated).only(has_text)
        first += len(hits)
