"""A prepared corpus on disk, and the memory-mapped view of it.

manifest.json   the format version, the counts and a digest; written last
tokens-N.bin    token ids end to end, without special tokens, `shard_tokens` to a file
sentences.bin   int64: where each sentence starts among the tokens, then their end
documents.bin   int64: where each document starts among the sentences, then their end
held-out.bin    int64: the documents that are kept out of training
counts.bin      int64: how often each token occurs in the other documents
and the tokeniser's own files.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError
from bertie.files import read_json_object
from bertie.model.tokenizer import Tokenizer
from bertie.staging import mend

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_INDEX_FILES = ("sentences.bin", "documents.bin", "held-out.bin", "counts.bin")
CORPUS_FILES = (MANIFEST, "tokens-0.bin", *_INDEX_FILES)
INDEX_TYPE = np.dtype("<i8")


def is_prepared(source: Any) -> bool:
    return isinstance(source, str | Path) and Path(source, "tokens-0.bin").exists()


class Corpus:
    def __init__(self, folder: Path, manifest: dict[str, Any] | None = None) -> None:
        self.folder = folder
        if not (folder / MANIFEST).exists():
            mend(folder)
        self.manifest = manifest or read_json_object(folder / MANIFEST)
        if "format" not in self.manifest:
            raise InputError(f"{folder} was not prepared to the end. Run bertie prepare again.")
        if self.manifest["format"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format {self.manifest['format']}, and this bertie reads up to "
                f"{FORMAT_VERSION}. Upgrade bertie."
            )
        size, total, dtype = (self.manifest[key] for key in ("shard_tokens", "tokens", "dtype"))
        self._shards = [
            self._mapped(f"tokens-{start // size}.bin", min(size, total - start), dtype)
            for start in range(0, total, size)
        ]
        self.sentence_starts = self._mapped("sentences.bin", self.manifest["sentences"] + 1)
        self.document_starts = self._mapped("documents.bin", self.manifest["documents"] + 1)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_folder(self.folder, str(self.folder))

    @cached_property
    def held_out(self) -> Array:
        return self._mapped("held-out.bin", self.manifest["held_out_documents"])

    @cached_property
    def training(self) -> Array:
        return np.delete(np.arange(self.manifest["documents"]), self.held_out)

    @cached_property
    def unigram(self) -> Array:
        """Each token's log-probability in the training documents, with one added to each count."""
        counts = self._mapped("counts.bin", self.tokenizer.size) + 1.0
        return np.log(counts / counts.sum())

    def tokens(self, start: int, end: int) -> Array:
        return self.tokens_at(np.arange(start, end))

    def tokens_at(self, places: Array) -> Array:
        if len(self._shards) == 1:
            return self._shards[0][places]
        shards, within = np.divmod(places, self.manifest["shard_tokens"])
        tokens = np.empty(len(places), self.manifest["dtype"])
        for shard in np.flatnonzero(np.bincount(shards)):
            tokens[shards == shard] = self._shards[shard][within[shards == shard]]
        return tokens

    def token_range(self, document: int) -> tuple[int, int]:
        start, end = self.sentence_starts[self.document_starts[document : document + 2]]
        return int(start), int(end)

    def _mapped(self, name: str, count: int, dtype: Any = INDEX_TYPE) -> Array:
        path = self.folder / name
        if not path.exists() or path.stat().st_size != count * np.dtype(dtype).itemsize:
            raise InputError(f"{path} is missing or cut short. Run bertie prepare again.")
        # As a plain array, since every slice of a memmap pays for its subclass.
        return np.asarray(np.memmap(path, dtype, "r")) if count else np.zeros(0, dtype)
