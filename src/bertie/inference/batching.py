"""Running sequences in batches of similar length, one after another or side by side."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np

from bertie.batch import Array, Batch, TokenSequence, within_budget
from bertie.errors import BatchTooLargeError, NotFiniteError
from bertie.notes import note
from bertie.runtimes.base import Runner
from bertie.tasks.base import Arrays

_PADDING_WORTH_A_BATCH = 300  # tokens
_BATCHES_A_STREAM = 4


class Streams(ThreadPoolExecutor):
    """A thread for each core, where the runner can run batches side by side."""

    def __init__(self, runner: Runner) -> None:
        self._count, self.are_in_use = runner.streams, False
        super().__init__(self._count, "bertie-stream")

    def take(self, batches: int) -> bool:
        """Whether to use them, which pays once there are several batches for each."""
        self.are_in_use |= self._count > 1 and batches >= _BATCHES_A_STREAM * self._count
        return self.are_in_use

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)


Reduce = Callable[[int, Arrays], Arrays]


def run_sequences(
    runner: Runner, sequences: Sequence[TokenSequence], reduce: Reduce
) -> list[Arrays]:
    """Runs batches of similar length, and keeps what `reduce(index, outputs)` makes of each."""
    return start_sequences(runner, sequences, reduce, None)()


def start_sequences(
    runner: Runner, sequences: Sequence[TokenSequence], reduce: Reduce, streams: Streams | None
) -> Callable[[], list[Arrays]]:
    """As `run_sequences`, but gives a function that waits for the results."""
    lengths = [len(sequence.ids) for sequence in sequences]
    order = sorted(range(len(sequences)), key=lengths.__getitem__, reverse=True)
    batches = list(_batches(order, lengths, runner))
    results: dict[int, Arrays] = {}

    def keep(members: list[int], batch: Batch, work: Callable[[], dict[str, Array]]) -> None:
        outputs = work()
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise NotFiniteError("The model's outputs are not finite. Fetch or train it again.")
        edges = {name: batch.row_offsets[name].tolist() for name in outputs}
        for place, index in enumerate(members):
            arrays = {n: outputs[n][rows[place] : rows[place + 1]] for n, rows in edges.items()}
            results[index] = reduce(index, arrays)

    def submitted(pool: Streams) -> list[Future[None]]:
        packed = ((part, Batch.of_sequences([sequences[n] for n in part])) for part in batches)
        return [pool.submit(keep, part, batch, runner.on_one_core(batch)) for part, batch in packed]

    def finished(futures: Sequence[Future[None]] = ()) -> list[Arrays]:
        for future in futures:
            future.result()
        return [results[index] for index in range(len(sequences))]

    with Streams(runner) if streams is None else nullcontext(streams) as pool:
        if pool.take(len(batches)):
            finish = partial(finished, submitted(pool))
            if streams is None:
                finish()  # before the pool closes
            return finish

    waiting = deque(batches)
    while waiting:
        members = waiting.popleft()
        batch = Batch.of_sequences([sequences[index] for index in members])
        try:
            keep(members, batch, partial(runner, batch))
        except BatchTooLargeError:
            if len(members) == 1:
                raise
            runner.token_budget = len(batch.ids) // 2
            note(f"Out of memory: going on with at most {runner.token_budget:,} tokens at a time.")
            waiting = deque(_batches(order[len(results) :], lengths, runner))
    return finished


def _batches(order: list[int], every_length: list[int], runner: Runner) -> Iterator[list[int]]:
    """Where attention pads to a batch's longest sequence, that counts against the budget."""
    budget = runner.token_budget
    if not runner.pads:
        yield from within_budget(order, every_length.__getitem__, budget)
        return
    lengths, start = [every_length[index] for index in order], 0
    while start < len(order):
        end = min(start + max(budget // lengths[start], 1), len(order))
        # A few long texts go apart from many short ones, once that saves enough padding.
        savings = [(lengths[start] - lengths[cut]) * (end - cut) for cut in range(start, end)]
        if max(savings) > _PADDING_WORTH_A_BATCH:
            end = start + savings.index(max(savings))
        yield order[start:end]
        start = end
