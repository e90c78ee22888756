"""Hidden states as features: one vector for each text, token or word."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from bertie.batch import UNIT_WEIGHT, Array, Example, objects, reduced
from bertie.errors import InputError, suggestion
from bertie.formats.tables.labels import polarity
from bertie.formats.tables.records import Dataset, Reading, Record, records_of
from bertie.formats.tables.table import (
    BadRowError,
    Table,
    as_structure,
    cell_text,
    id_text,
    is_empty,
    required_text,
)
from bertie.model.config import EncoderConfig
from bertie.model.names import Tensors
from bertie.model.sentence import DenseModule, read_modules, read_reading, sentence_files
from bertie.model.tokenizer import Tokenizer
from bertie.outputs import Loss, Mixer, Output
from bertie.settings import Pooling
from bertie.tasks.base import Task, check_layers
from bertie.tasks.columns import Answers, Arrays, Chunk, Encoded, Prediction, Results, Stacked
from bertie.tasks.sequences.windows import fitted_chunk
from bertie.tasks.teaching import VECTOR, Teachable

STATES = "states"
_DENSE = f"heads.{STATES}.dense."
# The names under which models keep their prompts for the two sides of a search.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True, kw_only=True)
class Embed(Task, Teachable):
    name = "embed"
    architecture = "BertModel"
    answer_key = "embedding"
    reads_whole_texts = True
    example_row = '{"anchor": "Where is my parcel?", "positive": "Track it in the app."}'
    pooling: Pooling = "mean"
    layers: Sequence[int] = (-1,)
    combine: Literal["join", "sum"] = "join"
    normalize: bool = False
    prompt: str = ""
    prompts: Mapping[str, str] | None = None  # the model's own, by name
    lowercase: bool = False
    dimensions: int | None = None  # keep only the first so many
    dense: tuple[DenseModule, ...] = ()
    include_prompt: bool = True  # in the pooling
    similarity: str = "cosine"
    side_lengths: Mapping[str, int] | None = None  # the model's own limits for queries or documents
    each_window: bool = False  # a vector for each window of a text, in place of their mean

    @classmethod
    def read(cls, table: Table, reading: Reading) -> Dataset:
        """For training, a record's label is the texts that match it, and those that do not."""
        if reading.why_unlabelled:
            return super().read(table, reading)
        verdict = next((role for role in ("matches", "mismatches") if role in reading.places), None)

        def read_anchor(cells: list[Any]) -> Record:
            return Record(required_text(reading.cell(cells, "text"), "anchor"))

        def read_matches(cells: list[Any], record: Record) -> tuple[list[str], list[str]]:
            if not (positives := _texts(reading.cell(cells, "text_pair"))):
                raise BadRowError("the positive text is empty")
            negatives = [
                t for place in reading.places.get("negatives", ()) for t in _texts(cells[place])
            ]
            says_yes = verdict and polarity(required_text(reading.cell(cells, verdict), "label"))
            if verdict and says_yes != (verdict == "matches"):
                return [], [*positives, *negatives]
            return positives, negatives

        return records_of(table, reading, read_anchor, read_matches)

    def for_side(self, side: str) -> Self:
        """The task for a search's `query` or `document`, with its own prompt and length."""
        task = replace(self, max_length=(self.side_lengths or {}).get(side, self.max_length))
        prompts = self.prompts or {}
        if names := [name for name in _PROMPT_NAMES[side] if name in prompts]:
            return task.with_prompt(next((name for name in names if prompts[name]), names[0]))
        # A default prompt serves both sides, unless it is the other side's own.
        others = [prompts.get(name) for names in _PROMPT_NAMES.values() for name in names]
        return replace(task, prompt="") if self.prompt in others else task

    def with_side_prompts(self, query: str | None, document: str | None) -> Self:
        given = {name: p for name, p in (("query", query), ("document", document)) if p is not None}
        stated = {
            name: given[side]
            for side in given
            for name in _PROMPT_NAMES[side]
            if name in (side, *(self.prompts or ()))
        }
        return replace(self, prompts={**(self.prompts or {}), **stated})

    def with_prompt(self, name: str) -> Self:
        if name not in (self.prompts or {}):
            known = suggestion(name, self.prompts) if self.prompts else "It has none."
            raise InputError(f"The model has no prompt {name!r}. {known}")
        return replace(self, prompt=(self.prompts or {})[name])

    def as_sentence_model(self, folder: Path, name: str, own_pooling: bool) -> Self:
        """Obeys a sentence-transformers folder. With `own_pooling`, only how it reads texts."""
        task = replace(self, **read_reading(folder))
        return task if own_pooling else replace(task, **read_modules(folder, name))

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        check_layers(self.layers, config)
        if config.causal and self.pooling == "cls":
            raise InputError("In a left-to-right model [CLS] sees no text. Use --pooling=mean.")

    def width(self, config: EncoderConfig) -> int:
        whole = config.hidden_size * (len(self.layers) if self.combine == "join" else 1)
        whole = len(self.dense[-1].weight) if self.dense else whole
        return min(whole, self.dimensions or whole)

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return (
            Output(
                name=STATES,
                layers=tuple(self.layers),
                combine=self.combine,
                is_averaged=self.pooling == "mean",
            ),
        )

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> Sequence[Encoded]:
        seen = list(map(self.as_seen, records)) if self.prompt or self.lowercase else records
        prompt = self.prompt_length(tokenizer)
        # Every window starts with the prompt.
        repeated = min(prompt, self.max_length // 2) if self.long_text == "windows" else 0
        chunk = fitted_chunk(seen, self, tokenizer, repeated)
        rows, chunk.records = zip(records, chunk.empty, strict=True), records
        chunk.empty = [has_none or not (r.text.strip() or r.pair) for r, has_none in rows]
        skipped = 1 + prompt if self.prompt and not self.include_prompt else 0
        chunk.batch = chunk.batch.reading([STATES], skipped, 1 if self.pooling == "cls" else None)
        return chunk

    def prompt_length(self, tokenizer: Tokenizer) -> int:
        """The prompt's length in tokens."""
        return len(tokenizer.ids([self.as_seen(Record("")).text])[0]) if self.prompt else 0

    def as_seen(self, record: Record) -> Record:
        text = self.prompt + record.text
        return replace(record, text=text.lower() if self.lowercase else text)

    def pooled(self, states: Array, offsets: Array) -> Array:
        """A vector for each sequence of a batch."""
        return reduced(states, offsets, np.max if self.pooling == "max" else np.mean)

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        return self.decode_many([item], [results])[0]

    def decode_many(self, items: Sequence[Encoded], results: Results) -> Sequence[Prediction]:
        if not items:
            return []
        stacked = Stacked.of(results)
        vectors, starts = stacked.arrays[STATES][:, 0], stacked.starts
        if self.each_window:
            return Answers({"embedding": objects(np.split(self.finished(vectors), starts[1:-1]))})
        if self.pooling == "max" or len(vectors) == len(items):
            return Answers({"embedding": self.finished(self.pooled(vectors, starts))})
        lengths = Chunk.of(items).batch.lengths[:, None]
        means = reduced(vectors * lengths, starts) / reduced(lengths, starts)
        return Answers({"embedding": self.finished(means)})

    def finished(self, vectors: Array) -> Array:
        """Cut short after normalising, as sentence-transformers does."""
        for module in self.dense:
            vectors = module(vectors)
        vectors = unit_length(vectors) if self.normalize else vectors
        return vectors[..., : self.dimensions].astype(np.float32)

    def training_output(self, loss: Loss, widths: Sequence[int] = ()) -> Output:
        """Its vector as a network in training computes it. The length is left to the loss."""
        mixers: dict[str, Mixer] = {"mean": "mean", "max": "max"}
        dense = tuple((len(m.weight), m.bias is not None, m.activation) for m in self.dense)
        mixer = mixers.get(self.pooling)
        return Output(name=STATES, mixer=mixer, dense=dense, loss=loss, widths=tuple(widths))

    def head_tensors(self) -> Tensors:
        """The dense modules' weights, under the names that a network trains them by."""
        return {
            f"{_DENSE}{number}.{name}": tensor
            for number, module in enumerate(self.dense)
            for name, tensor in (("weight", module.weight), ("bias", module.bias))
            if tensor is not None
        }

    def with_head_tensors(self, tensors: Tensors) -> Self:
        dense = (
            DenseModule(
                tensors[f"{_DENSE}{n}.weight"], tensors.get(f"{_DENSE}{n}.bias"), m.activation
            )
            for n, m in enumerate(self.dense)
        )
        return replace(self, dense=tuple(dense))

    def to_config(self) -> dict[str, Any]:
        stored = {"task": self.name, "embedder": True, "max_length": self.max_length}
        return super().to_config() | {"bertie": stored | {"long_text": "cut"}}

    def files(self, config: EncoderConfig) -> dict[str, bytes]:
        return sentence_files(vars(self), config.hidden_size)

    def soft_targets(self, item: Encoded, results: Sequence[Arrays]) -> Arrays:
        return {VECTOR: self.decode(item, results)["embedding"][None]}

    def soft_examples(self, item: Encoded, taught: Arrays) -> list[Example]:
        return [Example(item.sequences[:1], {STATES: taught[VECTOR]}, {STATES: UNIT_WEIGHT})]


def unit_length(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def _texts(cell: Any) -> list[str]:
    """A cell holds one text, a list of them, or a list of passages with their titles."""
    values = as_structure(cell)
    if isinstance(values, list) and all(isinstance(v, dict) and "text" in v for v in values):
        return [f"{cell_text(v.get('title'))} {cell_text(v['text'])}".strip() for v in values]
    is_list = isinstance(values, list | tuple) and all(isinstance(v, str | int) for v in values)
    return [id_text(cell_text(v)) for v in (values if is_list else [cell]) if not is_empty(v)]
