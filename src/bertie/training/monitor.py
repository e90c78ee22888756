"""What a run shows while it trains: the progress bar, the estimate and the metrics log."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertie.files import unwritable
from bertie.notes import note
from bertie.progress import Bar, duration

LOG_EVERY = 10
_ESTIMATE_AFTER_SECONDS = 10
_LONG_RUN_SECONDS = 60


class Monitor:
    def __init__(
        self,
        log: Path | None = None,
        metric: str = "",
        advice: Callable[[float], str] = lambda seconds: "",
    ) -> None:
        """`metric` is shown at each validation, and `advice` follows a long run's estimate."""
        self._log, self._metric, self._advice = log, metric, advice
        self._tokens = 0
        self._paused_seconds = 0.0
        self._losses: list[float] = []  # since the last line of the log
        self._recent_loss: float | None = None
        self._done = 0
        self._estimated = False
        self.tokens_per_second = 0.0

    @contextmanager
    def running(self, steps: int, tokens: float) -> Iterator[None]:
        self._steps, self._expected_tokens = steps, tokens
        self._write("", "w")
        self._started = time.perf_counter()
        with Bar("Training") as self._bar:
            yield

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
        self.tokens_per_second = self._tokens / (elapsed - self._paused_seconds)
        share = min(self._tokens / self._expected_tokens, 1.0)
        left = elapsed * (1 - share) / share
        if not self._estimated and elapsed >= _ESTIMATE_AFTER_SECONDS:
            self._estimated = True
            if left >= _LONG_RUN_SECONDS:
                note(f"About {duration(left)} to go. {self._advice(elapsed + left)}".strip())
        loss = "" if self._recent_loss is None else f"loss {self._recent_loss:.3f}, "
        speed = f"{self.tokens_per_second:,.0f} tokens/s, {duration(left)} left"
        self._bar.show(share, f"step {self._done:,}/{self._steps:,}, {loss}{speed}")

    def step(self, done: int, loss: float, rate: float, norm: float) -> None:
        self._done = done
        recent = loss if self._recent_loss is None else self._recent_loss
        self._recent_loss = recent + (loss - recent) / min(done, 20)
        self._losses.append(loss)
        if done % LOG_EVERY == 0 or done == self._steps:
            mean = sum(self._losses) / len(self._losses)
            self._losses.clear()
            self._record(done, loss=mean, lr=rate, gradient_norm=norm, tokens=self._tokens)

    def validation(self, done: int, metrics: Mapping[str, Any]) -> None:
        self._record(done, valid={key: value for key, value in metrics.items() if "/" not in key})
        if self._metric in metrics:
            note(f"Step {done:,}: validation {self._metric} {metrics[self._metric]:.4f}")

    def _record(self, done: int, **values: Any) -> None:
        seconds = round(time.perf_counter() - self._started, 3)
        self._write(json.dumps({"step": done, "seconds": seconds, **values}) + "\n", "a")

    def _write(self, text: str, mode: str) -> None:
        if self._log is None:
            return
        try:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise unwritable(self._log, error) from error
