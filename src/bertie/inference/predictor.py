"""Encode, batch, run, regroup, decode: the one path for validation, evaluation and prediction."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from bertie.batch import Array, Batch, TokenSequence
from bertie.errors import BatchTooLargeError, NotFiniteError, counted
from bertie.folders.tokenizer import Tokenizer
from bertie.inference.predictor import Streams
from bertie.notes import note, warn
from bertie.progress import Bar
from bertie.scoring.metrics import Metrics
from bertie.tables.records import Record
from bertie.tasks.base import Arrays, Encoded, Prediction, Results, Task, TrainableTask

# Texts are encoded and sorted this many characters at a time, which bounds the memory used.
_CHUNK_CHARACTERS = 200_000
_PADDING_WORTH_A_BATCH = 300  # tokens
_BATCHES_A_STREAM = 4


class Runner(Protocol):
    token_budget: int

    def __call__(self, batch: Batch) -> dict[str, Array]: ...


@dataclass(frozen=True)
class Predictor:
    task: Task
    tokenizer: Tokenizer
    runner: Runner

    def predict(self, records: Iterable[Record], total: int | None = None) -> Iterator[Prediction]:
        """One prediction for each record, in order. `total` is how many a stream will give."""
        total = len(records) if isinstance(records, Sized) else total
        done = truncated = 0
        with Bar("Predicting") as bar:
            for items, results in self._overlapped(_chunks(records, self.task.reads_documents)):
                truncated += sum(item.truncated for item in items)
                yield from decode_all(self.task, items, results)
                done += len(items)
                bar.show(done / (total or done), f"{done:,} of {total or done:,} rows")
        report_truncation(truncated, done, self.task)

    def run(self, items: Sequence[Encoded]) -> list[list[Arrays]]:
        """For each item, the outputs of each of its sequences."""
        return self._started(items)()

    def _started(
        self, items: Sequence[Encoded], streams: Streams | None = None
    ) -> Callable[[], list[list[Arrays]]]:
        sequences = [sequence for item in items for sequence in item.sequences]
        finish = start_sequences(
            self.runner, sequences, lambda _, out: self.task.reduce(out), streams
        )

        def regrouped() -> list[list[Arrays]]:
            results = iter(finish())
            return [[next(results) for _ in item.sequences] for item in items]

        return regrouped

    def _overlapped(
        self, chunks: Iterable[list[Record]]
    ) -> Iterator[tuple[list[Encoded], Results]]:
        """While the model runs one chunk, the next is encoded and the last one decoded."""
        waiting: deque[tuple[list[Encoded], Callable[[], Results]]] = deque()
        with Streams(self.runner) as streams:
            for chunk in chunks:
                items = self.task.encode(chunk, self.tokenizer)
                waiting.append((items, self._started(items, streams)))
                if len(waiting) > streams.are_in_use:
                    items, finish = waiting.popleft()
                    yield items, finish()
            yield from ((items, finish()) for items, finish in waiting)


class Streams(ThreadPoolExecutor):
    """A thread for each core, where the runner can run batches side by side."""

    def __init__(self, runner: Runner) -> None:
        self._count, self.are_in_use = getattr(runner, "streams", 1), False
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
    runner: Any, sequences: Sequence[TokenSequence], reduce: Reduce, streams: Streams | None
) -> Callable[[], list[Arrays]]:
    """As `run_sequences`, but gives a function that waits for the results."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    batches = list(_batches(order, sequences, runner.token_budget))
    results: dict[int, Arrays] = {}

    def keep(members: list[int], batch: Batch, work: Callable[[], dict[str, Array]]) -> None:
        outputs = work()
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise NotFiniteError("The model's outputs are not finite. Fetch or train it again.")
        edges = {name: batch.row_offsets[name].tolist() for name in outputs}
        for place, index in enumerate(members):
            own = {n: outputs[n][rows[place] : rows[place + 1]] for n, rows in edges.items()}
            results[index] = reduce(index, own)

    def submitted(pool: Streams) -> list[Future[None]]:
        packed = ((own, Batch.of_sequences([sequences[index] for index in own])) for own in batches)
        return [pool.submit(keep, own, batch, runner.on_one_core(batch)) for own, batch in packed]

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
            waiting = deque(_batches(order[len(results) :], sequences, runner.token_budget))
    return finished


def encode_all(task: Task, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
    """Encodes the records, and says how many of them were cut."""
    items = task.encode(records, tokenizer)
    report_truncation(sum(item.truncated for item in items), len(items), task)
    return items


def _batches(
    order: list[int], sequences: Sequence[TokenSequence], budget: int
) -> Iterator[list[int]]:
    """Attention pads to a batch's longest sequence, so that is what counts against the budget."""
    lengths, start = [len(sequences[index]) for index in order], 0
    while start < len(order):
        end = min(start + max(budget // lengths[start], 1), len(order))
        # A few long texts go apart from many short ones, once that saves enough padding.
        savings = [(lengths[start] - lengths[cut]) * (end - cut) for cut in range(start, end)]
        if max(savings) > _PADDING_WORTH_A_BATCH:
            end = start + savings.index(max(savings))
        yield order[start:end]
        start = end


def decode_all(task: Task, items: Sequence[Encoded], results: Results) -> Iterator[Prediction]:
    for item, prediction in zip(items, task.decode_many(items, results), strict=True):
        if item.record.id is not None:
            prediction = {"id": item.record.id} | prediction
        if item.truncated:
            prediction["truncated"] = True
        if item.empty:
            prediction["empty"] = True
        yield prediction


def score_all(
    task: TrainableTask, records: Sequence[Record], predictions: Iterable[Prediction]
) -> Metrics:
    predictions = list(predictions)
    truncated = sum(bool(prediction.get("truncated")) for prediction in predictions)
    scores = {"examples": len(records)} | task.score(records, predictions)
    return scores | ({"truncated": truncated} if truncated else {})


@dataclass(frozen=True)
class Scored:
    """Labelled records, a model's predictions for them, and its metrics."""

    records: Sequence[Record]
    predictions: Sequence[Prediction]
    metrics: Metrics

    @classmethod
    def of(cls, task: TrainableTask, items: Sequence[Encoded], results: Results) -> Self:
        records, predictions = [i.record for i in items], list(decode_all(task, items, results))
        return cls(records, predictions, score_all(task, records, predictions))


def report_truncation(truncated: int, total: int, task: Task) -> None:
    if truncated:
        remedy = (
            " To read them whole, use --long-text windows." if task.long_text != "windows" else ""
        )
        warn(
            f"Cut {truncated:,} of {counted(total, 'row')} to fit {task.max_length} tokens.{remedy}"
        )


def _chunks(records: Iterable[Record], whole_documents: bool) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    size = 0
    for record in records:
        if size >= _CHUNK_CHARACTERS and (
            not whole_documents or record.document is None or record.document != chunk[-1].document
        ):
            yield chunk
            chunk, size = [], 0
        chunk.append(record)
        size += record.characters
    if chunk:
        yield chunk
