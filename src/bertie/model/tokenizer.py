"""Text to the ids of its pieces, and ids to the encoder's input."""

import hashlib
import json
import math
import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import AddedToken, Encoding, decoders, normalizers, pre_tokenizers
from tokenizers.models import WordPiece

from bertie.batch import Array, Batch, TokenSequence, offsets_of, ranges, within_budget
from bertie.errors import ModelError
from bertie.files import write_json
from bertie.model.config import EncoderConfig
from bertie.model.tokenizer_files import read_tokenizer

_BYTE_SPACE, _WORD_MARK = "\u0120", "\u2581"  # byte-level BPE's space, and SentencePiece's
_MOST_KNOWN_CHARACTERS = 2**19  # about 12 MB
_FEW_CHARACTERS, _CHARACTERS_AT_ONCE = 200, 2**17  # the library takes 400 bytes for each
_CHARACTERS_A_PIECE, _LONGEST_SLICE = 8, 2**15
_WORD_END, _NOT_A_LETTER = re.compile(r"(?<=\S) (?=\S)"), re.compile(r"\W")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """A checkpoint's tokeniser. A typed `[SEP]` is ordinary text, as in the original BERT."""

    def __init__(self, backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        self._backend = backend
        self._options = dict(options)
        self._known: dict[str, bytes] = {}  # words' pieces, as 32-bit numbers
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
        self.segment_types = 2  # that its model has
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

    @cached_property
    def sentence_ends(self) -> frozenset[int]:
        marks = map(self._backend.token_to_id, ".!?\u3002\uff01\uff1f\u0964\u061f")
        return frozenset(mark for mark in marks if mark is not None)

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

    def ids(
        self, texts: Sequence[str], enough: int | None = None, both_ends: bool = False
    ) -> list[list[int]]:
        """Each text's pieces, without markers.

        A long text is read in slices, and only until there are `enough` pieces from its start, or
        from `both_ends`.
        """
        size = min(_CHARACTERS_A_PIECE * (enough or _LONGEST_SLICE), _LONGEST_SLICE)
        long = {n: deque(_slices(text, size)) for n, text in enumerate(texts) if len(text) > size}
        if not long:
            return self._ids(texts)
        found = self._ids([long[n].popleft() if n in long else t for n, t in enumerate(texts)])
        for n, rest in long.items():
            while rest and len(found[n]) < (enough or math.inf):
                found[n] += self._ids([rest.popleft()])[0]
            tail: list[int] = []
            while rest and both_ends and len(tail) < (enough or math.inf):
                tail[:0] = self._ids([rest.pop()])[0]
            found[n] += tail
        return found

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        if not (self._splits_at_spaces and texts):
            return self._encoded(texts)
        ids, offsets = self._looked_up(texts)
        flat = ids.tolist()
        return [flat[start:end] for start, end in pairwise(offsets.tolist())]

    def _looked_up(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """All the texts' pieces end to end, and where each text's begin.

        Most words come again, and to look one up is ten times as quick as to encode it.
        """
        if self._known_characters > _MOST_KNOWN_CHARACTERS:
            self._known, self._known_characters = {}, 0
        known, words = self._known, " ".join(texts).split(" ")
        if new := list(set(words).difference(known)):
            pieces = (array("i", ids).tobytes() for ids in self._encoded(new))
            known.update(zip(new, pieces, strict=True))
            self._known_characters += sum(map(len, new))
        found = list(map(known.__getitem__, words))
        ends = offsets_of(np.fromiter(map(len, found), np.int64, len(found)) // 4)
        first_words = offsets_of([text.count(" ") + 1 for text in texts])
        return np.frombuffer(b"".join(found), np.int32), ends[first_words]

    def short_batch(self, texts: Sequence[str], room: int) -> Batch | None:
        """As `batch`, with no list for any text. None unless they all fit into `room` pieces."""
        if (
            not (self._splits_at_spaces and texts)
            or max(map(len, texts)) > _CHARACTERS_A_PIECE * room
        ):
            return None
        pieces, offsets = self._looked_up(texts)
        counts = offsets[1:] - offsets[:-1]
        return (
            self.batch_of_runs(pieces, counts, np.ones_like(counts))
            if counts.max() <= room
            else None
        )

    def batch_of_runs(
        self, pieces: Array, sizes: Array, runs: Array, paired: bool = False
    ) -> Batch:
        """Sequences of so many `runs` each. Those have these `sizes`, end to end in `pieces`.

        A run is followed by a separator. In a pair, the two runs are the two segments.
        """
        firsts, gaps = offsets_of(runs)[:-1], np.ones_like(sizes)
        gaps[firsts] = len(self._between) if paired else 1
        lengths = np.add.reduceat(sizes + gaps, firsts) + 1
        starts = offsets_of(sizes + gaps)[:-1] + np.arange(1, len(runs) + 1).repeat(runs)
        ids = np.full(lengths.sum(), self.sep_id)
        ids[starts[firsts] - 1], ids[ranges(starts, sizes)[0]] = self.cls_id, pieces
        if paired:
            ids[(starts + sizes)[firsts, None] + np.arange(len(self._between))] = self._between
        second_starts = 1 + (sizes + gaps)[firsts] if paired and self.has_segments else lengths
        return Batch.of_ids(ids, lengths, second_starts)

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
        return [
            encoding.ids
            for part in within_budget(texts, len, _CHARACTERS_AT_ONCE)
            for encoding in self._backend.encode_batch_fast(part, add_special_tokens=False)
        ]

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
        ids, second_start = self._marked(first, second)
        return TokenSequence(np.array(ids, dtype=np.int32), second_start, rows)

    def batch(self, parts: Iterable[tuple[Sequence[int], Sequence[int] | None]]) -> Batch:
        """As `sequence`, for many texts or pairs."""
        ids, lengths, second_starts = array("q"), [], []
        for first, second in parts:
            marked, second_start = self._marked(first, second)
            ids.fromlist(marked)
            lengths.append(len(marked))
            second_starts.append(second_start)
        return Batch.of_ids(np.frombuffer(ids, np.int64), lengths, second_starts)

    def require_pairs(self) -> None:
        if self.has_segments and self.segment_types == 1:
            raise ModelError(
                "This model has one segment type, so it cannot read pairs. Use another."
            )

    def _marked(self, first: Sequence[int], second: Sequence[int] | None) -> tuple[list[int], int]:
        """`[CLS] first [SEP]` or `[CLS] first [SEP] second [SEP]`, and where segment 1 begins."""
        if second is None:
            return [self.cls_id, *first, self.sep_id], len(first) + 2
        self.require_pairs()
        ids = [self.cls_id, *first, *self._between, *second, self.sep_id]
        return ids, len(first) + self.pair_special_tokens - 1 if self.has_segments else len(ids)


def _slices(text: str, size: int) -> Iterator[str]:
    """Parts of at least `size` characters. Each ends with a word, if one ends in sight."""
    start = 0
    while start < len(text):
        end, last = start + size, start + size + _LONGEST_SLICE
        gap = _WORD_END.search(text, end, last)
        if gap is None and last < len(text):
            gap = _NOT_A_LETTER.search(text, end, last)
        end = gap.start() if gap else last
        yield text[start:end]
        start = end


def encodable(text: str) -> str:
    # Half a surrogate pair, as from a cut emoji in JSON, is not UTF-8. One for one keeps offsets.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
