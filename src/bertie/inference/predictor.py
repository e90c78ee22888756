"""Encode, batch, run, regroup, decode: the one path for validation, evaluation and prediction."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from bertie.batch import Array, Batch, TokenSequence
from bertie.errors import BatchTooLargeError, NotFiniteError, counted
from bertie.folders.tokenizer import Tokenizer
from bertie.notes import note, warn
from bertie.progress import Bar
from bertie.scoring.metrics import Metrics
from bertie.tables.records import Record
from bertie.tasks.base import Arrays, Encoded, Prediction, Results, Task, TrainableTask

# Texts are encoded and sorted this many characters at a time, which bounds the memory used.
_CHUNK_CHARACTERS = 200_000
_PADDING_WORTH_A_BATCH = 300  # tokens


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
            for chunk in _chunks(records, self.task.reads_documents):
                items = self.task.encode(chunk, self.tokenizer)
                truncated += sum(item.truncated for item in items)
                yield from decode_all(self.task, items, self.run(items))
                done += len(chunk)
                bar.show(done / (total or done), f"{done:,} of {total or done:,} rows")
        report_truncation(truncated, done, self.task)

    def run(self, items: Sequence[Encoded]) -> list[list[Arrays]]:
        """For each item, the outputs of each of its sequences."""
        sequences = [sequence for item in items for sequence in item.sequences]
        results = iter(run_sequences(self.runner, sequences, lambda _, out: self.task.reduce(out)))
        return [[next(results) for _ in item.sequences] for item in items]


def run_sequences(
    runner: Runner, sequences: Sequence[TokenSequence], reduce: Callable[[int, Arrays], Arrays]
) -> list[Arrays]:
    """Runs batches of similar length, and keeps what `reduce(index, outputs)` makes of each."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    results: dict[int, Arrays] = {}
    waiting = deque(_batches(order, sequences, runner.token_budget))
    while waiting:
        members = waiting.popleft()
        batch = Batch.of_sequences([sequences[index] for index in members])
        try:
            outputs = runner(batch)
        except BatchTooLargeError:
            if len(members) == 1:
                raise
            runner.token_budget = len(batch.ids) // 2
            note(f"Out of memory: going on with at most {runner.token_budget:,} tokens at a time.")
            waiting = deque(_batches(order[len(results) :], sequences, runner.token_budget))
            continue
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise NotFiniteError("The model's outputs are not finite. Fetch or train it again.")
        edges = {name: batch.row_offsets[name].tolist() for name in outputs}
        for place, index in enumerate(members):
            own = {n: outputs[n][rows[place] : rows[place + 1]] for n, rows in edges.items()}
            results[index] = reduce(index, own)
    return [results[index] for index in range(len(sequences))]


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
    for item, result in zip(items, results, strict=True):
        flags = {"truncated": item.truncated, "empty": item.empty}
        identity = {} if item.record.id is None else {"id": item.record.id}
        yield identity | task.decode(item, result) | {k: True for k, on in flags.items() if on}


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
