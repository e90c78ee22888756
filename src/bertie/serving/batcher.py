"""One worker that runs the inputs of all waiting requests together."""

import asyncio
import threading
import time
import traceback
from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from bertie.batch import Batch
from bertie.inference.predictor import Predictor, decode_all
from bertie.notes import logger
from bertie.serving.refusals import RefusalError
from bertie.tasks.base import tokens_in
from bertie.tasks.columns import Answers, Arrays, Chunk, Results

_ENOUGH_INPUTS = 64
_MOST_WAITING_TOKENS = 2**21  # 50 MB, or 100 for embedding
_PATIENCE_SHARE, _MOST_PATIENCE = 0.4, 0.05  # of the last round; seconds
_PATIENCE_A_REQUEST = 0.0004  # seconds; about what HTTP takes to answer one and to read the next


class Computed(NamedTuple):
    items: Chunk
    results: Results
    predictions: Answers

    @property
    def tokens(self) -> int:
        return tokens_in(self.items)


@dataclass(eq=False)
class Queued:
    """One request's sequences. A large one is run a part at a time."""

    predictor: Predictor
    items: Chunk
    future: asyncio.Future[Computed] = field(default_factory=asyncio.Future)
    outputs: list[Arrays] = field(default_factory=list)  # of each part that has run
    done: int = 0  # sequences
    due: float = 0.0  # when it would end, if all jobs shared the model evenly

    @property
    def tokens_left(self) -> int:
        return int(self.items.batch.offsets[-1] - self.items.batch.offsets[self.done])

    def next_part(self, tokens: int) -> Batch:
        whole = self.items.batch
        if not self.done and len(whole.ids) <= tokens:
            return whole
        end = whole.offsets.searchsorted(whole.offsets[self.done] + tokens, "right") - 1
        return whole.take(np.arange(self.done, max(end, self.done + 1)))


Outcome = tuple[Queued, Computed | RefusalError]
Turn = tuple[Queued, Batch]


class Batcher:
    """Runs about one model batch a round, for the requests that are due first.

    So a short request passes long ones, and a long one is never passed for ever.
    """

    def __init__(self, max_queue: int, on_round: Callable[[int, int, int], None]) -> None:
        """`on_round` is told the sequences and tokens of each round, and the inputs that wait."""
        self._max_queue, self._on_round = max_queue, on_round
        self._queue: list[Queued] = []
        self._changed = threading.Condition()
        self._closing = False
        self._expected = 1  # the requests that the next round waits for
        self._clock = 0.0  # the tokens that each job would have had, if all shared evenly
        self.waiting = 0  # inputs
        self._worker = threading.Thread(target=self._work, name="bertie-batcher", daemon=True)
        self._worker.start()

    @property
    def is_healthy(self) -> bool:
        return self._worker.is_alive() and not self._closing

    @property
    def is_full(self) -> bool:
        return self.waiting >= self._max_queue

    def submit(self, job: Queued) -> asyncio.Future[Computed]:
        with self._changed:
            if not self.is_healthy:
                raise RefusalError(503, "The server is stopping.")
            # An empty queue takes any request, or a large one could never be served.
            is_full = self.waiting + len(job.items) > self._max_queue
            if (tokens := job.tokens_left) > job.predictor.runner.token_budget:
                is_full |= sum(other.tokens_left for other in self._queue) > _MOST_WAITING_TOKENS
            if self.waiting and is_full:
                raise RefusalError(429, "The queue is full. Try again shortly.")
            job.due = self._clock + tokens
            self._enqueue(job)
        return job.future

    def close(self) -> None:
        """Finishes what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._worker.join()

    def _enqueue(self, job: Queued) -> None:
        with self._changed:
            insort(self._queue, job, key=attrgetter("due"))
            self.waiting += len(job.items)
            if self._is_ready():
                self._changed.notify()

    def _is_ready(self) -> bool:
        is_full = self.waiting >= min(_ENOUGH_INPUTS, self._max_queue)
        return len(self._queue) >= self._expected or is_full or self._closing

    def _work(self) -> None:
        patience = 0.0
        while (turns := self._next_round(patience)) is not None:
            started = time.monotonic()
            outcomes = self._attempt(turns) if turns else []
            # Clients that were just answered tend to ask again. Waiting a moment for them makes one
            # large batch of two small ones, and leaves the cores to HTTP meanwhile.
            self._expected = len(outcomes) + len(self._queue)
            patience = (time.monotonic() - started) * _PATIENCE_SHARE
            patience = min(patience + _PATIENCE_A_REQUEST * len(outcomes), _MOST_PATIENCE)
            _deliver(outcomes)
            del turns, outcomes  # or they would stay until the next request

    def _next_round(self, patience: float) -> list[Turn] | None:
        with self._changed:
            self._changed.wait_for(self._is_ready, patience)
            self._expected = 1
            self._changed.wait_for(self._is_ready)
            if not self._queue:
                return None
            first, turns, sharing = self._queue[0].predictor, list[Turn](), len(self._queue)
            room = first.runner.token_budget
            while self._queue and self._queue[0].predictor is first:
                if turns and self._queue[0].tokens_left > room:
                    break
                job = self._queue.pop(0)
                self.waiting -= len(job.items)
                if not job.future.cancelled():  # as it is when its client has left
                    turns.append((job, job.next_part(room)))
                    room -= len(turns[-1][1].ids)
            self._clock += (first.runner.token_budget - room) / sharing
            return turns

    def _attempt(self, turns: list[Turn]) -> list[Outcome]:
        """Runs a round. After a failure each request runs alone, so one cannot fail the others."""
        predictor, batch = turns[0][0].predictor, Batch.joined([part for _, part in turns])
        counts = [len(part.offsets) - 1 for _, part in turns]
        try:
            outputs, edges = predictor.outputs(batch), pairwise(accumulate(counts, initial=0))
            parts = [{name: x[start:end] for name, x in outputs.items()} for start, end in edges]
            ended = {
                job: [*job.outputs, part]
                for (job, _), part, count in zip(turns, parts, counts, strict=True)
                if job.done + count == job.items.starts[-1]
            }
            outcomes = _decoded(predictor, ended) if ended else []
        except Exception as error:
            if len(turns) == 1:
                return [(turns[0][0], failure(error))]
            return [outcome for turn in turns for outcome in self._attempt([turn])]
        self._on_round(sum(counts), len(batch.ids), self.waiting)
        for (job, _), part, count in zip(turns, parts, counts, strict=True):
            if job not in ended:
                job.outputs.append(part)
                job.done += count
                self._enqueue(job)
        return outcomes


def _decoded(predictor: Predictor, jobs: Mapping[Queued, Sequence[Arrays]]) -> list[Outcome]:
    """All of the jobs' predictions are made at once, which costs little more than one's."""
    items, parts = Chunk.joined([job.items for job in jobs]), list(chain(*jobs.values()))
    results = predictor.results(items, {n: np.concatenate([p[n] for p in parts]) for n in parts[0]})
    answers = decode_all(predictor.task, items, results)
    edges = pairwise(accumulate((len(job.items) for job in jobs), initial=0))
    return [
        (job, Computed(job.items, results[start:end], answers[start:end]))
        for job, (start, end) in zip(jobs, edges, strict=True)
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
