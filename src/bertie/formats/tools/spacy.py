"""spaCy's categories. Its entities need no reader of their own."""

from bertie.formats.tables.columns import as_list
from bertie.formats.tables.records import Table, as_structure
from bertie.formats.tools.labels import single_where_possible
from bertie.settings import ReadSettings


def read_spacy(table: Table, settings: ReadSettings) -> Table:
    """The table with a label for each category whose score is at least a half."""
    cats = table.find("cats")
    if cats is None or settings.task == "tag":
        return table
    given = as_list(settings.label)
    label = table.index(given[0], "--label") if given else table.find("label", "labels")
    if label not in (None, cats):
        return table
    if not any(isinstance(c := as_structure(cell), dict) and c for cell in table.values(cats)):
        return table
    column, rows = "label" if not settings.label else table.columns[cats], []
    for line, row in table.objects():
        scores = as_structure(row[table.columns[cats]]) or {}
        is_object = isinstance(scores, dict)
        if not (is_object and all(isinstance(s, int | float | None) for s in scores.values())):
            table.reject(line, "cats should give each category a number")
            continue
        kept = {k: v for k, v in row.items() if k not in ("cats", "ents", "entities", "spans")}
        kept[column] = [name for name, score in scores.items() if (score or 0) >= 0.5]
        rows.append((line, kept))
    # A row with no true category is an example of none, not a row without a label.
    if all(row[column] for _, row in rows):
        single_where_possible(rows, column, settings.task)
    return table.rebuilt("spaCy's categories", rows)
