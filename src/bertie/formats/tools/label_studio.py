"""Label Studio's exports: JSON, JSON-MIN and CSV."""

from collections import defaultdict
from dataclasses import replace
from itertools import compress
from typing import Any

from bertie.errors import InputError, counted
from bertie.formats.tables.columns import ALL_LABEL_NAMES, ALL_TEXT_NAMES
from bertie.formats.tables.table import Table, as_structure, is_empty
from bertie.notes import note
from bertie.settings import ReadSettings

_RESULTS = ("annotations", "completions", "predictions")
_BOOKKEEPING = (
    *("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"),
    *("agreement", "was_cancelled", "ground_truth"),
)
_Rows = list[tuple[int, dict[str, Any]]]


def read_label_studio(table: Table, settings: ReadSettings) -> Table:
    """Of a task's annotations, the ground truth counts, or else the latest. No prediction does."""
    if _is_whole_export(table):
        rows = _flattened(table)
    elif {"annotation_id", "annotator", "id"} <= set(table.header):
        rows = table.objects()
    else:
        return table
    cancelled = sum(bool(row.get("was_cancelled")) for _, row in rows)
    tasks: dict[Any, _Rows] = defaultdict(list)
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
    return _unpacked(table, rows, settings)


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
    has_data = data is not None and data.holds_objects
    return has_data and bool(table.find(*_RESULTS, "id")) and not table.find(*ALL_TEXT_NAMES)


def _flattened(table: Table) -> _Rows:
    """The whole export in the shape of JSON-MIN: a row for each annotation."""
    rows = []
    for line, task in table.objects():
        try:
            for annotation in task.get("annotations") or task.get("completions") or [{}]:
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


def _unpacked(table: Table, rows: _Rows, settings: ReadSettings) -> Table:
    """Choices become lists of names, and ratings numbers. Spans are in a form that we read."""
    kept = [(line, {k: v for k, v in row.items() if k not in _BOOKKEEPING}) for line, row in rows]
    is_annotated = [not is_empty(row.get("annotation_id")) for _, row in rows]
    controls: dict[str, str] = {}  # each with the usual name for such labels
    for column in dict.fromkeys(name for _, row in kept for name in row):
        regions = [_regions(row.get(column)) for _, row in kept]
        keys = {key for found in regions for region in found for key in region}
        if "startOffset" in keys:
            raise InputError(
                f"{table.source} has spans in HTML, which are not read. Label the pages' plain "
                "text, with Label Studio's Text and Labels tags, and export that."
            )
        if keys:
            controls[column] = "entities" if "start" in keys else "label"
            for (_, row), found in zip(kept, regions, strict=True):
                if "start" not in keys:
                    plain = [] if is_empty(row.get(column)) else [row[column]]
                    row[column] = [name for region in found for name in _values(region)] or plain
                else:
                    row[column] = found or row.get(column) or []
    if len(controls) == 1 and not settings.label:
        ((column, usual),) = controls.items()
        controls = {usual: usual}
        for _, row in kept:
            row[usual] = row.pop(column)
    table = table.rebuilt(kept, format="a Label Studio export")
    if not controls and (any(is_annotated) or table.find(*ALL_LABEL_NAMES)):
        return table  # whose labels are plain cells
    # Without an annotation, an empty list would be learnt as having no entity, or no label.
    untouched = compress(kept, (not seen for seen in is_annotated))
    unchecked = frozenset(line for line, row in untouched if not any(map(row.get, controls)))
    return replace(table, annotations=list(controls), unchecked=unchecked)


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
