"""Files, folders, globs and tables as one stream of passages."""

import glob
import html
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bertie.datasets.corpus.layouts import (
    LONGEST_PASSAGE,
    Passage,
    cut_text,
    guess_layout,
    read_passages,
    split_sentences,
)
from bertie.datasets.reading import UNKNOWN, Unlabelled
from bertie.errors import InputError, Problem, counted, listed
from bertie.formats.decoding import UNDECODED, InputFile, NotTextError
from bertie.formats.hub_dataset import HUB_PREFIX
from bertie.formats.sources import Source, holds_json
from bertie.formats.tables.markup import PAGE_SUFFIXES
from bertie.formats.tables.records import report_problems
from bertie.notes import note, warn
from bertie.progress import Bar
from bertie.settings import CorpusSettings
from bertie.tasks.embed import Embed

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


def as_sources(corpus: Any) -> list[Source]:
    """The corpus as a list of sources. A path, a pattern, a frame or a list of dicts is one."""
    is_list = isinstance(corpus, list | tuple) and not any(isinstance(x, Mapping) for x in corpus)
    if is_list and not corpus:
        raise InputError("No corpus was given. Name a file, a folder or a pattern.")
    return list(corpus) if is_list else [corpus]


class RawCorpus:
    """A corpus's text before tokenising. Files under `out` are our output, and are not read."""

    def __init__(
        self, sources: Sequence[Source], settings: CorpusSettings, out: Path | None = None
    ) -> None:
        self._settings = settings
        self.sources = [found for source in sources for found in _expanded(source, out)]
        self._said: set[str] = set()
        self.skipped: Counter[str] = Counter()  # by what they were

    def passages(self) -> Iterator[Passage]:
        """All of the text, in order. Every source begins a document."""
        not_text, characters = [], 0
        with Bar("Reading") as bar:
            for index, source in enumerate(self.sources):
                try:
                    passages = self._open(source)
                except NotTextError:
                    if len(self.sources) == 1:
                        raise
                    not_text.append(str(source))
                    continue
                for count, passage in enumerate(passages):
                    characters += len(passage.text)
                    if count % 1000 == 0:
                        amount = f"{characters / 1e6:,.0f} million characters"
                        bar.show(index / len(self.sources), amount)
                    yield passage if count else passage._replace(starts_document=True)
        if not_text:
            self.skipped["files that are not text"] += len(not_text)
            warn(f"Skipped {counted(len(not_text), 'file')} with no text: {listed(not_text, 3)}.")

    def sentences(self, passage: Passage) -> list[str]:
        text, language = passage.text, self._settings.language
        parts = [text] if passage.is_sentence else split_sentences(text, language)
        return [part for part in parts if part.strip()]

    def _open(self, source: Source) -> Iterator[Passage]:
        settings = self._settings
        if not isinstance(source, Path):
            return self._from_table(source)
        file = InputFile(source, settings.encoding)
        if file.kind == "Parquet file" or file.suffix in (".xlsx", ".xls", ".xlsm", ".ods"):
            return self._from_table(file)
        head = file.head
        is_delimited = file.suffix in _TABLE_SUFFIXES or settings.delimiter
        if head.strip() and (is_delimited or holds_json(head, file.suffix)):
            return self._from_table(file)
        if file.suffix in PAGE_SUFFIXES:
            return iter(_prose(file.visible_text(), settings))
        layout = guess_layout(head, settings, only_file=len(self.sources) == 1)
        self._say(file.name, str(layout))
        return read_passages(self._decoded(file), layout)

    def _decoded(self, file: InputFile) -> Iterator[str]:
        line = 1
        for stretch in file.stretches(LONGEST_PASSAGE):
            if stretch.isascii() or not UNDECODED.search(stretch):
                yield stretch
            elif self._settings.skip_bad_rows:
                self.skipped["bad rows"] += 1
            else:
                raise InputError(f"{file.undecodable(line, stretch)} Or add --skip-bad-rows.")
            line += stretch.endswith("\n")

    def _from_table(self, source: Source) -> Iterator[Passage]:
        """A table's passages. Each row is a document."""
        settings, problems = self._settings, list[Problem]()
        rows = Unlabelled(Embed, source, settings, UNKNOWN)
        self._say(rows.table.source, f"a document is a row's {listed(rows.text_columns)}")
        from_wikiextractor = {"url", "title", "text"} <= set(rows.table.header)
        for record in (record for part in rows.parts(problems) for record in part.records):
            yield Passage("", starts_document=True)
            text = f"{record.text}\n{record.pair or ''}"
            yield from _prose(html.unescape(text) if from_wikiextractor else text, settings)
        report_problems(rows.table.source, problems, settings.skip_bad_rows)
        self.skipped["bad rows"] += len(problems)

    def _say(self, name: str, how: str) -> None:
        if how not in self._said:
            self._said.add(how)
            others = " and files like it" if len(self.sources) > 1 else ""
            note(f"{name}{others}: {how}.")


def _prose(text: str, settings: CorpusSettings) -> Iterable[Passage]:
    parts = (part for line in text.split("\n") for part in cut_text(line))
    return (Passage(part, is_sentence=settings.lines == "sentences") for part in parts)


def _expanded(source: Source, out: Path | None) -> list[Source]:
    if not isinstance(source, str | os.PathLike) or str(source).startswith(HUB_PREFIX):
        return [source]
    path = Path(source).expanduser()
    if str(source) == "-" or (os.path.exists(path) and not path.is_dir()):  # noqa: PTH110
        return [path]
    # glob passes over hidden files and folders, such as .git.
    pattern = str(Path(glob.escape(str(path)), "**")) if os.path.isdir(path) else str(path)  # noqa: PTH112
    matches = [Path(name) for name in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    ours = None if out is None or path.resolve().is_relative_to(out.resolve()) else out.resolve()
    files = [m for m in matches if m.is_file() and not (ours and m.resolve().is_relative_to(ours))]
    # Vocabularies, prepared corpora and models are no part of the text beside them.
    made = {file.parent for file in files if file.name == "tokenizer_config.json"}
    files = [file for file in files if made.isdisjoint(file.parents)]
    if not files:
        raise InputError(f"Found no file at {str(source)[:200]}. Check the path or the pattern.")
    return list(files)
