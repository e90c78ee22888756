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
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from bertie.batch import within_budget
from bertie.errors import InputError
from bertie.formats.tables.limits import LONGEST_RECORD, too_long
from bertie.notes import note

_KINDS = {
    b"PK\x03\x04": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
    b"PAR1": "Parquet file",
    b"%PDF-": "PDF",
}
# Hardly any program writes these, and on a short file they would win over the common ones.
_RARE_ENCODINGS = (
    "iso8859-3",
    "iso8859-4",
    "iso8859-10",
    "iso8859-13",
    "iso8859-14",
    "iso8859-15",
    "cp737",
)
# Such a line is the same in every encoding, and would drown a few accents in a long file.
_PLAIN = re.compile(rb"[\x01-\x1a\x1c-\x7f]*")
_SAMPLE_LINES = 200
_HEAD_CHARACTERS = 2**18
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
        if self.kind != "text":
            raise NotTextError(f"{self.name} is a {self.kind}. Save its text as UTF-8, or as CSV.")
        doubled = b"\r\r\n" in self._start  # a CRLF that was converted twice is one line end
        with self.open_bytes() as file:
            try:
                newline = "\n" if doubled else None
                text = io.TextIOWrapper(file, self.encoding, "surrogateescape", newline)
                while line := text.readline(longest):
                    # Files joined end to end have byte-order marks on later lines too.
                    yield line.replace("\r", "").lstrip("\ufeff")
            except (UnicodeError, LookupError) as error:
                raise InputError(
                    f"{self.name} cannot be read as {self.encoding} ({error}). Name its --encoding."
                ) from None

    def lines(self, longest: int = LONGEST_RECORD) -> Iterator[str]:
        for number, line in enumerate(self.stretches(longest + 2), 1):
            line = line.removesuffix("\n").removesuffix("\x1a")
            if len(line) > longest:
                raise too_long(self.name, number)
            if not line.isascii() and UNDECODED.search(line):
                raise self.undecodable(number)
            yield line

    def text(self) -> str:
        return "\n".join(self.lines(sys.maxsize - 2))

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

    def undecodable(self, line: int) -> InputError:
        return InputError(
            f"{self.name}, line {line}: this is not {self.encoding}. Correct the line, or name the "
            "file's encoding with --encoding."
        )

    @cached_property
    def encoding(self) -> str:
        if self._stated_encoding:
            return self._stated_encoding
        with self.open_bytes() as file:
            lines = filterfalse(_PLAIN.fullmatch, iter(partial(file.readline, 4096), b""))
            sample = b"".join(islice(lines, _SAMPLE_LINES))
        found = chardet.detect(sample, prefer_superset=True, exclude_encodings=_RARE_ENCODINGS)
        name = found["encoding"] or "utf-8"
        if not name.lower().startswith("utf"):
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
