"""CoNLL columns: a word a line, and an empty line between sentences."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from bertie.errors import counted
from bertie.formats.decoding import InputFile
from bertie.formats.tables.columns import KNOWN_NAMES
from bertie.formats.tables.table import Row, Table, column_key
from bertie.formats.tables.tags import OUTSIDE, are_entity_tags, is_entity_tag

CONLL = "CoNLL columns"
SUFFIXES_WRITTEN = (".conll", ".iob", ".iob2", ".bio")
SUFFIXES = (*SUFFIXES_WRITTEN, ".conllu")
DOCUMENT_START = "-DOCSTART-"
_SAMPLE_LINES = 2000
_STOPS = (".", "!", "?", "\u3002", "\u0964")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # also CoNLL-U's ranges and empty nodes

Sentence = list[tuple[int, list[str]]]  # each word's line and fields


def _fields(line: str) -> list[str]:
    # Only tabs and plain spaces separate: a no-break or zero-width space can be a word.
    if not line.strip():
        return []
    fields = re.split(r" *\t[ \t]*" if "\t" in line else " +", line.strip(" \t"))
    if len(fields) > 1 and all(len(f) > 2 and f[0] == f[-1] == '"' for f in fields):
        fields = [field[1:-1].replace('""', '"') for field in fields]  # as a spreadsheet quotes
    is_blank_word = line[0] in " \t" and len(fields) == 1 and is_entity_tag(fields[0])
    return [" ", *fields] if is_blank_word else fields


def _starts_with_header(text: str) -> bool:
    """True for a table with named columns, which is read as one."""
    first = _fields(text.lstrip().partition("\n")[0])
    known = [column_key(name) in KNOWN_NAMES for name in first]
    return len(known) > 1 and (all(known) or (sum(known) > 1 and "\t" in text[:200]))


def looks_like_conll(text: str, is_expected: bool | None) -> bool:
    lines = [_fields(line) for line in text.strip().split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    words = [fields for fields in lines if fields and not fields[0].startswith("#")]
    if any(fields[0] == DOCUMENT_START for fields in words):
        return True
    if (
        not words
        or _starts_with_header(text)
        or all(column_key(f) in KNOWN_NAMES for f in words[0])
    ):
        return False
    width, count = Counter(map(len, words)).most_common(1)[0]
    one_word = sum(" " not in fields[0] for fields in words)
    if width < 2 or min(count, one_word) < 0.8 * len(words):
        return False
    columns = list(zip(*(fields for fields in words if len(fields) == width), strict=True))
    if any(sum(" " in field for field in column) > 0.8 * len(column) for column in columns[:3]):
        return False  # a text a line
    if any(map(are_entity_tags, columns[1:])) or set(columns[-1]) == {OUTSIDE}:
        return True
    sentences = sum(filled for filled, _ in groupby(lines, bool))
    has_sentences = 1 < sentences <= len(words) / 2 or (is_expected and width == 2)
    return bool(has_sentences) and len(set(columns[-1])) < len(words)


def read_conll(file: InputFile) -> Table:
    """A row for each sentence. Its cells are lists, one for each column, then its document."""
    lines = [_fields(line) for line in file.lines()]
    words = [f for f in lines if f and not f[0].startswith(("#", DOCUMENT_START))]
    width = Counter(map(len, words)).most_common(1)[0][0] if words else 1
    is_numbered = width > 2 and _counts_up([fields[0] for fields in words])
    table, sentences = Table(file.name, format=CONLL), list(_sentences(lines, width, is_numbered))
    if len(sentences) == len(dict(sentences)):  # no empty line ends a sentence
        sentences = [(d, part) for d, whole in sentences for part in _split(whole, is_numbered)]
    for document, sentence in sentences:
        if odd := [(line, len(fields)) for line, fields in sentence if len(fields) != width]:
            fault = f"has {counted(odd[0][1], 'column')}, not {width}"
            table.reject(odd[0][0], fault, "\n".join(" ".join(fields) for _, fields in sentence))
        elif any(is_entity_tag(f[-1].partition(" ")[0]) and " " in f[-1] for _, f in sentence):
            fault = "has several tags, where each line should have one word and its tag"
            table.reject(sentence[0][0], fault, " ".join(sentence[0][1]))
        else:
            columns = zip(*(fields for _, fields in sentence), strict=True)
            table.rows.append(Row(sentence[0][0], [*map(list, columns), str(document)]))
    names = [str(number) for number in range(1, width + 1)]
    names[_tag_column(table.rows, width, is_numbered)] = "tags"
    names[1 if is_numbered else 0] = "words"
    return replace(table, header=[*names, "document"])


def _counts_up(firsts: list[str]) -> bool:
    """Whether the first column numbers the words."""
    numbers = [int(n) for n in firsts if n.isascii() and n.isdecimal() and len(n) < 9]
    in_step = sum(after in (0, 1, before + 1) for before, after in pairwise(numbers))
    is_number = sum(bool(_WORD_NUMBER.fullmatch(first)) for first in firsts)
    return is_number >= 0.9 * len(firsts) and in_step >= 0.9 * (len(numbers) - 1) > 0


def _sentences(
    lines: list[list[str]], width: int, is_numbered: bool
) -> Iterator[tuple[int, Sentence]]:
    """Each sentence with the number of its document, without comments and blank words."""
    document = 0
    sentence: Sentence = []
    for line, fields in enumerate([*lines, []], 1):
        starts_document = fields[:1] == [DOCUMENT_START] or fields[:2] == ["#", "newdoc"]
        if not fields or starts_document:
            if sentence:
                yield document, sentence
            document, sentence = document + starts_document, []
        elif is_numbered:
            is_aside = fields[0][0] == "#" or re.fullmatch(r"\d+[-.]\d+", fields[0])
            is_blank_word = len(fields) == width - 1 and is_entity_tag(fields[1]) and width < 10
            if not (is_aside or is_blank_word):
                sentence.append((line, fields))
        else:
            # Here a word may start with #, but then it has the columns of a word.
            is_unlike_a_word = len(fields) != width or "=" in fields
            is_comment = fields[0][0] == "#" and not sentence and is_unlike_a_word
            if not is_comment and fields[0] != " ":
                sentence.append((line, fields))


def _split(words: Sentence, is_numbered: bool) -> Iterator[Sentence]:
    """Words without empty lines, cut after each full stop, or where their numbers start again."""
    start = 0
    for end, ((_, fields), (_, following)) in enumerate(pairwise(words), 1):
        # A lost line break leaves the stop at the end of the tag before it.
        has_stop = fields[0] in _STOPS or (
            len(fields) > len(following) and fields[-2][-1] in _STOPS
        )
        goes_on = following[0] in _STOPS or following[-1].startswith(("I-", "E-", "L-"))
        if following[0] == "1" if is_numbered else has_stop and not goes_on:
            yield words[start:end]
            start = end
    yield words[start:]


def _tag_column(rows: list[Row], width: int, is_numbered: bool) -> int:
    """The last column of entity tags, or else the last of all, or CoNLL-U's part of speech."""
    columns = [[tag for row in rows for tag in row.cells[index]] for index in range(width)]
    tagged = [i for i in range(2 if is_numbered else 1, width) if are_entity_tags(columns[i])]
    if not tagged:
        return 3 if is_numbered and width == 10 else -1
    if not is_numbered:
        return -1 if set(columns[-1]) == {OUTSIDE} else tagged[-1]
    # GermEval and its kin list the outer entities first, and then those nested in them.
    while len(tagged) > 1 and _is_nested(columns[tagged[-1]], columns[tagged[-2]]):
        tagged.pop()
    return tagged[-1]


def _is_nested(inner: list[str], outer: list[str]) -> bool:
    around = [b for a, b in zip(inner, outer, strict=True) if a != OUTSIDE]
    is_chunked = outer.count(OUTSIDE) < len(outer) / 3  # phrases cover nearly every word
    return not is_chunked and around.count(OUTSIDE) <= len(around) / 20
