"""Making a vocabulary and a tokenised corpus from raw text."""

from pathlib import Path
from typing import Any

from bertie.corpus.reading import RawCorpus, as_sources
from bertie.corpus.shards import MANIFEST, is_prepared
from bertie.corpus.vocabulary import learn_pieces
from bertie.corpus.writing import staged_corpus, tokenise
from bertie.errors import InputError, listed
from bertie.folders.folder import claim_folder, load_tokenizer
from bertie.folders.tokenizer import SPECIAL_TOKENS, Tokenizer, wordpiece
from bertie.notes import note
from bertie.settings import CorpusSettings, PathLike, PrepareSettings, VocabSettings

DEFAULT_VOCABULARY = "base"


def vocab(
    corpus: Any, out: PathLike, *, config: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Trains a WordPiece vocabulary, and writes its tokeniser to the folder `out`."""
    options, out = VocabSettings.of(settings, config), Path(out).expanduser()
    _claim(out, options.overwrite)
    raw = _raw(corpus, options, out)
    tokenizer_options = SPECIAL_TOKENS | {"do_lower_case": not options.cased}
    ordered = learn_pieces((p.text for p in raw.passages()), options.vocab_size, tokenizer_options)
    if len(ordered) < options.vocab_size:
        note(f"The corpus has only enough repeated pieces for {len(ordered):,} entries.")
    backend = wordpiece({piece: index for index, piece in enumerate(ordered)}, tokenizer_options)
    with staged_corpus(out) as staging:
        Tokenizer(backend, tokenizer_options | {"tokenizer_class": "BertTokenizer"}).save(
            staging, 512
        )
    note(f"Wrote a vocabulary of {len(ordered):,} to {out}.")
    return {"vocab_size": len(ordered), "cased": options.cased}


def prepare(
    corpus: Any, out: PathLike, *, config: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Tokenises a corpus into the folder `out`, for `pretrain` to read. Returns its manifest."""
    options, out = PrepareSettings.of(settings, config), Path(out).expanduser()
    _claim(out, options.overwrite)
    raw = _raw(corpus, options, out)
    tokenizer = load_tokenizer(options.vocab or DEFAULT_VOCABULARY)
    return tokenise(raw, tokenizer, out, options.valid_share)


def _raw(corpus: Any, options: CorpusSettings, out: Path) -> RawCorpus:
    sources = as_sources(corpus)
    if prepared := [source for source in sources if is_prepared(source)]:
        raise InputError(f"{listed(prepared)} is already tokenised. Name the raw text.")
    if any(
        isinstance(s, str | Path) and Path(s).expanduser().resolve() == out.resolve()
        for s in sources
    ):
        raise InputError(f"{out} holds the text itself. Choose another --out.")
    return RawCorpus(sources, options, out)


def _claim(out: Path, overwrite: bool) -> None:
    if (out / "config.json").exists():
        raise InputError(f"{out} holds a model, which this would break. Choose another --out.")
    claim_folder(out, overwrite, also=[MANIFEST])
