"""A user's file as bytes and as lines, whatever its compression, encoding and line ends."""

import io
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from bertie.batch import within_budget
from bertie.errors import InputError
from bertie.formats.tables.markup import PAGE_SUFFIXES, visible_text
from bertie.formats.tables.table import LONGEST_RECORD, too_long
from bertie.notes import note

_KINDS = {
    b"PK\x03\x04": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
    b"PAR1": "Parquet file",
    b"%PDF-": "PDF",
}
# Those that programs still write. On a short file, a rarer one would win by chance.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("utf-32-le", "utf-32-be", *(f"cp{page}" for page in range(1250, 1259)), "cp874"),
    *("cp932", "euc_jis_2004", "iso2022_jp_2", "gb18030", "big5hkscs", "cp949"),
    *("iso8859-1", "iso8859-2", "koi8-r", "mac-roman", "cp850", "cp852", "cp866"),
)
# Such a line is the same in every encoding, and would drown a few accents in a long file.
_PLAIN = re.compile(rb"[\x01-\x1a\x1c-\x7f]*")
_SAMPLE_LINES = 200
_WESTERN, _LEAST_CONFIDENCE = "Windows-1252", 0.05
_HEAD_CHARACTERS, _BLOCK_CHARACTERS = 2**18, 2**15
UNDECODED = re.compile("[\udc80-\udcff]")


class NotTextError(InputError):
    """The file is whole, but of another kind."""


