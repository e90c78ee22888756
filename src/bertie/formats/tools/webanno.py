"""WebAnno TSV 3, as INCEpTION exports it: a word a line, and a column for each feature."""

import re
from typing import Any

from bertie.errors import InputError, listed
from bertie.formats.decoding import InputFile
from bertie.formats.tables.columns import as_list
from bertie.formats.tables.table import Table, column_key
from bertie.settings import ReadSettings

_WORD = re.compile(r"(\d+)-\d+(\.\d+)?")  # a third number marks a part of a word
_VALUE = re.compile(r"((?:\\.|[^\\|\[])+)(?:\[(\d+)\])?")  # the words of one span share a number
_FIRST_FEATURE = 3  # after the word's number, its offsets and its text


def looks_like_webanno(head: str) -> bool:
    return head.lstrip().startswith("#FORMAT=WebAnno TSV 3")


def read_webanno(file: InputFile, settings: ReadSettings) -> Table:
    """A row for each sentence, with the spans of one layer: that of named entities, if any."""
    lines, table = list(file.lines()), Table(file.name)
    column, name = _feature(lines, settings, file.name)
    sentences: dict[str, tuple[int, dict[str, Any]]] = {}
    spans: dict[tuple[str, str], dict[str, Any]] = {}
    word_start = word_offset = last_offset = 0
    for line, content in enumerate(lines, 1):
        if not content.strip() or content.startswith("#"):
            continue
        cells = content.split("\t")
        offsets = re.fullmatch(r"(\d+)-(\d+)", cells[1]) if len(cells) > column else None
        if not (offsets and (number := _WORD.fullmatch(cells[0]))):
            table.reject(line, "is not a word as WebAnno writes it", content)
            continue
        _, row = sentences.setdefault(number[1], (line, {"text": "", name: []}))
        word = _unescaped(cells[2])
        # The file's offsets count UTF-16 units, so they serve only to find the gaps.
        if not number[2]:
            row["text"] += " " * bool(row["text"] and int(offsets[1]) > last_offset)
            word_start = len(row["text"])
            word_offset, last_offset = int(offsets[1]), int(offsets[2])
            row["text"] += word
        start = word_start + int(offsets[1]) - word_offset
        for label, key in _VALUE.findall(cells[column]):
            if label not in ("_", "*"):
                place = (number[1], key or f"{line} {label}")
                if place not in spans:
                    spans[place] = {"start": start, "label": _unescaped(label)}
                    row[name].append(spans[place])
                spans[place]["end"] = start + len(word)
    return table.rebuilt(list(sentences.values()), format="WebAnno's TSV")


def _feature(lines: list[str], settings: ReadSettings, source: str) -> tuple[int, str]:
    """The column that holds the labels, and what to call it."""
    columns: dict[str, int] = {}  # of the layers of spans, as LAYER.FEATURE
    count = _FIRST_FEATURE
    for line in (line.strip() for line in lines if line.startswith("#T_")):
        layer, *features = line.partition("=")[2].split("|")
        for feature in features or [""]:
            if line.startswith("#T_SP") and feature != "identifier":
                columns[f"{layer.rpartition('.')[2]}.{feature}"] = count
            count += 1
    if given := as_list(settings.label):
        found = [name for name in columns if column_key(name) == column_key(str(given[0]))]
    else:
        found = [name for name in columns if name == "NamedEntity.value"] or list(columns)
    if len(found) != 1:
        raise InputError(
            f"{source} has the layers {listed(columns) or 'of no spans'}. Choose one with --label."
        )
    return columns[found[0]], str(given[0]) if given else "entities"


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)
