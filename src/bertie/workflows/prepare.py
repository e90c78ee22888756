"""Making a vocabulary and a tokenised corpus from raw text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertie.datasets.corpus.reading import RawCorpus, as_sources
from bertie.datasets.corpus.shards import CORPUS_FILES, is_prepared
from bertie.datasets.corpus.vocabulary import learn_pieces
from bertie.datasets.corpus.writing import staged_corpus, tokenise
from bertie.errors import InputError, listed
from bertie.model.folder import ModelFolder, load_tokenizer
from bertie.model.saving import claim_folder
from bertie.model.tokenizer import Tokenizer
from bertie.model.tokenizer_files import SPECIAL_TOKENS, wordpiece
from bertie.notes import note
from bertie.settings import CorpusSettings, PathLike, PrepareSettings, VocabSettings
from bertie.staging import locked
from bertie.workflows.extend import DEFAULT_WORDS, extend_vocabulary

DEFAULT_VOCABULARY = "base"


def vocab(
    corpus: Any, out: PathLike, *, config: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Trains a WordPiece vocabulary, and writes its tokeniser to the folder `out`.

    With `extend`, writes that model instead, with the `add` most useful words of the corpus.
    """
    options, out = VocabSettings.of(settings, config), Path(out).expanduser()
    if options.extend is not None:
        folder = ModelFolder(options.extend)
        with locked(out):
            claim_folder(out, options.overwrite)
            texts = (passage.text for passage in _raw(corpus, options, out).passages())
            return extend_vocabulary(folder, texts, options.add or DEFAULT_WORDS, out)
    with _claimed(out, options.overwrite):
        texts = (passage.text for passage in _raw(corpus, options, out).passages())
        rules = SPECIAL_TOKENS | {"do_lower_case": not options.cased}
        ordered = learn_pieces(texts, options.vocab_size, rules)
        if len(ordered) < options.vocab_size:
            note(f"The corpus has only enough repeated pieces for {len(ordered):,} entries.")
        backend = wordpiece({piece: index for index, piece in enumerate(ordered)}, rules)
        with staged_corpus(out, "tokenizer.json") as staging:
            Tokenizer(backend, rules | {"tokenizer_class": "BertTokenizer"}).save(staging, 512)
    note(f"Wrote a vocabulary of {len(ordered):,} to {out}.")
    return {"vocab_size": len(ordered), "cased": options.cased}


def prepare(
    corpus: Any, out: PathLike, *, config: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Tokenises a corpus into the folder `out`, for `pretrain` to read. Returns its manifest."""
    options, out = PrepareSettings.of(settings, config), Path(out).expanduser()
    with _claimed(out, options.overwrite):
        raw = _raw(corpus, options, out)
        tokenizer = load_tokenizer(options.vocab or DEFAULT_VOCABULARY)
        return tokenise(raw, tokenizer, out, options.valid_share)


def _raw(corpus: Any, options: CorpusSettings, out: Path) -> RawCorpus:
    sources = as_sources(corpus)
    if prepared := [source for source in sources if is_prepared(source)]:
        raise InputError(f"{listed(prepared)} is already tokenised. Name the raw text.")
    paths = [Path(source) for source in sources if isinstance(source, str | Path)]
    if any(path.expanduser().resolve() == out.resolve() for path in paths):
        raise InputError(f"{out} holds the text itself. Choose another --out.")
    return RawCorpus(sources, options, out)


@contextmanager
def _claimed(out: Path, overwrite: bool) -> Iterator[None]:
    if (out / "config.json").exists():
        raise InputError(f"{out} holds a model, which this would break. Choose another --out.")
    with locked(out):
        claim_folder(out, overwrite, CORPUS_FILES)
        yield
