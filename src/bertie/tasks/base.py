"""What a task is. Each one reads, encodes, tunes, decodes and scores, in NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

from bertie.batch import Array, Example
from bertie.errors import InputError, ModelError
from bertie.formats.tables.records import (
    Conventions,
    Dataset,
    Reading,
    Record,
    Span,
    texts_of,
)
from bertie.formats.tables.table import Roles, Table
from bertie.model.config import OWN_MODEL_TYPE, EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.tokenizer import Tokenizer
from bertie.outputs import Combine, Output
from bertie.settings import FinetuneSettings, LongText
from bertie.tasks.columns import Arrays, Chunk, Encoded, Prediction, Results
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.tallies import shares
from bertie.tasks.sequences.windows import LengthLimit

# The name of a task's output where it has one, stored as transformers' `classifier`.
LOGITS = "logits"
SCOPE = "scope"  # the output that gives a text's cosine with each label's mean vector


class Mistake(NamedTuple):
    """A wrong prediction, as a report shows it. Each side is a few words, or places in `text`."""

    confidence: float  # or for a number, the size of the error
    text: str
    expected: str | Sequence[Span]
    found: str | Sequence[Span]
    aside: str | None = None  # a second text, or the question


@dataclass(frozen=True, kw_only=True)
class Task(LengthLimit, ABC):
    """All that is needed to run a model. The fields of a trained one are saved with it."""

    name: ClassVar[str]
    architecture: ClassVar[str]  # the transformers class that computes the same
    answer_key: ClassVar[str]  # the part of a prediction that is scored
    reads_whole_texts: ClassVar[bool] = False  # and gives one answer for each, with no places in it
    long_text_options: ClassVar[tuple[LongText, ...]] = ("cut", "head-tail", "windows")
    example_row: ClassVar[str] = '{"text": "It is late", "label": "delivery"}'
    top_k: int | None = None

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        """How a table's labels are written: as is `known` from flags, or as its cells show."""
        return {}

    @classmethod
    def read(cls, table: Table, reading: Reading) -> Dataset:
        """The records that a reading makes of a table. Here, texts or pairs without labels."""
        return texts_of(table, reading, cls.reads_whole_texts)

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        """Refuses settings that cannot work with this model."""
        if self.max_length > config.max_position_embeddings:
            raise InputError(
                f"--max-length {self.max_length} is more than the model's "
                f"{config.max_position_embeddings} positions. Lower it; to read longer texts "
                "whole, use --long-text=windows."
            )
        if self.long_text not in self.long_text_options:
            ways = " or ".join(self.long_text_options)
            raise InputError(f"For {self.name}, --long-text takes {ways}, not {self.long_text}.")
        if self.stride is not None and self.long_text != "windows":
            raise InputError("--stride is the step between windows. Add --long-text=windows.")
        if self.stride is not None and self.stride > (room := self.window_room(tokenizer)):
            raise InputError(
                f"--stride {self.stride} would skip tokens, as a window may hold only {room}. "
                "Lower it, or raise --max-length."
            )

    def at_usual_length(self, config: EncoderConfig) -> Self:
        """The task with a length that the model can read."""
        return replace(self, max_length=min(self.max_length, config.max_position_embeddings))

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that its predictions may have, each of which is a column in a sheet."""
        return ("truncated", "empty")

    def window_room(self, tokenizer: Tokenizer) -> int:
        """The fewest tokens of a long text that a window may hold."""
        return self.max_length - 2

    def check_records(self, records: Sequence[Record], source: str) -> None:
        """Refuses records of the wrong shape, and matches their labels to the model's by name."""

    @abstractmethod
    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]: ...

    @abstractmethod
    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> Sequence[Encoded]: ...

    def reduce(self, arrays: Arrays) -> Arrays:
        """What to keep of one sequence's outputs, where all of them would be too much."""
        return arrays

    @abstractmethod
    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        """`results` has one entry for each of the item's sequences."""

    def decode_many(self, items: Sequence[Encoded], results: Results) -> Sequence[Prediction]:
        """As `decode`, for a task that does it more quickly for many items at once."""
        return list(map(self.decode, items, results))

    def to_config(self) -> dict[str, Any]:
        """What config.json says of the task."""
        return {"architectures": [self.architecture], "bertie": {}}


