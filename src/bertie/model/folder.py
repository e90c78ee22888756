"""Model folders in the Hugging Face layout, with our own settings under one `bertie` key."""

import copy
import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from bertie.errors import InputError, ModelError, counted, listed
from bertie.files import file_sha, read_json, read_json_object
from bertie.model.config import EncoderConfig
from bertie.model.config_checks import checked_config
from bertie.model.families import FAMILIES
from bertie.model.hub import (
    ONNX_FILE,
    POOLING_FILES,
    SCOPE_FILE,
    SENTENCE_FILES,
    SMALL_FILES,
    Location,
    full_name,
)
from bertie.model.mean_layer import is_lifted, lifted, without_mean_layer
from bertie.model.migrations import migrated_config
from bertie.model.names import POOLER, Names, Tensors
from bertie.model.probe_pooler import without_probe_pooler
from bertie.model.tokenizer import Tokenizer
from bertie.model.weights import read_weights, weight_files
from bertie.notes import note
from bertie.outputs import Output
from bertie.staging import mend

FORMAT_VERSION, FORMAT_WITH_SIDE = 1, 2
FILE_SHAS, EXACT_BIAS = "files", "bias_above_offset"  # under our key in config.json
LOGITS_BIAS = "heads.logits.projection.bias"
RUN_NAME, RUN_FORMAT_VERSION = "run.json", 1
# Google's cased base states 512 positions, but the last 128 are still random, as they are in the
# models that were made from it. There, no head can find a token's neighbours.
_CASED_BASE_SHAPE, _CASED_BASE_LENGTH = (28_996, 768), 384


