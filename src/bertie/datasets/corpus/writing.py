"""Tokenising a corpus once, in memory that does not grow with it."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Array, within_budget
from bertie.datasets.checks import POOR_UNKNOWN_RATE
from bertie.datasets.corpus.reading import RawCorpus
from bertie.datasets.corpus.shards import CORPUS_FILES, FORMAT_VERSION, INDEX_TYPE, MANIFEST, Corpus
from bertie.errors import InputError, counted
from bertie.files import write_json
from bertie.model.hub import TOKENIZER_FILES
from bertie.model.tokenizer import Tokenizer
from bertie.notes import note, warn
from bertie.staging import staged_folder

SHARD_TOKENS = 2**28
# Text without full stops would otherwise be one sentence, of which a pair keeps a fraction.
_LONGEST_SENTENCE = 512
_BATCH_CHARACTERS = 2**19
_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS = 0.02, 1_000_000
_FEWEST_TO_HOLD_OUT_FROM = 4

_Sentence = tuple[str, bool]  # and whether it begins a document


def tokenise(
    raw: RawCorpus, tokenizer: Tokenizer, out: Path, share: float | None, groups_copies: bool = True
) -> dict[str, Any]:
    """Writes a prepared corpus that holds out a `share` of its documents. Returns its manifest."""
    held_share = _HELD_OUT_SHARE if share is None else share
    with staged_corpus(out) as staging:
        manifest = _write_corpus(raw, tokenizer, staging, held_share, groups_copies)
    found = [counted(manifest[f"{unit}s"], unit) for unit in ("document", "sentence", "token")]
    message = f"Found {', '.join(found)}."
    if manifest["copies"]:
        message += f" Copies of an earlier document: {manifest['copies']:,}."
    if share != 0:
        message += f" Held out {counted(manifest['held_out_documents'], 'document')}."
    if skipped := [f"{kind} {count:,}" for kind, count in manifest["skipped"].items()]:
        message += f" Skipped: {', '.join(skipped)}."
    note(message)
    if (unknown := manifest["unknown_tokens"] / manifest["tokens"]) > POOR_UNKNOWN_RATE:
        warn(f"{unknown:.0%} of tokens are [UNK]. Use --vocab=multilingual, or bertie vocab.")
    return manifest


def staged_corpus(out: Path, marker: str = MANIFEST) -> AbstractContextManager[Path]:
    """A scratch folder, whose files replace the corpus in `out` only if the block finishes."""
    shards = [p.name for p in out.glob("tokens-*.bin") if re.fullmatch(r"tokens-\d+\.bin", p.name)]
    return staged_folder(out, marker, [*CORPUS_FILES, *TOKENIZER_FILES, *shards])


def _write_corpus(
    raw: RawCorpus, tokenizer: Tokenizer, out: Path, share: float, groups_copies: bool
) -> dict[str, Any]:
    """Fills the empty folder `out`, and returns the manifest."""
    writer = _Writer(out, tokenizer.size)
    for batch, pieces in _tokenised(raw, tokenizer):
        writer.add(batch, pieces)
    if not writer.tokens:
        raise InputError("The corpus has no text. Check the files, and for a table --text.")
    writer.finish()
    skipped = raw.skipped.copy()
    skipped["empty documents"] = writer.documents_seen - writer.documents
    skipped["sentences without tokens"] = writer.empty_sentences
    unknown = 0 if tokenizer.unknown_id is None else int(writer.counts[tokenizer.unknown_id])
    manifest = {
        "format": FORMAT_VERSION,
        "documents": writer.documents,
        "sentences": writer.sentences,
        "tokens": writer.tokens,
        "unknown_tokens": unknown,
        "skipped": dict(+skipped),
        "dtype": writer.dtype.str,
        "shard_tokens": SHARD_TOKENS,
    }

    corpus = Corpus(out, manifest)
    originals = _originals(corpus) if groups_copies else np.arange(writer.documents)
    manifest["copies"] = len(originals) - len(np.unique(originals))
    held = _hold_out(originals, min(share, _MOST_HELD_OUT_TOKENS / writer.tokens))
    counts = writer.counts
    for start, end in map(corpus.token_range, held):
        for place in range(start, end, _BATCH_CHARACTERS):
            np.subtract.at(counts, corpus.tokens(place, min(place + _BATCH_CHARACTERS, end)), 1)
    writer.append("held-out.bin", held)
    writer.append("counts.bin", counts)
    manifest |= {
        "held_out_documents": len(held),
        "held_out_tokens": writer.tokens - int(counts.sum()),
        "digest": writer.digest.hexdigest(),
    }
    tokenizer.save(out, 512)
    write_json(out / MANIFEST, manifest)
    return manifest


def _tokenised(
    raw: RawCorpus, tokenizer: Tokenizer
) -> Iterator[tuple[list[_Sentence], list[list[int]]]]:
    """Batches of sentences with their token ids. One is tokenised while the next is read."""

    def sentences() -> Iterator[_Sentence]:
        for passage in raw.passages():
            if passage.starts_document:
                yield "", True
            yield from ((sentence, False) for sentence in raw.sentences(passage))

    with ThreadPoolExecutor(1) as pool:
        waiting = None
        for batch in within_budget(sentences(), lambda s: len(s[0]) + 50, _BATCH_CHARACTERS):
            started = batch, pool.submit(tokenizer.ids_after_space, [text for text, _ in batch])
            if waiting:
                yield waiting[0], waiting[1].result()
            waiting = started
        if waiting:
            yield waiting[0], waiting[1].result()


class _Writer:
    def __init__(self, out: Path, vocabulary_size: int) -> None:
        self._out = out
        self._document_is_new = True
        self.dtype = np.dtype("<u2" if vocabulary_size <= 2**16 else "<u4")
        self.counts = np.zeros(vocabulary_size, dtype=np.int64)
        self.digest = hashlib.sha256()
        self.tokens = self.sentences = self.documents = 0
        self.documents_seen = self.empty_sentences = 0

    def add(self, batch: list[_Sentence], pieces: list[list[int]]) -> None:
        sentence_starts: list[int] = []
        document_starts, place = [], self.tokens
        for (text, begins), ids in zip(batch, pieces, strict=True):
            self._document_is_new |= begins
            self.documents_seen += begins
            self.empty_sentences += bool(text) and not ids
            if ids and self._document_is_new:
                document_starts.append(self.sentences + len(sentence_starts))
                self._document_is_new = False
            sentence_starts += range(place, place + len(ids), _LONGEST_SENTENCE)
            place += len(ids)
        self.append("sentences.bin", sentence_starts)
        self.append("documents.bin", document_starts)
        self.sentences += len(sentence_starts)
        self.documents += len(document_starts)

        tokens = np.fromiter(chain.from_iterable(pieces), self.dtype, place - self.tokens)
        self.counts += np.bincount(tokens, minlength=len(self.counts))
        while len(tokens):
            shard, used = divmod(self.tokens, SHARD_TOKENS)
            fitting, tokens = tokens[: SHARD_TOKENS - used], tokens[SHARD_TOKENS - used :]
            self.append(f"tokens-{shard}.bin", fitting, self.dtype)
            self.tokens += len(fitting)

    def finish(self) -> None:
        self.append("sentences.bin", [self.tokens])
        self.append("documents.bin", [self.sentences])

    def append(self, name: str, values: Array | list[int], dtype: Any = INDEX_TYPE) -> None:
        raw = np.asarray(values, dtype).tobytes()
        self.digest.update(raw)
        with (self._out / name).open("ab") as file:
            file.write(raw)


def _originals(corpus: Corpus) -> Array:
    """For each document, the first that has the same tokens."""
    digests = np.zeros(corpus.manifest["documents"], np.int64)
    for document in range(len(digests)):
        (start, end), digest = corpus.token_range(document), hashlib.blake2b(digest_size=7)
        for place in range(start, end, _BATCH_CHARACTERS):
            digest.update(corpus.tokens(place, min(place + _BATCH_CHARACTERS, end)).tobytes())
        digests[document] = int.from_bytes(digest.digest())
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[groups]


def _hold_out(originals: Array, share: float) -> Array:
    """The documents to hold out, with their copies: none, or at least the two that pairs need."""
    distinct = np.unique(originals)
    if len(distinct) < _FEWEST_TO_HOLD_OUT_FROM or not share:
        return np.zeros(0, dtype=np.int64)
    count = max(round(share * len(distinct)), 2)
    # The split ignores any run's seed, so that runs on one corpus are scored alike.
    chosen = np.random.default_rng(0).choice(distinct, count, replace=False)
    return np.flatnonzero(np.isin(originals, chosen))
