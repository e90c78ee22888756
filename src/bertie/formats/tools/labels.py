"""What the tools' readers share: a row's labels come as a list, even where it has only one."""

from collections.abc import Sequence
from typing import Any


def single_where_possible(
    rows: Sequence[tuple[int, dict[str, Any]]], column: str, task: str | None
) -> None:
    """Turns a column's lists of names into single names, unless some row has several."""
    if task == "multilabel" or any(len(row.get(column) or ()) > 1 for _, row in rows):
        return
    for _, row in rows:
        row[column] = next(iter(row.get(column) or ()), None)
