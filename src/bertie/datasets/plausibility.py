"""A net under the reading: could what was read be data for its task?

A format that we have never met usually reads as something absurd. Naming the `--task` says that the
reading is right, and turns these checks off.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from bertie.batch import spread
from bertie.errors import InputError
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.records import Dataset, Record
from bertie.formats.tables.table import SAMPLE_ROWS
from bertie.formats.tables.tags import OUTSIDE, are_entity_tags
from bertie.notes import note

MOST_LABELS = 8192
_TOTALS = ("total", "totals", "grand total", "sum")
_MARKUP = re.compile(r"""^[\[{]\s*["'{\[]|^\(["'][^)]*$|^[^\[{]*["'][\]}]+$|^\{.*:|\s__label__""")
_TYPED_NAME = re.compile(
    r"\w+ ?[:=] ?(?P<after>[^|;,]+).*|(?P<before>[^|;,]+?) ?[(/]\w+\)?([|;,].*)?"
)


def drop_total(dataset: Dataset) -> None:
    """Leaves out a last row that sums up a sheet: one called so, with a label of its own."""
    *others, last = dataset.records or [Record("")]
    is_named = last.content[0].rstrip(":") in _TOTALS
    if is_named and others and all(record.label != last.label for record in others):
        note(f"{dataset.source}: left out line {last.line}, which is the sheet's total.")
        dataset.records = others


def check_plausible(dataset: Dataset, named_task: str | None, is_vouched_for: bool) -> None:
    """Stops at a reading that is probably wrong, unless the user or an earlier file confirms it."""
    task, names = dataset.reading.task, dataset.label_names
    if not dataset.records or dataset.reading.for_embedding:
        return
    sample, fault = spread(dataset.records, SAMPLE_ROWS), None
    are_numbered = task == "tag" and names and all(map(str.isdecimal, names))
    if are_numbered and not is_vouched_for and "ner" in dataset.reading.names("label")[0].lower():
        raise InputError(
            f"{dataset.source} has numbers for its tags, such as {names[0]}, and not their names. "
            "Replace each by its name, such as O or B-PER, or read a set on the Hub as hf:NAME."
        )
    if not (named_task or is_vouched_for or dataset.table.written_by == "predict"):
        fault = _fault_in_tags(sample) if task == "tag" else _fault_in_labels(sample, names)
    if fault:
        raise InputError(
            f"{dataset.source} was read as {dataset.table.format}, for the task {task}, but "
            f"{fault}. If the reading is right after all, add --task={task}."
        )
    if len(set(names)) > MOST_LABELS and not is_vouched_for:
        raise InputError(
            f"{dataset.source} has {len(set(names)):,} different labels, and the limit is "
            f"{MOST_LABELS:,}. Check --label, or merge the rarest."
        )


def _fault_in_labels(records: Sequence[Record], names: list[str]) -> str | None:
    texts = [record.text for record in records]
    if len(texts) > 2 and _mostly(texts, looks_numeric):
        return f"its texts are numbers, such as {texts[0]!r}. Name the right column with --text"
    if _mostly(texts, lambda text: text.startswith(("['", '["', '{"', "{'", "__label__"))):
        return f"its texts look like lists or records, such as {texts[0]!r:.60}. Check --text"
    if not names:
        return None
    distinct = list(dict.fromkeys(names))
    if odd := next(filter(_MARKUP.search, distinct), None):
        return f"the label {odd!r:.60} looks like part of a list or a record. Check --label"
    typed = [(_TYPED_NAME.fullmatch(n), r.text) for r in records for n in r.label_names]
    if sum(
        bool(m and (m["after"] or m["before"]).strip() in text) for m, text in typed
    ) >= 0.9 * len(typed):
        return (
            f"labels such as {names[0]!r:.60} look like entities. Write those as a list, such as "
            '[{"text": "Ada", "label": "PERSON"}]'
        )
    tags = [tag for name in distinct for tag in name.split()]
    could_be_tags = len(tags) > len(distinct) or _mostly(texts, lambda text: " " not in text)
    if could_be_tags and are_entity_tags(tags) and OUTSIDE in tags:
        return f"labels such as {names[0]!r:.60} look like tags of words. Try --task=tag"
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
    names = [name for record in records for name in record.label_names]
    if names and words and all(map(str.isdecimal, names)):
        return "its tags are numbers. For entities, replace each by its name, such as O or B-PER"
    if len(names) >= 20 and len(set(names)) > len(names) / 2:
        return f"most of its tags differ, such as {names[0]!r}. Name their column with --label"
    if len(names) == len(words) > 4 and Counter(names).most_common(1)[0][0] in ("_", "-"):
        return "most of its tags are placeholders. Name their column with --label"
    return None


def _mostly(values: Sequence[str], holds: Callable[[str], object]) -> bool:
    return sum(bool(holds(value)) for value in values) >= 0.9 * len(values)
