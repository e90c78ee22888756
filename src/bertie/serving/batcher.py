"""One worker that runs the inputs of all waiting requests together."""

import asyncio
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from bertie.batch import within_budget
from bertie.inference.predictor import Predictor, decode_all
from bertie.notes import logger
from bertie.serving.refusals import RefusalError
from bertie.tasks.base import Arrays, Encoded, Prediction, Results

_ENOUGH_INPUTS = 64
_PATIENCE_SHARE, _MOST_PATIENCE = 0.4, 0.05  # of the last round; seconds
_PATIENCE_A_REQUEST = 0.0004  # seconds; about what HTTP takes to answer one and to read the next


class Computed(NamedTuple):
    items: Sequence[Encoded]
    results: Results
    predictions: list[Prediction]

    @property
    def tokens(self) -> int:
        return count_tokens(self.items)


@dataclass
class Job:
    """One request's sequences. A large one is run a part at a time."""

    predictor: Predictor
    items: Sequence[Encoded]
    future: asyncio.Future[Computed] = field(default_factory=asyncio.Future)
    outputs: list[Arrays] = field(default_factory=list)  # of the sequences that have run

    def __post_init__(self) -> None:
        self.pieces = [  # an item for each sequence
            item if len(item.sequences) == 1 else replace(item, sequences=[sequence])
            for item in self.items
            for sequence in item.sequences
        ]

    def next_pieces(self, tokens: int) -> list[Encoded]:
        left = islice(self.pieces, len(self.outputs), None)
        return next(within_budget(left, lambda piece: len(piece.sequences[0]), tokens), [])

    def results(self) -> Results:
        outputs = iter(self.outputs)
        return [[next(outputs) for _ in item.sequences] for item in self.items]


Outcome = tuple[Job, Computed | RefusalError]
Turn = tuple[Job, list[Encoded]]


class Batcher:
    """Runs about one model batch a round. A request with more goes to the back of the queue."""

    def __init__(self, max_queue: int, on_round: Callable[[int, int, int], None]) -> None:
        """`on_round` is told the sequences and tokens of each round, and the inputs that wait."""
        self._max_queue, self._on_round = max_queue, on_round
        self._queue: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self._expected = 1  # the requests that the next round waits for
        self.waiting = 0  # inputs
        self._worker = threading.Thread(target=self._work, name="bertie-batcher", daemon=True)
        self._worker.start()

    @property
    def is_healthy(self) -> bool:
        return self._worker.is_alive() and not self._closing

    @property
    def is_full(self) -> bool:
        return self.waiting >= self._max_queue

    def submit(self, job: Job) -> asyncio.Future[Computed]:
        with self._changed:
            if not self.is_healthy:
                raise RefusalError(503, "The server is stopping.")
            # An empty queue takes any request, or a large one could never be served.
            if self.waiting and self.waiting + len(job.items) > self._max_queue:
                raise RefusalError(429, "The queue is full. Try again shortly.")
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
            if self._is_ready():
                self._changed.notify()

    def _is_ready(self) -> bool:
        is_full = self.waiting >= min(_ENOUGH_INPUTS, self._max_queue)
        return len(self._queue) >= self._expected or is_full or self._closing

    def _work(self) -> None:
        patience = 0.0
        while turns := self._next_round(patience):
            started = time.monotonic()
            outcomes = self._attempt(turns)
            # Clients that were just answered tend to ask again. Waiting a moment for them makes one
            # large batch of two small ones, and leaves the cores to HTTP meanwhile.
            self._expected = len(outcomes) + len(self._queue)
            patience = (time.monotonic() - started) * _PATIENCE_SHARE
            patience = min(patience + _PATIENCE_A_REQUEST * len(outcomes), _MOST_PATIENCE)
            _deliver(outcomes)

    def _next_round(self, patience: float) -> list[Turn]:
        with self._changed:
            self._changed.wait_for(self._is_ready, patience)
            self._expected = 1
            self._changed.wait_for(self._is_ready)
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

    def _attempt(self, turns: list[Turn]) -> list[Outcome]:
        """Runs a round. After a failure each request runs alone, so one cannot fail the others."""
        predictor, pieces = turns[0][0].predictor, [piece for _, part in turns for piece in part]
        before = [len(job.outputs) for job, _ in turns]
        try:
            results = iter(predictor.run(pieces))
            for job, part in turns:
                job.outputs += [next(results)[0] for _ in part]
            outcomes = _decoded(predictor, [j for j, _ in turns if len(j.outputs) == len(j.pieces)])
        except Exception as error:
            if len(turns) == 1:
                return [(turns[0][0], failure(error))]
            for (job, _), count in zip(turns, before, strict=True):
                del job.outputs[count:]
            return [outcome for turn in turns for outcome in self._attempt([turn])]
        self._on_round(len(pieces), count_tokens(pieces), self.waiting)
        for job, _ in turns:
            if len(job.outputs) < len(job.pieces):
                self._enqueue(job)
        return outcomes


def _decoded(predictor: Predictor, jobs: Sequence[Job]) -> list[Outcome]:
    """All of the jobs' predictions are made at once, which costs little more than one's."""
    items, results = [item for job in jobs for item in job.items], [job.results() for job in jobs]
    predictions = decode_all(predictor.task, items, list(chain.from_iterable(results)))
    return [
        (job, Computed(job.items, own, list(islice(predictions, len(own)))))
        for job, own in zip(jobs, results, strict=True)
    ]


def _deliver(outcomes: Sequence[Outcome]) -> None:
    """Hands a round's outcomes to their requests, and wakes the event loop only once for them."""

    def settle(loop: asyncio.AbstractEventLoop) -> None:
        for job, outcome in outcomes:
            if job.future.get_loop() is not loop or job.future.cancelled():
                continue
            if isinstance(outcome, RefusalError):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)

    for loop in {job.future.get_loop() for job, _ in outcomes}:
        with suppress(RuntimeError):  # the loop has closed, and nobody waits
            loop.call_soon_threadsafe(settle, loop)


def failure(error: Exception) -> RefusalError:
    """The refusal for an error. Its place is logged, but not its message, which may quote text."""
    places = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed with {type(error).__name__}:\n{places}")
    return RefusalError(424, f"The model failed on this request ({type(error).__name__}).")


def count_tokens(items: Sequence[Encoded]) -> int:
    return sum(len(sequence) for item in items for sequence in item.sequences)
