"""A progress bar on a terminal, and an occasional line anywhere else."""

import logging
import sys
import time
from typing import TYPE_CHECKING, Self

from bertie.notes import logger, note

if TYPE_CHECKING:
    from rich.progress import Progress

_BAR_AFTER_SECONDS = 0.5
_LINE_EVERY_SECONDS = 30


class Bar:
    """Stays out of sight until the work has taken long enough to need it."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._live: Progress | None = None
        self._last_shown = time.monotonic()
        self._on_terminal = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    def show(self, share: float, detail: str) -> None:
        waited = time.monotonic() - self._last_shown
        if self._on_terminal and self._live is None and waited >= _BAR_AFTER_SECONDS:
            self._live = self._start()
        if self._live is not None:
            self._live.update(self._live.task_ids[0], completed=share, description=detail)
        elif waited >= _LINE_EVERY_SECONDS:
            self._last_shown = time.monotonic()
            note(f"{self._title} {share:.0%}: {detail}")

    def _start(self) -> "Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        live = Progress(
            self._title,
            BarColumn(bar_width=None),
            "{task.description}",
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        live.add_task("", total=1.0)
        live.start()
        return live


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds >= 72 * 3600:
        return f"{seconds / 86400:,.0f} days"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
