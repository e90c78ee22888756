"""From a model's name to a folder on disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bertie.errors import ModelError, listed
from bertie.notes import note

SHORT_NAMES = {
    "tiny": "google/bert_uncased_L-2_H-128_A-2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "base": "google-bert/bert-base-uncased",
    "base-cased": "google-bert/bert-base-cased",
    "multilingual": "google-bert/bert-base-multilingual-cased",
    "large": "google-bert/bert-large-uncased",
}

# In order of preference. A repository often holds several copies; one is enough.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ONNX_FILE = "model.onnx"
SCOPE_FILE = "scope.safetensors"  # apart from the weights, so that transformers meets no stranger
TOKENIZER_FILES = (
    "vocab.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
SMALL_FILES = (
    "config.json",
    SCOPE_FILE,
    *TOKENIZER_FILES,
    *SENTENCE_FILES,
    "*_Pooling/config.json",
)
_SHARDS = {WEIGHT_FILES[1]: "model-*.safetensors", WEIGHT_FILES[3]: "pytorch_model-*.bin"}


class Location:
    """Where a model's files are. Hub weights are fetched apart, after the config has passed."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self._lacks_weights = False
        local = Path(self.name).expanduser()
        # A stray folder called `base` must not hide the short name.
        if local.is_dir() and (self.name not in SHORT_NAMES or (local / "config.json").exists()):
            self.path = local
        elif local.is_file() and self.name not in SHORT_NAMES:
            raise ModelError(f"{self.name} is a file. Name the model's folder, or a Hub model.")
        elif not isinstance(model, str) or self.name.startswith(("/", ".", "~")):
            raise ModelError(f"There is no folder {self.name}. Check the model's path.")
        else:
            self.name = SHORT_NAMES.get(self.name, self.name)
            self.path = self._cached(with_weights=True) or self._small_files()

    def fetch_weights(self) -> Path:
        if self._lacks_weights:
            from huggingface_hub import list_repo_files, snapshot_download

            note(f"Downloading {self.name}")
            with self._explained():
                files = list_repo_files(self.name)
                chosen = next(
                    (n for n in (*WEIGHT_FILES, ONNX_FILE) if n in files), WEIGHT_FILES[0]
                )
                patterns = [*SMALL_FILES, chosen, _SHARDS.get(chosen, chosen)]
                self.path = Path(snapshot_download(self.name, allow_patterns=patterns))
            self._lacks_weights = False
        return self.path

    def _cached(self, with_weights: bool) -> Path | None:
        """The cached folder, found without touching the network."""
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(self.name, "config.json")
        except ValueError as error:
            raise self._not_found("it is no valid Hub name") from error
        if not isinstance(config, str):
            return None
        folder, is_export = Path(config).parent, b'"export"' in Path(config).read_bytes()
        has_weights = any(
            (folder / name).exists() for name in ([ONNX_FILE] if is_export else WEIGHT_FILES)
        )
        has_vocabulary = any((folder / name).exists() for name in TOKENIZER_FILES[:2])
        return folder if has_vocabulary and (has_weights or not with_weights) else None

    def _small_files(self) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        self._lacks_weights = True
        try:
            with self._explained(), disable_progress_bars():
                return Path(snapshot_download(self.name, allow_patterns=list(SMALL_FILES)))
        except ModelError:
            # Without a network, a vocabulary that was fetched before still serves.
            if cached := self._cached(with_weights=False):
                return cached
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's errors share no base class
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise self._not_found(f"the Hub did not supply it ({cause})") from error

    def _not_found(self, why: str) -> ModelError:
        return ModelError(
            f"Cannot load {self.name!r}: there is no such folder, and {why}. Check the name and "
            f"the network, or use a short name: {listed(SHORT_NAMES)}."
        )
