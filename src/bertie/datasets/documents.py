"""Documents to search or to adapt to: the rows of a table, or the passages of a folder's files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bertie.datasets.pair_roles import id_column, sole_body
from bertie.datasets.passages import PassageLimit, split_passages
from bertie.datasets.reading import Unlabelled
from bertie.errors import InputError, NoRowsError, NoTextError, counted, listed
from bertie.formats.decoding import InputFile, NotTextError
from bertie.formats.sources import Expected, Source, as_path, open_table
from bertie.formats.tables.columns import ALL_TEXT_NAMES
from bertie.formats.tables.markup import ASSET_SUFFIXES, PAGE_SUFFIXES
from bertie.formats.tables.records import Reading
from bertie.formats.tables.table import Table, cell_text, id_text, is_empty
from bertie.notes import note, warn
from bertie.settings import ReadSettings
from bertie.tasks.embed import Embed

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx")
# A list of objects or of texts, which a program's settings seldom start with.
_ROWS = re.compile(r"""\A\s*(\[|\{.*\}\s*\n\s*\{|\{[^[/]*\[\s*\{)|"(text|body|content)"\s*:""")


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
    path = as_path(folder)
    return path and min(path.glob(f"{stem}.jsonl*"), default=None)


def is_folder_of_documents(source: Source) -> bool:
    """False for brat's files, and for a folder for each class."""
    path = as_path(source)
    return bool(path and any(map(Path.is_file, path.glob("*"))) and not any(path.rglob("*.ann")))


def read_documents(
    source: Source, settings: ReadSettings, limit: PassageLimit | None = None
) -> Iterator[Document]:
    """A source's documents, except empty ones. A row without an id has its number, from 0."""
    source = beir_file(source, "corpus") or source
    if (path := as_path(source)) and path.is_dir():
        documents = _of_folder(path, settings, limit)
    else:
        documents = _of_table(open_table(source, settings, Expected(tagged=False)), settings)
    empty = 0
    for document in documents:
        if document.text.strip():
            yield document
        else:
            empty += 1
    if empty:
        note(f"Left out {counted(empty, 'document')} with no text.")


def _of_table(
    table: Table, settings: ReadSettings, body: list[str] | None = None
) -> Iterator[Document]:
    key, title = id_column(table), None if settings.text else table.find("title")
    body = body or [column.name for column in sole_body(table)]
    like = Reading(columns={"text": body} if body else {})
    for number, (record, cells) in enumerate(
        Unlabelled(Embed, table, settings, like).checked_rows()
    ):
        name = (
            str(number) if key is None or is_empty(cells[key.index]) else id_text(cells[key.index])
        )
        heading = "" if title is None else cell_text(cells[title.index], "title")
        text = record.text if record.pair is None else f"{record.text} {record.pair}"
        yield Document(name, text, "" if heading == text else heading)


def _of_file(
    file: InputFile, name: str, settings: ReadSettings, limit: PassageLimit | None
) -> list[Document]:
    """A table's rows, or any other file's passages."""
    if file.suffix in _TABLE_SUFFIXES or (file.suffix == ".json" and _ROWS.search(file.head)):
        table = open_table(file, settings, Expected(tagged=False)).loaded()
        # One --text cannot suit every table of a folder, so in doubt all their prose is read.
        prose = [c.name for c in table.columns if c.is_prose and c is not table.find("title")]
        rows = _of_table(table, settings, None if table.find(*ALL_TEXT_NAMES) else prose)
        return [row._replace(id=f"{name}#{row.id}") for row in rows]
    passages = split_passages(file.visible_text(), limit) if file.head else []
    return [
        Document(name if len(passages) == 1 else f"{name}#{n}", p)
        for n, p in enumerate(passages, 1)
    ]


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
            yield from _of_file(InputFile(root / path, settings.encoding), name, settings, limit)
        except (NotTextError, NoTextError, NoRowsError) as error:
            if getattr(error, "problems", None):  # bad rows are the user's to mend
                raise
            skipped.append(name)
    if skipped:
        warn(f"{root}: skipped {counted(len(skipped), 'file')} with no text: {listed(skipped, 3)}.")
