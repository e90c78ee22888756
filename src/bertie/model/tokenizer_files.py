"""Reading a folder's tokeniser files, whichever of them it has."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE, WordPiece

from bertie.errors import ModelError
from bertie.files import read_json_object
from bertie.model.config import model_type_of
from bertie.model.families import BERT, FAMILIES
from bertie.model.hub import BPE_FILES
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
_BERT_CLASSES = re.compile(r"(Bert|DistilBert|Electra|MobileBert)Tokenizer(Fast)?")
_OWN_SPLITTERS = re.compile("BertJapanese|RoFormer|Phobert|Bertweet|KoBert")
_GENERIC_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}


def read_tokenizer(
    folder: Path, name: str, lowercase: bool | None
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokeniser, and its options as `tokenizer_config.json` has them."""
    stored = read_json_object(folder / "special_tokens_map.json")
    stored |= read_json_object(folder / "tokenizer_config.json")
    options: dict[str, Any] = {k: _content(stored.get(k)) or v for k, v in SPECIAL_TOKENS.items()}
    full = read_json_object(folder / "tokenizer.json")
    model, normalizer = full.get("model", {}), full.get("normalizer") or {}
    is_wordpiece = isinstance(model.get("vocab"), dict) and "merges" not in model
    wanted = _tokenizer_class(folder, stored, name)
    is_berts = is_wordpiece and normalizer.get("type") == "BertNormalizer"
    if not is_berts and (full or not _BERT_CLASSES.fullmatch(wanted)):
        backend = _as_shipped(folder, stored, name)
        return backend, _with_markers_of(backend, options) | _GENERIC_CLASS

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
        return backend, options | {"tokenizer_class": "BertTokenizer"}
    shipped = _as_shipped(folder, stored, name)
    backend.pre_tokenizer = shipped.pre_tokenizer
    backend.post_processor = shipped.post_processor or backend.post_processor
    return backend, _with_markers_of(backend, options) | _GENERIC_CLASS


def wordpiece(
    vocabulary: dict[str, int], options: Mapping[str, Any], longest_word: int = 100
) -> tokenizers.Tokenizer:
    """BERT's tokeniser over a vocabulary, with `options` as in `tokenizer_config.json`."""
    unknown, first, last = options["unk_token"], options["cls_token"], options["sep_token"]
    for token in (unknown, first, last):
        if token not in vocabulary:
            raise ModelError(f"The vocabulary has no {token}. Use the model's own vocab.txt.")
    model = WordPiece(vocabulary, unk_token=unknown, max_input_chars_per_word=longest_word)
    backend = tokenizers.Tokenizer(model)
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
    special = [options[key] for key in SPECIAL_TOKENS if options[key] in vocabulary]
    backend.add_special_tokens(special)
    return backend


def _tokenizer_class(folder: Path, stored: Mapping[str, Any], name: str) -> str:
    """A tokenizer.json says all that most classes do, but not how MeCab and its like split."""
    config = read_json_object(folder / "config.json")
    family = FAMILIES.get(model_type_of(config), BERT)
    wanted = stored.get("tokenizer_class") or config.get("tokenizer_class")
    wanted = wanted or f"{family.classes}Tokenizer"
    has_json = (folder / "tokenizer.json").exists()
    if wanted.startswith("Roberta") and all((folder / file).exists() for file in BPE_FILES):
        return wanted
    if stored.get("word_tokenizer_type", "basic") != "basic" or _OWN_SPLITTERS.match(wanted):
        raise ModelError(
            f"{name} needs {wanted}, which bertie does not have. Use a model with BERT's own "
            "WordPiece tokeniser, such as 'multilingual'."
        )
    if not (has_json or _BERT_CLASSES.fullmatch(wanted)):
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
    is_byte_level = isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
    if is_byte_level and stored.get("add_prefix_space"):
        backend.pre_tokenizer.add_prefix_space = True
    return backend


def _with_markers_of(backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with the vocabulary's special tokens, which many folders do not name."""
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
