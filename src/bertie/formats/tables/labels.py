"""What a column of labels means: names, numbers or sets of names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from bertie.errors import InputError, counted, listed
from bertie.formats.tables.numbers import looks_numeric
from bertie.formats.tables.table import (
    BadRowError,
    Column,
    Table,
    as_structure,
    cell_text,
    is_empty,
)
from bertie.notes import note, warn

_WHOLE = re.compile(r"([+-]?\d+)(?:[.,]0+)?", re.ASCII)
_SEPARATORS = re.compile(r"[,;|]")
_INFERENCE_LABELS = {"entailment", "neutral", "contradiction"}
_POLAR_WORDS = {
    **dict.fromkeys(
        ("1", "label 1", "true", "t", "yes", "y", "positive", "pos", "same", "good"), True
    ),
    **dict.fromkeys(("0", "-1", "label 0", "false", "f", "no", "n", "negative", "neg"), False),
    **dict.fromkeys(("different", "bad", "wrong", "reject", "rejected", "thumbs down"), False),
    **dict.fromkeys(("accept", "accepted", "thumbs up"), True),
}
_MATCHING = re.compile(
    r"(?:is )?(no ?|not ?|non ?|un|ir|in|mis|dis)?(?:a )?"
    r"(?:match(?:es|ed|ing)?|relevant|related|similar|duplicate|paraphrase|correct|equivalent|entailment)"
)
# How programs write a missing value. Any of them could also be a class.
_NULLS = ("nan", "null", "n/a", "#n/a", "<na>", "\\n")
MISSING_MARKS = ("-", "-1", *_NULLS)
_MOST_RATINGS = 30
_MERGES_SHOWN = 8
_RARE = 5


def label_key(name: str) -> str:
    """Equal for spellings of one label. `1.0` is `1`, but `007` is not `7`."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def sorted_names(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, then words."""
    return tuple(sorted(set(names), key=lambda n: (0, int(n), n) if n.isdecimal() else (1, 0, n)))


def one_spelling(names: Iterable[str], source: str) -> dict[str, str]:
    """Maps each spelling of a label to its commonest one, and reports those that it merges."""
    spellings: dict[str, list[str]] = {}
    for name, _ in Counter(names).most_common():
        spellings.setdefault(label_key(name), []).append(name)
    chosen: dict[str, str] = {}
    for key, group in spellings.items():
        kept = key if _WHOLE.fullmatch(key) else group[0].strip()
        chosen |= dict.fromkeys(group, kept)
    merged = [group for group in spellings.values() if len(group) > 1]
    for group in merged[:_MERGES_SHOWN]:
        note(f"{source}: {listed(group)} are read as one label, {chosen[group[0]]!r}.")
    if len(merged) > _MERGES_SHOWN:
        note(f"{source}: {len(merged):,} labels in all have several spellings. Is --label right?")
    return chosen


def class_reader(source: str, column: Column, missing: str) -> Callable[[list[Any]], str | None]:
    """From a row's cells to its class in this column. None where that is empty or `missing`."""
    names = [cell_text(c) for c in column.values if not isinstance(c, list | tuple | dict | bytes)]
    spelling = one_spelling(names, source)
    spelling = {
        name: kept for name, kept in spelling.items() if label_key(name) != label_key(missing)
    }
    return lambda cells: spelling.get(cell_text(cells[column.index], "label"))


def label_set(cell: Any) -> list[str]:
    """The names in `a,b`, `a|b`, `a;b`, `['a', 'b']` or a real list."""
    if _is_list_text(cell):
        parsed = as_structure(cell)
        cell = parsed if isinstance(parsed, list) else cell.strip()[1:-1]
    if isinstance(cell, dict):
        raise BadRowError("the labels should be a list, not an object")
    if not isinstance(cell, list | tuple):
        return _split(cell_text(cell, "label"))
    return [cell_text(name, "label").strip() for name in cell if not is_empty(name)]


def _split(text: str) -> list[str]:
    # Where a bar or a semicolon separates, a comma may be part of a name.
    parts = text.split(next((mark for mark in "|;" if mark in text), ","))
    return [part.strip() for part in parts if part.strip()]


def multi_hot(cell: Any) -> list[bool] | None:
    """The flags in `[0, 1, 1]` or `0 1 1`. None for any other cell."""
    parts = cell if isinstance(cell, list | tuple) else re.findall(r"[^\s,;|\[\]]+", str(cell))
    flags = [flag_value(str(part).removesuffix(".")) for part in parts]
    return [bool(flag) for flag in flags] if len(flags) > 1 and None not in flags else None


