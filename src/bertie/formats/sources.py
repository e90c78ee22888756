"""The one way in: any file, list or frame becomes a table."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bertie.errors import InputError
from bertie.formats import conll
from bertie.formats.decoding import InputFile
from bertie.formats.delimited import open_delimited
from bertie.formats.hub_dataset import HUB_PREFIX, open_hub_dataset
from bertie.formats.json_rows import (
    is_json_lines,
    json_lines,
    parse_json,
    rows_of_frame,
    table_of_list,
    table_of_objects,
)
from bertie.formats.parquet import open_parquet
from bertie.formats.squad import flatten_squad, is_squad
from bertie.formats.workbook import open_workbook
from bertie.notes import note
from bertie.settings import ReadSettings
from bertie.tables.columns import KNOWN_NAMES, as_list, without_review_columns
from bertie.tables.records import OpenTable, Row, Table, column_key
from bertie.tables.tagged import SPAN_NAMES

# A path, `hf:NAME`, a list of dicts, or a data frame.
Source = Any

IN_MEMORY = "the data"  # what messages call a list or a frame
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LISTS_WITHIN_A_ROW = {*SPAN_NAMES, "answers", "choices", "options"}


def read_table(
    source: Source, settings: ReadSettings, labelled: bool, known_names: Collection[str] = ()
) -> Table:
    """The whole of any source, in memory."""
    table = next(open_table(source, settings, labelled, known_names).parts())
    return without_review_columns(table) if labelled else table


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
        source = InputFile(Path(source).expanduser(), settings.encoding)
    if not isinstance(source, InputFile):
        return table_of_list(IN_MEMORY, rows_of_frame(source))

    given = [*as_list(settings.text), *as_list(settings.text_pair), *as_list(settings.label)]
    expected = {
        column_key(name) for name in (*map(str, given), *known_names) if not name.isdecimal()
    }
    if source.kind == "workbook":
        return open_workbook(source, settings, KNOWN_NAMES | expected)
    if settings.sheet is not None:
        raise InputError(f"{source.name} is not a workbook. Leave out --sheet.")
    if source.kind == "Parquet file":
        return open_parquet(source)

    head, suffix = source.head, source.suffix
    if holds_json(head, suffix):
        return _open_json(source, head)
    may_be_tagged = settings.task in (None, "tag", "features") and suffix != ".csv"
    said_to_be = suffix in conll.SUFFIXES or (labelled and settings.task == "tag")
    if may_be_tagged and (said_to_be or conll.looks_like_conll(head)):
        return conll.read_conll(source.lines(), source.name).reopened()
    is_table = labelled or given or settings.delimiter or settings.header
    if not is_table and suffix in (".txt", "") and not _starts_with_header(head, expected):
        note(f"{source.name}: each line is read as a text. If it is a table, add --header.")
        return OpenTable(
            source.name, ["text"], lambda: (Row(n, [x]) for n, x in enumerate(source.lines(), 1))
        )
    return open_delimited(source, settings, KNOWN_NAMES | expected)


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


def _open_json(file: InputFile, head: str) -> OpenTable:
    if is_json_lines(head, file.suffix):
        return table_of_objects(file.name, lambda: json_lines(file))
    value = parse_json(file)
    if isinstance(value, dict):
        value = _unwrapped(value)
    if is_squad(value):
        return flatten_squad(value, file.name)
    return table_of_list(file.name, value if isinstance(value, list) else [value])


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
