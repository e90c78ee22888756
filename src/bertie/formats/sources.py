"""The one way in: any file, list or frame becomes a table."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from bertie.errors import InputError
from bertie.formats import conll
from bertie.formats.decoding import InputFile
from bertie.formats.delimited import open_delimited
from bertie.formats.flattening import flat_table
from bertie.formats.hub_dataset import HUB_PREFIX, open_hub_dataset
from bertie.formats.json_documents import JsonDocument, as_object
from bertie.formats.json_rows import (
    Numbered,
    is_json_lines,
    json_lines,
    parse_json,
    rows_of_frame,
    table_of_objects,
)
from bertie.formats.parquet import open_parquet
from bertie.formats.tables.columns import (
    KNOWN_NAMES,
    as_list,
    given_columns,
    with_labels_gathered,
    without_review_columns,
)
from bertie.formats.tables.records import OpenTable, Row, Table, column_key
from bertie.formats.tables.word_lists import as_word_lists
from bertie.formats.tools import rasa
from bertie.formats.tools.brat import read_brat
from bertie.formats.tools.class_folders import read_class_folders
from bertie.formats.tools.doccano import read_doccano
from bertie.formats.tools.fasttext import looks_like_fasttext, read_fasttext
from bertie.formats.tools.label_first import looks_like_label_first, read_label_first
from bertie.formats.tools.label_studio import is_label_studio_task, read_label_studio
from bertie.formats.tools.prodigy import read_prodigy
from bertie.formats.tools.pubtator import looks_like_pubtator, read_pubtator
from bertie.formats.tools.spacy import read_spacy
from bertie.formats.tools.surveys import without_survey_headers
from bertie.formats.tools.webanno import looks_like_webanno, read_webanno
from bertie.formats.workbook import open_workbook
from bertie.notes import note, quiet
from bertie.settings import ReadSettings

# A path, `hf:NAME`, a list of dicts, or a data frame.
Source = Any

IN_MEMORY = "the data"  # what messages call a list or a frame
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FILE_NAME = re.compile(r"hf:\S+|\S+\.(csv|tsv|txt|jsonl?|parquet|xlsx|conllu?|gz)")
_TOOL_READERS = (read_label_studio, read_prodigy, read_spacy, read_doccano)


def each_source(data: Source) -> list[Source]:
    """A list is of sources if its first entry is one, and otherwise of texts or rows."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    if isinstance(first, str):
        is_source = os.path.lexists(first) or first == "-" or bool(_FILE_NAME.fullmatch(first))
    else:
        has_rows = isinstance(first, list) and all(isinstance(row, Mapping) for row in first)
        is_source = has_rows or isinstance(first, os.PathLike | Table) or hasattr(first, "columns")
    return list(data) if is_source else [data]


def read_table(
    source: Source,
    settings: ReadSettings,
    labelled: bool,
    known_names: Collection[str] = (),
    split: str = "train",
) -> Table:
    """The whole of any source, in memory. A labelling tool's export comes in our own columns."""
    table = next(open_table(source, settings, labelled, known_names, split).parts())
    if not labelled:
        return table
    table = with_labels_gathered(without_review_columns(table), settings)
    for reader in _TOOL_READERS:
        if (converted := reader(table, settings)) is not table:
            return converted
    return as_word_lists(table, settings)


