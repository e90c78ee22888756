"""brat's standoff files: each text in a `.txt`, and its entities in a `.ann` of the same name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertie.formats.decoding import InputFile
from bertie.formats.tables.table import Table
from bertie.settings import ReadSettings

_ENTITY = re.compile(r"T\S*\t(\S+) (\d+ \d+(?:;\d+ \d+)*)\t(.*)")
_OTHER_KINDS = "REAMN#*"  # relations, events, attributes, normalisations and notes


def read_brat(source: str, annotations: Sequence[Path], settings: ReadSettings) -> Table:
    """A row for each document. Each fragment of a broken entity is an entity of its own."""
    table, rows = Table(source), []
    for number, path in enumerate(annotations, 1):
        file = InputFile(path.with_suffix(".txt"), settings.encoding)
        # Offsets count every character of the file, so its line ends stay as they are.
        text = file.exact_text()
        readings = [text, text.replace("\r\n", "\n"), "\ufeff" + text]
        entities: list[dict[str, Any]] = []
        for line, content in enumerate(InputFile(path, settings.encoding).lines(), 1):
            if not content.strip() or content[0] in _OTHER_KINDS:
                continue
            if not (found := _ENTITY.fullmatch(content)):
                table.reject(line, f"of {path.name} is not an entity as brat writes it")
                continue
            spans = [tuple(map(int, part.split())) for part in found[2].split(";")]
            quoted = found[3].split()
            fitting = [t for t in readings if " ".join(t[a:b] for a, b in spans).split() == quoted]
            if not fitting:
                fault = f"of {path.name} has offsets at which the text is not {found[3]!r}"
                table.reject(line, fault)
                continue
            readings = fitting
            entities += [{"start": start, "end": end, "label": found[1]} for start, end in spans]
        rows.append((number, {"id": path.stem, "text": readings[0], "entities": entities}))
    return table.rebuilt(rows, format="brat's standoff files")
