"""From the model, the corpus and a budget to a stream and a plan.

The settings are those that `with_recipe` has filled in. What is still missing follows the default
recipe's rules.
"""

import math

from bertie.datasets.corpus.excerpts import InputShape
from bertie.datasets.corpus.masking import Masker, NextTokens
from bertie.datasets.corpus.sampling import RivalSampler
from bertie.datasets.corpus.shards import Corpus
from bertie.datasets.corpus.stream import ExampleSource, Phase, PhasedStream
from bertie.errors import InputError
from bertie.inference.corpus_scoring import SCORING_EXAMPLES, SCORING_LENGTH
from bertie.model.config import EncoderConfig
from bertie.notes import warn
from bertie.settings import PretrainSettings
from bertie.training.plan import Plan
from bertie.workflows.finetune.recipes import given_directly
from bertie.workflows.pretrain.budget import PAPERS_PHASES, USEFUL_PASSES, expected_tokens
from bertie.workflows.pretrain.recipes import fitted_lengths, usual_rate

# A new model finds its neighbours sooner among a few tokens than among many.
_SCRATCH_PHASES = {32: 0.4, 128: 0.55, 512: 0.05}
_DEFAULT_PASSES, _FEWEST_STEPS = 3, 200
_TOO_FEW_STEPS = 50


def phase_shares(settings: PretrainSettings, positions: int) -> dict[int, float]:
    """Each sequence length, in order, and its share of the budget."""
    wanted = settings.lengths or ([settings.max_length] if settings.max_length else [])
    if max(wanted, default=0) > positions:
        raise InputError(
            f"The length {max(wanted)} is more than the model's {positions} positions."
        )
    if wanted:
        shares = settings.length_shares or [1 / len(wanted)] * len(wanted)
        return dict(zip(wanted, shares, strict=True))
    return fitted_lengths(PAPERS_PHASES if settings.model else _SCRATCH_PHASES, positions)


def scoring_length(shares: dict[int, float]) -> int:
    return min(SCORING_LENGTH, max(shares))


def plan_pretraining(
    settings: PretrainSettings,
    config: EncoderConfig,
    corpus: Corpus,
    device: str,
    token_budget: int,
) -> tuple[PhasedStream, Plan]:
    shares = phase_shares(settings, config.max_position_embeddings)
    sources = {length: _source(settings, corpus, length) for length in shares}
    main = sources[max(shares, key=shares.__getitem__)]
    tokens_a_step = settings.batch_tokens or _default_step(settings, config, device, main)
    batch_size = settings.batch_size or max(round(tokens_a_step / main.mean_tokens), 1)

    def batch_for(source: ExampleSource) -> int:
        """A phase's batch size. Unless one is given, every phase has the same tokens a step."""
        same_tokens = max(round(batch_size * main.mean_tokens / source.mean_tokens), 1)
        return settings.batch_size or same_tokens

    phases = [Phase(sources[n], batch_for(sources[n]), shares[n]) for n in shares]
    stream = PhasedStream(phases, settings.batch_ramp or 0.0, _sampler(settings, config, corpus))
    limits = [settings.max_steps, settings.epochs and max(settings.epochs / stream.passes(1), 1)]
    steps = min((int(limit) for limit in limits if limit), default=None)
    by_steps = not (settings.max_tokens or settings.max_minutes)
    if by_steps and not steps:
        steps = max(int(_DEFAULT_PASSES / stream.passes(1)), _FEWEST_STEPS)

    expected = expected_tokens(settings, config, device, stream.tokens(steps) if steps else None)
    if not settings.max_steps and expected < _TOO_FEW_STEPS * stream.tokens(1):
        warn(
            f"At batches of {batch_size:,}, the budget is only about "
            f"{math.ceil(expected / stream.tokens(1))} steps. Give a lower --batch-size."
        )
    # Scoring a token costs a third of training on it. All scoring should cost a twentieth of a run.
    scored = settings.max_examples or SCORING_EXAMPLES
    affordable = 3 * expected / (20 * scored * main.mean_tokens)
    warmup = settings.warmup or 0.0
    plan = Plan(
        steps=steps,
        max_tokens=settings.max_tokens,
        max_seconds=settings.max_minutes and 60 * settings.max_minutes,
        warmup_steps=int(warmup * steps) if steps and by_steps else 0,
        warmup_share=0.0 if by_steps else warmup,
        lr=settings.lr or usual_rate(config, is_new=not settings.model),
        batch_size=batch_size,
        seed=settings.seed,
        token_budget=settings.token_budget or token_budget,
        validations=min(max(int(affordable), 1), 100 if affordable > 1000 else 10),
        **given_directly(settings),
    )
    return stream, plan


def usual_dropout(
    settings: PretrainSettings, config: EncoderConfig, device: str, stream: PhasedStream, plan: Plan
) -> float:
    """For a new model, which underfits unless it reads its corpus many times."""
    tokens = expected_tokens(settings, config, device, plan.steps and stream.tokens(plan.steps))
    passes = stream.passes(1) * tokens / stream.tokens(1)
    return config.hidden_dropout_prob if passes > USEFUL_PASSES else 0.0


def _sampler(
    settings: PretrainSettings, config: EncoderConfig, corpus: Corpus
) -> RivalSampler | None:
    if not settings.sampled_words or settings.sampled_words >= corpus.tokenizer.size:
        return None
    if not config.tie_word_embeddings:
        raise InputError("sampled_words needs a model with tied word embeddings. Leave it out.")
    return RivalSampler(corpus.unigram, settings.sampled_words, settings.seed)


def _source(settings: PretrainSettings, corpus: Corpus, length: int) -> ExampleSource:
    tokenizer = corpus.tokenizer
    assert settings.input_format is not None
    assert settings.sentence_loss is not None
    shape = InputShape.of(
        tokenizer, length, settings.input_format, settings.sentence_loss, settings.short_share
    )
    selector: Masker | NextTokens = NextTokens(tokenizer)
    if settings.mask_rate and settings.mask_mix:
        whole_words = bool(settings.whole_word_masking)
        selector = Masker(tokenizer, settings.mask_rate, tuple(settings.mask_mix), whole_words)
    copies = settings.dupe_factor if settings.masks == "static" else None
    return ExampleSource(corpus, corpus.training, shape, selector, settings.seed, copies)


def _default_step(
    settings: PretrainSettings, config: EncoderConfig, device: str, source: ExampleSource
) -> float:
    """A step's tokens, by the budget's root: 2,000 for 10 million, 32,000 for 2.5 billion."""
    if settings.max_steps and not (settings.max_tokens or settings.max_minutes or settings.epochs):
        tokens = 0.4 * settings.max_steps  # the same rule, solved for a number of steps
    else:
        timed = settings.max_tokens or settings.max_minutes
        passes = settings.epochs or (None if timed else _DEFAULT_PASSES)
        by_passes = passes and passes * source.examples_a_pass * source.mean_tokens
        tokens = math.sqrt(0.4 * expected_tokens(settings, config, device, by_passes))
    # With a sample of the words, the pass over all their weights is much of a small step.
    least = 2048 if settings.sampled_words else 1024
    return min(max(tokens, least), 2**18)
