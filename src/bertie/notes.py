"""Notes and warnings. They go to standard error through the logger named `bertie`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bertie.spelling import spelt


class _StandardError(logging.Handler):
    # Looks up sys.stderr at each message, because a live progress bar replaces it.
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _respell(record: logging.LogRecord) -> bool:
    record.msg = spelt(str(record.msg))
    return True


logger = logging.getLogger("bertie")
logger.addFilter(_respell)
logger.addHandler(_StandardError())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)

note = logger.info
warn = logger.warning


@contextmanager
def quiet(level: int = logging.WARNING) -> Iterator[None]:
    """Within the block, only messages of at least this level are shown."""
    before = logger.level
    logger.setLevel(max(level, before))
    try:
        yield
    finally:
        logger.setLevel(before)
