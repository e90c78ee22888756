"""Results to a file: JSON Lines, a table beside the input's columns, or one matrix."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertie.errors import InputError
from bertie.files import whole_file
from bertie.formats.numbers import looks_numeric

_TABLE_DELIMITERS = {".csv": ",", ".tsv": "\t"}
TABLE_SUFFIXES = tuple(_TABLE_DELIMITERS)


def check_destination(out: Path, suffixes: Sequence[str], source: Any) -> None:
    if out.suffix.lower() not in suffixes or (out.is_dir() if out.suffix else out.is_file()):
        kinds = ", ".join(filter(None, suffixes)) + ", or a folder" * ("" in suffixes)
        raise InputError(f"--out must be a file that ends in {kinds}, not {out}.")
    if isinstance(source, str | Path) and Path(source).resolve() == out.resolve():
        raise InputError(f"--out would replace the input, {out}. Choose another name.")


def to_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
    # Half a surrogate pair cannot be written as UTF-8, but its escape can.
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def write_objects(out: Path, results: Iterable[Mapping[str, Any]]) -> None:
    """An object a line. In a `.json` file they also form one list, so that it is valid JSON."""
    as_list = out.suffix.lower() == ".json"
    with whole_file(out) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.write("[\n" * as_list)
        for index, result in enumerate(results):
            file.write("," * (as_list and index > 0) + to_json(result) + "\n")
        file.write("]\n" * as_list)


def write_matrix(out: Path, matrix: np.ndarray[Any, Any]) -> None:
    with whole_file(out) as partial, partial.open("wb") as file:
        np.save(file, matrix)


def write_table(
    out: Path,
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    results: Sequence[Mapping[str, Any]],
) -> None:
    """Every input column, then the results. The scores of all classes are left to JSON."""
    keys = list(dict.fromkeys(key for result in results for key in result if key != "scores"))
    header = list(columns)
    for name in keys:
        while name in header:
            name = "predicted_" + name
        header.append(name)
    # Excel reads UTF-8 only after a byte-order mark.
    with (
        whole_file(out) as partial,
        partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=_TABLE_DELIMITERS[out.suffix.lower()])
        writer.writerow(map(_sheet_cell, header))
        for cells, result in zip(rows, results, strict=True):
            writer.writerow(map(_sheet_cell, [*cells, *map(result.get, keys)]))


def _sheet_cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        return to_json(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + value if is_formula and not looks_numeric(value) else value