class ModelFolder:
    """A model's config and tokeniser, checked. The weights are read only on request."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> None:
        self._location = Location(full_name(model, subfolder, revision))
        self.name = self._location.name
        self.path, self.commit = self._location.path, self._location.commit
        mend(self.path, "config.json")
        if not (self.path / "config.json").exists():
            raise ModelError(f"{self.name} has no config.json. Name the folder that holds it.")
        self._stamp = _stamp(self.path)
        self.stored = migrated_config(read_json_object(self.path / "config.json"))
        self.own: dict[str, Any] = self.stored.get("bertie", {})
        if self.own.get("format", FORMAT_VERSION) > FORMAT_WITH_SIDE:
            raise ModelError(
                f"{self.name} has format {self.own['format']}, and this bertie reads up to "
                f"{FORMAT_WITH_SIDE}. Upgrade bertie."
            )
        self.config = checked_config(self.stored, self.name)
        self._names = Names(self.config, self.architecture)
        self._left_out: tuple[str, ...] = ()  # prefixes of tensors
        # transformers keeps our key, though it may have trained that layer like any other.
        if self.own.get("mean_layer") and "transformers_version" not in self.stored:
            self.config = without_mean_layer(self.config)
        self._is_lifted, self._has_mean_layer = is_lifted(self.config), self.config.adds_mean
        if self._has_mean_layer:
            self._left_out = (f"encoder.layers.{self.config.num_hidden_layers}.",)
        self._reported_unused = False
        self._shas: dict[Path, str] = {}
        self.tokenizer = Tokenizer.from_folder(self.path, self.name)
        self.tokenizer.segment_types = self.config.type_vocab_size
        if self.tokenizer.size > self.config.vocab_size:
            raise ModelError(
                f"{self.name} has a vocabulary of {self.tokenizer.size:,} tokens but only "
                f"{self.config.vocab_size:,} embedding rows. Use the vocabulary that the model "
                "was trained with."
            )

    @property
    def architecture(self) -> str:
        """Its class in transformers, under the name that BERT's has."""
        stored = str(next(iter(self.stored.get("architectures") or []), ""))
        classes, _, head = stored.partition("For")
        is_known = any(classes == family.classes for family in FAMILIES.values())
        return f"BertFor{head}" if is_known else stored

    @property
    def labels(self) -> tuple[str, ...]:
        names = {int(index): name for index, name in (self.stored.get("id2label") or {}).items()}
        count = len(names) or self.stored.get("num_labels", 2)
        return tuple(str(names.get(index, f"LABEL_{index}")) for index in range(count))

    @property
    def sentence_head(self) -> str:
        """What its head for pairs, if it has one, was last trained on: nsp or sop."""
        trained = self.own.get("pretraining", {}).get("sentence_head")
        return trained if trained in ("nsp", "sop") else self.config.family.pair_loss or "nsp"

    @property
    def exported(self) -> dict[str, Any] | None:
        """What `export` recorded, in a folder that it wrote."""
        return self.own.get("export")

    @property
    def is_downloaded(self) -> bool:
        return self._location.has_weights

    def download(self, megabytes: int | None = None) -> None:
        """Fetches the weights, if they are not here, and says how large they are."""
        self._location.fetch_weights(megabytes)

    def onnx_file(self) -> Path:
        self._require_unchanged()
        return self._location.fetch_weights() / ONNX_FILE

    @cached_property
    def digest(self) -> str:
        """A SHA-256 over all the files that decide the model's answers."""
        folder, total = self._location.fetch_weights(), hashlib.sha256()
        weights = [folder / ONNX_FILE] if self.exported else weight_files(folder)
        for path in sorted({*weights, *(p for name in SMALL_FILES for p in folder.glob(name))}):
            total.update(bytes.fromhex(self._sha(path)) if path.exists() else b"")
        self._require_unchanged()
        return total.hexdigest()

    def require_whole(self) -> None:
        """Refuses a folder whose files are not those that its config was written with."""
        if "transformers_version" in self.stored:  # which keeps our key, and not its truth
            return
        for name, sha in self.own.get(FILE_SHAS, {}).items():
            if not (self.path / name).is_file() or self._sha(self.path / name) != sha:
                raise ModelError(
                    f"{self.name} has a config.json that was written for another {name}."
                )
        if self.own.get("centroids") and not (self.path / SCOPE_FILE).exists():
            raise ModelError(f"{self.name} lacks its {SCOPE_FILE}.")

    def _sha(self, path: Path) -> str:
        if path not in self._shas:
            self._shas[path] = file_sha(path)
        return self._shas[path]

    def weights_watch(self) -> Callable[[], bool]:
        """A function that says whether views of the weights' files still show today's weights."""
        before = {path: path.stat() for path in weight_files(self._location.fetch_weights())}

        def is_intact(path: Path) -> bool:
            try:
                now, then = path.stat(), before[path]
            except OSError:
                return True  # a file that is removed or replaced lives on in its views
            is_same = (now.st_mtime_ns, now.st_size) == (then.st_mtime_ns, then.st_size)
            return is_same or now.st_ino != then.st_ino

        return lambda: all(map(is_intact, before))

    @property
    def has_changed(self) -> bool:
        """Whether another model has been written to the folder since this one was opened."""
        return _stamp(self.path) != self._stamp

    def _require_unchanged(self) -> None:
        if self.has_changed:
            raise ModelError(
                f"{self.name} has been overwritten since it was loaded. Load it again."
            )

    @property
    def trained_length(self) -> int:
        """How many of its positions pre-training has reached. Those beyond are still random."""
        positions = self.config.max_position_embeddings
        if (self.config.vocab_size, self.config.hidden_size) == _CASED_BASE_SHAPE:
            positions = min(positions, _CASED_BASE_LENGTH)
        return int(self.own.get("pretraining", {}).get("trained_length", positions))

    @property
    def longest_text(self) -> int:
        """The most tokens: its trained positions, or a sentence-transformers model's limit."""
        positions = self.trained_length
        if not (self.path / "modules.json").exists():
            return positions
        stated = read_json_object(self.path / "sentence_bert_config.json").get("max_seq_length")
        usual = read_json_object(self.path / "tokenizer_config.json").get("model_max_length")
        return int(min(stated or usual or 512, positions))

    @cached_property
    def sentence_files(self) -> dict[str, bytes]:
        """What makes it a sentence-transformers model, for a model that is trained from it."""
        if not (self.path / "modules.json").exists():
            return {}
        modules = read_json(self.path / "modules.json")
        kinds = {module["type"].rpartition(".")[2] for module in modules}
        if not kinds <= {"Transformer", "Pooling", "Normalize"}:
            return {}  # the others have weights of their own, which training would leave behind
        return self.files(*SENTENCE_FILES, POOLING_FILES)

    def files(self, *patterns: str) -> dict[str, bytes]:
        """The contents of those that match, by their paths within the folder."""
        paths = [path for pattern in patterns for path in self.path.glob(pattern) if path.is_file()]
        return {path.relative_to(self.path).as_posix(): path.read_bytes() for path in paths}

    def tensors(self, mapped: bool = False) -> Tensors:
        if self.exported:
            raise ModelError(
                f"{self.name} is an export, which only predicts. Use the model that it was made "
                f"from."
            )
        tensors, unused = read_weights(self._location.fetch_weights(), self._names, mapped)
        self._require_unchanged()
        if self._is_lifted:
            tensors = lifted(self.config, tensors, -1)
        if self.architecture == "BertForMaskedLM" and self.stored.get("decoder_bias") is False:
            tensors["heads.words.projection.bias"] = np.zeros(self.config.vocab_size, np.float32)
        if (offset := self.own.get("target_offset")) and LOGITS_BIAS in tensors:
            whole, exact = tensors[LOGITS_BIAS][0], self.own[EXACT_BIAS]
            is_as_saved = whole == np.float32(offset + exact)
            bias = exact if is_as_saved else float(whole) - offset
            tensors[LOGITS_BIAS] = np.array([bias], np.float32)
        if unused and not self._reported_unused:
            self._reported_unused = True
            note(
                f"{self.name} has {counted(len(unused), 'tensor')} that bertie does not use: "
                f"{listed(unused, 6)}."
            )
        return {name: x for name, x in tensors.items() if not name.startswith(self._left_out)}

    def stored_layers(self, output: Output) -> list[int]:
        """The layers that an output reads, as stored vectors and exports count them."""
        above = self._has_mean_layer and output.mixer != "pooler"
        return [layer - above if layer < 0 else layer for layer in output.layers]

    @property
    def is_embedder(self) -> bool:
        """Whether the mean of its states was trained to say what a text means."""
        return (self.path / "modules.json").exists() or bool(self.own.get("embedder"))

    def without_probe(self) -> Self:
        """The encoder that a probe was built on, without the probe. Any other model as it is."""
        if not self.config.probe_pooler:
            return self
        return self._as_bare(without_probe_pooler(self.config), POOLER)

    def first_layers(self, count: int) -> Self:
        """The encoder's lowest layers, as a model of their own, without any head."""
        whole = self.without_probe()
        local = tuple(number for number in whole.config.local_layers if number < count)
        return whole._as_bare(replace(whole.config, num_hidden_layers=count, local_layers=local))

    def _as_bare(self, config: EncoderConfig, *left_out: str) -> Self:
        """The same folder as an encoder with fewer layers, and no head."""
        bare = copy.copy(self)
        bare.config, bare.stored, bare.own = config, {}, {"embedder": self.is_embedder}
        dropped = range(config.distinct_layers, self.config.distinct_layers)
        bare._left_out += (*left_out, "heads.", *(f"encoder.layers.{n}." for n in dropped))
        return bare


def _stamp(folder: Path) -> tuple[int, ...] | None:
    try:
        config = (folder / "config.json").stat()
    except OSError:
        return None
    return config.st_ino, config.st_mtime_ns, config.st_size


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """A model's tokeniser, or one that `vocab` or `prepare` wrote. No weights are fetched."""
    path = Path(source).expanduser()
    if path.name == "vocab.txt" and path.is_file():
        source = path.parent
    location = Location(source)
    mend(location.path)
    return Tokenizer.from_folder(location.path, location.name)


def read_run(folder: Path) -> dict[str, Any]:
    """The record of the run that trained a model. Empty if it has none."""
    record = read_json_object(folder / RUN_NAME)
    if isinstance(record.get("format"), int) and record["format"] > RUN_FORMAT_VERSION:
        raise InputError(
            f"{folder / RUN_NAME} has format {record['format']}, and this bertie reads up to "
            f"{RUN_FORMAT_VERSION}. Upgrade bertie."
        )
    return record
