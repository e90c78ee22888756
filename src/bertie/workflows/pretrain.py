"""Pre-training, from raw text or a prepared corpus to a model folder."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bertie.config import EncoderConfig
from bertie.corpus.reading import RawCorpus, as_sources
from bertie.corpus.shards import Corpus
from bertie.errors import InputError, counted
from bertie.files import whole_file
from bertie.folder import ModelFolder, load_tokenizer, write_folder
from bertie.notes import note
from bertie.settings import PathLike, PretrainSettings
from bertie.tasks.base import Metrics, require_segments
from bertie.tasks.masked_lm import IS_NEXT, WORDS
from bertie.training.plan import Plan
from bertie.weights import POOLER, Tensors
from bertie.workflows.corpus_scoring import FixedExamples, prepared_corpus, why_no_pairs
from bertie.workflows.describing import describe_pretraining
from bertie.workflows.model import Model
from bertie.workflows.prepare import DEFAULT_VOCABULARY, tokenise
from bertie.workflows.pretrain_recipes import phase_shares, plan_pretraining, scoring_length
from bertie.workflows.recipes import quicker_choices, with_dropout
from bertie.workflows.run import Run, digest, started_run
from bertie.workflows.verdict import pretraining_verdict

_DEFAULT_SIZE = "base"
_OWN_CORPUS_MARK = ".made-by-pretrain"
_MASKING_SETTINGS = (
    "sentence_loss",
    "mask_rate",
    "mask_mix",
    "whole_word_masking",
    "masks",
    "dupe_factor",
    "short_share",
)
_WORDS_BIAS, _SENTENCE_HEAD = f"heads.{WORDS}.projection.bias", f"heads.{IS_NEXT}."


def pretrain(
    corpus: Any, out: PathLike, *, config: PathLike | None = None, **settings: Any
) -> Model:
    """Trains a new model of some `size`, or an existing `model` further, on a corpus.

    `corpus` is files, folders, patterns or tables of text, or a folder that `prepare` wrote.
    `settings` are the fields of `PretrainSettings`, and beat those in the TOML file `config`.
    The returned model's `summary` holds the held-out scores, before and after.
    """
    options = PretrainSettings.of(settings, config)
    with started_run(out, options) as run:
        folder = None if options.model is None else ModelFolder(options.model)
        shape = folder.config if folder else EncoderConfig.of_size(options.size or _DEFAULT_SIZE)
        phase_shares(
            options, shape.max_position_embeddings
        )  # refuses a length before the slow part
        prepared = _corpus(as_sources(corpus), folder, options, run)
        if options.sentence_loss != "none":
            require_segments(shape)
            if reason := why_no_pairs(prepared, prepared.training):
                raise InputError(
                    f"Next-sentence prediction cannot be trained: {reason}. Train the masked LM "
                    "alone with --sentence-loss none, or say where documents end with --documents."
                )
        shape = shape if folder else replace(shape, vocab_size=prepared.tokenizer.size)
        summary = _train(shape, folder, prepared, options, run)
    model = Model(run.out, device=options.device)
    model.summary = summary
    return model


def _corpus(
    sources: list[Any], folder: ModelFolder | None, options: PretrainSettings, run: Run
) -> Corpus:
    named = folder.tokenizer if folder else options.vocab and load_tokenizer(options.vocab)
    if (prepared := prepared_corpus(sources, named or None)) is not None:
        if options.valid_share is not None:
            raise InputError(f"{prepared.folder} is already split. Give valid_share to prepare.")
        return prepared
    raw, tokenizer = (
        RawCorpus(sources, options, run.out),
        named or load_tokenizer(DEFAULT_VOCABULARY),
    )
    own = run.out / "corpus"

    def prepare() -> None:
        if own.exists() and not (own / _OWN_CORPUS_MARK).exists():
            raise InputError(
                f"The run would write to {own}, which it did not make. Choose another --out."
            )
        with whole_file(own / _OWN_CORPUS_MARK) as mark:
            mark.touch()
        tokenise(raw, tokenizer, own, options.valid_share)

    run.group.on_main(prepare)  # again on resuming, so that a change in the text is noticed
    return Corpus(own)


def _train(
    shape: EncoderConfig,
    folder: ModelFolder | None,
    corpus: Corpus,
    options: PretrainSettings,
    run: Run,
) -> dict[str, Any]:
    from bertie.nn.device import pick_device, token_budget
    from bertie.nn.encoder import Encoder
    from bertie.nn.network import Network
    from bertie.nn.runner import TorchRunner
    from bertie.training.loop import Validation, seeded, train
    from bertie.training.monitor import Monitor

    group, paired = run.group, options.sentence_loss != "none"
    device = pick_device(group.device_name(options.device), options.precision)
    budget = token_budget(shape, device, options.checkpoint_activations)
    stream, plan = plan_pretraining(options, shape, corpus, device.type, budget)
    shares = phase_shares(options, shape.max_position_embeddings)
    held = corpus.held_out
    if not len(held):
        note("No documents are held out, so the scores are on training text, and optimistic.")
    fixed = FixedExamples(
        corpus,
        held if len(held) else corpus.training,
        scoring_length(shares),
        paired,
        options.max_examples,
    )

    tensors = {} if folder is None else _starting_tensors(folder, paired)
    config = with_dropout(shape, _dropout(options))
    identity = {name: getattr(options, name) for name in _MASKING_SETTINGS} | {
        "data": corpus.manifest["digest"],
        "model": digest(tensors[name] for name in sorted(tensors)),
        "phases": [
            [length, p.share, p.batch_size] for length, p in zip(shares, stream.phases, strict=True)
        ],
    }
    if (summary := run.begin(plan, **identity, **config.to_json())) is not None:
        return summary

    outputs = fixed.objective.outputs(config)
    with seeded(device, options.seed):
        if folder is None:
            network = Network(Encoder(config), outputs)
        else:
            network = Network.from_tensors(
                config, outputs, tensors, folder.name, ("heads.", POOLER)
            )
    if options.recipe == "default" and _WORDS_BIAS not in tensors:
        # Starting from the words' frequencies leaves the whole budget for learning context.
        bias = network.get_parameter(_WORDS_BIAS).detach().numpy()
        bias[:] = (
            np.pad(corpus.unigram, (0, len(bias) - len(corpus.unigram)), "minimum")
            - corpus.unigram.mean()
        )
    network.to(device).encoder.checkpoint_activations = options.checkpoint_activations
    runner = TorchRunner(network, options.token_budget)
    latest: Metrics = {}

    def validate() -> Validation:
        latest.update(fixed.score(runner, group))
        return Validation(-latest["mlm_loss"], latest)

    name = folder.name if folder else f"a new {options.size or _DEFAULT_SIZE} model"
    note(f"Pre-training {name} on {device}: {_described(plan, shares)}.")
    before = fixed.score(runner, group)
    advice = quicker_choices(shape, folder is None) if device.type == "cpu" else ""
    monitor = Monitor(run.log(), "mlm_loss", advice, before)
    outcome = train(network, stream, plan, monitor, validate, run.checkpoints(), group)
    after = (latest or fixed.score(runner, group)) | {"optimistic": not len(held)}
    summary = asdict(outcome) | {"valid_before": before, "valid": after}
    summary["warnings"] = pretraining_verdict(before, after)
    if folder is None and max(shares) < shape.max_position_embeddings:
        note(
            f"Positions beyond {max(shares)} are untrained. "
            f"Fine-tune with --max-length {max(shares)}."
        )

    # A sentence head that was not trained is carried along, like its pooler.
    saved = {
        name: t for name, t in tensors.items() if name.startswith(_SENTENCE_HEAD)
    } | network.to_tensors()
    has_sentence_head = _SENTENCE_HEAD + "projection.bias" in saved
    stored = {
        "architectures": ["BertForPreTraining" if has_sentence_head else "BertForMaskedLM"],
        "bertie": {
            "pretraining": {
                "sentence_loss": options.sentence_loss,
                "scoring_length": scoring_length(shares),
            }
        },
    }
    group.on_main(lambda: write_folder(run.out, shape, stored, corpus.tokenizer, saved))
    note(f"Saved the model to {run.out}.")
    group.on_main(
        lambda: describe_pretraining(run, options, folder, shape, corpus.manifest, summary)
    )
    run.end(options.recipe, summary)
    return summary


def _starting_tensors(folder: ModelFolder, paired: bool) -> Tensors:
    tensors = folder.tensors()
    if _WORDS_BIAS not in tensors:
        note(f"{folder.name} has no masked-LM head, so a new one is trained.")
    if paired and _SENTENCE_HEAD + "projection.bias" not in tensors:
        note(f"{folder.name} has no next-sentence head, so a new one is trained.")
    return tensors


def _dropout(options: PretrainSettings) -> float | None:
    """A new model that sees its corpus only a few times underfits, and dropout slows it."""
    if options.dropout is None and options.recipe == "default" and options.model is None:
        return 0.0
    return options.dropout


def _described(plan: Plan, shares: dict[int, float]) -> str:
    budgets = [
        plan.steps and counted(plan.steps, "step"),
        plan.max_tokens and counted(plan.max_tokens, "token"),
        plan.max_seconds and f"{plan.max_seconds / 60:g} min",
    ]
    lengths = ", then ".join(f"{length} for {share:.0%}" for length, share in shares.items())
    budget = " or ".join(str(part) for part in budgets if part)
    return f"{budget}, batches of {plan.batch_size}, peak rate {plan.lr:.2g}, length {lengths}"
