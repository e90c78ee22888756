"""What a run shows while it trains: the progress bar, the estimate and the metrics log."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bertie.notes import note
from bertie.progress import Bar, duration
from bertie.tasks.scoring.wording import title
from bertie.training.log import MetricsLog
from bertie.training.plan import Plan
from bertie.training.state import Counters
from bertie.training.stream import Stream

LOG_EVERY = 10
_ESTIMATE_AFTER_SECONDS = 10
_LONG_RUN_SECONDS = 60


class Monitor:
    """A run's progress bar, notes and log."""

    def __init__(
        self,
        log: MetricsLog | None = None,
        metric: str = "",
        advice: str = "",
        before: Mapping[str, Any] | None = None,
    ) -> None:
        """`metric` is shown at each validation, and `advice` follows a long run's estimate.

        `before` holds the validation metrics of the starting weights.
        """
        self._log, self._metric, self._advice, self._before = log, metric, advice, before
        self._paused_seconds = 0.0
        self._losses: list[float] = []  # since the last line of the log
        self._recent_loss: float | None = None
        self._estimated = False
        self.tokens_per_second = 0.0

    @contextmanager
    def running(self, plan: Plan, stream: Stream, counters: Counters) -> Iterator[None]:
        self._plan, self._counters = plan, counters
        self._tokens_a_step = stream.tokens(1)
        self._tokens = self._first_tokens = counters.tokens
        self._first_seconds = counters.seconds
        self._first_share = self._share(0)
        if self._log:
            self._log.open(counters.step)
        if counters.step:
            note(f"Resuming after step {counters.step:,}.")
        elif self._before:
            self.validation(self._before)
        self._started = time.perf_counter()
        try:
            with Bar("Training") as self._bar:
                yield
        finally:
            if self._log:
                self._log.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time in this block counts towards the estimate, but not against tokens a second."""
        began = time.perf_counter()
        yield
        self._paused_seconds += time.perf_counter() - began

    def tokens(self, count: int) -> None:
        """Called after each micro-batch, since one step of a large model can take minutes."""
        self._tokens += count
        elapsed = time.perf_counter() - self._started
        self._measure_speed(elapsed)
        share = self._share(elapsed)
        left = elapsed * (1 - share) / max(share - self._first_share, 1e-12)
        if not self._estimated and elapsed >= _ESTIMATE_AFTER_SECONDS:
            self._estimated = True
            if left >= _LONG_RUN_SECONDS:
                note(f"About {duration(left)} to go. {self._advice}".strip())
        total = f"/{self._plan.steps:,}" if self._plan.steps else ""
        loss = "" if self._recent_loss is None else f"loss {self._recent_loss:.3f}, "
        speed = f"{self.tokens_per_second:,.0f} tokens/s, {duration(left)} left"
        self._bar.show(share, f"step {self._counters.step:,}{total}, {loss}{speed}")

    def step(self, loss: float, rate: float, norm: float, is_last: bool) -> None:
        done, self._tokens = self._counters.step, self._counters.tokens
        self._measure_speed(time.perf_counter() - self._started)
        recent = loss if self._recent_loss is None else self._recent_loss
        self._recent_loss = recent + (loss - recent) / min(done, 20)
        self._losses.append(loss)
        if done % LOG_EVERY == 0 or is_last:
            mean = sum(self._losses) / len(self._losses)
            self._losses.clear()
            self._record(loss=mean, lr=rate, gradient_norm=norm, tokens=self._tokens)

    def validation(self, metrics: Mapping[str, Any]) -> None:
        self._record(valid={key: value for key, value in metrics.items() if "/" not in key})
        if self._metric in metrics:
            value = metrics[self._metric]
            note(f"Step {self._counters.step:,}: validation {title(self._metric)} {value:.4f}")

    def _measure_speed(self, elapsed: float) -> None:
        training = elapsed - self._paused_seconds
        self.tokens_per_second = (self._tokens - self._first_tokens) / training

    def _share(self, elapsed: float) -> float:
        # By tokens, not steps: a step at length 512 may be four of those at 128.
        steps = self._tokens / self._tokens_a_step
        return self._plan.progress(steps, self._tokens, self._first_seconds + elapsed)

    def _record(self, **values: Any) -> None:
        if self._log:
            step, seconds = self._counters.step, round(self._counters.seconds, 3)
            self._log.write({"step": step, "seconds": seconds, **values})
