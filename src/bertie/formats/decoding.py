"""A user's file as bytes and as lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from bertie.errors import InputError
from bertie.formats.limits import LONGEST_RECORD, too_long
from bertie.notes import note

STANDARD_INPUT = "-"

_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip,
    rb"BZh\d1AY&SY": bz2,
    rb"\xfd7zXZ": lzma,
}
_KINDS = {
    b"PK\x03\x04": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
    b"PAR1": "Parquet file",
    b"%PDF-": "PDF",
}
# UTF-32 first, as its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK = 2**20
_SCANNED_BLOCKS = 256
UNDECODED = re.compile("[\udc80-\udcff]")


class NotTextError(InputError):
    """The file is whole, but of another kind."""


class InputFile:
    """Can be read any number of times, even when it is a pipe."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        is_standard_input = str(path) == STANDARD_INPUT
        self.name = "standard input" if is_standard_input else str(path)
        self.suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix
        self._path, self._encoding = path, encoding
        with self._explained():
            if is_standard_input:
                self._keep(sys.stdin.buffer)
            elif not path.is_file():
                with path.open("rb") as pipe:
                    self._keep(pipe)
            with self._path.open("rb") as file:
                start = file.read(16)
        self._codec = next((c for magic, c in _COMPRESSIONS.items() if re.match(magic, start)), io)
        with self.open_bytes() as file:
            self._start = file.read(4096)
        self.kind = next(
            (k for magic, k in _KINDS.items() if self._start.startswith(magic)), "text"
        )

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        with self._explained(), self._codec.open(self._path, "rb") as file:
            yield file

    def stretches(self, longest: int) -> Iterator[str]:
        """Lines with their line feeds, a longer one in parts. Bad bytes match `UNDECODED`."""
        if self.kind != "text":
            raise NotTextError(f"{self.name} is a {self.kind}. Save its text as UTF-8, or as CSV.")
        # A CRLF that was converted twice is still one line end.
        doubled = b"\r\r\n" in self._start
        with self.open_bytes() as file:
            try:
                text = io.TextIOWrapper(
                    file, self.encoding, "surrogateescape", "\n" if doubled else None
                )
                while line := text.readline(longest):
                    # Files joined end to end have byte-order marks on later lines too.
                    yield (line.replace("\r", "") if doubled else line).lstrip("\ufeff")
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

    def head(self, characters: int = 2**18) -> str:
        """The start of the text, for telling its format."""
        parts, size = [], 0
        for stretch in self.stretches(characters):
            parts.append(stretch)
            if (size := size + len(stretch)) >= characters:
                break
        head = "".join(parts)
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
        start = self._start
        if known := self._encoding or next((e for m, e in _MARKS if start.startswith(m)), None):
            return known
        if start.count(0) > len(start) // 4:
            return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        sample = self._lines_beyond_ascii()
        lenient = sample.decode("utf-8", "surrogateescape")
        damaged = len(UNDECODED.findall(lenient))
        # Mostly valid UTF-8 is a damaged file, which another encoding would garble throughout.
        if len(lenient) - len(lenient.encode("ascii", "ignore")) - damaged >= damaged:
            return "utf-8"
        encoding = _legacy_encoding(sample)
        note(f"{self.name} is not UTF-8: read as {encoding}. If that is wrong, use --encoding.")
        return encoding

    def _lines_beyond_ascii(self) -> bytes:
        sample = b""
        with self.open_bytes() as file:
            for _ in range(_SCANNED_BLOCKS):
                block = file.read(_BLOCK) + file.readline(_BLOCK)
                if not block.isascii():
                    sample += b"\n".join(x for x in block.splitlines() if not x.isascii()) + b"\n"
                if not block or len(sample) > _BLOCK // 8:
                    break
        return sample

    def _keep(self, pipe: IO[bytes]) -> None:
        with tempfile.NamedTemporaryFile(prefix="bertie-", delete=False) as copy:
            self._path = Path(copy.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            shutil.copyfileobj(pipe, copy)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InputError(f"There is no file {self.name}. Check the path.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self.name} cannot be read ({cause}). Name a whole, readable file."
            ) from None


def _legacy_encoding(raw: bytes) -> str:
    # A few accents among ASCII are Western European far more often than detectors think.
    runs = re.findall(rb"[\x80-\xff]+", raw)
    if sum(map(len, runs)) < 1.5 * len(runs):
        # Old Macs keep their accented letters where Windows has punctuation or nothing.
        mac_letters = re.findall(rb"[a-z][\x87-\x90\x9a\x9d\x9f][a-z]|[\x81\x8d-\x90\x9d]", raw)
        if not mac_letters:
            return "cp1252"
        if not re.search(rb"[\xe0-\xfc]", raw):
            return "mac_roman"
    from charset_normalizer import from_bytes

    best = from_bytes(raw).best()
    return best.encoding if best else "utf-8"
