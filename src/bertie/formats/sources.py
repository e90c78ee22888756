"""Parsing: any file, list or frame becomes a table. No parser knows a task."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from bertie.errors import InputError
from bertie.formats import conll, json_rows
from bertie.formats.decoding import InputFile
from bertie.formats.delimited import looks_delimited, open_delimited, starts_with_header
from bertie.formats.flattening import Flattening
from bertie.formats.hub_dataset import HUB_PREFIX, open_hub_dataset
from bertie.formats.json_documents import JsonDocument
from bertie.formats.parquet import open_parquet
from bertie.formats.splits import Splits
from bertie.formats.tables.columns import KNOWN_NAMES, as_list, given_columns
from bertie.formats.tables.table import Row, Table, column_key
from bertie.formats.tools import fasttext, label_first, pubtator, rasa, webanno
from bertie.formats.tools.brat import read_brat
from bertie.formats.tools.class_folders import read_class_folders
from bertie.formats.tools.doccano import read_doccano
from bertie.formats.tools.label_studio import is_label_studio_task, read_label_studio
from bertie.formats.tools.prodigy import read_prodigy
from bertie.formats.tools.spacy import read_spacy
from bertie.formats.tools.surveys import without_survey_headers
from bertie.formats.workbook import open_workbook
from bertie.notes import note
from bertie.settings import ReadSettings

# A path, `hf:NAME`, a list of dicts, or a data frame.
Source = Any

IN_MEMORY = "the data"  # what messages call a list or a frame
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".train", ".dev", ".valid", ".test")
_OTHER_FORMATS = {
    "XML or HTML": r"\s*<(\?xml|!doctype|html)",
    "a mailbox (mbox)": r"From \S+ .*\n[\w-]+: ",
    "ARFF": r"(\s*%.*\n)*\s*@relation\s",
}
_FILE_NAME = re.compile(r"hf:\S+|\S+\.(csv|tsv|txt|jsonl?|parquet|xlsx|conllu?|gz)")
_TOOL_READERS = (read_label_studio, read_prodigy, read_spacy, read_doccano)


@dataclass(frozen=True)
class Expected:
    """What the caller knows of a file before it is opened."""

    labelled: bool = False  # or may be. Such a file is loaded whole.
    names: Collection[str] = ()  # of columns that it may have, such as a model's
    split: str = "train"
    tagged: bool | None = None  # whether its lines may be single words, where that is known


def each_source(data: Source) -> list[Source]:
    """A list is of sources if its first entry is one, and otherwise of texts or rows."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    if isinstance(first, str):
        is_source = os.path.lexists(first) or first == "-" or bool(_FILE_NAME.fullmatch(first))
    else:
        has_rows = isinstance(first, list) and all(isinstance(row, Mapping) for row in first)
        is_source = has_rows or isinstance(first, os.PathLike) or hasattr(first, "columns")
    return list(data) if is_source else [data]


def as_path(source: Source) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def open_table(source: Source, settings: ReadSettings, expected: Expected) -> Table:
    """Any source as a table. A labelling tool's export comes in our own columns."""
    if isinstance(source, Table):
        return source
    path = as_path(source)
    if path and not (str(source).startswith(HUB_PREFIX) or path.is_dir() or path.suffix == ".ann"):
        source = InputFile(path, settings.encoding)
    name = source.name if isinstance(source, InputFile) else str(source) if path else IN_MEMORY
    splits = Splits(name, settings.split, expected.split)
    if isinstance(source, InputFile):
        table = _open_file(source, settings, expected, splits)
    elif path:
        is_on_hub = name.startswith(HUB_PREFIX)
        table = open_hub_dataset(name) if is_on_hub else _read_folder(path, settings)
    else:
        rows = json_rows.rows_in_memory(source)
        table = _of_objects(name, partial(enumerate, rows, 1), settings, expected)
    if expected.labelled or settings.split is not None:
        table = splits.of_column(table.loaded(), settings)
    for reader in _TOOL_READERS if expected.labelled else ():
        if (converted := reader(table, settings)) is not table:
            return converted
    return table


def _open_file(
    file: InputFile, settings: ReadSettings, expected: Expected, splits: Splits
) -> Table:
    given = given_columns(settings)
    names = {column_key(name) for name in (*given, *expected.names) if not name.isdecimal()}
    if file.kind == "workbook":
        table = open_workbook(file, settings, KNOWN_NAMES | names)
        return without_survey_headers(table, expected.labelled)
    if settings.sheet is not None:
        raise InputError(f"{file.name} is not a workbook. Leave out --sheet.")
    if file.kind == "Parquet file":
        return open_parquet(file)

    head, suffix = file.head, file.suffix
    if holds_json(head, suffix):
        return _open_json(file, settings, expected, splits)
    if suffix in rasa.SUFFIXES:
        return rasa.read_rasa(file)
    if fasttext.looks_like_fasttext(head) and not settings.delimiter:
        return fasttext.read_fasttext(file)
    if webanno.looks_like_webanno(head):
        return webanno.read_webanno(file, settings)
    if pubtator.looks_like_pubtator(head):
        return pubtator.read_pubtator(file)
    if label_first.looks_like_label_first(head, suffix) and not (given or settings.delimiter):
        return label_first.read_label_first(file)
    for name, start in _OTHER_FORMATS.items():
        if suffix not in (*_DELIMITED_SUFFIXES, ".txt") and re.match(start, head, re.IGNORECASE):
            raise InputError(f"{file.name} is {name}, which is not read. Save it as CSV or JSON.")
    may_be_conll = expected.tagged is not False and suffix != ".csv"
    if may_be_conll and (suffix in conll.SUFFIXES or conll.looks_like_conll(head, expected.tagged)):
        return conll.read_conll(file)

    is_table = suffix in _DELIMITED_SUFFIXES or given or settings.delimiter or settings.header
    is_text = suffix in _TEXT_SUFFIXES
    if (
        is_table
        or starts_with_header(head, names)
        or ((expected.labelled or not is_text) and looks_delimited(file))
    ):
        table = open_delimited(file, settings, KNOWN_NAMES | names)
        return without_survey_headers(table, expected.labelled)
    if not is_text:
        raise InputError(
            f"{file.name} is of the kind {suffix!r}, which is not read. If each line is a text, "
            "end its name in .txt. If it is a table, name its --delimiter."
        )
    note(f"{file.name}: each line is read as a text. If it is a table, add --header.")

    def lines() -> Iterator[Row]:
        return (Row(number, [line]) for number, line in enumerate(file.lines(), 1))

    return Table(file.name, ["text"], stream=lines, format="a text on each line")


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


def _open_json(
    file: InputFile, settings: ReadSettings, expected: Expected, splits: Splits
) -> Table:
    if json_rows.is_json_lines(file.head, file.suffix):
        table = _of_objects(file.name, partial(json_rows.json_lines, file), settings, expected)
        return replace(table, format="JSON Lines")
    text = "".join(map(str, as_list(settings.text)[:1]))
    document = JsonDocument(json_rows.parse_json(file), splits, text)
    rows, outer = partial(enumerate, document.rows, 1), "".join(f"{key}." for key in document.path)
    return replace(_of_objects(file.name, rows, settings, expected, outer), format="JSON")


def _of_objects(
    source: str, read: json_rows.Read, settings: ReadSettings, expected: Expected, outer: str = ""
) -> Table:
    if expected.labelled and any(is_label_studio_task(value) for _, value in islice(read(), 20)):
        return json_rows.table_of_objects(source, read)  # whose reader knows what counts
    return Flattening(source, read, settings, expected.names, outer).table(expected.labelled)
