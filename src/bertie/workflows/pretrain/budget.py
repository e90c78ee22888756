"""What a budget in tokens or minutes comes to, and the size of a new model that suits it."""

import math
from dataclasses import replace

from bertie.model.config import SIZES, EncoderConfig
from bertie.notes import note
from bertie.settings import SHAPE, PretrainSettings
from bertie.training.run import Run
from bertie.workflows.pretrain.recipes import with_recipe

# Unless a card has been measured, as it is for a run on it.
OPERATIONS_A_SECOND = {"cpu": 1e11, "mps": 1e12, "cuda": 2e13}
_SHARE_OF_PEAK = 0.3  # that training is assumed to reach
# With fewer, a smaller model that reads more does better (Hoffmann et al. 2022).
_TOKENS_A_WEIGHT = 20
# Further passes over a corpus teach little, and are mostly learnt by heart.
USEFUL_PASSES = 10
PAPERS_PHASES = {128: 0.9, 512: 0.1}
_LONG_RUN_TOKENS = 10**8  # short sequences help only at the start, which is little of such a run


def with_card_speed(given: PretrainSettings, run: Run) -> PretrainSettings:
    """The settings with what a CUDA card can do. The run stores that, to plan alike on resuming."""
    is_settled = given.operations_a_second or run.earlier_identity
    if is_settled or not given.max_minutes or run.device.type != "cuda":
        return given
    from bertie.nn.device import product_speed
    from bertie.nn.precision import DTYPES

    peak = run.group.on_main(lambda: product_speed(run.device, DTYPES[run.precision]))
    return replace(given, operations_a_second=float(f"{_SHARE_OF_PEAK * peak:.2g}"))


def selected_share(settings: PretrainSettings) -> float:
    """The share of tokens that are predicted. From left to right, it is all of them."""
    return settings.mask_rate or 1.0


def operations_a_token(settings: PretrainSettings, config: EncoderConfig) -> float:
    scored = min(settings.sampled_words or config.vocab_size, config.vocab_size)
    return 6 * (config.dense_weights + selected_share(settings) * scored * config.embedding_width)


def expected_tokens(
    settings: PretrainSettings, config: EncoderConfig, device: str, by_steps: float | None = None
) -> float:
    operations = settings.operations_a_second or OPERATIONS_A_SECOND[device]
    speed = operations / operations_a_token(settings, config)
    by_time = settings.max_minutes and 60 * settings.max_minutes * speed
    return min(filter(None, (by_steps, settings.max_tokens, by_time)), default=math.inf)


def leaves_size_open(given: PretrainSettings) -> bool:
    """Whether the settings ask for a new model, and say nothing of its shape."""
    names = ("model", "size", "architecture", "embedding_size", *SHAPE)
    is_described = any(getattr(given, name) is not None for name in names)
    return given.recipe == "default" and not is_described


def sized_to_budget(
    given: PretrainSettings, device: str, corpus_tokens: int, size: str | None = None
) -> PretrainSettings:
    """The settings with the largest size that the budget and the corpus can teach, and lengths
    to suit. A resumed run gives the `size` that it has.
    """

    def tokens_for(size: str) -> float:
        config = EncoderConfig.of_size(size, causal=given.objective == "left-to-right")
        return expected_tokens(with_recipe(given, config), config, device)

    def is_taught(size: str) -> bool:
        useful = min(tokens_for(size), USEFUL_PASSES * corpus_tokens)
        return useful >= _TOKENS_A_WEIGHT * EncoderConfig.of_size(size).dense_weights

    smallest, *others = SIZES
    size = size or [smallest, *filter(is_taught, others)][-1]
    tokens, budget = tokens_for(size), ""
    if math.isfinite(tokens):
        budget = f"this budget of about {int(float(f'{tokens:.2g}')):,} tokens and "
    note(
        f"Chose the size {size}, with its lengths and rate, for {budget}a corpus of "
        f"{corpus_tokens:,}{'' if budget else ' tokens'}. For another, give --size."
    )
    if _LONG_RUN_TOKENS <= tokens < math.inf and not (given.lengths or given.max_length):
        given = replace(given, lengths=[*PAPERS_PHASES], length_shares=[*PAPERS_PHASES.values()])
    return replace(given, size=size)
