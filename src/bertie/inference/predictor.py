"""Encode, batch, run, regroup, decode: the one path for validation, evaluation and prediction."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass

from bertie.errors import counted
from bertie.formats.tables.records import Record
from bertie.inference.batching import Streams, start_sequences
from bertie.model.tokenizer import Tokenizer
from bertie.notes import warn
from bertie.progress import Bar
from bertie.runtimes.base import Runner
from bertie.tasks.base import LOGITS, Arrays, Encoded, Prediction, Results, Task
from bertie.tasks.sequences.sharing import SharedWindows
from bertie.tasks.tag import Tag

# Texts are encoded and sorted this many characters at a time, which bounds the memory used.
_CHUNK_CHARACTERS = 200_000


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
            for items, results in self._overlapped(_chunks(records, self._reads_documents)):
                truncated += sum(item.truncated for item in items)
                yield from decode_all(self.task, items, results)
                done += len(items)
                bar.show(done / (total or done), f"{done:,} of {total or done:,} rows")
        report_truncation(truncated, done, self.task)

    @property
    def _reads_documents(self) -> bool:
        """Whether a record's result depends on the others of its document."""
        return isinstance(self.task, Tag) and self.task.document_context

    def run(self, items: Sequence[Encoded]) -> list[list[Arrays]]:
        """For each item, the outputs of each of its sequences."""
        return self._started(items)()

    def _started(
        self, items: Sequence[Encoded], streams: Streams | None = None
    ) -> Callable[[], list[list[Arrays]]]:
        sequences = [sequence for item in items for sequence in item.sequences]
        shared = SharedWindows(sequences, LOGITS) if self._reads_documents else None
        windows = shared.windows if shared else sequences
        finish = start_sequences(self.runner, windows, lambda _, x: self.task.reduce(x), streams)

        def regrouped() -> list[list[Arrays]]:
            results = iter(shared.parted(finish()) if shared else finish())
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


def encode_all(task: Task, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
    """Encodes the records, and says how many of them were cut."""
    items = task.encode(records, tokenizer)
    report_truncation(sum(item.truncated for item in items), len(items), task)
    return items


def decode_all(task: Task, items: Sequence[Encoded], results: Results) -> Iterator[Prediction]:
    for item, prediction in zip(items, task.decode_many(items, results), strict=True):
        if item.record.id is not None:
            prediction = {"id": item.record.id} | prediction
        if item.truncated:
            prediction["truncated"] = True
        if item.empty:
            prediction["empty"] = True
        yield prediction


def report_truncation(truncated: int, total: int, task: Task) -> None:
    if truncated:
        can_slide = task.long_text != "windows" and "windows" in task.long_text_options
        remedy = " To read them whole, use --long-text windows." if can_slide else ""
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
