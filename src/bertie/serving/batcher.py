"""One worker that runs the inputs of all waiting requests together."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from bertie.inference.predictor import Predictor
from bertie.notes import logger
from bertie.serving.refusals import RefusalError
from bertie.tables.records import Record
from bertie.tasks.base import Encoded, Results

# A round takes no more than this, so that a short request does not wait for a whole long queue.
_ROUND_CHARACTERS = 30_000
_ENOUGH_INPUTS = 64
_PATIENCE_SHARE, _MOST_PATIENCE = 0.4, 0.05  # of the last round; seconds


class Computed(NamedTuple):
    items: Sequence[Encoded]
    results: Results

    @property
    def tokens(self) -> int:
        return _tokens(self.items)


@dataclass
class Job:
    predictor: Predictor
    records: Sequence[Record]
    may_truncate: bool = True
    future: Future[Computed] = field(default_factory=Future)


class Batcher:
    def __init__(
        self, max_queue: int, max_tokens: int, on_round: Callable[[int, int], None]
    ) -> None:
        """`on_round` is told the inputs and tokens of each round."""
        self._max_queue, self._max_tokens, self._on_round = max_queue, max_tokens, on_round
        self._queue: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self.waiting = 0  # inputs
        self._worker = threading.Thread(target=self._work, name="bertie-batcher", daemon=True)
        self._worker.start()

    @property
    def is_healthy(self) -> bool:
        return self._worker.is_alive() and not self._closing

    def submit(self, job: Job) -> Future[Computed]:
        with self._changed:
            if not self.is_healthy:
                raise RefusalError(503, "The server is stopping.")
            # An empty queue takes any request, or a large one could never be served.
            if self.waiting and self.waiting + len(job.records) > self._max_queue:
                raise RefusalError(429, "The queue is full. Try again shortly.")
            self._queue.append(job)
            self.waiting += len(job.records)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        """Finishes what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._worker.join()

    def _work(self) -> None:
        expected, patience = 1, 0.0
        while jobs := self._next_round(expected, patience):
            started = time.monotonic()
            self._attempt([job for job in jobs if job.future.set_running_or_notify_cancel()])
            # Clients that were just answered tend to ask again. Waiting a moment for them makes one
            # large batch of two small ones, and leaves the cores to HTTP meanwhile.
            expected = len(jobs) + len(self._queue)
            patience = min((time.monotonic() - started) * _PATIENCE_SHARE, _MOST_PATIENCE)

    def _next_round(self, expected: int, patience: float) -> list[Job]:
        def is_ready() -> bool:
            is_full = self.waiting >= min(_ENOUGH_INPUTS, self._max_queue)
            return len(self._queue) >= expected or is_full or self._closing

        with self._changed:
            self._changed.wait_for(is_ready, patience)
            self._changed.wait_for(lambda: self._queue or self._closing)
            jobs: list[Job] = []
            size = 0
            while self._queue and size < _ROUND_CHARACTERS:
                if jobs and self._queue[0].predictor is not jobs[0].predictor:
                    break
                jobs.append(self._queue.popleft())
                self.waiting -= len(jobs[-1].records)
                size += sum(record.characters for record in jobs[-1].records)
            return jobs

    def _attempt(self, jobs: list[Job]) -> None:
        """After a failure each job runs alone, so that one request cannot fail the others."""
        try:
            if jobs:
                self._run(jobs)
        except Exception as error:
            if len(jobs) > 1:
                for job in jobs:
                    self._attempt([] if job.future.done() else [job])
            elif not jobs[0].future.done():
                jobs[0].future.set_exception(failure(error))

    def _run(self, jobs: list[Job]) -> None:
        predictor, accepted = jobs[0].predictor, []
        records = [record for job in jobs for record in job.records]
        encoded = iter(predictor.task.encode(records, predictor.tokenizer))
        for job in jobs:
            items = [next(encoded) for _ in job.records]
            if not job.may_truncate and any(item.truncated for item in items):
                fault = (
                    f"An input has more than {predictor.task.max_length} tokens, and truncate "
                    f"is false."
                )
            elif _tokens(items) > self._max_tokens:
                fault = f"A request may hold {self._max_tokens:,} tokens. Split it."
            else:
                accepted.append((job, items))
                continue
            job.future.set_exception(RefusalError(413, fault))
        every = [item for _, items in accepted for item in items]
        results = iter(predictor.run(every))
        self._on_round(len(every), _tokens(every))
        for job, items in accepted:
            job.future.set_result(Computed(items, [next(results) for _ in items]))


def failure(error: Exception) -> RefusalError:
    """Logs where it arose but not its message, which may quote a user's text."""
    places = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed with {type(error).__name__}:\n{places}")
    return RefusalError(424, f"The model failed on this request ({type(error).__name__}).")


def _tokens(items: Sequence[Encoded]) -> int:
    return sum(len(sequence) for item in items for sequence in item.sequences)
