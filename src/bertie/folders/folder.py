"""Model folders in the Hugging Face layout, with our own settings under one `bertie` key."""

import copy
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from bertie.errors import InputError, ModelError, listed
from bertie.files import read_json_object, staged_folder, write_json
from bertie.folders.config import EncoderConfig
from bertie.folders.hub import (
    ONNX_FILE,
    SCOPE_FILE,
    SENTENCE_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    Location,
)
from bertie.folders.tokenizer import Tokenizer
from bertie.folders.weights import POOLER, Tensors, read_weights, write_weights

FORMAT_VERSION = 1
# The `model_type` of models that transformers would compute differently, so that it refuses them.
OWN_MODEL_TYPE = "bertie"
REPORT_NAME, CARD_NAMES = "report.html", ("README.md", "MODEL_CARD.md")
CARD_MARK = "<!-- written by bertie -->"
_MODEL_FILES = (
    "config.json",
    ONNX_FILE,
    SCOPE_FILE,
    *WEIGHT_FILES,
    *TOKENIZER_FILES,
    *SENTENCE_FILES,
)


class ModelFolder:
    """A model's config and tokeniser, checked. The weights are read only on request."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._location = Location(model)
        self.name = self._location.name
        self.path = self._location.path
        if not (self.path / "config.json").exists():
            raise ModelError(f"{self.name} has no config.json. Name the folder that holds it.")
        self.stored = read_json_object(self.path / "config.json")
        _refuse_other_models(self.stored, self.name)
        self.own: dict[str, Any] = self.stored.get("bertie", {})
        if self.own.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise ModelError(
                f"{self.name} has format {self.own['format']}, and this bertie reads up to "
                f"{FORMAT_VERSION}. Upgrade bertie."
            )
        self.config = EncoderConfig.from_json(self.stored)
        self._left_out: tuple[str, ...] = ()  # prefixes of tensors
        self.tokenizer = Tokenizer.from_folder(self.path, self.name)
        if self.tokenizer.size > self.config.vocab_size:
            raise ModelError(
                f"{self.name} has a vocabulary of {self.tokenizer.size:,} tokens but only "
                f"{self.config.vocab_size:,} embedding rows. Use the vocabulary that the model "
                "was trained with."
            )

    @property
    def architecture(self) -> str:
        return str(next(iter(self.stored.get("architectures") or []), ""))

    @property
    def labels(self) -> tuple[str, ...]:
        names = {int(index): name for index, name in (self.stored.get("id2label") or {}).items()}
        count = len(names) or self.stored.get("num_labels", 2)
        return tuple(str(names.get(index, f"LABEL_{index}")) for index in range(count))

    @property
    def sentence_head(self) -> str:
        """What its head for pairs, if it has one, was last trained on: nsp or sop."""
        return "sop" if self.own.get("pretraining", {}).get("sentence_head") == "sop" else "nsp"

    @property
    def exported(self) -> dict[str, Any] | None:
        """What `export` recorded, in a folder that it wrote."""
        return self.own.get("export")

    def onnx_file(self) -> Path:
        return self._location.fetch_weights() / ONNX_FILE

    def tensors(self, mapped: bool = False) -> Tensors:
        if self.exported:
            raise ModelError(
                f"{self.name} is an export, which only predicts. Use the model that it was made "
                f"from."
            )
        tensors = read_weights(self._location.fetch_weights(), mapped)
        return {name: x for name, x in tensors.items() if not name.startswith(self._left_out)}

    @property
    def has_mean_layer(self) -> bool:
        return bool(self.own.get("mean_layer"))

    @property
    def is_embedder(self) -> bool:
        """Whether the mean of its states was trained to say what a text means."""
        return (self.path / "modules.json").exists() or bool(self.own.get("embedder"))

    def without_mean_layer(self) -> Self:
        """The encoder that a probe was built on, without the probe. Any other model as it is."""
        if not self.has_mean_layer:
            return self
        bare, depth = copy.copy(self), self.config.num_hidden_layers - 1
        bare.config = replace(self.config, num_hidden_layers=depth)
        bare.stored, bare.own = {}, {"embedder": self.is_embedder}
        bare._left_out = (f"encoder.layers.{depth}.", POOLER, "heads.")
        return bare


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """A model's tokeniser, or one that `vocab` or `prepare` wrote. No weights are fetched."""
    path = Path(source).expanduser()
    if path.name == "vocab.txt" and path.is_file():
        source = path.parent
    location = Location(source)
    return Tokenizer.from_folder(location.path, location.name)


def _refuse_other_models(stored: Mapping[str, Any], name: str) -> None:
    architectures = stored.get("architectures") or ["Bert"]
    unnamed = "bert" if architectures[0].startswith("Bert") else architectures[0]
    kind = stored.get("model_type", unnamed)
    positions = stored.get("position_embedding_type", "absolute")
    if kind not in ("bert", OWN_MODEL_TYPE):
        fault = f"is a {kind} model, not BERT"
    elif "hidden_size" not in stored:
        fault = "has a config.json without hidden_size, so it is not BERT"
    elif positions != "absolute":
        fault = f"uses {positions} positions, where BERT's are absolute"
    elif stored.get("is_decoder") or stored.get("add_cross_attention"):
        fault = "is set up as a decoder, where BERT is an encoder"
    elif any("Model" in auto_class for auto_class in stored.get("auto_map", {})):
        fault = "is computed by code of its own (auto_map), so it may not be BERT"
    else:
        return
    raise ModelError(f"{name} {fault}. Use a BERT model, such as 'base' or 'minilm'.")


def claim_folder(out: Path, overwrite: bool, also: Sequence[str] = ()) -> None:
    """Fails, before any work is done, if a model could not or must not be written to `out`."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out the name of a folder.")
    present = [name for name in (*also, *_MODEL_FILES) if (out / name).exists()]
    if present and not overwrite:
        raise InputError(
            f"{out} already holds {listed(present, 3)}. Choose another --out, or "
            "replace it with --overwrite."
        )
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot make a folder in {existing}. Choose another --out.")


def write_folder(
    out: Path,
    config: EncoderConfig,
    task_config: Mapping[str, Any],
    tokenizer: Tokenizer,
    tensors: Tensors,
) -> None:
    """Writes a model. One already there is untouched until the new one is whole on disk."""
    stored = {"model_type": "bert", **config.to_json(), "dtype": "float32", **task_config}
    stored["bertie"] = {"format": FORMAT_VERSION, **task_config["bertie"]}
    if config.variations:
        stored |= {"model_type": OWN_MODEL_TYPE}
        stored["bertie"]["variations"] = config.variations
    with staged_model(out) as staging:
        write_json(staging / "config.json", stored)
        write_weights(staging, tensors)
        for path in staging.glob("*.safetensors"):
            shutil.copymode(staging / "config.json", path)  # safetensors makes its files private
        # transformers cuts texts at the tokeniser's limit, so it gets ours only if we cut too.
        own = stored["bertie"]
        cuts = own.get("long_text") == "cut"
        tokenizer.save(staging, own["max_length"] if cuts else config.max_position_embeddings)


def staged_model(out: Path) -> AbstractContextManager[Path]:
    """A scratch folder, whose files replace the model in `out` only if the block finishes."""
    replaced = list(_MODEL_FILES)
    if (out / "config.json").exists():
        # These describe the model that is there, and would mislead beside another.
        replaced += ["run.json", REPORT_NAME, *(n for n in CARD_NAMES if is_our_card(out / n))]
    return staged_folder(out, replaced)


def is_our_card(path: Path) -> bool:
    return path.is_file() and CARD_MARK.encode() in path.read_bytes()
