"""PubTator's text files: each document's title and abstract, and then a line for each entity."""

import re
from typing import Any

from bertie.formats.decoding import InputFile
from bertie.formats.tables.table import Table

_PASSAGE = re.compile(r"([^\s|]+)\|([ta])\|(.*)")


def looks_like_pubtator(head: str) -> bool:
    first, second, *_ = (*map(_PASSAGE.match, head.lstrip().split("\n", 2)), None)
    return bool(first and second and (first[1], first[2], second[2]) == (second[1], "t", "a"))


def read_pubtator(file: InputFile) -> Table:
    """A row for each document. Offsets count one character between title and abstract."""
    table = Table(file.name)
    documents: dict[str, tuple[int, dict[str, Any]]] = {}
    for line, content in enumerate(file.lines(), 1):
        cells = content.rstrip().split("\t")
        if passage := _PASSAGE.match(content):
            name, kind, text = passage.groups()
            _, row = documents.setdefault(name, (line, {"id": name, "text": "", "entities": []}))
            row["text"] = text if kind == "t" else f"{row['text']}\n{text}"
        elif len(cells) > 4 and cells[0] in documents and cells[1].isdecimal():
            entity = dict(zip(("start", "end", "text", "label"), cells[1:], strict=False))
            documents[cells[0]][1]["entities"].append(entity)
        elif content.strip() and not _is_relation(cells):
            table.reject(line, "is neither a passage nor an entity of one", content)
    for _, row in documents.values():
        row["text"] = _joined(row["text"].split("\n"), row["entities"])
    return table.rebuilt(list(documents.values()), format="PubTator's text")


def _joined(passages: list[str], entities: list[dict[str, str]]) -> str:
    """Spaces at a passage's end count only if the offsets say so."""
    text = " ".join(passages)
    counts_them = all(text.startswith(entity["text"], int(entity["start"])) for entity in entities)
    return text.rstrip() if counts_them else " ".join(map(str.rstrip, passages))


def _is_relation(cells: list[str]) -> bool:
    return len(cells) > 3 and not cells[1].isdecimal()
