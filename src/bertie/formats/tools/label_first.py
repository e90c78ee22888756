"""Lines that each hold a label, a space and a text, as the TREC question files do."""

import re

from bertie.formats.decoding import InputFile
from bertie.formats.tables.table import Table

_LINE = re.compile(r"(\S+) +(\S.*)")
_CODE = re.compile(r"[A-Z]+:\w+")


def looks_like_label_first(head: str, suffix: str) -> bool:
    """A first word is taken for a label only if it is a code, or if the file's name says so."""
    lines = [line for line in head.split("\n")[:200] if line.strip()]
    firsts = [found[1] for line in lines if "\t" not in line and (found := _LINE.match(line))]
    if suffix != ".label":
        firsts = list(filter(_CODE.fullmatch, firsts))
    return len(firsts) > 0.9 * len(lines) and len(set(firsts)) < len(firsts)


def read_label_first(file: InputFile) -> Table:
    table, rows = Table(file.name), []
    for line, content in enumerate(file.lines(), 1):
        if found := _LINE.fullmatch(content.strip()):
            rows.append((line, {"text": found[2], "label": found[1]}))
        elif content.strip():
            table.reject(line, "needs a label, a space and a text", content)
    return table.rebuilt(rows, format="a label and a text on each line")
