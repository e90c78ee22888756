"""spaCy's categories. Its entities need no reader of their own."""

from dataclasses import replace

from bertie.formats.tables.table import Table, as_structure
from bertie.settings import ReadSettings


def read_spacy(table: Table, settings: ReadSettings) -> Table:
    """The table with a label for each category whose score is at least a half."""
    cats = table.find("cats")
    if cats is None or (table.find("label", "labels") and not settings.label):
        return table
    if not any(isinstance(c := as_structure(cell), dict) and c for cell in cats.values):
        return table
    column, rows = cats.name if settings.label else "label", []
    for line, row in table.objects():
        scores = as_structure(row.pop(cats.name)) or {}
        if isinstance(scores, dict) and all(
            isinstance(s, int | float | None) for s in scores.values()
        ):
            rows.append((line, row | {column: [k for k, s in scores.items() if (s or 0) >= 0.5]}))
        else:
            table.reject(line, "cats should give each category a number")
    table = table.rebuilt(rows, format="spaCy's categories", annotations=[column])
    # A row with no true category is an example of none, so then they are sets of labels.
    return table if all(row[column] for _, row in rows) else replace(table, task="multilabel")
