"""Holding back Ctrl-C and SIGTERM until a checkpoint has been written."""

import signal
import threading
from typing import Any, Self


class StopRequest:
    """Within the block a signal is only noted. On leaving it, the signal takes its usual course."""

    def __init__(self, insistent: bool) -> None:
        """If `insistent`, a second Ctrl-C stops at once. `torchrun` sends each one twice."""
        self._insistent = insistent
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is not None:
            signal.raise_signal(self.received)

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT and self._insistent:
            self.received = None
            raise KeyboardInterrupt
        self.received = number
