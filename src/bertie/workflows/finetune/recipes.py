"""The fine-tuning recipes: from the sizes of the model and the data to a plan."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from bertie.errors import InputError
from bertie.model.config import EncoderConfig
from bertie.settings import FinetuneSettings, TrainSettings
from bertie.tasks.base import TrainableTask
from bertie.tasks.qa import QuestionAnswering
from bertie.training.plan import Plan
from bertie.training.run import Run

_BASE = EncoderConfig.of_size("base")
_DIRECT_SETTINGS = (
    "weight_decay",
    "clip_norm",
    "beta1",
    "beta2",
    "epsilon",
    "bias_correction",
    "validate_every",
    "schedule",
    "precision",
    "compile",
)
USUAL_BATCH = 32
_MOST_HELD_OUT = 2000
_MANY_EXAMPLES, _TOKENS_FROM_PROBE = 2000, 300_000
# A head on a frozen encoder starts from nothing, and has nothing to forget.
_HEAD_ONLY_RATE = 2e-3
QUICKER_MODELS = {
    "minilm": EncoderConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "tiny": EncoderConfig.of_size("tiny"),
}


class PaperSettings(NamedTuple):
    """The paper's fine-tuning settings for a task. The defaults are GLUE's."""

    batch_size: int = 32
    lr: float = 2e-5
    epochs: float = 3
    max_length: int = 128


def paper_settings(task: TrainableTask) -> PaperSettings:
    if isinstance(task, QuestionAnswering):
        squad_1 = PaperSettings(lr=5e-5, max_length=384)
        return squad_1 if task.always_answer else squad_1._replace(batch_size=48, epochs=2)
    own = {"tag": PaperSettings(lr=5e-5, max_length=512), "choice": PaperSettings(batch_size=16)}
    return own.get(task.name, PaperSettings())


def size_ratio(config: EncoderConfig) -> float:
    """How many times less arithmetic a token takes than in base."""
    return _BASE.dense_weights / config.dense_weights


def quicker_choices(config: EncoderConfig, from_scratch: bool = False) -> str:
    """Advice for a long run on a CPU."""
    if from_scratch:
        choices = {f"--size={name}": EncoderConfig.of_size(name) for name in ("mini", "tiny")}
    else:
        choices = {f"--model={name}": smaller for name, smaller in QUICKER_MODELS.items()}
    quicker = [
        f"{choice} ({size_ratio(smaller) / size_ratio(config):.0f} times less arithmetic a step)"
        for choice, smaller in choices.items()
        if 2 * smaller.dense_weights <= config.dense_weights
    ]
    language = "" if from_scratch else ", for English"
    return (
        f"Quicker on a CPU, and less accurate{language}: {' or '.join(quicker)}." if quicker else ""
    )


def default_rate(config: EncoderConfig, labels: int) -> float:
    """Smaller models, and heads with more labels, need higher rates. See docs/recipes.md."""
    ratio = size_ratio(config)
    return min(3.5e-5 * (ratio * max(labels / 2, 1)) ** 0.4, 1e-4 * ratio**0.5)


def default_steps(config: EncoderConfig, labels: int, examples: int, batch_size: int) -> int:
    """The fewer examples a label has, the more passes they need."""
    epochs = max(2.6 * (5000 / examples * max(labels / 2, 1)) ** 0.3, 1)
    return math.ceil(max(epochs * examples / batch_size, 100) * max(size_ratio(config), 1) ** 0.08)


class TrainingBudget(NamedTuple):
    """How much fine-tuning follows a probe."""

    frozen: int  # the lowest layers, which run only once
    steps: int
    batch_size: int
    lr: float
    dropout: float | None = 0.0  # a probe's head rests on differences that dropout would drown


def training_budgets(
    config: EncoderConfig, examples: int, tokens: int, settings: FinetuneSettings, is_whole: bool
) -> list[TrainingBudget]:
    """The ways to go on from a probe, from the cheapest up. See docs/recipes.md."""
    depth, found = config.num_hidden_layers, []
    batch_size = settings.batch_size or min(16 if examples < _MANY_EXAMPLES else 32, examples)
    epochs = min(max(_TOKENS_FROM_PROBE / tokens, 1), 3)
    steps = max(math.ceil(epochs * examples / batch_size), 20)
    for top_layers, longer in ((3, 1), (6, 1), (6, 2), (depth, 2)):
        trained = depth if is_whole or config.distinct_layers < depth else min(top_layers, depth)
        rate = min(3e-4 * (3 / trained) ** 0.6 * 384 / config.hidden_size, 2e-3)
        found.append(TrainingBudget(depth - trained, longer * steps, batch_size, rate))
    return found


def held_out_share(settings: FinetuneSettings, rows: int) -> float:
    if settings.valid_share is not None:
        return settings.valid_share
    return 0.0 if settings.recipe == "paper" else usual_held_out_share(rows)


def usual_held_out_share(rows: int) -> float:
    return min(0.1, _MOST_HELD_OUT / max(rows, 1))


def plan_finetuning(
    settings: FinetuneSettings,
    task: TrainableTask,
    config: EncoderConfig,
    examples: int,
    token_budget: int,
    from_probe: TrainingBudget | None = None,
) -> Plan:
    paper, papers = settings.recipe == "paper", paper_settings(task)
    usual_batch = min(from_probe.batch_size if from_probe else USUAL_BATCH, examples)
    batch_size = settings.batch_size or (papers.batch_size if paper else usual_batch)
    if epochs := settings.epochs or (papers.epochs if paper else None):
        steps = int(examples / batch_size * epochs)
    elif from_probe:
        steps = from_probe.steps
    else:
        steps = default_steps(config, len(task.labels), examples, batch_size)
    if (steps := _capped(steps, settings)) < 1:
        raise InputError(
            f"{examples:,} examples for {epochs:g} epochs do not fill one batch of {batch_size}. "
            "Raise --epochs or lower --batch-size."
        )

    usual_rate = from_probe.lr if from_probe else default_rate(config, len(task.labels))
    rate = papers.lr if paper else usual_rate
    head_only = settings.freeze == config.num_hidden_layers
    epoch = math.ceil(examples / batch_size)
    return _plan(
        settings,
        steps,
        batch_size,
        _HEAD_ONLY_RATE if head_only else rate,
        token_budget,
        bias_correction=not paper,
        # About ten times a run, and at least once an epoch unless epochs are very short.
        validate_every=epoch if paper else max(min(epoch, math.ceil(steps / 10)), 20),
        keep_best=not paper,
        patience=0 if paper else 4 if settings.patience is None else settings.patience,
    )


def plan_of(run: Run, steps: int, batch_size: int, rate: float, token_budget: int) -> Plan:
    """A plan that keeps its last weights."""
    settings = replace(run.options, precision=run.precision)
    return _plan(
        settings, _capped(steps, settings), batch_size, rate, token_budget, bias_correction=True
    )


def _capped(steps: int, settings: TrainSettings) -> int:
    if settings.max_steps and settings.epochs:
        return min(steps, settings.max_steps)
    return settings.max_steps or steps


def _plan(
    settings: TrainSettings, steps: int, batch_size: int, rate: float, budget: int, **recipe: Any
) -> Plan:
    """The recipe's plan, but for what the user's settings say."""
    return Plan(
        steps=steps,
        warmup_steps=int(steps * (0.1 if settings.warmup is None else settings.warmup)),
        lr=settings.lr or rate,
        batch_size=batch_size,
        seed=settings.seed,
        token_budget=settings.token_budget or budget,
        **(recipe | given_directly(settings)),
    )


def given_directly(settings: TrainSettings) -> dict[str, Any]:
    """The settings that go into a plan as they are."""
    return {n: value for n in _DIRECT_SETTINGS if (value := getattr(settings, n)) is not None}
