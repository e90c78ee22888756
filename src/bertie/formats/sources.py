"""The one way in: any file, list or frame becomes a table."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.errors import InputError
from bertie.formats import conll
from bertie.formats.decoding import InputFile
from bertie.formats.delimited import open_delimited
from bertie.formats.hub_dataset import HUB_PREFIX, open_hub_dataset
from bertie.formats.json_rows import (
    Numbered,
    is_json_lines,
    json_lines,
    parse_json,
    rows_of_frame,
    table_of_list,
    table_of_objects,
)
from bertie.formats.parquet import open_parquet
from bertie.formats.squad import flatten_squad, is_squad
from bertie.formats.tools import rasa
from bertie.formats.tools.brat import read_brat
from bertie.formats.tools.class_folders import read_class_folders
from bertie.formats.tools.doccano import read_doccano
from bertie.formats.tools.fasttext import looks_like_fasttext, read_fasttext
from bertie.formats.tools.label_studio import read_label_studio
from bertie.formats.tools.prodigy import read_prodigy
from bertie.formats.tools.spacy import read_spacy, spacy_objects
from bertie.formats.workbook import open_workbook
from bertie.notes import note
from bertie.settings import ReadSettings
from bertie.tables.columns import KNOWN_NAMES, as_list, without_review_columns
from bertie.tables.records import OpenTable, Row, Table, column_key
from bertie.tables.tagged import SPAN_NAMES
from bertie.tables.word_lists import as_word_lists

# A path, `hf:NAME`, a list of dicts, or a data frame.
Source = Any

IN_MEMORY = "the data"  # what messages call a list or a frame
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TOOL_READERS = (read_label_studio, read_prodigy, read_spacy, read_doccano)
_LISTS_WITHIN_A_ROW = {*SPAN_NAMES, "answers", "choices", "options"}


def read_table(
    source: Source, settings: ReadSettings, labelled: bool, known_names: Collection[str] = ()
) -> Table:
    """The whole of any source, in memory. A labelling tool's export comes in our own columns."""
    table = next(open_table(source, settings, labelled, known_names).parts())
    if not labelled:
        return table
    table = without_review_columns(table)
    for reader in _TOOL_READERS:
        if (converted := reader(table, settings)) is not table:
            return converted
    return as_word_lists(table, settings)


def open_table(
    source: Source, settings: ReadSettings, labelled: bool, known_names: Collection[str] = ()
) -> OpenTable:
    """`known_names` are columns that a model remembers: they help to recognise a header."""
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
        return table_of_list(IN_MEMORY, spacy_objects(list(rows_of_frame(source))))

    given = [*as_list(settings.text), *as_list(settings.text_pair), *as_list(settings.label)]
    names = (*map(str, given), *known_names)
    expected = {column_key(name) for name in names if not name.isdecimal()}
    if source.kind == "workbook":
        return replace(open_workbook(source, settings, KNOWN_NAMES | expected), format="a workbook")
    if settings.sheet is not None:
        raise InputError(f"{source.name} is not a workbook. Leave out --sheet.")
    if source.kind == "Parquet file":
        return replace(open_parquet(source), format="Parquet")

    head, suffix = source.head, source.suffix
    if holds_json(head, suffix):
        return _open_json(source, head, labelled)
    if suffix in rasa.SUFFIXES:
        return rasa.read_rasa(source, settings).reopened()
    if looks_like_fasttext(head) and not settings.delimiter:
        return read_fasttext(source, settings).reopened()
    may_be_tagged = settings.task in (None, "tag", "features") and suffix != ".csv"
    is_said_to_be = labelled and settings.task == "tag" and not conll.starts_with_header(head)
    if may_be_tagged and (
        suffix in conll.SUFFIXES or is_said_to_be or conll.looks_like_conll(head)
    ):
        return conll.read_conll(source.lines(), source.name).reopened()
    is_table = labelled or given or settings.delimiter or settings.header
    if not is_table and suffix in (".txt", "") and not _starts_with_header(head, expected):
        note(f"{source.name}: each line is read as a text. If it is a table, add --header.")
        return OpenTable(
            source.name, ["text"], lambda: (Row(n, [x]) for n, x in enumerate(source.lines(), 1))
        )
    return open_delimited(source, settings, KNOWN_NAMES | expected)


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


def _open_json(file: InputFile, head: str, labelled: bool) -> OpenTable:
    if is_json_lines(head, file.suffix):

        def objects() -> Numbered:
            return ((line, spacy_objects([value])[0]) for line, value in json_lines(file))

        return replace(table_of_objects(file.name, objects), format="JSON Lines")
    value = parse_json(file)
    if isinstance(value, dict):
        value = _unwrapped(value)
    if is_squad(value):
        return replace(flatten_squad(value, file.name), format="SQuAD's JSON")
    values = spacy_objects(value if isinstance(value, list) else [value])
    if not labelled and all(
        isinstance(v, dict) and isinstance(v.get("data"), dict) for v in values
    ):
        values = [task["data"] | task for task in values]  # Label Studio keeps the text in there
    return replace(table_of_list(file.name, values), format="JSON")


def _unwrapped(value: dict[str, Any]) -> list[Any]:
    """An export often wraps its rows in one key, beside a count or a description."""

    def has_known_field(row: dict[str, Any]) -> bool:
        return any(column_key(key) in KNOWN_NAMES - {"id"} for key in row)

    lists = [
        rows
        for key, rows in value.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
        if column_key(key) not in _LISTS_WITHIN_A_ROW
    ]
    wraps = len(lists) == 1 and (has_known_field(lists[0][0]) or not has_known_field(value))
    return lists[0] if wraps else [value]
