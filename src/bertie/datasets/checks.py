"""What is odd in rows that read well: the checks that `check` and `finetune` share."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from bertie.errors import Problem, counted
from bertie.formats.tables.labels import label_key
from bertie.formats.tables.records import Dataset, Record
from bertie.model.tokenizer import Tokenizer
from bertie.notes import warn

POOR_UNKNOWN_RATE = 0.02
_POOR_PIECES_A_WORD = 1.7  # English takes about 1.2 with an English vocabulary
_MULTILINGUAL_SIZE = 100_000
_SAMPLE_ROWS = 5000
_MOST_LABELS_COMPARED = 1000


class Repeats(NamedTuple):
    """Each repeated row, with its first copy."""

    duplicates: list[tuple[Record, Record]]
    conflicts: list[tuple[Record, Record]]  # once for each text


class VocabularyFit(NamedTuple):
    unknown_rate: float
    pieces_a_word: float
    is_multilingual: bool

    def findings(self) -> list[Problem]:
        if self.unknown_rate < POOR_UNKNOWN_RATE and self.pieces_a_word < _POOR_PIECES_A_WORD:
            return []
        if self.is_multilingual and self.unknown_rate < POOR_UNKNOWN_RATE:
            return []  # it splits every language finely
        remedy = (
            "a model made for this text"
            if self.is_multilingual
            else "--model=multilingual-minilm, or for tags and answers --model=xlm-roberta"
        )
        message = (
            f"the model's vocabulary fits the text poorly: {self.unknown_rate:.1%} of tokens are "
            f"unknown, and a word takes {self.pieces_a_word:.1f} pieces. Try {remedy}."
        )
        return [Problem(0, message)]


def report_findings(dataset: Dataset, findings: Iterable[Problem]) -> None:
    for finding in findings:
        warn(f"{dataset.source}: {finding.message}")


def contradicts(record: Record, copy: Record) -> bool:
    """Spans are places in a text, so only an exact copy can contradict them."""
    is_comparable = not isinstance(record.label, list) or copy.text == record.text
    return is_comparable and copy.label != record.label


def repeats(records: Sequence[Record]) -> Repeats:
    first: dict[Hashable, Record] = {}
    duplicates, conflicts = [], {}
    for record in records:
        earlier = first.setdefault(record.content, record)
        if contradicts(record, earlier):
            conflicts[record.content] = (record, earlier)
        elif earlier is not record:
            duplicates.append((record, earlier))
    return Repeats(duplicates, list(conflicts.values()))


def check_rows(dataset: Dataset) -> list[Problem]:
    found, findings = repeats(dataset.records), _similar_labels(dataset.records)
    for lines, noun, fault in (
        (found.conflicts, "text", "with more than one label"),
        (found.duplicates, "row", "repeating an earlier one"),
    ):
        if lines:
            later, earlier = lines[0]
            where = f"{earlier.place} and {later.place}"
            where = where if later.file else f"lines {earlier.line} and {later.line}"
            findings.append(
                Problem(later.line, f"{counted(len(lines), noun)} {fault}, as on {where}.")
            )
    return findings


def vocabulary_fit(records: Sequence[Record], tokenizer: Tokenizer) -> VocabularyFit:
    sample = records[:: len(records) // _SAMPLE_ROWS + 1]
    texts = [" ".join([r.text, r.pair or "", *r.choices])[:10_000] for r in sample]
    tokens = unknown = words = 0
    for pieces in tokenizer.pieces(texts):
        tokens += len(pieces)
        unknown += sum(piece == tokenizer.unknown_id for piece in pieces.ids)
        words += len(set(pieces.word_ids))
    is_multilingual = tokenizer.size > _MULTILINGUAL_SIZE
    return VocabularyFit(unknown / max(tokens, 1), tokens / max(words, 1), is_multilingual)


def _similar_labels(records: Sequence[Record]) -> list[Problem]:
    """A label that differs from another only in punctuation, or that looks like a rare slip."""
    counts = Counter(name for record in records for name in record.label_names)
    commoner: dict[str, str] = {}  # by their letters and digits
    findings = []
    for name, count in counts.most_common(_MOST_LABELS_COMPARED):
        key = "".join(filter(str.isalnum, label_key(name)))
        if len(key) < 3 or key.isdecimal():
            continue
        far_commoner = [k for k, other in commoner.items() if counts[other] >= 5 * count]
        close = get_close_matches(key, far_commoner, 3, 0.85)
        near = [key] if key in commoner else [k for k in close if _is_slip(name, commoner[k])]
        if near and _digits(near[0]) == _digits(key):
            other, first = commoner[near[0]], next(r for r in records if name in r.label_names)
            message = (
                f"the label {name!r} ({counted(count, 'time')}, first on {first.place}) "
                f"looks like {other!r} ({counts[other]:,}). They stay apart: if they are one, "
                "respell it."
            )
            findings.append(Problem(first.line, message))
        commoner.setdefault(key, name)
    return findings


def _is_slip(name: str, other: str) -> bool:
    """Whether the words in which two names differ are themselves nearly the same."""
    ours, theirs = (re.findall(r"[^\W_]+", label_key(each)) for each in (name, other))
    if len(ours) != len(theirs):
        return abs(len("".join(ours)) - len("".join(theirs))) < 2
    differing = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    negations = ("un", "in", "non", "dis", "de")
    negated = any(a.removeprefix(p) == b.removeprefix(p) for a, b in differing for p in negations)
    return not negated and all(get_close_matches(a, [b], 1, 0.7) for a, b in differing)


def _digits(key: str) -> str:
    return "".join(filter(str.isdigit, key))
