"""Results to a file: whether it may be replaced, and JSON Lines or one matrix in it."""

import json
import os
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bertie.errors import InputError
from bertie.files import whole_file


def check_destination(out: Path, suffixes: Sequence[str], source: Any) -> None:
    if out.suffix.lower() not in suffixes or (out.is_dir() if out.suffix else out.is_file()):
        kinds = ", ".join(suffix or "or a folder" for suffix in suffixes)
        raise InputError(f"--out must be a file that ends in {kinds}, not {out}.")
    if isinstance(source, str | Path) and Path(source).expanduser().resolve() == out.resolve():
        raise InputError(f"--out would replace the input, {out}. Choose another name.")


def require_replaceable(out: Path, overwrite: bool, verb: str) -> None:
    """A verb may replace its own untouched result, but any other file only with `overwrite`."""
    if not (overwrite or not out.exists() or not out.stat().st_size or is_sealed(out, verb)):
        raise InputError(
            f"{out} exists, and is not an earlier result of this command, or has been changed or "
            "copied since. Choose another --out, or replace it with --overwrite."
        )


def seal(path: Path, verb: str) -> None:
    """Marks a result as untouched: the microseconds of the file's time become its checksum.

    That takes no second file, and no place in any format. A copy, or a file system with coarser
    times, loses the mark, and then the file is only taken for someone's own.
    """
    with suppress(OSError):
        moment = ((int(time.time()) - 1) * 10**6 + _checksum(path, verb)) * 1000
        os.utime(path, ns=(moment, moment))


def is_sealed(path: Path, verb: str) -> bool:
    """Whether the verb wrote this file, and nobody has changed it since."""
    return path.is_file() and path.stat().st_mtime_ns // 1000 % 10**6 == _checksum(path, verb)


def _checksum(path: Path, verb: str) -> int:
    checksum = zlib.crc32(verb.encode())
    with path.open("rb") as file:
        while block := file.read(2**16):
            checksum = zlib.crc32(block, checksum)
    return checksum % 10**6


def require_no_corrections(out: Path, overwrite: bool) -> None:
    """A file that is written for people to correct is replaced only with `overwrite`."""
    if out.exists() and not overwrite:
        raise InputError(
            f"{out} exists, and may hold your corrections. Choose another --out, or add "
            "--overwrite."
        )


def to_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=_plain)
    # Half a surrogate pair cannot be written as UTF-8, but its escape can.
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def write_objects(out: Path, results: Iterable[Mapping[str, Any]]) -> None:
    """An object a line. In a `.json` file they also form one list, so that it is valid JSON."""
    as_list = out.suffix.lower() == ".json"
    with whole_file(out) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        opening, separator, closing = ("[\n", ",", "]\n") if as_list else ("", "", "")
        file.write(opening)
        for index, result in enumerate(results):
            file.write(f"{separator if index else ''}{to_json(result)}\n")
        file.write(closing)


def write_matrix(out: Path, matrix: np.ndarray[Any, Any]) -> None:
    with whole_file(out) as partial, partial.open("wb") as file:
        np.save(file, matrix)


def _plain(value: Any) -> Any:
    """Arrays as lists, and a sheet's dates or Parquet's decimals as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