def open_table(
    source: Source,
    settings: ReadSettings,
    labelled: bool,
    known_names: Collection[str] = (),
    split: str = "train",
) -> OpenTable:
    """Any source as a table whose rows are read on demand.

    `known_names` are columns that a model remembers: they help to recognise a header.
    Of a file with splits, `split` is the one to read unless the settings name another.
    """
    if isinstance(source, OpenTable):
        return source
    if isinstance(source, Table):
        return source.reopened()
    if isinstance(source, str | os.PathLike):
        if str(source).startswith(HUB_PREFIX):
            return open_hub_dataset(str(source))
        path = Path(source).expanduser()
        if path.is_dir() or path.suffix == ".ann":
            return _read_folder(path, settings).reopened()
        source = InputFile(path, settings.encoding)
    if not isinstance(source, InputFile):
        rows = partial(enumerate, [as_object(row) for row in rows_of_frame(source)], 1)
        return _of_objects(IN_MEMORY, rows, settings, labelled, known_names)
    if not (source.kind == "text" and holds_json(source.head, source.suffix)):
        _refuse_split(source.name, settings)

    given = given_columns(settings)
    expected = {column_key(name) for name in (*given, *known_names) if not name.isdecimal()}
    if source.kind == "workbook":
        table = open_workbook(source, settings, KNOWN_NAMES | expected)
        return without_survey_headers(replace(table, format="a workbook"), labelled)
    if settings.sheet is not None:
        raise InputError(f"{source.name} is not a workbook. Leave out --sheet.")
    if source.kind == "Parquet file":
        return replace(open_parquet(source), format="Parquet")

    head, suffix = source.head, source.suffix
    if holds_json(head, suffix):
        return _open_json(source, settings, labelled, known_names, split)
    if suffix in rasa.SUFFIXES:
        return rasa.read_rasa(source, settings).reopened()
    if looks_like_fasttext(head) and not settings.delimiter:
        return read_fasttext(source, settings).reopened()
    if looks_like_webanno(head):
        return read_webanno(source, settings).reopened()
    if looks_like_pubtator(head):
        return read_pubtator(source).reopened()
    if looks_like_label_first(head, suffix) and not (given or settings.delimiter):
        return read_label_first(source).reopened()
    may_be_tagged = settings.task in (None, "tag", "features") and suffix != ".csv"
    is_said_to_be = labelled and settings.task == "tag" and not conll.starts_with_header(head)
    is_named_so = suffix in conll.SUFFIXES
    if may_be_tagged and (is_named_so or is_said_to_be or conll.looks_like_conll(head)):
        return conll.read_conll(source.lines(), source.name).reopened()
    is_table = labelled or given or settings.delimiter or settings.header
    if not is_table and suffix in (".txt", "") and not _starts_with_header(head, expected):
        note(f"{source.name}: each line is read as a text. If it is a table, add --header.")
        return OpenTable(
            source.name, ["text"], lambda: (Row(n, [x]) for n, x in enumerate(source.lines(), 1))
        )
    table = open_delimited(source, settings, KNOWN_NAMES | expected)
    return without_survey_headers(table, labelled)


def _read_folder(path: Path, settings: ReadSettings) -> Table:
    try:
        annotations = sorted(path.rglob("[!.]*.ann")) if path.is_dir() else [path]
        if annotations:
            return read_brat(str(path), annotations, settings)
        return read_class_folders(path, settings)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error}). Check its permissions.") from None


def holds_json(head: str, suffix: str) -> bool:
    looks_like_it = re.match(r'\s*(\[\s*)?\{\s*"', head) and suffix not in (".csv", ".tsv")
    return suffix in JSON_SUFFIXES or bool(looks_like_it)


def _starts_with_header(head: str, expected: Collection[str]) -> bool:
    """Tells a piped or misnamed table from a text on each line."""
    first = head.partition("\n")[0]
    cells = [column_key(cell.strip('"')) for cell in re.split("[,;\t|]", first)]
    known = [cell in expected or cell in KNOWN_NAMES for cell in cells]
    if len(cells) == 1:
        return cells[0] in expected or cells[0] == "text"
    return all(known) or (any(known) and not re.search("[,;] ", first))


def _open_json(
    file: InputFile,
    settings: ReadSettings,
    labelled: bool,
    known_names: Collection[str],
    split: str,
) -> OpenTable:
    if is_json_lines(file.head, file.suffix):
        _refuse_split(file.name, settings)

        def objects() -> Numbered:
            return ((line, as_object(value)) for line, value in json_lines(file))

        table = _of_objects(file.name, objects, settings, labelled, known_names)
        return replace(table, format="JSON Lines")
    text = "".join(map(str, as_list(settings.text)[:1]))
    document = JsonDocument(parse_json(file), file.name, settings.split, split, text)
    if not document.has_splits:
        _refuse_split(file.name, settings)
    rows = partial(enumerate, document.rows, 1)
    table = _of_objects(file.name, rows, settings, labelled, known_names, document.path)
    return replace(table, format="JSON")


def _of_objects(
    source: str,
    read: Callable[[], Numbered],
    settings: ReadSettings,
    labelled: bool,
    known_names: Collection[str],
    outer: Sequence[str] = (),
) -> OpenTable:
    if labelled and any(is_label_studio_task(value) for _, value in islice(read(), 20)):
        return table_of_objects(source, read)  # whose reader knows which annotations count
    return flat_table(source, read, settings, labelled, known_names, outer)


def _refuse_split(source: str, settings: ReadSettings) -> None:
    if settings.split is not None:
        raise InputError(f"{source} has no splits. Leave out --split.")


def columns_of(path: Path) -> list[str]:
    """The columns of a file. Empty where it cannot be read as a table."""
    try:
        with quiet(logging.ERROR):
            return open_table(path, ReadSettings(), labelled=False).columns
    except InputError:
        return []
