"""Running sequences in batches of similar length, one after another or side by side."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from bertie.batch import Array, Batch, TokenSequence, objects, offsets_of
from bertie.errors import BatchTooLargeError, NotFiniteError
from bertie.notes import note
from bertie.runtimes.base import Runner, Work
from bertie.tasks.columns import Arrays

_PADDING_WORTH_A_BATCH = 300  # tokens
_BATCHES_A_STREAM = 4


class Streams(ThreadPoolExecutor):
    """A thread for each core if the runner can use them side by side, or one for its device."""

    def __init__(self, runner: Runner) -> None:
        self._count, self.are_in_use = runner.streams, runner.is_apart
        super().__init__(self._count, "bertie-stream")

    def take(self, batches: int) -> bool:
        """Whether to use them, which pays once there are several batches for each."""
        self.are_in_use |= self._count > 1 and batches >= _BATCHES_A_STREAM * self._count
        return self.are_in_use

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)


Keep = Callable[[Array, Batch, Arrays], Arrays]  # a batch's members, itself, and its outputs
Reduce = Callable[[int, Arrays], Arrays]


def each_sequence(reduce: Reduce) -> Keep:
    """Keeps what `reduce(index, outputs)` makes of each sequence."""

    def keep(members: Array, batch: Batch, outputs: Arrays) -> Arrays:
        edges = {name: batch.row_offsets[name].tolist() for name in outputs}
        kept = [
            reduce(index, {name: outputs[name][at[n] : at[n + 1]] for name, at in edges.items()})
            for n, index in enumerate(members.tolist())
        ]
        return {name: objects(arrays[name] for arrays in kept) for name in kept[0]}

    return keep


def run_sequences(
    runner: Runner, sequences: Sequence[TokenSequence], reduce: Reduce
) -> list[Arrays]:
    """What `reduce(index, outputs)` makes of each sequence."""
    if not sequences:
        return []
    kept = run_batches(runner, Batch.of_sequences(sequences), each_sequence(reduce))
    return [dict(zip(kept, arrays, strict=True)) for arrays in zip(*kept.values(), strict=True)]


def run_batches(runner: Runner, whole: Batch, keep: Keep) -> Arrays:
    """Runs sequences in batches of similar length. What is kept has an entry for each, in order."""
    with Streams(runner) as streams:
        return start_batches(runner, whole, keep, streams)()


def start_batches(
    runner: Runner, whole: Batch, keep: Keep, streams: Streams | None
) -> Callable[[], Arrays]:
    """As `run_batches`, but gives a function that waits for the results."""
    if streams is not None and runner.is_apart:
        return streams.submit(lambda: start_batches(runner, whole, keep, None)()).result
    lengths = whole.lengths
    order = np.argsort(-lengths, kind="stable")
    waiting, done = deque(_batches(order, lengths, runner)), list[Arrays]()

    def kept(members: Array, batch: Batch, work: Work) -> Arrays:
        outputs = work()
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise NotFiniteError("The model's outputs are not finite. Fetch or train it again.")
        return keep(members, batch, outputs)

    def in_order(parts: Sequence[Arrays]) -> Arrays:
        places, names = np.argsort(order), parts[0] if parts else ()
        return {name: np.concatenate([part[name] for part in parts])[places] for name in names}

    if streams is not None and streams.take(len(waiting)):
        batches = ((members, whole.take(members)) for members in waiting)
        futures = [
            streams.submit(kept, m, batch, runner.on_one_core(batch)) for m, batch in batches
        ]
        return lambda: in_order([future.result() for future in futures])
    if len(waiting) == 1 and (len(order) == 1 or not runner.pads):
        with suppress(BatchTooLargeError):  # there is nothing to sort
            return partial(dict, kept(np.arange(len(order)), whole, partial(runner, whole)))
    while waiting:
        batch = whole.take(waiting[0])
        try:
            done.append(kept(waiting[0], batch, partial(runner, batch)))
            waiting.popleft()
        except BatchTooLargeError:
            if len(waiting[0]) == 1:
                raise
            runner.token_budget = len(batch.ids) // 2
            note(f"Out of memory: going on with at most {runner.token_budget:,} tokens at a time.")
            waiting = deque(_batches(np.concatenate(waiting), lengths, runner))
    return partial(in_order, done)


def _batches(order: Array, every_length: Array, runner: Runner) -> Iterator[Array]:
    """Where attention pads to a batch's longest sequence, that counts against the budget."""
    lengths, start, budget = every_length[order], 0, runner.token_budget
    offsets = offsets_of(lengths)
    while start < len(order):
        if runner.pads:
            some = lengths[start : start + max(budget // lengths[start], 1)]
            # A few long texts go apart from many short ones, once that saves enough padding.
            savings = (some[0] - some) * np.arange(len(some), 0, -1)
            end = start + (
                savings.argmax() if savings.max() > _PADDING_WORTH_A_BATCH else len(some)
            )
        else:
            end = max(offsets.searchsorted(offsets[start] + budget, "right") - 1, start + 1)
        yield order[start:end]
        start = int(end)
