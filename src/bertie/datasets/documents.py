"""Documents to search or to adapt to: the rows of a table, or the passages of a folder's files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bertie.datasets.passages import PassageLimit, split_passages
from bertie.datasets.reading import Unlabelled
from bertie.errors import (
    BadRowsError,
    InputError,
    NoRowsError,
    NoTextError,
    NoUsableRowsError,
    counted,
    listed,
)
from bertie.formats.decoding import InputFile, NotTextError
from bertie.formats.pages import ASSET_SUFFIXES, PAGE_SUFFIXES, visible_text
from bertie.formats.sources import Source, open_table
from bertie.formats.tables.columns import ID_NAMES
from bertie.formats.tables.records import cell_text, column_key, is_empty
from bertie.notes import held_back, note, quiet, warn
from bertie.settings import ReadSettings
from bertie.tasks.embed import Embed

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_ID_NAME = re.compile(r"(?i:.*[ _-]id|(doc|p|q)id|docno)|.*[a-z]I[dD]")


class Document(NamedTuple):
    id: str
    body: str
    title: str = ""

    @property
    def text(self) -> str:
        """What is embedded: the title and then the body, as BEIR has it."""
        return f"{self.title} {self.body}".strip() if self.title else self.body


def beir_file(folder: Source, stem: str) -> Path | None:
    """`corpus` or `queries` of a folder in BEIR's layout, which may be compressed."""
    if not isinstance(folder, str | os.PathLike):
        return None
    return next(iter(sorted(Path(folder).expanduser().glob(f"{stem}.jsonl*"))), None)


def reopenable(source: Source, options: ReadSettings) -> Source:
    """A pipe can be read only once, and a file may be tried with labels and then without."""
    is_pipe = isinstance(source, str | os.PathLike) and (
        str(source) == "-" or Path(source).is_fifo()
    )
    return InputFile(Path(source), options.encoding) if is_pipe else as_rows(source)


def is_plain_text(source: Source, options: ReadSettings) -> bool:
    """Bare texts, a folder of documents, or a text file that is no table and has no tags."""
    if isinstance(source, list):
        return all(row.keys() == {"text"} for row in source)
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).exists():
        if path.is_dir():
            return not any(path.rglob("*.ann")) and any(child.is_file() for child in path.iterdir())
        source = InputFile(path, options.encoding)
    if not isinstance(source, InputFile) or source.suffix not in (".txt", ".md", ""):
        return False
    with quiet():
        return open_table(source, options, labelled=False).columns == ["text"]


def as_rows(source: Source) -> Source:
    """Texts, pairs or triplets in a list or a Series, as rows. Any other source as it is."""
    is_table = any(hasattr(source, name) for name in ("columns", "column_names"))
    if is_table or isinstance(source, str | Mapping) or not isinstance(source, Iterable):
        return source

    def row(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value if isinstance(value, Mapping) else {"text": value}
        third = "negative" if isinstance(value[-1], str) else "score"
        return dict(zip(("text", "text_pair", third), value, strict=False))

    return list(map(row, source))


def id_column(columns: Sequence[str]) -> int | None:
    """The column called id or the like, or else the only one whose name ends so."""
    keys = [column_key(name) for name in columns]
    ending = [number for number, name in enumerate(columns) if _ID_NAME.fullmatch(name.strip())]
    named = [keys.index(name) for name in ID_NAMES if name in keys]
    return next(iter(named or (ending if len(ending) == 1 else [])), None)


def id_text(cell: Any) -> str:
    """A cell as an id. pandas writes a column of whole numbers with a gap as 101.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(cell).strip())


def read_documents(
    source: Source, settings: ReadSettings, limit: PassageLimit | None = None
) -> Iterator[Document]:
    """A source's documents, except empty ones. A row without an id has its number, from 0."""
    source = beir_file(source, "corpus") or as_rows(source)
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        documents = _of_folder(Path(source).expanduser(), settings, limit)
    else:
        documents = _of_table(source, settings)
    empty = 0
    for document in documents:
        if document.text.strip():
            yield document
        else:
            empty += 1
    if empty:
        note(f"Left out {counted(empty, 'document')} with no text.")


def _of_table(source: Source, settings: ReadSettings) -> Iterator[Document]:
    table = open_table(source, replace(settings, task=Embed.name), labelled=False)
    columns, key = [column_key(name) for name in table.columns], id_column(table.columns)
    title = columns.index("title") if "title" in columns and not settings.text else None
    others = [number for number in range(len(columns)) if number not in (key, title)]
    remembered = {"text": table.columns[others[0]]} if table.named and len(others) == 1 else {}
    rows = Unlabelled(Embed, table, settings, remembered)
    for number, (record, cells) in enumerate(rows.checked_rows()):
        name = str(number) if key is None or is_empty(cells[key]) else id_text(cells[key])
        heading = "" if title is None else cell_text(cells[title], "title")
        body = record.text if record.pair is None else f"{record.text} {record.pair}"
        yield Document(name, body, "" if heading == body else heading)


def _rows_of_file(file: InputFile, settings: ReadSettings) -> list[Document] | None:
    """A table's documents. None for another file, such as a program's settings, to read whole."""
    if file.suffix not in _TABLE_SUFFIXES:
        return None
    try:
        with held_back():
            return list(_of_table(file, settings))
    except NoUsableRowsError:
        if file.suffix != ".json":  # which in a program's settings often has comments
            raise
    except (BadRowsError, NoTextError, NoRowsError):
        raise
    except InputError:
        if file.kind != "text":
            raise
    return None


def _of_folder(
    root: Path, settings: ReadSettings, limit: PassageLimit | None
) -> Iterator[Document]:
    files = [p.relative_to(root) for p in sorted(root.rglob("*")) if p.is_file()]
    files = [path for path in files if not any(part.startswith(".") for part in path.parts)]
    if not files:
        raise InputError(f"{root} holds no file. Check the folder's path.")
    skipped = []
    has_pages = any(path.suffix.lower() in PAGE_SUFFIXES for path in files)
    for path in files:
        name = path.as_posix()
        if has_pages and path.suffix.lower() in ASSET_SUFFIXES:
            skipped.append(name)
            continue
        try:
            file = InputFile(root / path, settings.encoding)
            rows = _rows_of_file(file, settings)
            is_prose = rows is None and file.head
            passages = split_passages(visible_text(file), limit) if is_prose else []
        except (NotTextError, NoTextError, NoRowsError):
            skipped.append(name)
            continue
        yield from (row._replace(id=f"{name}#{row.id}") for row in rows or ())
        for number, passage in enumerate(passages, 1):
            yield Document(name if len(passages) == 1 else f"{name}#{number}", passage)
    if skipped:
        warn(f"{root}: skipped {counted(len(skipped), 'file')} with no text: {listed(skipped, 3)}.")
