"""Label Studio's exports: JSON, JSON-MIN and CSV."""

from collections import defaultdict
from itertools import compress
from typing import Any

from bertie.errors import InputError, counted, listed
from bertie.formats.tables.columns import ALL_TEXT_NAMES
from bertie.formats.tables.records import Table, as_structure, is_empty
from bertie.formats.tools.labels import single_where_possible
from bertie.notes import note, warn
from bertie.settings import ReadSettings

_RESULTS = ("annotations", "completions", "predictions")
_BOOKKEEPING = (
    "id",
    "annotator",
    "annotation_id",
    "created_at",
    "updated_at",
    "lead_time",
    "agreement",
    "was_cancelled",
    "ground_truth",
)


def read_label_studio(table: Table, settings: ReadSettings) -> Table:
    """Of a task's annotations, the ground truth counts, or else the latest."""
    if _is_whole_export(table):
        rows = _flattened(table)
    elif {"annotation_id", "annotator", "id"} <= set(table.columns):
        rows = list(table.objects())
    else:
        return table
    cancelled = sum(bool(row.get("was_cancelled")) for _, row in rows)
    tasks: dict[Any, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for line, row in rows:
        if not row.get("was_cancelled"):
            tasks[f"line {line}" if is_empty(row["id"]) else str(row["id"])].append((line, row))
    if cancelled:
        note(f"{table.source}: left out {counted(cancelled, 'cancelled annotation')}.")
    if several := sum(len(annotations) > 1 for annotations in tasks.values()):
        note(
            f"{table.source}: {counted(several, 'task')} with several annotations. Each is read "
            "by its ground truth, or else by its latest annotation."
        )
    rows = [max(reversed(annotations), key=_precedence) for annotations in tasks.values()]
    return table.rebuilt("a Label Studio export", _unpacked(rows, table.source, settings))


def is_label_studio_task(value: Any) -> bool:
    """Whether an object is of a whole export, or of JSON-MIN."""
    if not isinstance(value, dict):
        return False
    if {"annotation_id", "annotator"} <= value.keys():
        return True
    has_data = isinstance(value.get("data"), dict)
    return has_data and "text" not in value and not set(_RESULTS).isdisjoint(value)


def _is_whole_export(table: Table) -> bool:
    data = table.find("data")
    has_data = data is not None and isinstance(table.rows[0].cells[data], dict)
    has_own_text = table.find(*ALL_TEXT_NAMES)
    is_task = table.find(*_RESULTS, "id") is not None
    return has_data and is_task and has_own_text is None


def _flattened(table: Table) -> list[tuple[int, dict[str, Any]]]:
    """The whole export in the shape of JSON-MIN: a row for each annotation."""
    rows = []
    # An export has the key for annotations even where it has none. A file for import lacks it.
    if is_import := table.find(*_RESULTS[:2]) is None and table.find("predictions") is not None:
        warn(f"{table.source} has no annotations, so a model's predictions are read as its labels.")
    for line, task in table.objects():
        try:
            given = task["predictions"] if is_import else None
            for annotation in given or task.get("annotations") or task.get("completions") or [{}]:
                row = {**task["data"], **{key: annotation.get(key) for key in _BOOKKEEPING}}
                row["id"] = line
                row["annotation_id"] = annotation.get("id", 0) if annotation else None
                results: dict[str, list[Any]] = defaultdict(list)
                for result in annotation.get("result") or ():
                    if result.get("type") != "relation":
                        results[result["from_name"]].append(result["value"])
                # A label that was imported with the text gives way to the annotator's.
                rows.append((line, row | results))
        except (AttributeError, KeyError, TypeError):
            table.reject(line, "is not a Label Studio task")
    return rows


def _precedence(annotation: tuple[int, dict[str, Any]]) -> tuple[bool, str]:
    _, row = annotation
    return bool(row.get("ground_truth")), str(row.get("updated_at") or "")


def _unpacked(
    rows: list[tuple[int, dict[str, Any]]], source: str, settings: ReadSettings
) -> list[tuple[int, dict[str, Any]]]:
    """Choices become names, and ratings numbers. Spans are already in a form that we read."""
    kept = [(line, {k: v for k, v in row.items() if k not in _BOOKKEEPING}) for line, row in rows]
    controls = []
    for column in dict.fromkeys(name for _, row in kept for name in row):
        regions = [_regions(row.get(column)) for _, row in kept]
        if any("startOffset" in region for found in regions for region in found):
            raise InputError(
                f"{source} has spans in HTML, which are not read. Label the pages' plain text, "
                "with Label Studio's Text and Labels tags, and export that."
            )
        if any("start" in region for found in regions for region in found):
            controls.append((column, "entities"))
            for (_, row), found in zip(kept, regions, strict=True):
                row[column] = found or row.get(column) or []
        elif any(regions):
            controls.append((column, "label"))
            for (_, row), found in zip(kept, regions, strict=True):
                plain = [] if is_empty(row.get(column)) else [row[column]]
                names = [name for region in found for name in _values(region)]
                row[column] = names if found else plain
            single_where_possible(kept, column, settings.task)
    if not settings.label:
        wanted = "entities" if settings.task == "tag" else "label"
        controls = [c for c in controls if c[1] == wanted and settings.task] or controls
        if len(controls) > 1:
            called = listed(column for column, _ in controls)
            raise InputError(f"{source} has annotations called {called}. Choose one with --label.")
        for column, role in controls:
            for _, row in kept:
                cell = row.pop(column)
                row.pop(role, None)
                row[role] = cell
    is_annotated = [not is_empty(row.get("annotation_id")) for _, row in rows]
    has_sets = any(isinstance(cell, list) for _, row in kept for cell in row.values())
    if controls and has_sets and not all(is_annotated):
        # Such a row would be learnt as having no entity, or no label.
        note(f"{source}: left out {counted(is_annotated.count(False), 'task')} with no annotation.")
        return list(compress(kept, is_annotated))
    return kept


def _regions(cell: Any) -> list[dict[str, Any]]:
    value = as_structure(cell)
    keys = ("start", "choices", "taxonomy", "rating", "number")
    regions = value if isinstance(value, list) else [value]
    return [r for r in regions if isinstance(r, dict) and any(key in r for key in keys)]


def _values(region: dict[str, Any]) -> list[Any]:
    """A region's names or number. A nested choice is a path, and is named by all of it."""
    number = region.get("rating", region.get("number"))
    values = region.get("choices", region.get("taxonomy", [number]))
    values = values if isinstance(values, list) else [values]
    return ["/".join(map(str, value)) if isinstance(value, list) else value for value in values]
