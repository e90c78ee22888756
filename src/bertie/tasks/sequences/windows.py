"""Making token lists fit: cutting, keeping both ends, or sliding windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from bertie.batch import Array, TokenSequence, pair_lengths
from bertie.formats.tables.records import Record
from bertie.model.tokenizer import Tokenizer
from bertie.settings import LongText
from bertie.tasks.columns import Chunk

_SHORTEST_SENTENCE = 4  # tokens

Ids = list[int]
Part = tuple[Ids, Ids | None]  # a text's tokens, and those of any second text


@dataclass(frozen=True, kw_only=True)
class LengthLimit:
    """The longest sequence, and what to do with a text that is longer."""

    max_length: int = 512
    long_text: LongText = "cut"
    stride: int | None = None


def window_starts(length: int, room: int, stride: int) -> range:
    """Windows `stride` apart, up to the first that reaches the end."""
    return range(0, max(length - room, 0) + stride, stride)


def best_windows(length: int, starts: Sequence[int], room: int) -> Array:
    """For each token, the window in which it has the most context, by the original's rule."""
    owners, best = np.zeros(length, dtype=np.int64), np.full(length, -1.0)
    for index, start in enumerate(starts):
        size = min(room, length - start)
        place, span = np.arange(size), slice(start, start + size)
        context = np.minimum(place, size - 1 - place) + 0.01 * size
        owners[span][context > best[span]] = index
        best[span] = np.maximum(best[span], context)
    return owners


def tokenise_pairs(
    records: Sequence[Record], tokenizer: Tokenizer, limit: LengthLimit | None = None
) -> list[Part]:
    """Under a `limit` that cuts, a long text has only the tokens that decide what is kept."""
    enough = limit.max_length if limit and limit.long_text != "windows" else None
    ids = partial(tokenizer.ids, enough=enough, both_ends=bool(limit and limit.long_text != "cut"))
    firsts = ids([record.text for record in records])
    seconds = iter(ids([record.pair for record in records if record.pair is not None]))
    return [
        (first, None if record.pair is None else next(seconds))
        for record, first in zip(records, firsts, strict=True)
    ]


def fitted_chunk(
    records: Sequence[Record],
    limit: LengthLimit,
    tokenizer: Tokenizer,
    repeated: int = 0,
    sentences_beyond: int | None = None,
) -> Chunk:
    """The records, as sequences that fit. Every window of one has its `repeated` first tokens."""
    counts, truncated = [1] * len(records), [False] * len(records)
    texts = [record.text for record in records if record.pair is None]
    room = min(limit.max_length - 2, sentences_beyond or limit.max_length)
    if len(texts) == len(records) and (batch := tokenizer.short_batch(texts, room)):
        return Chunk(records, counts, truncated, (batch.lengths <= 2 + repeated).tolist(), batch)
    shorter = replace(limit, max_length=limit.max_length - repeated)
    wholes, parts = tokenise_pairs(records, tokenizer, limit), list[Part]()
    for n, (first, second) in enumerate(wholes):
        own, truncated[n] = fit_to_length((first[repeated:], second), shorter, tokenizer)
        own = sentence_parts((first, second), first, sentences_beyond, limit, tokenizer) or own
        counts[n] = len(own)
        parts += [(first[:repeated] + a, b) for a, b in own]
    empty = [len(first) <= repeated and not second for first, second in wholes]
    return Chunk(records, counts, truncated, empty, tokenizer.batch(parts))


def fit_to_length(part: Part, limit: LengthLimit, tokenizer: Tokenizer) -> tuple[list[Part], bool]:
    """The parts that stand for a text or a pair, and whether any token was lost."""
    first, second = part
    room = limit.max_length - (2 if second is None else tokenizer.pair_special_tokens)
    lengths = len(first), len(second or ())
    if sum(lengths) <= room:
        return [part], False
    kept = pair_lengths(*lengths, room)
    if limit.long_text != "windows":
        shorten = _both_ends if limit.long_text == "head-tail" else _start
        return [(shorten(first, kept[0]), second and shorten(second, kept[1]))], True

    # In a pair, the longer side slides past the other, which is cut only beyond half the room.
    slides = 1 if lengths[1] >= lengths[0] else 0
    width, long = kept[slides], second if slides and second else first
    starts = window_starts(len(long), width, min(limit.stride or max(width // 2, 1), width))
    windows = [long[start : start + width] for start in starts]
    parts: list[Part] = [
        (first[: kept[0]], window) if slides else (window, second and second[: kept[1]])
        for window in windows
    ]
    return parts, kept[1 - slides] < lengths[1 - slides]


def sentence_parts(
    part: Part, ids: Ids, beyond: int | None, limit: LengthLimit, tokenizer: Tokenizer
) -> list[Part]:
    """A window for each sentence of a text of these `ids`, if it has more than `beyond` of them."""
    if beyond is None or part[1] is not None or len(ids) <= beyond or limit.long_text != "windows":
        return []
    stops, edges = tokenizer.sentence_ends, [0]
    for end in (place for place, piece in enumerate(ids, 1) if piece in stops):
        if end - edges[-1] >= _SHORTEST_SENTENCE and end < len(ids) - 1:
            edges.append(end)
    sentences = (part[0][start:end] for start, end in pairwise([*edges, len(ids)]))
    return [one for each in sentences for one in fit_to_length((each, None), limit, tokenizer)[0]]


def _start(ids: Ids, length: int) -> Ids:
    return ids[:length]


def _both_ends(ids: Ids, length: int) -> Ids:
    """A quarter of the room for the head and the rest for the tail."""
    head = length // 4
    return ids[:head] + ids[len(ids) - (length - head) :]


def read_each_once(
    part: Part, wanted: Array, output: str, limit: LengthLimit, tokenizer: Tokenizer
) -> tuple[list[TokenSequence], list[int], bool]:
    """Sequences that read each `wanted` position of the uncut input where it has most context.

    Also gives the positions in the order in which they are read, and whether any token was lost.
    """
    whole = tokenizer.sequence(*part, {}).ids
    first, second = len(part[0]), len(part[1] or ())
    end = len(whole) - 1
    # Fitting positions in place of ids tells where each token of each window came from.
    second_places = None if part[1] is None else list(range(end - second, end))
    numbered = list(range(1, first + 1)), second_places
    parts, truncated = fit_to_length(numbered, limit, tokenizer)
    between = range(first + 1, end - second)
    windows = [np.array([0, *a, *between, *(b or ()), end]) for a, b in parts]

    owners, best = np.full(len(whole), -1), np.full(len(whole), -1)
    for index, places in enumerate(windows):
        context = np.minimum(np.arange(len(places)), np.arange(len(places))[::-1])
        owners[places[context > best[places]]] = index
        best[places] = np.maximum(best[places], context)
    owners[end] = len(windows) - 1

    sequences, read = [], []
    for index, ((a, b), places) in enumerate(zip(parts, windows, strict=True)):
        rows = np.flatnonzero((owners[places] == index) & wanted[places])
        if len(rows) or not index:
            ids = whole[a].tolist(), None if b is None else whole[b].tolist()
            sequences.append(tokenizer.sequence(*ids, {output: rows}))
            read += places[rows].tolist()
    return sequences, read, truncated
