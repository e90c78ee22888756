"""Text to the ids of its pieces, and ids to the encoder's input."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import AddedToken, Encoding, decoders, normalizers, pre_tokenizers
from tokenizers.models import WordPiece

from bertie.batch import Array, TokenSequence
from bertie.errors import ModelError
from bertie.files import write_json
from bertie.model.config import EncoderConfig
from bertie.model.tokenizer_files import read_tokenizer

_BYTE_SPACE, _WORD_MARK = "\u0120", "\u2581"  # byte-level BPE's space, and SentencePiece's
_MOST_KNOWN_CHARACTERS = 2**19  # about 12 MB
_FEW_CHARACTERS = 200
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """A checkpoint's tokeniser. A typed `[SEP]` is ordinary text, as in the original BERT."""

    def __init__(self, backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        self._backend = backend
        self._options = dict(options)
        self._known: dict[str, list[int]] = {}  # words' pieces
        self._known_characters = 0
        self.is_wordpiece = isinstance(backend.model, WordPiece)
        # In byte-level BPE the space before a word is a part of its first piece.
        self.keeps_spaces = isinstance(backend.decoder, decoders.ByteLevel)
        self.size: int = max(backend.get_vocab().values()) + 1
        self.mask_id: int | None = backend.token_to_id(options["mask_token"])
        self.unknown_id: int | None = backend.token_to_id(options["unk_token"])

        # The markers of a pair are read off an example, as a few BERTs have their own.
        pair = backend.encode("a", "a")
        special = [i for i, side in zip(pair.ids, pair.sequence_ids, strict=True) if side is None]
        if len(special) < 3:
            raise ModelError("The tokeniser adds no [CLS] and [SEP], so it is not BERT's.")
        self.cls_id: int = special[0]
        self.sep_id: int = special[-1]
        self._between: list[int] = special[1:-1]
        self.has_segments = any(pair.type_ids)
        self.pair_special_tokens = len(special)

    @classmethod
    def from_folder(cls, folder: Path, name: str, lowercase: bool | None = None) -> Self:
        """The folder's tokeniser. `lowercase` is for a folder that does not state its case."""
        return cls(*read_tokenizer(folder, name, lowercase))

    @property
    def is_cased(self) -> bool:
        normaliser = self._backend.normalizer
        return normaliser is None or "A" in normaliser.normalize_str("A")

    def normalised(self, text: str) -> str:
        normaliser = self._backend.normalizer
        return text if normaliser is None else normaliser.normalize_str(encodable(text))

    def has_piece(self, piece: str) -> bool:
        return self._backend.token_to_id(piece) is not None

    def with_prefix_space(self) -> Self:
        """A text's first word gets the pieces of any other, as a list of words needs."""
        if not isinstance(self._backend.pre_tokenizer, pre_tokenizers.ByteLevel):
            return self
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.pre_tokenizer.add_prefix_space = True
        return type(self)(backend, self._options | {"add_prefix_space": True})

    def with_words(self, words: Sequence[str]) -> Self:
        """Each is one token where it stands as a whole word, so no other word's pieces change."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        rules = {"single_word": True, "lstrip": self.keeps_spaces, "normalized": True}
        backend.add_tokens([AddedToken(word, **rules) for word in words])
        return type(self)(backend, self._options)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenisers that give the same ids."""
        stored = json.loads(self._backend.to_str())
        rules = [self._backend.get_vocab(), stored["normalizer"], stored["pre_tokenizer"]]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()

    @cached_property
    def continues(self) -> Array:
        """For each id, whether its piece goes on with the word before it."""
        continues = self._marked_as_continuing()
        continues[list(self._backend.get_added_tokens_decoder())] = False
        return continues

    def _marked_as_continuing(self) -> Array:
        pieces = [self.token(index) for index in range(self.size)]
        if self.is_wordpiece:
            mark = self._backend.model.continuing_subword_prefix
            return np.array([piece.startswith(mark) for piece in pieces])
        if self.keeps_spaces:
            # White space is spelt from U+0100 to U+0120, and what is past that is part of a letter.
            firsts = [piece[:1] for piece in pieces]
            return np.array(
                [c.isalnum() if c < "\x80" else not "\u0100" <= c <= _BYTE_SPACE for c in firsts]
            )
        starts = np.array([piece.startswith(_WORD_MARK) for piece in pieces])
        return ~starts & starts.any()

    def save(self, folder: Path, max_length: int, config: EncoderConfig | None = None) -> None:
        """With its model's `config`, transformers will make the inputs that the model takes."""
        self._backend.save(str(folder / "tokenizer.json"))
        options = self._options | {"model_max_length": max_length}
        if config and options["tokenizer_class"] == "BertTokenizer":
            options["tokenizer_class"] = config.family.wordpiece_class
        if config and options["tokenizer_class"] != "BertTokenizer":
            segments = ["token_type_ids"] if self.has_segments and config.type_vocab_size else []
            options["model_input_names"] = ["input_ids", *segments, "attention_mask"]
        write_json(folder / "tokenizer_config.json", options)
        if self.is_wordpiece:
            size = max(self._backend.get_vocab(with_added_tokens=False).values()) + 1
            lines = "".join(self.token(index) + "\n" for index in range(size))
            (folder / "vocab.txt").write_text(lines, encoding="utf-8", newline="\n")

    def cutting_at(self, max_length: int) -> str:
        """The text of a tokenizer.json with which the library itself cuts longer inputs."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.enable_truncation(max_length)
        return backend.to_str()

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's pieces, without markers."""
        if not self._splits_at_spaces:
            return self._encoded(texts)
        # Most words come again, and to look one up is ten times as quick as to encode it.
        if self._known_characters > _MOST_KNOWN_CHARACTERS:
            self._known, self._known_characters = {}, 0
        known, split = self._known, [text.split(" ") for text in texts]
        if new := [word for word in set(chain.from_iterable(split)) if word not in known]:
            known.update(zip(new, self._encoded(new), strict=True))
            self._known_characters += sum(map(len, new))
        return [list(chain.from_iterable(map(known.__getitem__, words))) for words in split]

    @cached_property
    def _splits_at_spaces(self) -> bool:
        """Whether a text's pieces are always those of its words, each taken alone."""
        backend = self._backend
        return (
            isinstance(backend.normalizer, normalizers.BertNormalizer)
            and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and not any(
                " " in token.content + self.normalised(token.content)
                for token in backend.get_added_tokens_decoder().values()
            )
        )

    def _encoded(self, texts: Sequence[str]) -> list[list[int]]:
        texts = list(map(encodable, texts))
        if sum(map(len, texts)) < _FEW_CHARACTERS:  # less work than waking the library's threads
            return [self._backend.encode(text, add_special_tokens=False).ids for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def ids_after_space(self, texts: Sequence[str]) -> list[list[int]]:
        """As `ids`, for words or sentences that stand within a longer text."""
        return self.ids([text and f" {text}" for text in texts] if self.keeps_spaces else texts)

    def pieces(self, texts: Sequence[str]) -> list[Encoding]:
        """As `ids`, with each piece's word and its offsets in code points."""
        texts = list(map(encodable, texts))
        return list(self._backend.encode_batch(texts, add_special_tokens=False))

    def token(self, index: int) -> str:
        return self._backend.id_to_token(index) or f"[unassigned{index}]"

    def text_of(self, index: int) -> str:
        """A piece as people would read it: without the mark of a space before it."""
        if self.is_wordpiece:
            return self.token(index)
        return self._backend.decode([index], skip_special_tokens=False).strip() or self.token(index)

    def sequence(
        self, first: Sequence[int], second: Sequence[int] | None, rows: Mapping[str, Array]
    ) -> TokenSequence:
        """`[CLS] first [SEP]`, or `[CLS] first [SEP] second [SEP]`."""
        if second is None:
            ids = [self.cls_id, *first, self.sep_id]
        else:
            ids = [self.cls_id, *first, *self._between, *second, self.sep_id]
        paired = second is not None and self.has_segments
        second_start = len(first) + self.pair_special_tokens - 1 if paired else len(ids)
        return TokenSequence(np.array(ids, dtype=np.int32), second_start, rows)


def encodable(text: str) -> str:
    # Half a surrogate pair, as from a cut emoji in JSON, is not UTF-8. One for one keeps offsets.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
