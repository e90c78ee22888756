"""Hidden states as features: one vector for each text, token or word."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from bertie.batch import FIRST_ROW, Array
from bertie.errors import InputError, ModelError, listed, suggestion
from bertie.files import read_json, read_json_object
from bertie.folders.config import EncoderConfig
from bertie.folders.tokenizer import Tokenizer
from bertie.outputs import Output
from bertie.sequences.windows import fit_to_length, tokenise_pairs
from bertie.settings import Pooling
from bertie.tables.records import Record
from bertie.tasks.base import Arrays, Encoded, Prediction, Task, check_layers

STATES = "states"
_SENTENCE_POOLING: dict[str, Pooling] = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "cls": "cls",
    "mean": "mean",
    "max": "max",
}


@dataclass(frozen=True, kw_only=True)
class Embed(Task):
    name = "embed"
    pooling: Pooling = "mean"
    layers: Sequence[int] = (-1,)
    combine: Literal["join", "sum"] = "join"
    normalize: bool = False
    prompt: str = ""
    prompts: Mapping[str, str] | None = None  # the model's own, by name
    lowercase: bool = False
    dimensions: int | None = None  # keep only the first so many

    def with_prompt(self, name: str) -> Self:
        if name not in (self.prompts or {}):
            known = suggestion(name, self.prompts) if self.prompts else "It has none."
            raise InputError(f"The model has no prompt {name!r}. {known}")
        return replace(self, prompt=(self.prompts or {})[name])

    def as_sentence_model(self, folder: Path, name: str, own_pooling: bool) -> Self:
        """Obeys a sentence-transformers folder. With `own_pooling`, only how it reads texts."""
        stored = read_json_object(folder / "sentence_bert_config.json")
        usage = read_json_object(folder / "config_sentence_transformers.json")
        prompts = usage.get("prompts") or {}
        task = replace(
            self,
            lowercase=stored.get("do_lower_case", False),
            prompts=prompts,
            prompt=prompts.get(usage.get("default_prompt_name"), ""),
        )
        if own_pooling:
            return task
        task = replace(task, dimensions=usage.get("truncate_dim") or stored.get("truncate_dim"))
        for module in read_json(folder / "modules.json"):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                options = read_json(folder / module["path"] / "config.json")
                task = replace(
                    task, pooling=_sentence_pooling(options, any(prompts.values()), name)
                )
            elif kind == "Normalize":
                task = replace(task, normalize=True)
            elif kind != "Transformer":
                raise _unsupported(name, f"a {kind} module")
        return task

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        check_layers(self.layers, config)
        if config.causal and self.pooling == "cls":
            raise InputError("In a left-to-right model [CLS] sees no text. Use --pooling mean.")

    def width(self, config: EncoderConfig) -> int:
        whole = config.hidden_size * (len(self.layers) if self.combine == "join" else 1)
        return min(whole, self.dimensions or whole)

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return (Output(name=STATES, layers=tuple(self.layers), combine=self.combine),)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        seen = [self.as_seen(record) for record in records]
        items = []
        for record, whole in zip(records, tokenise_pairs(seen, tokenizer), strict=True):
            parts, truncated = fit_to_length(whole, self, tokenizer)
            sequences = [tokenizer.sequence(*part, {}) for part in parts]
            for sequence in sequences:
                rows = FIRST_ROW if self.pooling == "cls" else np.arange(len(sequence))
                sequence.rows = {STATES: rows}
            items.append(Encoded(record, sequences, truncated, empty=not any(whole)))
        return items

    def as_seen(self, record: Record) -> Record:
        text = self.prompt + record.text
        return replace(record, text=text.lower() if self.lowercase else text)

    def reduce(self, arrays: Arrays) -> Arrays:
        states = arrays[STATES]
        return {STATES: states.max(0) if self.pooling == "max" else states.mean(0)}

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        vectors = np.stack([result[STATES] for result in results])
        lengths = [len(sequence) for sequence in item.sequences]
        vector = vectors.max(0) if self.pooling == "max" else np.average(vectors, 0, lengths)
        return {"embedding": self.finished(vector)}

    def finished(self, vectors: Array) -> Array:
        """Cut short after normalising, as sentence-transformers does."""
        vectors = unit_length(vectors) if self.normalize else vectors
        return vectors[..., : self.dimensions].astype(np.float32)


def unit_length(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def _sentence_pooling(options: dict[str, Any], has_prompt: bool, name: str) -> Pooling:
    prefix = "pooling_mode_"
    modes = [key.removeprefix(prefix) for key, on in options.items() if prefix in key and on]
    named = options.get("pooling_mode") or []
    modes += [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in _SENTENCE_POOLING:
        raise _unsupported(name, f"the pooling {listed(modes)}")
    if has_prompt and not options.get("include_prompt", True):
        raise _unsupported(name, "pooling that leaves out its prompt")
    return _SENTENCE_POOLING[modes[0]]


def _unsupported(name: str, what: str) -> ModelError:
    return ModelError(
        f"{name} makes its vectors with {what}, which bertie does not compute. To get the "
        "encoder's own vectors instead, choose a --pooling."
    )
