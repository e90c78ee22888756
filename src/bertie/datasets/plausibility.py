"""A net under the readers' guesses: could what was read be data for its task?

A format that we have never met usually reads as something absurd. Naming the `--task` says that the
reading is right, and turns these checks off.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from bertie.batch import spread
from bertie.datasets.checks import label_names
from bertie.datasets.pair_columns import matching_sides
from bertie.errors import InputError
from bertie.formats.tables.columns import LABEL_NAMES, as_list
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.records import Dataset, Record, Table, column_key
from bertie.formats.tables.tags import OUTSIDE, are_entity_tags
from bertie.notes import warn
from bertie.settings import ReadSettings
from bertie.tasks.sequences.words import splits_a_word

MOST_LABELS = 8192
_SAMPLE_ROWS = 2000
_MARKUP = re.compile(r"""^[\[{]\s*["'{\[]|^\(["'][^)]*$|^[^\[{]*["'][\]}]+$|^\{.*:|\s__label__""")


def embedding_sides(table: Table, settings: ReadSettings) -> tuple[int, int] | None:
    """The two columns of a table whose rows are texts that belong together, and have no label."""
    sides = matching_sides(table)
    if table.keys in (["query", "passage"], ["query", "document"]):
        sides = 0, 1
    if sides is None or len(set(map(str, table.values(sides[1])))) <= 3:  # which may be yes and no
        return None
    has_label = table.find(*(name for names in LABEL_NAMES for name in names)) is not None
    names_label = any(column_key(str(c)) != table.keys[sides[1]] for c in as_list(settings.label))
    # Beside questions and their answers, another column may well hold classes.
    others = (table.values(n) for n in range(len(table.columns)) if n not in sides)
    has_classes = any(1 < len(set(map(str, cells))) <= 0.9 * len(cells) for cells in others)
    is_said_to_be_classes = table.keys[sides[1]] in ("answer", "answers") and (
        settings.task is not None or has_classes
    )
    return None if has_label or names_label or is_said_to_be_classes else sides


def check_plausible(task: str, dataset: Dataset, is_named: bool) -> None:
    """Stops at a reading that is probably wrong, unless the user has named the task."""
    if not dataset.records:
        return
    if task == "tag":
        fault = _fault_in_tags(spread(dataset.records, _SAMPLE_ROWS))
    else:
        fault = _fault_in_labels(dataset.records)
    if fault and not is_named:
        raise InputError(
            f"{dataset.source} was read as {dataset.format}, for the task {task}, but {fault}. "
            f"If the reading is right after all, add --task {task}."
        )
    labels = len({name for record in dataset.records for name in label_names(record)})
    if labels > MOST_LABELS:
        raise InputError(
            f"{dataset.source} has {labels:,} different labels, and the limit is {MOST_LABELS:,}. "
            "Check --label, or merge the rarest."
        )
    if task == "tag" and (moved := _spans_inside_words(dataset.records)):
        warn(
            f"{dataset.source}: {len(moved):,} of the spans start or end inside a word, as "
            f"{moved[0][1]!r} does. Only whole words are tagged, so check their offsets."
        )


def _fault_in_labels(records: Sequence[Record]) -> str | None:
    texts = [record.text for record in spread(records, _SAMPLE_ROWS)]
    if len(texts) > 2 and _mostly(texts, looks_numeric):
        return f"its texts are numbers, such as {texts[0]!r}. Name the right column with --text"
    if _mostly(texts, lambda text: text.startswith(("['", '["', '{"', "{'", "__label__"))):
        return f"its texts look like lists or records, such as {texts[0]!r:.60}. Check --text"
    names = [name for record in records for name in label_names(record)]
    if not names:
        return None
    distinct = list(dict.fromkeys(names))
    if odd := next(filter(_MARKUP.search, distinct), None):
        return f"the label {odd!r:.60} looks like part of a list or a record. Check --label"
    tags = [tag for name in distinct for tag in name.split()]
    could_be_tags = len(tags) > len(distinct) or _mostly(texts, lambda text: " " not in text)
    if could_be_tags and are_entity_tags(tags) and OUTSIDE in tags:
        return f"labels such as {names[0]!r:.60} look like tags of words. Try --task tag"
    are_long = _mostly(names, lambda name: len(name.split()) > 3)
    share = len(distinct) / len(names)
    if (len(names) >= 20 and share > 0.9) or (len(names) >= 4 and share > 0.7 and are_long):
        return f"almost every row has a new label, such as {names[0]!r:.60}. Check --label"
    return None


def _fault_in_tags(records: Sequence[Record]) -> str | None:
    words = [r.text[start:end] for r in records for start, end in r.words or ()]
    if len(words) > 4 and _mostly(words, lambda word: not any(map(str.isalpha, word))):
        return (
            f"its words are numbers or marks, such as {words[0]!r}. Name their column with --text"
        )
    names = [name for record in records for name in label_names(record)]
    if len(names) >= 20 and len(set(names)) > len(names) / 2:
        return f"most of its tags differ, such as {names[0]!r}. Name their column with --label"
    if len(names) == len(words) > 4 and Counter(names).most_common(1)[0][0] in ("_", "-"):
        return "most of its tags are placeholders. Name their column with --label"
    moved = _spans_inside_words(records)
    if len(moved) > max(len(names) / 4, 2):
        line, text = moved[0]
        return (
            f"{len(moved):,} of {len(names):,} spans start or end inside a word, as {text!r} does "
            f"on line {line}. Offsets must count characters from 0, and end after the last one"
        )
    return None


def _spans_inside_words(records: Sequence[Record]) -> list[tuple[int, str]]:
    return [
        (record.line, record.text[span.start : span.end])
        for record in records
        for span in record.label
        if splits_a_word(record.text, span.start) or splits_a_word(record.text, span.end)
    ]


def _mostly(values: Sequence[str], holds: Callable[[str], object]) -> bool:
    return sum(bool(holds(value)) for value in values) >= 0.9 * len(values)
