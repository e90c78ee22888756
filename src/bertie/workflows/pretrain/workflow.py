"""Pre-training, from raw text or a prepared corpus to a model folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.datasets.corpus.reading import RawCorpus, as_sources
from bertie.datasets.corpus.shards import Corpus
from bertie.datasets.corpus.writing import tokenise
from bertie.errors import InputError
from bertie.inference.corpus_scoring import prepared_corpus, why_no_pairs
from bertie.inference.model import Model, saved_model
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder, load_tokenizer
from bertie.settings import PAIRED_FORMATS, PathLike, PretrainSettings
from bertie.tasks.base import require_segments
from bertie.training.run import Run, started_run
from bertie.workflows.prepare import DEFAULT_VOCABULARY
from bertie.workflows.pretrain.budget import leaves_size_open, sized_to_budget, with_card_speed
from bertie.workflows.pretrain.migrations import groups_copies, migrated_settings, stored_size
from bertie.workflows.pretrain.plan import phase_shares
from bertie.workflows.pretrain.recipes import architecture_of, with_recipe


def pretrain(
    corpus: Any, out: PathLike, *, config: PathLike | None = None, **settings: Any
) -> Model:
    """Trains a new model of some `size`, or an existing `model` further, on a corpus.

    `corpus` is files, folders, patterns or tables of text, or a folder that `prepare` wrote.
    `settings` are the fields of `PretrainSettings`, and beat those in the TOML file `config`.
    The returned model's `summary` holds the held-out scores, before and after.
    """
    given = PretrainSettings.of(settings, config)
    with started_run(out, given) as run, _scratch_corpus(run) as scratch:
        folder = None
        if given.model is not None:
            folder = ModelFolder(given.model, given.subfolder, given.revision).without_probe()
        given = with_card_speed(migrated_settings(given, run.earlier_identity), run)
        options, shape = resolve_recipe(given, folder.config if folder else None)
        prepared = _corpus(corpus, folder, options, run, scratch)
        if leaves_size_open(given):
            tokens, size = prepared.manifest["tokens"], stored_size(run.earlier_identity)
            options, shape = resolve_recipe(sized_to_budget(given, run.device.type, tokens, size))
        require_suitable(prepared, options)
        if options.input_format in PAIRED_FORMATS:
            require_segments(shape, prepared.tokenizer)
        shape = shape if folder else replace(shape, vocab_size=prepared.tokenizer.size)

        from bertie.workflows.pretrain.training import Pretraining

        summary = Pretraining(shape, folder, prepared, options, run).train()
    return saved_model(run.out, options.device, summary)


def resolve_recipe(
    given: PretrainSettings, existing: EncoderConfig | None = None
) -> tuple[PretrainSettings, EncoderConfig]:
    """The settings and the model that a recipe comes to. All checks that need no corpus."""
    shape = architecture_of(given, existing)
    options = with_recipe(given, shape)
    phase_shares(options, shape.max_position_embeddings)
    if options.sentence_loss != "none" and not shape.family.pair_loss:
        raise InputError(f"A {shape.model_type} has no head for pairs. Use --sentence-loss=none.")
    return options, shape


def require_suitable(corpus: Corpus, options: PretrainSettings) -> None:
    if options.input_format not in PAIRED_FORMATS:
        return
    if reason := why_no_pairs(corpus, corpus.training, options.sentence_loss):
        what = {"nsp": "Next-sentence prediction", "sop": "Sentence order"}
        raise InputError(
            f"{what.get(options.sentence_loss or '', 'A model of pairs')} cannot be trained: "
            f"{reason}. Train the masked LM alone with --sentence-loss=none and no --input-format, "
            "or say where documents end with --documents."
        )


def _corpus(
    corpus: Any, folder: ModelFolder | None, options: PretrainSettings, run: Run, scratch: Path
) -> Corpus:
    sources = as_sources(corpus)
    named = folder.tokenizer if folder else options.vocab and load_tokenizer(options.vocab)
    if (prepared := prepared_corpus(sources, named or None)) is not None:
        if options.valid_share is not None:
            raise InputError(f"{prepared.folder} is already split. Give valid_share to prepare.")
        return prepared
    raw = RawCorpus(sources, options, run.out)
    tokenizer = named or load_tokenizer(DEFAULT_VOCABULARY)
    # Again on resuming, so that a change in the text is noticed.
    is_grouped = groups_copies(run.earlier_identity)
    run.group.on_main(lambda: tokenise(raw, tokenizer, scratch, options.valid_share, is_grouped))
    return Corpus(scratch)


@contextmanager
def _scratch_corpus(run: Run) -> Iterator[Path]:
    """A folder for the tokenised text, which must not stay with the model."""
    folder = run.out / ".bertie-corpus"
    try:
        yield folder
    finally:
        if run.group.is_main:
            shutil.rmtree(folder, ignore_errors=True)
