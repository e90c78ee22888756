"""One worker that runs the inputs of all waiting requests together."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from bertie.batch import within_budget
from bertie.inference.predictor import Predictor
from bertie.notes import logger
from bertie.serving.refusals import RefusalError
from bertie.tasks.base import Arrays, Encoded, Results

_ENOUGH_INPUTS = 64
_PATIENCE_SHARE, _MOST_PATIENCE = 0.4, 0.05  # of the last round; seconds


class Computed(NamedTuple):
    items: Sequence[Encoded]
    results: Results

    @property
    def tokens(self) -> int:
        return count_tokens(self.items)


@dataclass
class Job:
    """One request's sequences. A large one is run a part at a time."""

    predictor: Predictor
    items: Sequence[Encoded]
    future: Future[Computed] = field(default_factory=Future)
    outputs: list[Arrays] = field(default_factory=list)  # of the sequences that have run

    @cached_property
    def pieces(self) -> list[Encoded]:
        """An item for each sequence."""
        return [replace(i, sequences=[sequence]) for i in self.items for sequence in i.sequences]

    def next_pieces(self, tokens: int) -> list[Encoded]:
        left = islice(self.pieces, len(self.outputs), None)
        return next(within_budget(left, lambda piece: len(piece.sequences[0]), tokens), [])

    def finish(self) -> None:
        outputs = iter(self.outputs)
        results = [[next(outputs) for _ in item.sequences] for item in self.items]
        self.future.set_result(Computed(self.items, results))


Turn = tuple[Job, list[Encoded]]


class Batcher:
    """Runs about one model batch a round. A request with more goes to the back of the queue."""

    def __init__(self, max_queue: int, on_round: Callable[[int, int, int], None]) -> None:
        """`on_round` is told the sequences and tokens of each round, and the inputs that wait."""
        self._max_queue, self._on_round = max_queue, on_round
        self._queue: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self.waiting = 0  # inputs
        self._worker = threading.Thread(target=self._work, name="bertie-batcher", daemon=True)
        self._worker.start()

    @property
    def is_healthy(self) -> bool:
        return self._worker.is_alive() and not self._closing

    @property
    def is_full(self) -> bool:
        return self.waiting >= self._max_queue

    def submit(self, job: Job) -> Future[Computed]:
        with self._changed:
            if not self.is_healthy:
                raise RefusalError(503, "The server is stopping.")
            # An empty queue takes any request, or a large one could never be served.
            if self.waiting and self.waiting + len(job.items) > self._max_queue:
                raise RefusalError(429, "The queue is full. Try again shortly.")
            job.future.set_running_or_notify_cancel()
            self._enqueue(job)
        return job.future

    def close(self) -> None:
        """Finishes what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._worker.join()

    def _enqueue(self, job: Job) -> None:
        with self._changed:
            self._queue.append(job)
            self.waiting += len(job.items)
            self._changed.notify()

    def _work(self) -> None:
        expected, patience = 1, 0.0
        while turns := self._next_round(expected, patience):
            started = time.monotonic()
            self._attempt(turns)
            # Clients that were just answered tend to ask again. Waiting a moment for them makes one
            # large batch of two small ones, and leaves the cores to HTTP meanwhile.
            expected = sum(job.future.done() for job, _ in turns) + len(self._queue)
            patience = min((time.monotonic() - started) * _PATIENCE_SHARE, _MOST_PATIENCE)

    def _next_round(self, expected: int, patience: float) -> list[Turn]:
        def is_ready() -> bool:
            is_full = self.waiting >= min(_ENOUGH_INPUTS, self._max_queue)
            return len(self._queue) >= expected or is_full or self._closing

        with self._changed:
            self._changed.wait_for(is_ready, patience)
            self._changed.wait_for(lambda: self._queue or self._closing)
            if not self._queue:
                return []
            first, turns = self._queue[0].predictor, []
            room = first.runner.token_budget
            while self._queue and room > 0 and self._queue[0].predictor is first:
                job = self._queue.popleft()
                self.waiting -= len(job.items)
                turns.append((job, job.next_pieces(room)))
                room -= count_tokens(turns[-1][1])
            return turns

    def _attempt(self, turns: list[Turn]) -> None:
        """Runs a round. After a failure each request runs alone, so one cannot fail the others."""
        pieces = [piece for _, part in turns for piece in part]
        try:
            results = iter(turns[0][0].predictor.run(pieces))
        except Exception as error:
            if len(turns) == 1:
                turns[0][0].future.set_exception(failure(error))
                return
            for turn in turns:
                self._attempt([turn])
            return
        self._on_round(len(pieces), count_tokens(pieces), self.waiting)
        for job, part in turns:
            job.outputs += [next(results)[0] for _ in part]
            if len(job.outputs) < len(job.pieces):
                self._enqueue(job)
            else:
                job.finish()


def failure(error: Exception) -> RefusalError:
    """The refusal for an error. Its place is logged, but not its message, which may quote text."""
    places = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed with {type(error).__name__}:\n{places}")
    return RefusalError(424, f"The model failed on this request ({type(error).__name__}).")


def count_tokens(items: Sequence[Encoded]) -> int:
    return sum(len(sequence) for item in items for sequence in item.sequences)