@dataclass(frozen=True, kw_only=True)
class TrainableTask(Task):
    problem_type: ClassVar[str | None] = None
    metric: ClassVar[str]  # of which more is better; it picks the best model
    labels: tuple[str, ...] = ()
    head: str = "linear"
    layers: tuple[int, ...] = (-1,)
    combine: Combine = "join"

    @classmethod
    @abstractmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        """The task with the labels, and whatever else, that the training data determine."""

    @classmethod
    def for_gold(cls, dataset: Dataset) -> Self:
        """The task as far as a gold file shows it, for scoring without a model."""
        return cls()

    @classmethod
    def from_config(cls, labels: tuple[str, ...], stored: Mapping[str, Any]) -> Self:
        """`stored` is the `bertie` key of config.json, and is empty for others' models."""
        return cls(labels=labels, **stored_fields(cls, stored))

    def to_config(self) -> dict[str, Any]:
        left_out = (*_NOT_STORED, *(_HEAD_FIELDS if has_plain_head(self) else ()))
        stored = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in left_out}
        return {
            "architectures": [self.architecture],
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
            **({"problem_type": self.problem_type} if self.problem_type else {}),
            **({} if has_plain_head(self) else {"model_type": OWN_MODEL_TYPE}),
            "bertie": {"task": self.name, **stored},
        }

    @property
    def label_names(self) -> tuple[str, ...]:
        """Its labels as a file names them."""
        return self.labels

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        check_layers(self.layers, config)
        self.outputs(config)

    def suited_to(self, dataset: Dataset, folder: ModelFolder) -> Self:
        """The task as it is best learnt by this model. A high limit costs short texts nothing."""
        usual = self.at_usual_length(folder.config).max_length
        return replace(self, max_length=min(usual, folder.trained_length))

    def continuing(self, earlier: "TrainableTask | None", config: EncoderConfig) -> Self | None:
        """This task in the label order of an earlier model, if that one's head can be kept."""
        if earlier is None or type(earlier) is not type(self):
            return None
        unnamed = len(self.labels) == len(earlier.labels) == 1
        if not unnamed and sorted(self.labels) != sorted(earlier.labels):
            return None
        ours, theirs = (
            replace(task.outputs(config)[0], scale=1, shift=0) for task in (self, earlier)
        )
        if ours != theirs:
            return None
        return self if unnamed else replace(self, labels=earlier.labels)

    def strata(self, records: Sequence[Record]) -> list[str]:
        """Each record's kind. A held-out part has the kinds in the shares of the whole."""
        return [""] * len(records)

    @abstractmethod
    def examples(self, item: Encoded) -> list[Example]: ...

    def with_thresholds(self, items: Sequence[Encoded], results: Results) -> Self:
        """The task with its thresholds set from validation data."""
        return self

    def temperature(self, items: Sequence[Encoded], results: Results) -> float | Array:
        """What to divide the logits or each of them by, for them to fit validation data."""
        return 1.0

    @abstractmethod
    def parse(self, answer: Any, record: Record) -> Any:
        """The value of `answer_key`, from a predictions file's cell."""

    @abstractmethod
    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics: ...

    @abstractmethod
    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        """None for a prediction that is right."""

    def tallies(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Array:
        """Each row's part in the metric: see `scoring.tallies`. Usually that is its own score."""
        rows = zip(records, predictions, strict=True)
        return shares([self.score([record], [answer])[self.metric] for record, answer in rows])

    def shown(self, label: Any, record: Record) -> Any:
        """A record's label as JSON and sheets give it."""
        return list(label) if isinstance(label, tuple) else label

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        """Why these scores show a model that has not learnt the task, if they do."""
        return None

    def as_label(self, prediction: Prediction) -> Any:
        """A prediction in the form of a record's label."""
        return prediction[self.answer_key]


_NOT_STORED = ("labels", "top_k", "explain")
_HEAD_FIELDS = ("head", "layers", "combine")


def has_plain_head(task: TrainableTask) -> bool:
    """One linear layer on the last hidden states, as in transformers."""
    return (task.head, task.layers) == ("linear", (-1,)) and task.combine != "weighted"


def through_head(task: TrainableTask, output: Output) -> tuple[Output, ...]:
    """A task's one output, read from its layers and through any BiLSTM."""
    if task.head == "bilstm":
        output = replace(output, mixer="pooled-bilstm" if output.mixer else "bilstm")
    elif output.mixer and not has_plain_head(task):
        raise InputError(f"For {task.name}, --layers and --combine need --head=bilstm.")
    return (replace(output, layers=task.layers, combine=task.combine),)


def stored_fields(kind: type[TrainableTask], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The task's own fields, among what JSON has kept."""
    names = {f.name for f in fields(kind)} - set(_NOT_STORED)
    return {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items() if k in names}


def tokens_in(items: Sequence[Encoded]) -> int:
    if isinstance(items, Chunk):
        return len(items.batch.ids)
    return sum(len(sequence) for item in items for sequence in item.sequences)


def require_segments(config: EncoderConfig, tokenizer: Tokenizer) -> None:
    """A model with no table of segments, or whose tokeniser marks none, needs only separators."""
    if config.type_vocab_size == 1 and tokenizer.has_segments:
        raise ModelError("This model has one segment type, so it cannot read pairs. Use another.")


def check_layers(layers: Sequence[int], config: EncoderConfig) -> None:
    depth = config.num_hidden_layers
    if wrong := [layer for layer in layers if not -depth - 1 <= layer <= depth]:
        raise InputError(
            f"The model has no layer {wrong[0]}. --layers takes 0 (the embeddings) to {depth}, "
            f"or -1 (the last) to {-depth - 1}."
        )
