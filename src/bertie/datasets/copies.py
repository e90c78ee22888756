"""Near copies: texts that differ only in their marks, a prefix, a greeting, or a few of many words.

Each text gets a MinHash sketch of its pairs of neighbouring words (Broder 1997). Only texts that
share a band of their sketches are compared, so the time is linear in the rows.
"""

import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertie.batch import Array, offsets_of
from bertie.formats.tables.records import Record
from bertie.words import is_unspaced_run, normalised, words

_HASHES, _BAND = 48, 3
# The share of their pairs of words that two near copies have in common. A changed word may make
# another example, so it takes more of them than does a greeting or a signature that is only added.
_ALIKE, _ALIKE_IF_ADDED = 0.875, 0.6
_FEWEST_PAIRS = 5  # in a shorter text every word matters, so all of them have to agree
# Words that so many different texts have are a footer or a template, and make no copy.
_BOILERPLATE_SHARE, _BOILERPLATE_TEXTS = 0.05, 12
_REPLY = re.compile(
    r"^(\s*(re|fwd?|aw|wg|tr|rv|sv|vs|enc|res|antw|回复|转发)\s*(\[\d+\])?\s*[:\uff1a])+", re.I
)
# In a short text these are too large a share for the sketches to overlook.
_GREETING = "hi|hello|hey|dear|hallo|hola|bonjour|ciao|please"
_SIGN_OFF = "(many )?thanks|thank you|thx|cheers|((best|kind) )?regards|danke|gracias|merci|please"
_COURTESIES = re.compile(f"^(({_GREETING}) )+|( ({_SIGN_OFF})){{1,3}}$")
_EMOJI = re.compile("[\u2600-\u27bf\U0001f300-\U0001faff]")
# Stored fingerprints depend on these, so no random generator may supply them.
_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, n + 2, 2**64) for n in range(_HASHES)], np.uint64)


class Sketches(NamedTuple):
    values: Array  # [rows, texts of a row, hashes]
    boilerplate: Array  # the hashes of the pairs of words that were left out


def copy_groups(records: Sequence[Record]) -> Array:
    """A number for each record, which its near copies share."""
    return groups_of(sketched(records).values)


def sketched(records: Sequence[Record], boilerplate: Array | None = None) -> Sketches:
    """Sketches can be compared only if they leave out the same `boilerplate`."""
    seconds = [" ".join([record.pair or "", *record.choices]) for record in records]
    texts = [record.own_text for record in records] + (seconds if any(seconds) else [])
    distinct: dict[str, int] = {}
    keys = {text: _key(text) for text in dict.fromkeys(texts)}
    places = [distinct.setdefault(keys[text], len(distinct)) for text in texts]
    owners, pairs = _word_pairs(list(distinct))
    if boilerplate is None:
        boilerplate = _boilerplate(owners, pairs, len(distinct))
    is_own = ~np.isin(pairs, boilerplate)
    values = _min_hashes(owners[is_own], pairs[is_own], list(distinct))[places]
    sides = values.reshape(1 + any(seconds), len(records), _HASHES)
    return Sketches(np.ascontiguousarray(sides.swapaxes(0, 1)), boilerplate)


def groups_of(values: Array) -> Array:
    """The groups that some sketches form. A pair is a copy only if each of its texts is."""
    from scipy.sparse import coo_array, csgraph

    rows, links = len(values), []
    if not rows:
        return np.zeros(0, np.int64)
    for start in range(0, _HASHES, _BAND):
        band = values[:, :, start : start + _BAND].reshape(rows, -1)
        keys = band @ _MULTIPLIERS[: band.shape[1]]
        _, firsts, buckets = np.unique(keys, return_index=True, return_inverse=True)
        later = np.flatnonzero(firsts[buckets] != np.arange(rows))
        first = firsts[buckets[later]]
        links.append(np.stack([first, later])[:, _are_alike(values[first], values[later])])
    ends = np.hstack(links)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (rows, rows))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], np.int64)


def _are_alike(ours: Array, theirs: Array) -> Array:
    # Words that are added can only lower a minimum.
    is_added = (ours <= theirs).all(2) | (ours >= theirs).all(2)
    return np.all((ours == theirs).mean(2) >= np.where(is_added, _ALIKE_IF_ADDED, _ALIKE), 1)


def _key(text: str) -> str:
    key = _COURTESIES.sub("", " ".join(words(_REPLY.sub("", text))))
    if not text.isascii():
        found = [part for w in key.split() for part in (w if is_unspaced_run(w) else [w])]
        key = " ".join(found + _EMOJI.findall(text))
    return key or normalised(text)


def _hashed(texts: Sequence[str]) -> Array:
    hashes = (zlib.crc32(text.encode("utf-8", "replace")) for text in texts)
    return np.fromiter(hashes, np.uint64, len(texts))


def _word_pairs(keys: Sequence[str]) -> tuple[Array, Array]:
    """Each pair of neighbouring words: the number of its text, and its hash."""
    owners = np.repeat(np.arange(len(keys)), [key.count(" ") + 1 for key in keys])
    hashes = _hashed(" ".join(keys).split(" ") if keys else [])
    within = owners[1:] == owners[:-1]
    return owners[1:][within], (hashes[:-1] << 32 | hashes[1:])[within]


def _boilerplate(owners: Array, pairs: Array, texts: int) -> Array:
    _, once = np.unique(pairs + owners.astype(np.uint64) * _MULTIPLIERS[0], return_index=True)
    found, counts = np.unique(pairs[once], return_counts=True)
    return found[counts > max(_BOILERPLATE_SHARE * texts, _BOILERPLATE_TEXTS)]


def _min_hashes(owners: Array, pairs: Array, keys: Sequence[str]) -> Array:
    """[texts, hashes], as the top 16 bits of each."""
    counts = np.bincount(owners, minlength=len(keys))
    is_long = counts >= _FEWEST_PAIRS
    pairs, starts = pairs[is_long[owners]], offsets_of(counts[is_long])[:-1]
    pairs = pairs * _MULTIPLIERS[0]
    pairs ^= pairs >> 32
    lowest = _hashed(keys)[:, None] * _MULTIPLIERS
    for number, multiplier in enumerate(_MULTIPLIERS if len(starts) else ()):
        lowest[is_long, number] = np.minimum.reduceat(pairs * multiplier, starts)
    return (lowest >> 48).astype(np.uint16)
