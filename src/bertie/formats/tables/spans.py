"""Entities as tools write them: by offsets in one of two units, or only by their names."""

import re
from contextlib import suppress
from typing import Any

from bertie.errors import InputError, counted, listed
from bertie.formats.tables.records import Record, Span
from bertie.formats.tables.table import BadRowError, Column, Table, as_structure, is_empty
from bertie.notes import note

_TYPE_KEYS = ("label", "labels", "type", "entity", "entity_group", "entity_type", "tag")
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")  # such as emoji, which UTF-16 counts twice
_IN_A_WORD = "[^\\W_\u0e00-\ud7ff]"  # of a script that spaces its words


def holds_spans(column: Column) -> bool:
    return any(
        (isinstance(cell, list) and cell and isinstance(cell[0], dict | list | tuple))
        or (column.key == "entities" and isinstance(cell, dict))
        for cell in map(as_structure, column.values)
    )


def offset_unit(table: Table, texts: Column, entities: Column) -> str:
    """The unit in which more spans are whole words."""
    lead, example = 0, None
    for (line, _), text, cell in zip(
        table.rows, map(str, texts.cells), entities.cells, strict=True
    ):
        if not _ASTRAL.search(text):
            continue
        with suppress(BadRowError):  # reported when its row is read
            for start, end, _, quoted in map(entity_parts, listed_entities(cell)):
                if quoted is None and isinstance(start, int) and isinstance(end, int):
                    places = (start, end), _from_utf16(text, start, end)
                    lead += _is_whole(text, *places[1]) - _is_whole(text, *places[0])
                    if places[0] != places[1] and all(_is_whole(text, *p) for p in places):
                        example = example or (line, *(text[a:b] for a, b in places))
    if example and not lead:
        raise InputError(
            f"{table.source}, line {example[0]}: a span is {example[1]!r} if its offsets count "
            f"characters, and {example[2]!r} if they count UTF-16 units, as a browser does. "
            "Add --offsets=characters or --offsets=utf-16."
        )
    if lead > 0:
        note(f"{table.source}: its offsets count UTF-16 units, as a browser does.")
    return "utf-16" if lead > 0 else "characters"


class SpanReader:
    """Reads the spans of one file, and counts those that lie within others."""

    def __init__(self, source: str, unit: str | None = None) -> None:
        self._source, self._counts_utf16, self._nested = source, unit == "utf-16", 0

    def spans(self, cell: Any, record: Record) -> list[Span]:
        """The outermost spans, in order. Of two in the same place, the first counts."""
        entities = listed_entities(cell)
        found = dict.fromkeys(span for value in entities for span in self._read(value, record.text))
        spans: list[Span] = []
        for span in sorted(found, key=lambda span: (span.start, -span.end)):
            if not spans or span.start >= spans[-1].end:
                spans.append(span)
            elif span.end > spans[-1].end:
                raise BadRowError(f"the spans at {spans[-1].start} and {span.start} overlap")
        self._nested += len(found) - len(spans)
        return spans

    def report_nested(self) -> None:
        if self._nested:
            note(
                f"{self._source}: left out {counted(self._nested, 'span')} nested within others, "
                "since a word takes one tag."
            )

    def _read(self, value: Any, text: str) -> list[Span]:
        start, end, label, quoted = entity_parts(value)
        has_label = isinstance(label, str | int) and str(label).strip()
        if has_label and start is None and end is None and quoted and quoted.strip():
            return _occurrences(quoted.strip(), str(label).strip(), text)
        if not (has_label and isinstance(start, int) and isinstance(end, int)):
            keys = f", and one has the keys {listed(value)}" if isinstance(value, dict) else ""
            raise BadRowError(f"each entity needs a start, an end and a label{keys}")
        a, b = _from_utf16(text, start, end) if not text.isascii() else (start, end)
        # Quoted words show the unit for themselves.
        if self._counts_utf16 if quoted is None else text[start:end] != quoted == text[a:b]:
            start, end = a, b
        covered = text[start:end]
        if not 0 <= start < end <= len(text) or not covered.strip():
            raise BadRowError(
                f"the span {start} to {end} covers none of the text, or runs beyond it"
            )
        if quoted is not None and quoted.strip() != covered.strip():
            raise BadRowError(f"the span {start} to {end} is {covered!r}, not {quoted!r}")
        start += len(covered) - len(covered.lstrip())
        return [Span(start, start + len(covered.strip()), str(label).strip())]


def listed_entities(cell: Any) -> list[Any]:
    """A cell's entities, from a list or from an object that gives each type its names."""
    cell = [] if is_empty(cell) else as_structure(cell)
    if isinstance(cell, dict) and all(isinstance(names, list) for names in cell.values()):
        return [{"text": name, "label": kind} for kind, names in cell.items() for name in names]
    if not isinstance(cell, list):
        raise BadRowError("the entities should be a list")
    return cell


def entity_parts(value: Any) -> tuple[Any, Any, Any, str | None]:
    """An entity's start, end, label and quoted text, each None where it has none."""
    if isinstance(value, list | tuple) and len(value) == 3:
        return _offset(value[0]), _offset(value[1]), value[2], None
    if not isinstance(value, dict):
        return None, None, None, None
    label = next((value[key] for key in _TYPE_KEYS if key in value), None)
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    pairs = [value.get(key) for key in ("span", "offsets", "offset", "pos")]
    pairs.append([_edge(value, "start"), _edge(value, "end")])
    start, end = next(pair for pair in pairs if isinstance(pair, list | tuple) and len(pair) == 2)
    quoted = value.get("text")
    if quoted is None and (start is None or "span" in value):
        quoted = value.get("name")
    return _offset(start), _offset(end), label, quoted if isinstance(quoted, str) else None


def _edge(entity: dict[str, Any], key: str) -> Any:
    return entity.get(key, entity.get(f"{key}_offset", entity.get(f"{key}_char")))


def _offset(value: Any) -> Any:
    """An offset as a number. A data frame or a form may have turned 12 into 12.0 or "12"."""
    digits = str(value).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else value


def _from_utf16(text: str, start: int, end: int) -> tuple[int, int]:
    units = text.encode("utf-16-le", "surrogatepass")
    if not 0 <= start <= end <= len(units) // 2:
        return start, end
    before, through = (units[: 2 * place].decode("utf-16-le", "replace") for place in (start, end))
    return len(before), len(through)


def _is_whole(text: str, start: int, end: int) -> bool:
    """Whether a span is whole words, with no space at either end."""
    if not 0 <= start < end <= len(text) or text[start].isspace() or text[end - 1].isspace():
        return False
    edges = (text[place - 1 : place + 1] for place in (start, end) if place)
    return not any(re.fullmatch(_IN_A_WORD * 2, edge) for edge in edges)


def _occurrences(name: str, label: str, text: str) -> list[Span]:
    places = [found.span() for found in re.finditer(re.escape(name), text)]
    if not (places := [place for place in places if _is_whole(text, *place)]):
        raise BadRowError(f"the entity {name!r} has no offsets, and is not among the text's words")
    return [Span(start, end, label) for start, end in places]
