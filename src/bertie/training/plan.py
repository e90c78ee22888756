"""The numbers that define a run, and the learning-rate schedule."""

import math
from dataclasses import dataclass, replace
from typing import Any

from bertie.errors import counted
from bertie.model.config import EncoderConfig


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a recipe, the settings and the data come to. A run ends at the first budget spent."""

    steps: int | None
    max_tokens: int | None = None
    max_seconds: float | None = None
    warmup_steps: int = 0
    warmup_share: float = 0.0  # of the budget, where the number of steps is not known
    schedule: str = "linear"
    lr: float
    batch_size: int
    seed: int
    token_budget: int
    precision: str = "fp32"
    compile: bool = False
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.01
    clip_norm: float = 1.0  # 0 for none
    bias_correction: bool = False
    validate_every: int = 0  # steps; 0 spreads `validations` over the budget
    validations: int = 1
    unvalidated_share: float = 0.0  # of the budget, at its start
    keep_best: bool = False
    patience: int = 0  # validations without a gain before stopping; 0 never stops

    def in_words(self, examples: int) -> str:
        steps = self.steps or 0
        return (
            f"in {self.precision}: {counted(steps, 'step')} of {self.batch_size} "
            f"({steps * self.batch_size / examples:.3g} epochs), peak rate {self.lr:.2g}"
        )

    def within(self, seconds: float) -> "Plan":
        """The plan with its whole schedule pressed into this time, should its steps take longer."""
        if math.isinf(seconds):
            return self
        share = self.warmup_steps / (self.steps or 1)
        return replace(self, max_seconds=max(seconds, 1.0), warmup_steps=0, warmup_share=share)

    def progress(self, steps: float, tokens: float = 0, seconds: float = 0) -> float:
        """The share of the budget that has been spent."""
        spent = ((steps, self.steps), (tokens, self.max_tokens), (seconds, self.max_seconds))
        return min(max(used / budget for used, budget in spent if budget), 1.0)

    def rate(self, step: int, progress: float | None = None) -> float:
        """`linear` is the original's: its decay starts at step 0, not after the warm-up.

        `triangle` climbs from a quarter of the peak, and falls from the peak itself.
        """
        progress = self.progress(step) if progress is None else progress
        if self.schedule == "triangle":
            peak = self.warmup_share or self.progress(self.warmup_steps)
            if progress < peak or peak == 1:
                return self.lr * (0.25 + 0.75 * progress / peak)
            return self.lr * (1 - progress) / (1 - peak)
        if step < self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if progress < self.warmup_share:
            return self.lr * progress / self.warmup_share
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * progress)) / 2
        return self.lr * (1 - progress)

    def validates_after(self, done: int, before: float, after: float) -> bool:
        """`before` and `after` are the progress at the two ends of the step."""
        if after < self.unvalidated_share:
            return False
        if self.validate_every:
            return done % self.validate_every == 0 or after == 1
        return math.floor(after * self.validations) > math.floor(before * self.validations)


def with_dropout(config: EncoderConfig, rate: float | None) -> EncoderConfig:
    if rate is None:
        return config
    # The rates that are None follow the hidden one.
    rates: dict[str, Any] = dict.fromkeys(
        ("classifier_dropout", "embedding_dropout", "span_dropout")
    )
    return replace(config, hidden_dropout_prob=rate, attention_probs_dropout_prob=rate, **rates)
