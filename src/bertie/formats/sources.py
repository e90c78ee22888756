"""The one way in: any file, list or frame becomes a table."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bertie.errors import BadRowsError, InputError
from bertie.formats import conll
from bertie.formats.columns import as_list
from bertie.formats.decoding import STANDARD_INPUT, read_text
from bertie.formats.delimited import read_delimited
from bertie.formats.objects import parse_json, read_json_lines, rows_of_frame, table_of_objects
from bertie.formats.records import Row, Table
from bertie.formats.squad import flatten_squad, is_squad
from bertie.settings import ReadSettings

# A path, a list of dicts, or a data frame.
Source = Any


def read_table(
    source: Source, settings: ReadSettings, labelled: bool, known_names: Collection[str] = ()
) -> Table:
    """`known_names` are columns that a model remembers: they help to recognise a header."""
    if isinstance(source, Table):
        table = source
    elif isinstance(source, str | os.PathLike):
        table = _read_file(Path(source).expanduser(), settings, labelled, known_names)
    else:
        table = table_of_objects("the data", enumerate(rows_of_frame(source), 1))
    if not table.rows and table.problems:
        raise BadRowsError(table.source, table.problems, "No row is usable. Check the format.")
    if not table.rows:
        raise InputError(f"{table.source} has no rows. Check that it is the right file.")
    return table


def _read_file(
    path: Path, settings: ReadSettings, labelled: bool, known_names: Collection[str]
) -> Table:
    text = read_text(path, settings.encoding)
    source = "standard input" if str(path) == STANDARD_INPUT else str(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text) and suffix not in (".csv", ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return _read_json(text, source)

    may_be_tagged = settings.task in (None, "tag", "features") and suffix != ".csv"
    is_tagged_text = labelled and settings.task == "tag"
    if may_be_tagged and (
        suffix in conll.SUFFIXES or is_tagged_text or conll.looks_like_conll(text)
    ):
        return conll.read_conll(text, source)

    given = [*as_list(settings.text), *as_list(settings.text_pair), *as_list(settings.label)]
    if not (labelled or given or settings.delimiter or settings.header) and suffix in (".txt", ""):
        lines = text.removesuffix("\n").split("\n") if text else []
        return Table(source, ["text"], [Row(n, [line]) for n, line in enumerate(lines, 1)])
    names = [name for name in (*map(str, given), *known_names) if not name.isdecimal()]
    likely = "\t" if suffix in (".tsv", ".tab") else ","
    return read_delimited(text, source, settings.delimiter, settings.header, names, likely)


def _read_json(text: str, source: str) -> Table:
    stripped = text.strip()
    one_object_a_line = re.search(r"\}[ \t]*\n\s*\{", stripped) and stripped[0] != "["
    if one_object_a_line or not stripped:
        return read_json_lines(text, source)
    value = parse_json(text, source)
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        value = value["data"]
    if is_squad(value):
        return flatten_squad(value, source)
    return table_of_objects(source, enumerate(value if isinstance(value, list) else [value], 1))
