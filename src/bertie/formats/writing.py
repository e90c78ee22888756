"""Results to a file: JSON Lines, or one matrix."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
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


def require_replaceable(
    out: Path, overwrite: bool, is_earlier_result: Callable[[Path], bool]
) -> None:
    """A command may replace its own earlier result, but any other file only with `overwrite`."""
    if overwrite or not out.exists() or (out.is_file() and not out.stat().st_size):
        return
    if not is_earlier_result(out):
        raise InputError(
            f"{out} exists, and is not an earlier result of this command. Choose another --out, or "
            "replace it with --overwrite."
        )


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
