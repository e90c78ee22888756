"""The numbers that define a run, and the learning-rate schedule."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a recipe, the settings and the data come to."""

    steps: int
    warmup_steps: int
    lr: float
    batch_size: int
    seed: int
    token_budget: int
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.01
    clip_norm: float = 1.0  # 0 for none
    bias_correction: bool = False
    validate_every: int = 0  # 0 for never
    keep_best: bool = False
    patience: int = 0  # validations without a gain before stopping; 0 never stops

    def rate(self, step: int) -> float:
        """The original's schedule: its line of decay starts at step 0, not after the warm-up."""
        if step < self.warmup_steps:
            return self.lr * step / self.warmup_steps
        return self.lr * (1 - step / self.steps)

    def validates_after(self, done: int) -> bool:
        return self.validate_every > 0 and (done % self.validate_every == 0 or done == self.steps)

    def stops_after(self, done: int, stalled: int) -> bool:
        """Only validations after the warm-up count as stalled."""
        since_warmup = (done - self.warmup_steps) // self.validate_every
        return 0 < self.patience <= min(stalled, since_warmup) and done < self.steps
