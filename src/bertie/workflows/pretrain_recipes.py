"""The pre-training recipes: from the model, the corpus and a budget to a stream and a plan."""

import math
from typing import Any

from bertie.config import EncoderConfig
from bertie.corpus.masking import Masker
from bertie.corpus.shards import Corpus
from bertie.corpus.stream import ExampleSource, Phase, PhasedStream
from bertie.errors import InputError
from bertie.settings import PretrainSettings
from bertie.training.plan import Plan
from bertie.workflows.corpus_scoring import SCORING_EXAMPLES, SCORING_LENGTH, pair_shape
from bertie.workflows.recipes import given_directly, size_ratio

_PAPER_STEPS, _PAPER_BATCH, _PAPER_PHASES = 1_000_000, 256, {128: 0.9, 512: 0.1}
# A new model finds its neighbours sooner among a few tokens than among many.
_SCRATCH_PHASES = {32: 0.4, 128: 0.55, 512: 0.05}
_DEFAULT_PASSES, _FEWEST_STEPS = 3, 200
# Only to size batches under a time budget. Fixed figures, so that a resumed run plans the same.
_OPERATIONS_A_SECOND = {"cpu": 1e11, "mps": 1e12, "cuda": 2e13}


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
    from_scratch = settings.recipe == "default" and settings.model is None
    fitted: dict[int, float] = {}
    for length, share in (_SCRATCH_PHASES if from_scratch else _PAPER_PHASES).items():
        fitted[min(length, positions)] = fitted.get(min(length, positions), 0) + share
    return fitted


def scoring_length(shares: dict[int, float]) -> int:
    return min(SCORING_LENGTH, max(shares))


def plan_pretraining(
    settings: PretrainSettings,
    config: EncoderConfig,
    corpus: Corpus,
    device: str,
    token_budget: int,
) -> tuple[PhasedStream, Plan]:
    paper, from_scratch = settings.recipe == "paper", settings.model is None
    shares = phase_shares(settings, config.max_position_embeddings)
    masker = Masker(
        corpus.tokenizer, settings.mask_rate, tuple(settings.mask_mix), settings.whole_word_masking
    )
    static = settings.masks == "static" or (settings.masks is None and paper)
    sources = {
        length: ExampleSource(
            corpus,
            corpus.training,
            pair_shape(
                corpus.tokenizer, length, settings.sentence_loss != "none", settings.short_share
            ),
            masker,
            settings.seed,
            settings.dupe_factor if static else None,
        )
        for length in shares
    }
    main = sources[max(shares, key=shares.__getitem__)]
    tokens_a_pass = main.examples_a_pass * main.mean_tokens
    batch_size = settings.batch_size or (
        _PAPER_BATCH
        if paper
        else _default_batch(settings, config, device, tokens_a_pass, main.mean_tokens)
    )

    def batch_for(source: ExampleSource) -> int:
        """The default recipe keeps the tokens of a step the same in every phase."""
        if paper or settings.batch_size:
            return batch_size
        return max(round(batch_size * main.mean_tokens / source.mean_tokens), 1)

    stream = PhasedStream([Phase(sources[n], batch_for(sources[n]), shares[n]) for n in shares])
    passes_a_step = sum(p.share * p.batch_size / p.source.examples_a_pass for p in stream.phases)
    limits = [settings.max_steps, settings.epochs and max(int(settings.epochs / passes_a_step), 1)]
    steps = min((int(limit) for limit in limits if limit), default=None)
    if not (steps or settings.max_tokens or settings.max_minutes):
        steps = _PAPER_STEPS if paper else max(int(_DEFAULT_PASSES / passes_a_step), _FEWEST_STEPS)

    # The paper warms up for 10,000 of its million steps.
    warmup = (0.01 if paper else 0.06) if settings.warmup is None else settings.warmup
    by_steps = not (settings.max_tokens or settings.max_minutes)
    rate = (1e-4 if from_scratch else 2e-5) if paper else _default_rate(config, from_scratch)
    recipe: dict[str, Any] = {} if paper else {"bias_correction": True, "beta2": 0.98}
    expected = _expected_tokens(settings, config, device, stream.tokens(steps) if steps else None)
    # Scoring a token costs a third of training on it. All scoring should cost a twentieth of a run.
    affordable = (
        3 * expected / (20 * (settings.max_examples or SCORING_EXAMPLES) * main.mean_tokens)
    )
    plan = Plan(
        steps=steps,
        max_tokens=settings.max_tokens,
        max_seconds=settings.max_minutes and 60 * settings.max_minutes,
        warmup_steps=int(warmup * steps) if steps and by_steps else 0,
        warmup_share=0.0 if by_steps else warmup,
        lr=settings.lr or rate,
        batch_size=batch_size,
        seed=settings.seed,
        token_budget=settings.token_budget or token_budget,
        validations=min(max(int(affordable), 1), 100 if affordable > 1000 else 10),
        **(recipe | given_directly(settings)),
    )
    return stream, plan


def _default_rate(config: EncoderConfig, from_scratch: bool) -> float:
    return (2e-4 if from_scratch else 4e-5) * size_ratio(config) ** 0.45


def _expected_tokens(
    settings: PretrainSettings, config: EncoderConfig, device: str, by_steps: float | None
) -> float:
    operations = 6 * (
        config.dense_weights + settings.mask_rate * config.vocab_size * config.hidden_size
    )
    by_time = (
        settings.max_minutes
        and 60 * settings.max_minutes * _OPERATIONS_A_SECOND[device] / operations
    )
    return min(budget for budget in (by_steps, settings.max_tokens, by_time) if budget)


def _default_batch(
    settings: PretrainSettings,
    config: EncoderConfig,
    device: str,
    tokens_a_pass: float,
    example_tokens: float,
) -> int:
    """A step's tokens grow as the budget's root: 2,000 for 10 million, 32,000 for 2.5 billion."""
    if settings.max_steps and not (settings.max_tokens or settings.max_minutes or settings.epochs):
        tokens = 0.4 * settings.max_steps  # the same rule, solved for a number of steps
    else:
        timed = settings.max_tokens or settings.max_minutes
        passes = settings.epochs or (None if timed else _DEFAULT_PASSES)
        tokens = math.sqrt(
            0.4 * _expected_tokens(settings, config, device, passes and passes * tokens_a_pass)
        )
    return max(round(min(max(tokens, 1024), 2**18) / example_tokens), 1)
