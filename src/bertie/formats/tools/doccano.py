"""doccano's exports. They have every document, whether anybody has opened it or not."""

from itertools import takewhile

from bertie.formats.tables.spans import holds_spans
from bertie.formats.tables.table import Table, as_structure
from bertie.settings import ReadSettings

_FEWEST_UNTOUCHED = 10


def read_doccano(table: Table, settings: ReadSettings) -> Table:
    """Its JSON lists even a single label, and has `[]` both for none and for none yet."""
    label = table.find("entities" if table.find("relations") else "label")
    is_marked = {"id", "Comments"} <= set(table.header)
    if not (label and table.find("text", "data") and (is_marked or table.header[0] == "id")):
        return table
    has_lists = any(label.values) and all(isinstance(cell, list) for cell in label.values)
    is_likely = has_lists and (all(label.values) or holds_spans(label))
    if table.find("tokens", "words") or not (is_marked or is_likely):
        return table
    is_bare = [as_structure(cell) == [] for cell in label.cells]
    if settings.empty_labels or _seem_untouched(is_bare):
        cells = (None if bare else cell for cell, bare in zip(label.cells, is_bare, strict=True))
        table = table.with_cells(label, cells)
    aliases = {} if table.find("text") else {"data": "text"}
    return table.rebuilt(
        table.objects(), format="a doccano export", annotations=[label.name], aliases=aliases
    )


def _seem_untouched(is_bare: list[bool]) -> bool:
    """Whether most rows have no label, or more at the end than chance would put there."""
    last = len(list(takewhile(bool, reversed(is_bare))))
    share_before = (sum(is_bare) - last + 1) / (len(is_bare) - last + 2)
    is_most = sum(is_bare) >= max(_FEWEST_UNTOUCHED, len(is_bare) / 2)
    return is_most or share_before**last < 0.001