def multi_hot_width(cells: Sequence[Any]) -> int | None:
    """How many labels there are, if the cells have a flag for each, in a fixed order."""
    widths = Counter(len(multi_hot(cell) or ()) for cell in cells[:2000])
    width, count = widths.most_common(1)[0] if cells else (0, 0)
    # As text, `0,1` and `1,0` could be numbers with a decimal comma.
    is_list = bool(cells) and (isinstance(cells[0], list | tuple) or _is_list_text(cells[0]))
    return width if width >= (2 if is_list else 3) and count >= 0.9 * widths.total() else None


def missing_label(table: Table, column: Column) -> str:
    """The value that stands for "no label", as in SNLI. Empty if none does."""
    names = {label_key(name): name.strip() for name in column.distinct}
    others = names.keys() - MISSING_MARKS
    if nulls := [names[mark] for mark in _NULLS if mark in names]:
        mark = nulls[0]
    elif "-" in names and len(others) > 1 and all(any(map(str.isalnum, name)) for name in others):
        mark = "-"
    elif "-1" in names and others >= {"0", "1", "2"} and all(map(str.isdecimal, others)):
        mark = "-1"
    else:
        return ""
    has_premises = table.find("premise") and table.find("hypothesis")
    if (others and others <= _INFERENCE_LABELS) or (has_premises and others == {"0", "1", "2"}):
        return mark
    raise InputError(
        f"{table.source}: in column {column.name!r}, {mark!r} could be a class, or mark rows "
        "without a label. If it is a class, add --missing-label=none. If not, add "
        f"--missing-label={mark}."
    )


def meaning_of_empty(table: Table, columns: Sequence[Column], known: Mapping[str, Any]) -> Any:
    """What an empty cell means where a row may also have no label, or no entity."""
    is_blank = (
        all(map(is_empty, cells)) for cells in zip(*(c.cells for c in columns), strict=True)
    )
    blank = (row.line for row, empty in zip(table.rows, is_blank, strict=True) if empty)
    lines = [line for line in blank if line not in table.unchecked]
    if lines and "empty_labels" not in known:
        raise InputError(
            f"{table.source} has {counted(len(lines), 'row')} with an empty label, as on line "
            f"{lines[0]}. If none of the labels applies there, add --empty-labels=none-apply. If "
            "nobody has labelled them yet, add --empty-labels=unlabelled."
        )
    return known.get("empty_labels")


def polarity(name: str) -> bool | None:
    """Whether a label says that a pair matches, or that it does not. None if it says neither."""
    key = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().casefold()
    if (value := _POLAR_WORDS.get(label_key(name), _POLAR_WORDS.get(key))) is not None:
        return value
    found = _MATCHING.fullmatch(key)
    return None if found is None else not found[1]


def affirmative(labels: Sequence[str]) -> str | None:
    """Of two labels, the one that means a match, if their names leave no doubt."""
    signs = list(map(polarity, labels))
    return labels[signs.index(True)] if set(signs) == {True, False} else None


def is_flag_column(column: Column) -> bool:
    return bool(column.values) and None not in map(flag_value, column.distinct)


def holds_classes(column: Column) -> bool:
    """Whether it holds something else than the 0 and 1 of a column for one label."""
    return 2 * [*map(flag_value, column.values)].count(None) > len(column.values)


def flag_value(cell: Any) -> bool | None:
    flags = {"0": False, "false": False, "1": True, "true": True}
    return flags.get(label_key(str(cell)))


