"""Encode, batch, run, regroup, decode: the one path for validation, evaluation and prediction."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import chain

from bertie.batch import Array, Batch, objects
from bertie.errors import counted
from bertie.formats.tables.records import Record
from bertie.inference.batching import Streams, each_sequence, start_batches
from bertie.model.tokenizer import Tokenizer
from bertie.notes import warn
from bertie.progress import Bar
from bertie.runtimes.base import Runner
from bertie.tasks.base import LOGITS, Task
from bertie.tasks.columns import (
    ABSENT,
    Answers,
    Arrays,
    Chunk,
    Encoded,
    Prediction,
    Results,
    Stacked,
)
from bertie.tasks.embed import Embed
from bertie.tasks.pooled import PooledTask
from bertie.tasks.sequences.sharing import SharedWindows
from bertie.tasks.tag import Tag

# Texts are encoded and sorted this many characters at a time, which bounds the memory used.
_CHUNK_CHARACTERS = 200_000
_CHUNK_OUTPUTS = 2**20  # and fewer, where each has very many scores


@dataclass(frozen=True)
class Predictor:
    task: Task
    tokenizer: Tokenizer
    runner: Runner

    def predict(self, records: Iterable[Record], total: int | None = None) -> Iterator[Prediction]:
        """One prediction for each record, in order."""
        return chain.from_iterable(self.answers(records, total))

    def answers(self, records: Iterable[Record], total: int | None = None) -> Iterator[Answers]:
        """The predictions, a chunk at a time. `total` is how many records a stream will give."""
        total = len(records) if isinstance(records, Sized) else total
        done = truncated = 0
        most = _CHUNK_OUTPUTS // (len(getattr(self.task, "labels", ())) or 1) + 1
        with Bar("Predicting") as bar:
            for chunk, results in self._overlapped(_chunks(records, most, self._reads_documents)):
                truncated += sum(chunk.truncated)
                yield decode_all(self.task, chunk, results)
                done += len(chunk)
                bar.show(done / (total or done), f"{done:,} of {total or done:,} rows")
        report_truncation(truncated, done, self.task)

    @property
    def _reads_documents(self) -> bool:
        """Whether a record's result depends on the others of its document."""
        return isinstance(self.task, Tag) and self.task.document_context

    def run(self, items: Sequence[Encoded]) -> Results:
        """For each item, the outputs of each of its sequences."""
        with Streams(self.runner) as streams:
            return self._started(Chunk.of(items), streams)()

    def outputs(self, batch: Batch) -> Arrays:
        """Each output, with an entry for each of a few sequences."""
        return start_batches(self.runner, batch, self._kept, None)()

    def results(self, chunk: Chunk, outputs: Arrays) -> Stacked:
        """A chunk's results, from the outputs of its sequences."""
        results, task = Stacked(outputs, chunk.starts), self.task
        return task.with_side(results, chunk.records) if isinstance(task, PooledTask) else results

    def _kept(self, members: Array, batch: Batch, outputs: Arrays) -> Arrays:
        task = self.task
        if not task.reads_whole_texts:
            return each_sequence(lambda _, arrays: task.reduce(arrays))(members, batch, outputs)
        if isinstance(task, Embed):
            outputs = {name: task.pooled(x, batch.row_offsets[name]) for name, x in outputs.items()}
        return {name: x[:, None] for name, x in outputs.items()}

    def _started(self, chunk: Chunk, streams: Streams) -> Callable[[], Results]:
        if not (self._reads_documents and chunk.starts[-1]):
            finish = start_batches(self.runner, chunk.batch, self._kept, streams)
            return lambda: self.results(chunk, finish())
        shared = SharedWindows([s for item in chunk for s in item.sequences], LOGITS)
        finish = start_batches(self.runner, Batch.of_sequences(shared.windows), self._kept, streams)
        return lambda: Stacked({LOGITS: shared.parted(finish()[LOGITS])}, chunk.starts)

    def _overlapped(self, parts: Iterable[list[Record]]) -> Iterator[tuple[Chunk, Results]]:
        """While the model runs one chunk, the next is encoded and the last one decoded."""
        waiting: deque[tuple[Chunk, Callable[[], Results]]] = deque()
        with Streams(self.runner) as streams:
            for records in parts:
                chunk = Chunk.of(self.task.encode(records, self.tokenizer))
                waiting.append((chunk, self._started(chunk, streams)))
                if len(waiting) > streams.are_in_use:
                    chunk, finish = waiting.popleft()
                    yield chunk, finish()
            yield from ((chunk, finish()) for chunk, finish in waiting)


def encode_all(task: Task, records: Sequence[Record], tokenizer: Tokenizer) -> Chunk:
    """Encodes the records, and says how many of them were cut."""
    chunk = Chunk.of(task.encode(records, tokenizer))
    report_truncation(sum(chunk.truncated), len(chunk), task)
    return chunk


def decode_all(task: Task, items: Sequence[Encoded], results: Results) -> Answers:
    """The predictions. Only a row that has an id, or is truncated or empty, has that key."""
    chunk = Chunk.of(items)
    answers, ids = Answers.of(task.decode_many(chunk, results)), [r.id for r in chunk.records]
    columns = dict(answers.columns)
    if ids.count(None) < len(ids):
        columns = {"id": objects(ABSENT if each is None else each for each in ids)} | columns
    for name, flags in (("truncated", chunk.truncated), ("empty", chunk.empty)):
        if any(flags):
            columns[name] = objects(True if flag else ABSENT for flag in flags)
    return Answers(columns, answers.shown)


def report_truncation(truncated: int, total: int, task: Task) -> None:
    if truncated:
        can_slide = task.long_text != "windows" and "windows" in task.long_text_options
        remedy = " To read them whole, use --long-text=windows." if can_slide else ""
        warn(
            f"Cut {truncated:,} of {counted(total, 'row')} to fit {task.max_length} tokens.{remedy}"
        )


def _chunks(records: Iterable[Record], most: int, whole_documents: bool) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    size = 0
    for record in records:
        if (size >= _CHUNK_CHARACTERS or len(chunk) >= most) and (
            not whole_documents or record.document is None or record.document != chunk[-1].document
        ):
            yield chunk
            chunk, size = [], 0
        chunk.append(record)
        size += record.characters
    if chunk:
        yield chunk
