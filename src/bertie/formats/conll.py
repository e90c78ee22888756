"""CoNLL columns: a word a line, and an empty line between sentences."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from bertie.errors import Problem, counted
from bertie.tables.columns import KNOWN_NAMES
from bertie.tables.records import Row, Table, column_key

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_DOCUMENT_START = "-DOCSTART-"
_ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")
_SAMPLE_LINES = 2000


def _fields(line: str) -> list[str]:
    # Only tabs and plain spaces separate: a no-break or zero-width space can be a word.
    line = line.strip(" \t")
    if not line.strip():
        return []
    return re.split(r" *\t[ \t]*", line) if "\t" in line else re.split(" +", line)


def looks_like_conll(text: str) -> bool:
    lines = [_fields(line) for line in text.strip().split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    words = [fields for fields in lines if fields and not fields[0].startswith("#")]
    if any(fields[0] == _DOCUMENT_START for fields in words):
        return True
    if not words or all(column_key(field) in KNOWN_NAMES for field in words[0]):
        return False
    width, count = Counter(map(len, words)).most_common(1)[0]
    one_word = sum(" " not in fields[0] for fields in words)
    if width < 2 or min(count, one_word) < 0.8 * len(words):
        return False
    tags = [fields[-1] for fields in words]
    if sum(bool(_ENTITY_TAG.fullmatch(tag)) for tag in tags) >= 0.8 * len(tags):
        return True
    sentences = sum(filled for filled, _ in groupby(lines, bool))
    return 1 < sentences <= len(words) / 2 and len(set(tags)) < len(tags)


def read_conll(text_lines: Iterable[str], source: str) -> Table:
    """A row for each sentence. Its cells are lists, one for each column, then its document."""
    lines = [_fields(line) for line in text_lines]
    widths = Counter(len(f) for f in lines if f and f[0] not in ("#", _DOCUMENT_START))
    width = widths.most_common(1)[0][0] if widths else 1
    names = [str(number) for number in range(1, width + 1)]
    # CoNLL-U has ten columns: the word's number, the word, its lemma, its part of speech...
    universal = width == 10 and next(f for f in lines if len(f) == 10)[0][:1] == "1"
    word_column, tag_column = (1, 3) if universal else (0, -1)
    names[tag_column], names[word_column] = "tags", "words"

    table = Table(source, [*names, "document"], [])
    document = 0
    sentence: list[tuple[int, list[str]]] = []
    for line, fields in enumerate([*lines, []], 1):
        starts_document = fields[:1] == [_DOCUMENT_START] or fields[:2] == ["#", "newdoc"]
        if fields and not starts_document:
            is_comment = (
                fields[0][0] == "#" and not sentence and (len(fields) != width or "=" in fields)
            )
            if not is_comment and not (universal and not fields[0].isdecimal()):
                sentence.append((line, fields))
            continue
        if odd := [(number, len(found)) for number, found in sentence if len(found) != width]:
            fault = f"has {counted(odd[0][1], 'column')}, not {width}"
            table.problems.append(Problem(odd[0][0], fault))
        elif sentence:
            columns = zip(*(found for _, found in sentence), strict=True)
            table.rows.append(Row(sentence[0][0], [*map(list, columns), str(document)]))
        sentence = []
        document += starts_document
    return table