def kind_of_labels(source: str, columns: Sequence[Column]) -> str:
    """The task that the columns are for, or an error where they leave a doubt."""
    if len(columns) > 1 and any(map(holds_classes, columns)):
        for column in columns:
            if (kind := kind_of_labels(source, [column])) != "classify":
                raise InputError(
                    f"{source}: column {column.name!r} is for {kind}, and several label columns "
                    "must each hold classes. Train a model for it alone, or if they are classes, "
                    "add --task=multitarget."
                )
        return "multitarget"
    values = columns[0].values
    if len(columns) > 1 or any(isinstance(v, list | tuple) or _is_list_text(v) for v in values):
        return "multilabel"
    if multi_hot_width(values):
        return "multilabel"
    names = Counter(label_key(str(value)) for value in values)

    def ask_for_task(reason: str, *tasks: str) -> NoReturn:
        flags = " or ".join(f"--task={task}" for task in tasks)
        raise InputError(f"{source}: column {columns[0].name!r} {reason}. Add {flags}.")

    numeric = [name for name in names if looks_numeric(name)]
    fractions = [name for name in numeric if not _WHOLE.fullmatch(name)]
    if fractions and sum(names[name] for name in numeric) > len(values) / 2:
        with_comma = [name for name in fractions if "," in name]
        if not with_comma or any("." in name or _is_decimal_only(name) for name in with_comma):
            return "regress"
        if any(name.count(",") > 1 or ", " in name for name in with_comma):
            return "multilabel"
        reason = f"has cells like {with_comma[0]!r}: a decimal comma, or two labels"
        ask_for_task(reason, "regress", "multilabel")
    if len(numeric) == len(names) > _MOST_RATINGS and not fractions:
        wholes = [int(name) for name in names]
        # Class ids fill their range, and each is used several times.
        if len(names) < 0.8 * (max(wholes) - min(wholes) + 1) or len(values) < 2 * len(names):
            ask_for_task(f"has {len(names):,} different whole numbers", "regress", "classify")

    if holds_sets(columns[0]):
        return "multilabel"
    parts = Counter(part for name in names for part in set(_split(name)))
    for name in filter(_SEPARATORS.search, names):
        if any(parts[part] > 1 for part in _split(name)):
            reason = f"has cells like {name!r}: one name, or several labels"
            ask_for_task(reason, "classify", "multilabel")
    return "classify"


def holds_sets(column: Column) -> bool:
    """Whether some cell joins names, each of which another cell has too."""
    texts = {label_key(cell) for cell in column.values if isinstance(cell, str)}
    sets = [set(_split(text)) for text in texts]
    parts = Counter(part for names in sets for part in names)
    return any(len(names) > 1 and all(parts[part] > 1 for part in names) for names in sets)


def _is_list_text(cell: Any) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"\[.*\]", cell.strip(), re.DOTALL))


def _is_decimal_only(name: str) -> bool:
    """`3,05`, `2,2`, `-1,5` and `1 200,5` cannot be two label ids."""
    whole, _, fraction = name.partition(",")
    grouped = re.fullmatch(r"\d{1,3}([ ']\d{3})+", whole)
    has_leading_zero = re.fullmatch(r"0\d+", fraction)
    return bool(grouped or has_leading_zero) or whole == fraction or name[0] in "-\u2212,"


def match_names(found: Iterable[str], labels: Sequence[str], source: str) -> dict[str, str]:
    """The model's spelling of each name. One that it never saw is reported, and kept as it is."""
    if not (counts := Counter(found)):
        return {}
    known = {label_key(label): label for label in labels}
    if all(label == f"LABEL_{index}" for index, label in enumerate(labels)):
        # transformers' placeholders stand for the class numbers.
        known |= {str(index): label for index, label in enumerate(labels)}
    matched = {name: name if name in labels else known.get(label_key(name)) for name in counts}
    unseen = [name for name, label in matched.items() if label is None]
    if unseen and len(unseen) == len(counts):
        raise InputError(
            f"{source} has the labels {listed(unseen, 6)}, and the model knows only "
            f"{listed(labels, 6)}. Use the model's names, or check --label."
        )
    if unseen:
        warn(
            f"{source}: the model never saw {listed(unseen)}. That is "
            f"{counted(sum(counts[name] for name in unseen), 'label')}, counted as wrong."
        )
    return {name: label or name for name, label in matched.items()}


def shares_a_label(names: Iterable[str], labels: Sequence[str]) -> bool:
    """transformers' placeholders, such as LABEL_0, stand for the class numbers."""
    known = {key for name in map(label_key, labels) for key in (name, name.removeprefix("label_"))}
    return any(
        label_key(part) in known
        for name in names
        for part in (name, *re.split(r"""[][,;|'"]""", name))
    )


def spelt_as_in(labels: Sequence[str], name: str) -> str:
    if name in labels:
        return name
    return next((label for label in labels if label_key(label) == label_key(name)), name)


def report_rare(names: Iterable[str], source: str) -> None:
    rare = [f"{name} ({count})" for name, count in Counter(names).most_common() if count < _RARE]
    if rare:
        note(f"{source}: labels with too few rows to learn well: {listed(reversed(rare))}.")
