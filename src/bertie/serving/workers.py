"""Several processes that answer on one port, and the signals that stop a server."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any

from bertie.errors import BertieError

SHARED_METRICS = "PROMETHEUS_MULTIPROC_DIR"  # names the folder in which workers keep their counts

Work = Callable[[Callable[[], None]], None]  # which calls what it is given once it is ready


@contextmanager
def on_stop_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on a signal. uvicorn raises one again once it has stopped, as if it crashed."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_workers(works: Sequence[Work], on_ready: Callable[[], None]) -> None:
    """Runs them until told to stop. If one dies, all stop, for a supervisor to start again."""
    context, stopping = multiprocessing.get_context("spawn"), threading.Event()
    workers, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="bertie-") as counts, on_stop_signal(stopping.set):
        try:
            for work in works:
                pipe, far_end = context.Pipe()
                workers.append(context.Process(target=_work, args=(work, far_end, counts)))
                workers[-1].start()
                far_end.close()
                pipes.append(pipe)
            for pipe in pipes:
                if (error := pipe.recv()) is not None:
                    raise error
            on_ready()
            while not stopping.is_set():
                if wait([worker.sentinel for worker in workers], 0.2) and not stopping.is_set():
                    raise EOFError
        except EOFError:
            if not stopping.is_set():
                raise BertieError("A worker has stopped, and so the server has too.") from None
        finally:
            for pipe in pipes:
                pipe.close()
            for worker in workers:
                worker.join()


def _work(work: Work, pipe: Any, counts: str) -> None:
    def stop_with_the_parent() -> None:
        wait([pipe])  # which closes, even if the parent is killed
        signal.raise_signal(signal.SIGTERM)

    os.environ[SHARED_METRICS] = counts  # read when the library is imported
    threading.Thread(target=stop_with_the_parent, daemon=True).start()
    try:
        work(lambda: pipe.send(None))
    except BertieError as error:
        pipe.send(error)