class InputFile:
    """A file or a pipe that is opened once, and can then be read any number of times."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.name = "standard input" if str(path) == "-" else str(path)
        self.suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix
        self._stated_encoding = encoding
        with self._explained():
            self._file: IO[bytes] = sys.stdin.buffer if str(path) == "-" else path.open("rb")
            if str(path) == "-" or not self._file.seekable():
                pipe, self._file = self._file, tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(pipe, self._file)
        weakref.finalize(self, self._file.close)
        with self.open_bytes() as file:
            self._start = file.read(4096)
        kinds = (kind for magic, kind in _KINDS.items() if self._start.startswith(magic))
        self.kind = next(kinds, "text")

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """The content from its start, decompressed."""
        cursor = io.BufferedReader(_Cursor(self._file), 2**16)
        with self._explained(), xopen(cursor, "rb", threads=0) as file:
            yield file

    def stretches(self, longest: int) -> Iterator[str]:
        """Lines with their line feeds, a longer one in parts. Bad bytes match `UNDECODED`."""
        with self._opened_as_text() as text:
            while line := text.readline(longest):
                yield line.replace("\r", "").lstrip("\ufeff")

    @contextmanager
    def _opened_as_text(self) -> Iterator[IO[str]]:
        if self.kind != "text":
            raise NotTextError(f"{self.name} is a {self.kind}. Save its text as UTF-8, or as CSV.")
        doubled = b"\r\r\n" in self._start  # a CRLF that was converted twice is one line end
        with self.open_bytes() as file:
            try:
                newline = "\n" if doubled else None
                yield io.TextIOWrapper(file, self.encoding, "surrogateescape", newline)
            except (UnicodeError, LookupError) as error:
                raise InputError(
                    f"{self.name} cannot be read as {self.encoding} ({error}). Name its --encoding."
                ) from None

    def lines(self, longest: int = LONGEST_RECORD) -> Iterator[str]:
        return chain.from_iterable(self._blocks_of_lines(longest))

    def _blocks_of_lines(self, longest: int) -> Iterator[list[str]]:
        number = 1
        with self._opened_as_text() as text:
            while block := text.read(_BLOCK_CHARACTERS):
                block += "" if block.endswith("\n") else text.readline(longest + 2)
                lines = block.replace("\r", "").removesuffix("\n").split("\n")
                is_odd = "\x1a" in block or "\ufeff" in block
                is_odd |= not block.isascii() and bool(UNDECODED.search(block))
                if is_odd or len(block) > longest:
                    yield from ([self._checked(n, x, longest)] for n, x in enumerate(lines, number))
                else:
                    yield lines
                number += len(lines)

    def _checked(self, number: int, line: str, longest: int) -> str:
        # Files joined end to end have byte-order marks on later lines too.
        line = line.lstrip("\ufeff").removesuffix("\x1a")
        if len(line) > longest:
            raise too_long(self.name, number)
        if UNDECODED.search(line):
            raise self.undecodable(number, line)
        return line

    def text(self) -> str:
        return "\n".join(self.lines(sys.maxsize - 2))

    def visible_text(self) -> str:
        """The text, or for a web page what a reader would see of it."""
        is_page = self.head.lstrip().lower().startswith(("<!doctype html", "<html"))
        return visible_text(self.text()) if is_page or self.suffix in PAGE_SUFFIXES else self.text()

    def exact_text(self) -> str:
        """The text with its own line ends, for offsets that count them."""
        self.text()  # which refuses bad bytes by their line
        with self.open_bytes() as file:
            return file.read().decode(self.encoding).removeprefix("\ufeff")

    @cached_property
    def head(self) -> str:
        """The start of the text, for telling its format."""
        runs = within_budget(self.stretches(_HEAD_CHARACTERS), len, _HEAD_CHARACTERS)
        head = "".join(next(runs, ()))
        if head.count("\0") > len(head) // 100 + 3:
            raise NotTextError(
                f"{self.name} is not text. Save it as UTF-8, or name its --encoding."
            )
        return head

    def undecodable(self, line: int, content: str) -> InputError:
        place = next(UNDECODED.finditer(content)).start()
        shown = UNDECODED.sub("\ufffd", content[max(place - 30, 0) : place + 30].strip())
        return InputError(
            f"{self.name}, line {line}: this is not {self.encoding}: {shown!r}. Correct the line, "
            "or name the file's encoding, such as --encoding 'cp1252'."
        )

    @cached_property
    def encoding(self) -> str:
        """The one that chardet is sure of. In doubt it is UTF-8, so that `lines` stops."""
        if self._stated_encoding:
            return self._stated_encoding
        with self.open_bytes() as file:
            lines = filterfalse(_PLAIN.fullmatch, iter(partial(file.readline, 4096), b""))
            sample = list(islice(lines, _SAMPLE_LINES))
        # One stray byte rules out UTF-8 for chardet, however many lines show it.
        whole = [line for line in sample if not line.isascii() and _is_utf8(line)]
        content = b"".join(whole if len(whole) > len(sample) / 10 else sample)
        ranked = chardet.detect_all(
            content, ignore_threshold=True, prefer_superset=True, include_encodings=_ENCODINGS
        )
        name, confidence = ranked[0]["encoding"] or "utf-8", ranked[0]["confidence"]
        if name.lower().startswith("utf"):
            return name
        western = max((r["confidence"] for r in ranked if r["encoding"] == _WESTERN), default=0)
        is_sure = confidence > max(_LEAST_CONFIDENCE, western / 0.75)
        if not is_sure and content.decode(name, "replace") != content.decode(_WESTERN, "replace"):
            return "utf-8"
        note(f"{self.name} is not UTF-8: read as {name}. If that is wrong, use --encoding.")
        return name

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InputError(f"There is no file {self.name}. Check the path.") from None
        except InputError:
            raise
        except Exception as error:  # each decompressor has errors of its own
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self.name} cannot be read ({cause}). Name a whole, readable file."
            ) from None


def _is_utf8(line: bytes) -> bool:
    return not UNDECODED.search(line.decode("utf-8", "surrogateescape"))


class _Cursor(io.RawIOBase):
    """A reader with its own place in a file that others share."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._place)
        self._place = self._file.seek(offset, whence)
        return self._place

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._place)
        content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        self._place += len(content)
        return len(content)
