"""A second block of features beside the encoder's vector, and the linear head on it.

Its inputs are a table's side columns, how far a pair's texts overlap, or the words of a long text.
It is all JSON, and runs on NumPy alone, as the slim install requires.
"""

import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.features import FEW_VALUES
from bertie.formats.tables.records import Record
from bertie.words import normalised, words

Side = Mapping[str, Any]  # its fitted `inputs`, and the `weight` and `bias` of its head
Input = Mapping[str, Any]  # a `kind`, any `column`, and what fitting has found

OVERLAP: Input = {"kind": "overlap"}
WORDS: Input = {"kind": "words"}
_FEWEST_ROWS, _MOST_VALUES = 3, 200  # for a value to have a flag, and so to be stored
_QUANTILES = np.linspace(0.05, 0.95, 10)
_BUMPS = np.linspace(0, 1, 5)  # along a number's rank, so that its effect need not be a line
_BUCKETS = 2048  # that words are hashed into, so that the folder holds none of them
_DAYS_A_YEAR = 365.2425


def fitted_input(given: Input, records: Sequence[Record]) -> Input:
    """The input with all that it needs to know of the rows to learn from."""
    if given["kind"] == "words":
        having = np.bincount(np.concatenate([_buckets(r.text) for r in records]), None, _BUCKETS)
        rarity = np.log((1 + len(records)) / (1 + having)) * (having >= _FEWEST_ROWS)
        return {**given, "rarity": rarity.round(2).tolist()}
    if "column" not in given:
        return given
    counts = Counter(value for value in _values(given, records) if value is not None)
    common = [value for value, rows in counts.most_common(_MOST_VALUES) if rows >= _FEWEST_ROWS]
    if given["kind"] == "category" or not counts:
        return {**given, "values": sorted(common)}
    knots = np.quantile(np.array(list(counts.elements())), _QUANTILES)
    if len(counts) <= FEW_VALUES and given["kind"] == "number":
        return {**given, "values": sorted(common), "knots": np.unique(knots).tolist()}
    # Rounded to a tenth of the gap to a neighbour, so that no knot is one row's own value.
    knots = np.unique(knots)
    steps = 10 ** np.floor(np.log10(np.gradient(knots) / 2)) if len(knots) > 1 else 1
    return {**given, "knots": np.unique(np.round(knots / steps) * steps).tolist()}


def side_matrix(inputs: Sequence[Input], records: Sequence[Record]) -> Array:
    """[records, features]. A value that is new sets no flag."""
    return np.hstack([_block(each, records) for each in inputs], dtype=np.float32)


def side_logits(side: Side, records: Sequence[Record]) -> Array:
    return side_matrix(side["inputs"], records) @ np.array(side["weight"]).T + side["bias"]


def scaled_side(side: Side, factor: float | Array) -> Side:
    """With its logits, or each of them, multiplied."""
    weight, bias = (np.array(side["weight"]).T * factor).T, np.array(side["bias"]) * factor
    return {**side, "weight": weight.tolist(), "bias": bias.tolist()}


def _values(given: Input, records: Sequence[Record]) -> list[Any]:
    return [(record.features or {}).get(given["column"]) for record in records]


def _block(given: Input, records: Sequence[Record]) -> Array:
    if given["kind"] == "overlap":
        return np.array([_overlap(record.text, record.pair or "") for record in records])
    if given["kind"] == "words":
        block = np.zeros((len(records), _BUCKETS))
        for row, record in zip(block, records, strict=True):
            row[_buckets(record.text)] = 1
        return block * given["rarity"]
    values, flagged = _values(given, records), [None, *given.get("values", ())]
    parts = [np.array(values, object)[:, None] == np.array(flagged, object)]
    if knots := given.get("knots"):
        numbers = np.array(values, float)[:, None]
        ranks = np.interp(numbers, knots, np.linspace(0, 1, len(knots)))
        bumps = (1 - np.abs(ranks - _BUMPS) / _BUMPS[1]).clip(min=0)
        parts += [2 * (ranks - 0.5), bumps[:, : 0 if "values" in given else None] / 2]
    if knots and given["kind"] == "date":
        angle = 2 * np.pi * numbers / _DAYS_A_YEAR
        parts += [np.floor(numbers) % 7 == np.arange(7), np.sin(angle) / 2, np.cos(angle) / 2]
    return np.nan_to_num(np.hstack(parts, dtype=np.float64))


@lru_cache(2**16)
def _overlap(first: str, second: str) -> tuple[float, ...]:
    """The shares of runs of letters, of words and of codes that two texts have in common."""
    texts = [normalised(first), normalised(second)]
    solid = [re.sub(r"\W+", "", text) for text in texts]
    runs = [{s[n : n + size] for size in (3, 4, 5) for n in range(len(s))} for s in solid]
    named = [set(words(text)) for text in texts]
    # A model's number is the same with hyphens or without.
    codes = [
        {re.sub(r"\W+", "", word) for word in text.split() if re.search(r"\d", word)}
        for text in texts
    ]
    shared = [
        code for own, other in zip(codes, solid[::-1], strict=True) for code in own if code in other
    ]
    every, longest = sum(map(len, codes)), max(map(len, shared), default=0)
    return (
        len(runs[0] & runs[1]) / max((len(runs[0]) * len(runs[1])) ** 0.5, 1),
        len(named[0] & named[1]) / max(len(named[0] | named[1]), 1),
        len(named[0] & named[1]) / max(min(map(len, named)), 1),
        min(longest / 8, 1),
        len(shared) / max(every, 1),
        float(all(codes) and not shared),
    )


@lru_cache(2**12)
def _buckets(text: str) -> Array:
    hashes = [zlib.crc32(word.encode(errors="replace")) % _BUCKETS for word in set(words(text))]
    return np.unique(np.array(hashes, np.int64))
