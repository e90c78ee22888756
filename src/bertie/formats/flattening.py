"""Nested JSON objects as a flat table: a row for each text, and a column for its label's path."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from bertie.batch import spread
from bertie.errors import NoTextError, counted
from bertie.formats.json_fields import ENTITY_NAMES, Field, fields_of, values_at
from bertie.formats.json_rows import Numbered, Read, is_too_deep, table_of_objects
from bertie.formats.tables import columns as usual
from bertie.formats.tables.columns import LABEL_NAMES, TEXT_NAMES
from bertie.formats.tables.table import Table, column_key
from bertie.notes import note
from bertie.settings import ReadSettings

_SAMPLE_ROWS, _PATHS_SHOWN = 500, 20
_TEXT_KEYS = set(usual.ALL_TEXT_NAMES)
_LABEL_KEYS = set(map(column_key, usual.ALL_LABEL_NAMES))
# With one of these, a row has what it learns in a form that a task or a tool's reader knows.
_ANSWER_KEYS = {*ENTITY_NAMES, "answers", "answer", "choices", "options", "cats", "accept"}
_ANSWER_KEYS |= {"nertags", "annotations", "guess", "targets"}
_ENTITY_KEYS = ("entity", "slot_name", "alias")
_SURE_NAMES = {"patterns", "utterances", "trainingphrases", "qas"}
_ANNOTATOR = re.compile("(user|annotator|worker|rater|author)(id|name)?|(\\w*ed)?by")
_GUESSED = re.compile("pred(icted|ictions?)?|suggest(ed|ions?)|model|guess(es)?")


class Flattening:
    """The steps to a flat table. Each replaces `read`, so a file is still read a line at a time.

    A model remembers the `names`, and `outer` is the path of the objects themselves.
    """

    def __init__(
        self, source: str, read: Read, settings: ReadSettings, names: Collection[str], outer: str
    ) -> None:
        self._source, self._read, self._settings = source, read, settings
        self._names, self._outer, self._is_reshaped = names, outer, False
        self._aliases: dict[str, str] = {}
        self._look()
        self._paths = _listed_paths(self._fields, outer)

    def table(self, labelled: bool) -> Table:
        self._find_text(keeps_empty=not labelled)
        for name in (*usual.given_columns(self._settings), *self._names):
            for field in _called(self._fields, name):
                self._add_column(field)
        offered = self._possible_labels() if labelled and not self._settings.label else None
        for field in offered or ():
            self._aliases |= {field.name: "entities"} if field.key in ENTITY_NAMES else {}
            self._add_column(field)
        annotations = None if offered is None else [field.name for field in offered]
        table = table_of_objects(self._source, self._read)
        return replace(table, aliases=self._aliases, paths=self._paths, annotations=annotations)

    def _look(self, whole: bool = False) -> None:
        values = [value for _, value in islice(self._read(), None if whole else _SAMPLE_ROWS)]
        sample = spread(values, _SAMPLE_ROWS + 1)
        objects = (value for value in sample if isinstance(value, Mapping))
        self._fields = fields_of(value for value in objects if not is_too_deep(value))

    def _find_text(self, keeps_empty: bool) -> None:
        if (parts := _parts_of_a_text(self._fields)) is not None:
            self._spread_along(parts, keeps_empty)
            self._map(lambda row: _joined(row, parts.path[-1]))
        elif (text := self._nested_text()) is not None:
            # SQuAD's passages without questions are no part of its predictions.
            self._spread_along(text, keeps_empty and "qas" not in text.path)
            if not self._settings.text:
                rows = ", and each makes a row" if text.is_list or text.is_in_list else ""
                note(f"{self._source}: the texts are at {self._outer + text.name!r}{rows}.")

    def _nested_text(self) -> Field | None:
        """The field of the text, unless that is an ordinary column."""
        texts = [field for field in self._fields if field.is_text]
        # A list of single words is one text, to be tagged.
        nested = [
            f for f in texts if len(f.path) > 1 or f.holds_examples or (f.is_list and f.is_prose)
        ]
        flat = [field for field in texts if field not in nested]
        names = list(map(str, usual.as_list(self._settings.text)))[:1]
        pool = [field for field in texts if names or field.is_prose or field.key in _TEXT_KEYS]
        if named := [field for name in names or self._names for field in _called(pool, name)]:
            return named[0] if named[0] in nested else None
        if names or not nested:
            return None
        keys = {field.key for field in flat}
        if usual.names_a_pair(keys) or keys & {*_TEXT_KEYS, "tokens", "words"} - {"description"}:
            return None
        has_flat_text = any(f.is_prose and 2 * f.distinct > len(f.values) for f in flat)
        examples = [field for field in nested if field.holds_examples]
        # Beside a text of the row's own, only such a name as `patterns` says that it is not that.
        if has_flat_text:
            examples = [f for f in examples if _SURE_NAMES & f.keys]
        if len(examples) == 1 and self._is_by_class(examples[0]):
            return examples[0]
        if examples:
            raise self._unclear()
        by_name = ([field for field in nested if field.key in group] for group in TEXT_NAMES)
        found = next(filter(None, by_name), [field for field in nested if field.is_prose])
        is_plainly_text = found and found[0].key in TEXT_NAMES[0] and not found[0].is_in_list
        if not found or (has_flat_text and ("description" in keys or not is_plainly_text)):
            return None
        # The items of another list may be the parts of one text, such as a conversation's turns.
        text = found[0]
        is_listed = text.is_list or (text.is_in_list and not self._has_label_beside(text))
        if has_flat_text or is_listed or len({field.path[:-1] for field in found}) > 1:
            raise self._unclear()
        return text

    def _is_by_class(self, texts: Field) -> bool:
        """Whether a list of texts is one class's examples, and not a pair or one text's parts."""
        if not texts.is_list or texts.key in _SURE_NAMES:
            return True
        beside = [field for field in self._beside(texts) if not field.is_list]
        names = [field for field in beside if field.key in {*_LABEL_KEYS, "tag", "name", "key"}]
        return any(field.distinct == len(field.values) for field in names)

    def _has_label_beside(self, text: Field) -> bool:
        return any(field.key in _LABEL_KEYS | _ANSWER_KEYS for field in self._beside(text))

    def _beside(self, field: Field) -> list[Field]:
        return [other for other in self._fields if other.path[:-1] == field.path[:-1]]

    def _spread_along(self, text: Field, keeps_empty: bool) -> None:
        """Makes a row of each item of the lists on the way to the text."""
        read, paths = self._read, [field.path for field in self._fields]

        def rows_of(value: Any, depth: int = 0, prefix: str = "") -> Iterator[Any]:
            """The rows within one object. A field is named by its path from the nearest item."""
            if not isinstance(value, Mapping):
                yield value
                return
            inner = value.get(key := text.path[depth])
            is_list, is_last = isinstance(inner, list), depth == len(text.path) - 1
            items = inner if is_list and (text.is_list or not is_last) else [inner]
            row = {
                f"{prefix}{name}": cell for name, cell in value.items() if is_last or name != key
            }
            below = (p[depth + 1 :] for p in paths if p[: depth + 1] == text.path[: depth + 1])
            taken = {path[0] for path in below if path and is_list and not is_last}
            outer = {f"{name} (outer)" if name in taken else name: c for name, c in row.items()}
            for item in items or [None] * keeps_empty:
                if is_last:
                    yield row | {prefix + key: item}
                    continue
                for own in rows_of(item or {}, depth + 1, "" if is_list else f"{prefix}{key}."):
                    yield {**outer, **own} if isinstance(own, Mapping) else own

        def rows() -> Numbered:
            number = 0
            for line, value in read():
                is_object = isinstance(value, Mapping) and not is_too_deep(value)
                for row in rows_of(value) if is_object else [value]:
                    number += 1
                    yield number if text.is_list or text.is_in_list else line, row

        self._read, self._is_reshaped = rows, True
        self._look()
        columns = [field.path[0] for field in self._fields]
        beside = ".".join(text.path[-2:-1]) + "."
        ends = {column: column.rpartition(".")[2] for column in columns}
        self._aliases = {c: end for c, end in ends.items() if beside in c and end not in columns}
        if text.is_list:
            self._aliases |= {c: "text" for c, end in ends.items() if end == text.path[-1]}

    def _possible_labels(self) -> list[Field] | None:
        """The fields that could be the label. None where the flat columns must tell."""
        flat = [field for field in self._fields if len(field.path) == 1]
        keys = {column_key(self._aliases.get(field.name, field.name)) for field in flat}
        is_remembered = len(self._names) > 1 and all(_called(flat, name) for name in self._names)
        is_plain = len(flat) == len(self._fields) and not self._is_reshaped
        if is_remembered or is_plain or keys & (_LABEL_KEYS | _ANSWER_KEYS):
            return None
        self._look(whole=True)  # since the rows may be sorted by their label
        fields = [f for f in self._fields if not any(map(_GUESSED.fullmatch, f.keys))]
        likely = [field for field in fields if _could_be_label(field, self._aliases)]
        named = list(filter(_is_named_as_label, fields))
        columns = [field for field in likely if len(field.path) == 1]
        # In a flat row, what is nested under another name than a label's is only about the row.
        if columns and not self._is_reshaped and not any(map(_is_plainly_label, named)):
            return None
        if not all(field.key in ENTITY_NAMES for field in named):
            return [*named, *(field for field in columns if field not in named)]
        return named or (likely if self._is_reshaped else [])

    def _add_column(self, field: Field) -> None:
        """Several values in a row are its set of labels, or else the votes of its annotators."""
        if len(field.path) == 1:
            return
        objects = self._read() if field.is_in_list else ()
        rows = [values_at(value, field.path) for _, value in objects]
        annotators = [f.path for f in self._beside(field) if _ANNOTATOR.fullmatch(f.key)]
        are_votes = any(
            len(set(map(repr, values_at(value, path)))) > 1
            for path in annotators
            for _, value in self._read()
        )
        several = sum(len(set(map(repr, values))) > 1 for values in rows)
        if several and are_votes:
            note(
                f"{self._source}: {counted(several, 'row')} whose annotators disagree. Each is "
                "read by its commonest answer, or else by its last."
            )

        def cell(row: Mapping[str, Any]) -> Any:
            values = values_at(row, field.path)
            if several and not are_votes:
                return None if row.get(field.path[0]) is None else values
            votes = Counter(map(repr, values))
            return max(reversed(values), key=lambda value: votes[repr(value)], default=None)

        # Under such a name, the objects themselves would be taken for the labels.
        is_label_name = column_key(field.path[0]) in {*_LABEL_KEYS, "annotations"}
        replaced = field.path[0] if is_label_name else None
        self._map(
            lambda row: {k: v for k, v in row.items() if k != replaced} | {field.name: cell(row)}
        )

    def _map(self, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> None:
        read = self._read
        self._read = lambda: ((n, change(v) if isinstance(v, Mapping) else v) for n, v in read())
        self._look()

    def _unclear(self) -> NoTextError:
        return NoTextError(
            f"{self._source}: it is not clear where the text is. The paths are:\n{self._paths}\n"
            "Name its path with --text, and any label's with --label."
        )


def _called(fields: Sequence[Field], name: str) -> list[Field]:
    """The field that a name stands for, if any. The longest path that fits wins."""
    found = [field for field in fields if field.is_called(name)]
    found = found or [field for field in fields if field.name.endswith(f".{name}")][:1]
    return sorted(found, key=lambda field: -len(field.name))[:1]


def _is_named_as_label(field: Field) -> bool:
    is_value = field.key in ("value", "values", "name") and not _LABEL_KEYS.isdisjoint(field.keys)
    return is_value or field.key in {*_LABEL_KEYS, *ENTITY_NAMES} - {"score"}


def _is_plainly_label(field: Field) -> bool:
    return not field.keys.isdisjoint(LABEL_NAMES[0]) or field.key in ENTITY_NAMES


def _could_be_label(field: Field, aliases: Mapping[str, str]) -> bool:
    """Whether its values vary and repeat, as classes do."""
    is_named_as_text = column_key(aliases.get(field.name, field.key)) in _TEXT_KEYS
    is_text = is_named_as_text or (field.is_list and field.is_prose)
    is_id = field.key in (*usual.ID_NAMES, "status") or field.path[-1].endswith("_id")
    return not (is_text or is_id) and 1 < field.distinct <= 0.9 * len(field.values)


def _listed_paths(fields: Sequence[Field], outer: str) -> str:
    """Each path with a value, for a message. Likely labels come first, and then texts."""
    if all(len(field.path) == 1 and not field.is_list for field in fields):
        return ""
    ranked = sorted(
        fields, key=lambda f: (not _is_named_as_label(f), not f.is_prose, not f.is_text)
    )
    lines = [f"  {outer}{field.name}: {field.values[0]!r:.60}" for field in ranked[:_PATHS_SHOWN]]
    more = len(fields) - _PATHS_SHOWN
    return "\n".join([*lines, *[f"  and {more:,} more"] * (more > 0)])


def _parts_of_a_text(fields: Sequence[Field]) -> Field | None:
    """A list of a text's consecutive parts, some of which are entities, as Snips stores them."""
    by_path = {field.path: field for field in fields if field.is_in_list}
    for (*parent, key), text in by_path.items():
        marks = [by_path[path] for name in _ENTITY_KEYS if (path := (*parent, name)) in by_path]
        has_edges = any(isinstance(part, str) and part != part.strip() for part in text.values)
        if key == "text" and has_edges and marks and len(marks[0].values) < len(text.values):
            return Field(tuple(parent), is_in_list=len(parent) > 1)
    return None


def _joined(row: Mapping[str, Any], key: str) -> dict[str, Any]:
    text, entities = "", []
    for part in row.get(key) or ():
        piece = part if isinstance(part, Mapping) else {}
        start, text = len(text), text + str(piece.get("text") or "")
        if label := next((piece[name] for name in _ENTITY_KEYS if piece.get(name)), None):
            entities.append({"start": start, "end": len(text), "label": label})
    others = {name: cell for name, cell in row.items() if name != key}
    return others | {"text": text, "entities": entities}
