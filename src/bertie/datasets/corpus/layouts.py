"""Where documents begin in a text file, and whether its lines are sentences or prose."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import sentencex

from bertie.model.tokenizer import encodable
from bertie.settings import CorpusSettings

# No passage is longer, so one enormous line takes no more memory than many short ones.
LONGEST_PASSAGE = 2**16

_WIKITEXT_HEADING = re.compile(r"\s*((?:= )+)[^=].* =\s*")
_SENTENCE_END = re.compile(r"""[.!?。！？…]["'”’)\]\s]*$""")  # noqa: RUF001


class Passage(NamedTuple):
    text: str  # may be empty, to begin a document
    starts_document: bool = False
    is_sentence: bool = False


class Layout(NamedTuple):
    lines: str  # sentences, paragraphs or wrapped; or the name of a Wikipedia format
    documents: str = ""  # blank-line, line or file

    def __str__(self) -> str:
        kind = {
            "sentences": "one sentence a line",
            "paragraphs": "prose, one paragraph a line",
            "wrapped": "prose in wrapped lines",
        }.get(self.lines, self.lines)
        ends = {"blank-line": "ends at an empty line", "line": "is a line", "file": "is a file"}
        return f"{kind}; a document {ends[self.documents]}" if self.documents else kind


def split_sentences(text: str, language: str) -> list[str]:
    return list(sentencex.segment(language, encodable(text)))


def guess_layout(head: str, settings: CorpusSettings, only_file: bool) -> Layout:
    language, lines, documents = settings.language, settings.lines, settings.documents
    sample = [line.strip() for line in head.split("\n")]
    filled = [line for line in sample if line]
    if not filled:
        return Layout("sentences", "file")
    if lines is None and filled[0].startswith("<doc "):
        return Layout("WikiExtractor")
    if lines is None and (first := _WIKITEXT_HEADING.fullmatch(filled[0])) and first[1] == "= ":
        return Layout("WikiText")

    blocks = [list(block) for is_filled, block in groupby(sample, bool) if is_filled]
    if lines is None:
        several = sum(len(split_sentences(line, language)) > 1 for line in filled) / len(filled)
        inner = [line for block in blocks for line in block[:-1]]
        width = max(map(len, filled))
        broken = sum(not _SENTENCE_END.search(line) and len(line) > 0.6 * width for line in inner)
        if width <= 130 and broken > len(inner) / 2 and several > 0.1:
            lines = "wrapped"
        else:
            lines = "paragraphs" if several > 0.2 else "sentences"
    if documents is None:
        single_lines = sum(len(block) == 1 for block in blocks) > 0.8 * len(blocks)
        blank_parts_paragraphs = lines == "wrapped" or (lines == "paragraphs" and single_lines)
        if len(blocks) == 1:
            documents = "line" if lines == "paragraphs" and only_file else "blank-line"
        else:
            documents = "file" if blank_parts_paragraphs and not only_file else "blank-line"
    return Layout(lines, documents)


def read_passages(stretches: Iterable[str], layout: Layout) -> Iterator[Passage]:
    lines = _whole_words(stretches)
    if layout.lines == "WikiExtractor":
        return _wikiextractor(lines)
    if layout.lines == "WikiText":
        return _wikitext(lines)
    return _plain(_unwrapped(lines) if layout.lines == "wrapped" else lines, layout)


def cut_text(text: str) -> Iterator[str]:
    starts = range(0, len(text), LONGEST_PASSAGE)
    return _whole_words(text[start : start + LONGEST_PASSAGE] for start in starts)


def _whole_words(stretches: Iterable[str]) -> Iterator[str]:
    """Moves each cut in a long line back to the end of a sentence, or else of a word."""
    carried = ""
    for stretch in stretches:
        text, carried = carried + stretch, ""
        if len(text) >= LONGEST_PASSAGE and not text.endswith("\n"):
            near = len(text) - 2000
            cut = text.rfind(". ", near) + 1 or text.rfind(" ", near) + 1 or len(text)
            text, carried = text[:cut], text[cut:]
        yield text
    if carried:
        yield carried


def _unwrapped(lines: Iterable[str]) -> Iterator[str]:
    for filled, block in groupby(lines, lambda line: bool(line.strip())):
        yield from _joined(block) if filled else ["\n"]


def _joined(lines: Iterable[str]) -> Iterator[str]:
    paragraph = ""
    for line in lines:
        paragraph += line.replace("\n", " ")
        if len(paragraph) > LONGEST_PASSAGE:
            yield paragraph
            paragraph = ""
    yield paragraph + "\n"


def _plain(lines: Iterable[str], layout: Layout) -> Iterator[Passage]:
    starts = True
    for line in lines:
        if line.strip():
            yield Passage(line, starts, is_sentence=layout.lines == "sentences")
            starts = layout.documents == "line" and line.endswith("\n")
        elif layout.documents != "file":
            starts = True


def _wikiextractor(lines: Iterable[str]) -> Iterator[Passage]:
    title = None
    for line in lines:
        if line.startswith("<doc "):
            found = re.search(r'title="(.*)">', line)
            title = found and html.unescape(found[1])
            yield Passage("", starts_document=True)
        elif (text := html.unescape(line).strip()) and text != "</doc>":
            if text != title:
                yield Passage(text)
            title = None


def _wikitext(lines: Iterable[str]) -> Iterator[Passage]:
    after_blank = True
    for line in lines:
        heading = _WIKITEXT_HEADING.fullmatch(line) if after_blank else None
        if heading and heading[1] == "= ":
            yield Passage("", starts_document=True)
        elif not heading and line.strip():
            yield Passage(re.sub(r" @([-.,])@ ", r"\1", line))
        after_blank = not line.strip()
