"""Prodigy's JSON Lines, in which every row says whether it was accepted."""

from collections import Counter
from typing import Any

from bertie.formats.tables.columns import as_list
from bertie.formats.tables.records import Table
from bertie.formats.tools.labels import single_where_possible
from bertie.notes import note
from bertie.settings import ReadSettings

_ANSWERS = ("accept", "reject", "ignore")


def read_prodigy(table: Table, settings: ReadSettings) -> Table:
    answer = table.find("answer")
    if answer is None or "text" not in table.columns:
        return table
    is_marked = "_input_hash" in table.columns or "_task_hash" in table.columns
    has_annotations = table.find("label", "spans", "accept") is not None
    answers = table.values(answer)
    if not (is_marked or (has_annotations and answers and all(a in _ANSWERS for a in answers))):
        return table
    if settings.label and table.index(as_list(settings.label)[0], "--label") == answer:
        return table

    every = [(line, row | {"answer": _answer(row["answer"])}) for line, row in table.objects()]
    labels = {row["label"] for _, row in every if isinstance(row.get("label"), str)}
    # With one label, the question was whether it applies, and a rejection is the other class.
    is_yes_or_no = len(labels) == 1 and settings.task != "tag"
    kept = ("accept", "reject") if is_yes_or_no else ("accept",)
    rows = [(line, row) for line, row in every if row["answer"] in kept]
    if left := Counter(row["answer"] for _, row in every if row["answer"] not in kept):
        counts = " and ".join(f"{count:,} marked {name}" for name, count in left.items())
        note(f"{table.source}: left out the answers that were not accepted: {counts}.")

    has_classes = labels or any(isinstance(row.get("accept"), list) for _, row in rows)
    if settings.task == "tag" or not has_classes:
        spans = [(n, {"text": row["text"], "spans": row.get("spans") or []}) for n, row in rows]
        return table.rebuilt("a Prodigy export", spans)
    # Each label of a text may have been asked in a row of its own.
    texts: dict[str, tuple[int, dict[str, Any]]] = {}
    for line, row in rows:
        _, merged = texts.setdefault(str(row["text"]), (line, {"text": row["text"], "label": []}))
        names = row["accept"] if isinstance(row.get("accept"), list) else [row.get("label")]
        if row["answer"] == "reject":
            names = [f"not {row.get('label')}"]
        merged["label"] += [n for n in names if n is not None and n not in merged["label"]]
    single_where_possible(list(texts.values()), "label", settings.task)
    return table.rebuilt("a Prodigy export", list(texts.values()))


def _answer(cell: Any) -> str:
    return str(cell or "accept").strip().lower()
