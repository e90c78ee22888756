"""Making a vocabulary and a tokenised corpus from raw text."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertie.corpus.reading import RawCorpus, as_sources
from bertie.corpus.shards import MANIFEST, is_prepared
from bertie.corpus.vocabulary import learn_pieces
from bertie.corpus.writing import write_corpus
from bertie.errors import InputError, counted, listed
from bertie.files import unwritable
from bertie.folder import claim_folder, load_tokenizer
from bertie.notes import note, warn
from bertie.settings import CorpusSettings, PathLike, PrepareSettings, VocabSettings
from bertie.tasks.findings import POOR_UNKNOWN_RATE
from bertie.tokenizer import MARKERS, Tokenizer, wordpiece

DEFAULT_VOCABULARY = "base"
DEFAULT_HELD_OUT_SHARE = 0.02


def vocab(
    corpus: Any, out: PathLike, *, config: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Trains a WordPiece vocabulary, and writes its tokeniser to the folder `out`."""
    options, out = VocabSettings.of(settings, config), Path(out).expanduser()
    _claim(out, options.overwrite)
    raw = _raw(corpus, options, out)
    tokenizer_options = MARKERS | {"do_lower_case": not options.cased}
    ordered = learn_pieces((p.text for p in raw.passages()), options.vocab_size, tokenizer_options)
    if len(ordered) < options.vocab_size:
        note(f"The corpus has only enough repeated pieces for {len(ordered):,} entries.")
    backend = wordpiece({piece: index for index, piece in enumerate(ordered)}, tokenizer_options)
    with _staged(out) as staging:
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


def tokenise(
    raw: RawCorpus, tokenizer: Tokenizer, out: Path, share: float | None
) -> dict[str, Any]:
    with _staged(out) as staging:
        # The split ignores the run's seed, so that runs on one corpus are scored alike.
        manifest = write_corpus(
            raw, tokenizer, staging, DEFAULT_HELD_OUT_SHARE if share is None else share, 0
        )
    found = ", ".join(
        counted(manifest[f"{unit}s"], unit) for unit in ("document", "sentence", "token")
    )
    held = f" Held out {counted(manifest['held_out_documents'], 'document')}."
    skipped = ", ".join(f"{kind} {count:,}" for kind, count in manifest["skipped"].items())
    note(f"Found {found}." + held * (share != 0) + f" Skipped: {skipped}." * bool(skipped))
    if (unknown := manifest["unknown_tokens"] / manifest["tokens"]) > POOR_UNKNOWN_RATE:
        warn(f"{unknown:.0%} of tokens are [UNK]. Use --vocab multilingual, or bertie vocab.")
    return manifest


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


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """`out` stays whole until its successor is. The manifest goes first, and returns last."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        for leftover in out.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
            yield Path(scratch)
            for path in (out / MANIFEST, *out.glob("tokens-*.bin")):
                path.unlink(missing_ok=True)
            for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name == MANIFEST):
                path.replace(out / path.name)
    except OSError as error:
        raise unwritable(out, error) from error
