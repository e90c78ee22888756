"""From a file's bytes to its text."""

import codecs
import gzip
import re
import sys
import zlib
from pathlib import Path

from bertie.errors import InputError
from bertie.notes import note

STANDARD_INPUT = "-"

# UTF-32 first, as its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a plain or gzipped file, with every line end as a line feed."""
    try:
        raw = sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read ({cause}). Name a whole, readable file.") from None
    for start, kind in _NOT_TEXT.items():
        if raw.startswith(start):
            raise InputError(f"{path} is {kind}. Save the table as CSV, TSV or JSON Lines.")

    encoding = encoding or _guess_encoding(raw, path)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not {encoding}. Correct the line, or name the file's "
            "encoding with --encoding."
        ) from None
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from None
    if "\0" in text[:4096]:
        raise InputError(f"{path} is not text. Save it as UTF-8, or name its --encoding.")
    # Files joined end to end have a byte-order mark at the start of later lines too.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text).replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _guess_encoding(raw: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    head = raw[:4096]
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError:
        lenient = raw.decode("utf-8", "replace")
        damaged = lenient.count("\ufffd")
        # Mostly valid UTF-8 is a damaged file, which another encoding would garble throughout.
        if len(lenient) - len(lenient.encode("ascii", "ignore")) - damaged < damaged:
            encoding = _legacy_encoding(raw)
            note(f"{path} is not UTF-8: read as {encoding}. If that is wrong, use --encoding.")
            return encoding
    return "utf-8"


def _legacy_encoding(raw: bytes) -> str:
    # A few accents among ASCII are Western European far more often than detectors think.
    accents = re.findall(rb"[\x80-\xff]+", raw)
    mostly_single = sum(map(len, accents)) < 1.5 * len(accents)
    if mostly_single and not re.search(rb"[\x81\x8d\x8f\x90\x9d]", raw):
        return "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(raw).best()
    return best.encoding if best else "utf-8"
