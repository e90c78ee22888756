"""Text to the ids of its pieces, and ids to the encoder's input."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import AddedToken, Encoding, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE, WordPiece

from bertie.batch import Array, TokenSequence
from bertie.errors import ModelError
from bertie.files import read_json_object, write_json
from bertie.folders.config import EncoderConfig, model_type_of
from bertie.folders.families import BERT, FAMILIES
from bertie.folders.hub import BPE_FILES
from bertie.notes import note

SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
# What RoBERTa and the SentencePiece models call them.
_ANGLED_TOKENS = {
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "cls_token": "<s>",
    "sep_token": "</s>",
    "mask_token": "<mask>",
}
_BYTE_SPACE, _WORD_MARK = "\u0120", "\u2581"  # byte-level BPE's space, and SentencePiece's
_BERT_CLASSES = re.compile(r"(Bert|DistilBert|Electra|MobileBert)Tokenizer(Fast)?")
_OWN_SPLITTERS = re.compile("BertJapanese|RoFormer|Phobert|Bertweet|KoBert")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """A checkpoint's tokeniser. A typed `[SEP]` is ordinary text, as in the original BERT."""

    def __init__(self, backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        self._backend = backend
        self._options = options = _with_markers_of(backend, options)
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
        """`lowercase` is for a folder that does not state its case."""
        stored = read_json_object(folder / "special_tokens_map.json")
        stored |= read_json_object(folder / "tokenizer_config.json")
        options: dict[str, Any] = {
            k: _content(stored.get(k)) or v for k, v in SPECIAL_TOKENS.items()
        }
        full = read_json_object(folder / "tokenizer.json")
        model, normalizer = full.get("model", {}), full.get("normalizer") or {}
        is_wordpiece = isinstance(model.get("vocab"), dict) and "merges" not in model
        wanted = _tokenizer_class(folder, stored, name)
        if not (is_wordpiece and normalizer.get("type") == "BertNormalizer") and (
            full or not _BERT_CLASSES.fullmatch(wanted)
        ):
            backend = _as_shipped(folder, stored, name)
            return cls(backend, options | {"tokenizer_class": "PreTrainedTokenizerFast"})

        # BERT's own is built anew, since its case may be stated outside tokenizer.json.
        vocabulary = model["vocab"] if full else _read_vocabulary(folder, name)
        lowercase = stored.get("do_lower_case", normalizer.get("lowercase", lowercase))
        options |= {
            "do_lower_case": _guess_lowercase(vocabulary, name) if lowercase is None else lowercase,
            "strip_accents": stored.get("strip_accents", normalizer.get("strip_accents")),
            "tokenize_chinese_chars": stored.get(
                "tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)
            ),
        }
        options |= {
            key: token
            for key, token in _ANGLED_TOKENS.items()
            if options[key] not in vocabulary and token in vocabulary
        }
        backend = wordpiece(vocabulary, options, model.get("max_input_chars_per_word", 100))
        _add_tokens(backend, _added_tokens(folder, stored, full), name)
        if _BERT_CLASSES.fullmatch(wanted):
            return cls(backend, options | {"tokenizer_class": "BertTokenizer"})
        shipped = _as_shipped(folder, stored, name)
        backend.pre_tokenizer = shipped.pre_tokenizer
        backend.post_processor = shipped.post_processor or backend.post_processor
        return cls(backend, options | {"tokenizer_class": "PreTrainedTokenizerFast"})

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

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's pieces, without markers."""
        encodings = self._backend.encode_batch_fast(
            list(map(encodable, texts)), add_special_tokens=False
        )
        return [encoding.ids for encoding in encodings]

    def ids_after_space(self, texts: Sequence[str]) -> list[list[int]]:
        """As `ids`, for words or sentences that stand within a longer text."""
        return self.ids([text and f" {text}" for text in texts] if self.keeps_spaces else texts)

    def pieces(self, texts: Sequence[str]) -> list[Encoding]:
        """As `ids`, with each piece's word and its offsets in code points."""
        return list(
            self._backend.encode_batch(list(map(encodable, texts)), add_special_tokens=False)
        )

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


def wordpiece(
    vocabulary: dict[str, int], options: Mapping[str, Any], longest_word: int = 100
) -> tokenizers.Tokenizer:
    """BERT's tokeniser over a vocabulary, with `options` as in `tokenizer_config.json`."""
    unknown, first, last = options["unk_token"], options["cls_token"], options["sep_token"]
    for token in (unknown, first, last):
        if token not in vocabulary:
            raise ModelError(f"The vocabulary has no {token}. Use the model's own vocab.txt.")
    backend = tokenizers.Tokenizer(
        WordPiece(vocabulary, unk_token=unknown, max_input_chars_per_word=longest_word)
    )
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=options["do_lower_case"],
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(
        (last, vocabulary[last]), (first, vocabulary[first])
    )
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens(
        [options[key] for key in SPECIAL_TOKENS if options[key] in vocabulary]
    )
    return backend


def encodable(text: str) -> str:
    # Half a surrogate pair, as from a cut emoji in JSON, is not UTF-8. One for one keeps offsets.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _tokenizer_class(folder: Path, stored: Mapping[str, Any], name: str) -> str:
    """A tokenizer.json says all that most classes do, but not how MeCab and its like split."""
    config = read_json_object(folder / "config.json")
    family = FAMILIES.get(model_type_of(config), BERT)
    wanted = stored.get("tokenizer_class") or config.get("tokenizer_class")
    wanted = wanted or f"{family.classes}Tokenizer"
    has_json = (folder / "tokenizer.json").exists()
    if wanted.startswith("Roberta") and all((folder / file).exists() for file in BPE_FILES):
        return wanted
    is_described = has_json and not _OWN_SPLITTERS.match(wanted)
    if stored.get("word_tokenizer_type", "basic") != "basic" or _OWN_SPLITTERS.match(wanted):
        raise ModelError(
            f"{name} needs {wanted}, which bertie does not have. Use a model with BERT's own "
            "WordPiece tokeniser, such as 'multilingual'."
        )
    if not (is_described or _BERT_CLASSES.fullmatch(wanted)):
        raise ModelError(
            f"{name} needs {wanted}, and has no tokenizer.json that describes it. Write one with "
            "transformers: AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
        )
    if stored.get("do_basic_tokenize") is False and not has_json:
        raise ModelError(f"{name} sets do_basic_tokenize to false, which bertie cannot honour.")
    return wanted


def _as_shipped(folder: Path, stored: Mapping[str, Any], name: str) -> tokenizers.Tokenizer:
    """tokenizer.json as it is, or RoBERTa's tokeniser from the two files that came before that."""
    try:
        if (folder / "tokenizer.json").exists():
            backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            backend = tokenizers.Tokenizer(BPE.from_file(*(str(folder / f) for f in BPE_FILES)))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
            last, first = ((token, backend.get_vocab()[token]) for token in ("</s>", "<s>"))
            backend.post_processor = processors.RobertaProcessing(
                last, first, add_prefix_space=False
            )
            backend.add_special_tokens(list(_ANGLED_TOKENS.values()))
    except Exception as error:  # tokenizers raises the base class
        raise ModelError(f"{name}: tokenizer.json cannot be read ({error}).") from error
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and stored.get(
        "add_prefix_space"
    ):
        backend.pre_tokenizer.add_prefix_space = True
    return backend


def _with_markers_of(backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> dict[str, Any]:
    """Many folders do not name their special tokens, so the vocabulary has to."""
    return dict(options) | {
        key: token
        for key, token in _ANGLED_TOKENS.items()
        if backend.token_to_id(options[key]) is None and backend.token_to_id(token) is not None
    }


def _content(token: str | dict[str, str] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _read_vocabulary(folder: Path, name: str) -> dict[str, int]:
    try:
        text = (folder / "vocab.txt").read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{name} has no readable vocab.txt or tokenizer.json. Copy them from the model "
            "that it was trained from."
        ) from error
    # Not splitlines(): some vocabularies hold U+2028 as a token.
    return {token: index for index, token in enumerate(text.removesuffix("\n").split("\n"))}


def _guess_lowercase(vocabulary: Mapping[str, int], name: str) -> bool:
    cased = any(token[:1].isupper() and token.lower() != token for token in vocabulary)
    verdict = "has capitals: taken as cased" if cased else "has no capitals: taken as uncased"
    note(f"{name} does not state its case. Its vocabulary {verdict}.")
    return not cased


def _added_tokens(
    folder: Path, stored: Mapping[str, Any], full: Mapping[str, Any]
) -> dict[int, dict[str, Any]]:
    """Tokens added after pre-training, by id, from the three places where folders keep them."""
    legacy = read_json_object(folder / "added_tokens.json")
    added = {index: {"content": token} for token, index in legacy.items()}
    added |= {token["id"]: token for token in full.get("added_tokens", [])}
    return added | {int(i): token for i, token in stored.get("added_tokens_decoder", {}).items()}


def _add_tokens(backend: tokenizers.Tokenizer, added: dict[int, dict[str, Any]], name: str) -> None:
    special = backend.get_added_tokens_decoder()
    for index, token in sorted(added.items()):
        if index in special:
            continue
        content = token["content"]
        flags = {k: token[k] for k in ("single_word", "lstrip", "rstrip") if k in token}
        normalized = token.get("normalized", not token.get("special"))
        # Never special: tokens such as [E1] were added in order to be typed.
        backend.add_tokens([AddedToken(content, normalized=normalized, special=False, **flags)])
        if backend.token_to_id(content) != index:
            raise ModelError(
                f"{name} gives the added token {content!r} the id {index}, which does not follow "
                "its vocabulary. Use the tokeniser files that were saved with the model."
            )
