"""Prodigy's JSON Lines, in which every row says whether it was accepted."""

from collections import Counter
from typing import Any

from bertie.formats.tables.columns import as_list
from bertie.formats.tables.table import Table
from bertie.notes import note
from bertie.settings import ReadSettings

_ANSWERS = {"accept", "reject", "ignore"}


def read_prodigy(table: Table, settings: ReadSettings) -> Table:
    """A row for each text, with the classes and the spans that were accepted."""
    answer = table.find("answer")
    if not (answer and "text" in table.header) or answer in map(
        table.called, as_list(settings.label)
    ):
        return table
    has_answers = table.find("label", "spans", "accept") and set() < answer.distinct <= _ANSWERS
    if not (table.find("_input_hash", "_task_hash") or has_answers):
        return table

    every = [(line, row | {"answer": _answer(row["answer"])}) for line, row in table.objects()]
    labels = {row["label"] for _, row in every if isinstance(row.get("label"), str)}
    # With one label, the question was whether it applies, and a rejection is the other class.
    kept = ("accept", "reject") if len(labels) == 1 else ("accept",)
    rows = [(line, row) for line, row in every if row["answer"] in kept]
    if left := Counter(row["answer"] for _, row in every if row["answer"] not in kept):
        counts = " and ".join(f"{count:,} marked {name}" for name, count in left.items())
        note(f"{table.source}: left out the answers that were not accepted: {counts}.")

    if not (labels or any(isinstance(row.get("accept"), list) for _, row in rows)):
        spans = [(n, {"text": row["text"], "spans": row.get("spans") or []}) for n, row in rows]
        return table.rebuilt(spans, format="a Prodigy export")
    # Each label of a text may have been asked in a row of its own.
    texts: dict[str, tuple[int, dict[str, Any]]] = {}
    for line, row in rows:
        _, merged = texts.setdefault(str(row["text"]), (line, {"text": row["text"], "label": []}))
        names = row["accept"] if isinstance(row.get("accept"), list) else [row.get("label")]
        if row["answer"] == "reject":
            names = [f"not {row.get('label')}"]
        elif "spans" in row:
            merged["spans"] = row["spans"] or []
        merged["label"] += [n for n in names if n is not None and n not in merged["label"]]
    return table.rebuilt(list(texts.values()), format="a Prodigy export", annotations=["label"])


def _answer(cell: Any) -> str:
    return str(cell or "accept").strip().lower()
