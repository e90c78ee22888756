"""fastText's lines: a text, and words that start with `__label__`."""

import re

from bertie.formats.decoding import InputFile
from bertie.formats.tables.table import Table

PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){PREFIX}(\S+)(?: ,(?= ))?\s*")


def looks_like_fasttext(head: str) -> bool:
    lines = [line for line in head.split("\n")[:200] if line.strip()]
    is_csv = bool(lines) and not _LABEL.search(lines[0]) and "," in lines[0]
    return not is_csv and sum(bool(_LABEL.search(line)) for line in lines) > len(lines) / 2


def read_fasttext(file: InputFile) -> Table:
    table, rows = Table(file.name), []
    for line, content in enumerate(file.lines(), 1):
        labels = list(dict.fromkeys(_LABEL.findall(content)))
        if labels:
            rows.append((line, {"text": _LABEL.sub("", content).strip(), "label": labels}))
        elif content.strip():
            table.reject(line, f"has no word that starts with {PREFIX}", content)
    return table.rebuilt(rows, format="fastText's lines", annotations=["label"])
