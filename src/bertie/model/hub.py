"""From a model's name to a folder on disk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bertie.errors import ModelError, listed
from bertie.files import read_json, read_json_object
from bertie.notes import note, warn

SHORT_NAMES = {
    "tiny": "google/bert_uncased_L-2_H-128_A-2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "base": "google-bert/bert-base-uncased",
    "base-cased": "google-bert/bert-base-cased",
    "multilingual": "google-bert/bert-base-multilingual-cased",
    "large": "google-bert/bert-large-uncased",
    "e5-small": "intfloat/e5-small-v2",
    "e5-base": "intfloat/e5-base-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "multilingual-minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "modernbert": "answerdotai/ModernBERT-base",
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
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
POOLING_FILES = "*_Pooling/config.json"
DENSE_FILES = "*_Dense/*"
BPE_FILES = ("vocab.json", "merges.txt")  # read where there is no tokenizer.json, never written
SMALL_FILES = (
    *("config.json", SCOPE_FILE, *TOKENIZER_FILES, *BPE_FILES),
    *(*SENTENCE_FILES, POOLING_FILES, DENSE_FILES),
)
_SHARDS = {WEIGHT_FILES[1]: "model-*.safetensors", WEIGHT_FILES[3]: "pytorch_model-*.bin"}


class Location:
    """Where a model's files are. Hub weights are fetched apart, after the config has passed.

    A Hub name may go on with a subfolder and a revision, as in `owner/model/folder@v1`.
    """

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self._is_local = True
        local = Path(self.name).expanduser()
        # A stray folder called `base` must not hide the short name.
        if local.is_dir() and (self.name not in SHORT_NAMES or (local / "config.json").exists()):
            self.path = local
        elif local.is_file() and self.name not in SHORT_NAMES:
            raise ModelError(f"{self.name} is a file. Name the model's folder, or a Hub model.")
        elif not isinstance(model, str) or self.name.startswith(("/", ".", "~")):
            raise ModelError(f"There is no folder {self.name}. Check the model's path.")
        else:
            place, at, revision = self.name.partition("@")
            parts = SHORT_NAMES.get(place, place).split("/")
            self.name = "/".join(parts) + at + revision
            self._is_local, self._revision = False, revision or None
            self._repository = "/".join(parts[:2])
            self._prefix = "".join(f"{part}/" for part in parts[2:])
            self.path = self._small_files()

    @property
    def has_weights(self) -> bool:
        return self._is_local or _has_weights(self.path)

    def fetch_weights(self, megabytes: int | None = None) -> Path:
        if self.has_weights:
            return self.path
        note(f"Downloading {self.name}" + (f", {megabytes} MB, once." if megabytes else ""))
        with self._explained():
            files = self._listing()
            chosen = next((n for n in (*WEIGHT_FILES, ONNX_FILE) if n in files), WEIGHT_FILES[0])
            self.path = self._download([*SMALL_FILES, chosen, _SHARDS.get(chosen, chosen)])
        return self.path

    def _small_files(self) -> Path:
        """The folder with all but the weights. A complete one is found without the network."""
        from huggingface_hub.utils.tqdm import disable_progress_bars

        config = self._cached("config.json") or self._cached("vocab.txt")
        cached = Path(config).parent if isinstance(config, str) else None
        if cached and _has_vocabulary(cached) and self._knows_its_modules(cached):
            return cached
        try:
            with self._explained(), disable_progress_bars():
                folder = self._download(SMALL_FILES)
                self._record_absence(folder, "modules.json")
        except ModelError:
            if cached is None or not _has_vocabulary(cached):
                raise
            self._say_incomplete(cached)
            return cached
        return folder

    def _knows_its_modules(self, folder: Path) -> bool:
        """transformers fetches a model without the files that say how it makes a text's vector."""
        if not (folder / "modules.json").exists():
            return self._cached("modules.json") is not None  # the cache knows that there is none
        modules = read_json(folder / "modules.json")
        pooling = [m["path"] for m in modules if m["type"].endswith(("Pooling", "Dense"))]
        return all((folder / path / "config.json").exists() for path in pooling)

    def _record_absence(self, folder: Path, name: str) -> None:
        """Notes in the cache, in the Hub client's own way, that the model has no such file."""
        if (folder / name).exists():
            return
        if name in self._listing():  # offline, the download gave back what was there
            raise OSError(f"{name} is missing")
        snapshot = folder.parents[self._prefix.count("/") - 1] if self._prefix else folder
        mark = snapshot.parents[1] / ".no_exist" / snapshot.name / self._prefix / name
        with suppress(OSError):  # the cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def _say_incomplete(self, cached: Path) -> None:
        remedy = "Load it once with the network, which fetches the rest."
        if self.name.startswith("sentence-transformers/") or (cached / "modules.json").exists():
            raise ModelError(
                f"The cached copy of {self.name} is incomplete: it lacks the files that say how "
                f"it makes its vectors. {remedy}"
            )
        warn(
            f"The cached copy of {self.name} may be incomplete. If it is a sentence-transformers "
            f"model, its pooling is unknown. {remedy}"
        )

    def _cached(self, name: str) -> object:
        from huggingface_hub import try_to_load_from_cache

        file = self._prefix + name
        try:
            return try_to_load_from_cache(self._repository, file, revision=self._revision)
        except ValueError as error:
            raise self._not_found("it is no valid Hub name") from error

    def _listing(self) -> list[str]:
        from huggingface_hub import list_repo_files

        files = list_repo_files(self._repository, revision=self._revision)
        return [name.removeprefix(self._prefix) for name in files if name.startswith(self._prefix)]

    def _download(self, patterns: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download

        wanted = [self._prefix + pattern for pattern in patterns]
        root = snapshot_download(self._repository, revision=self._revision, allow_patterns=wanted)
        return Path(root, self._prefix)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

        try:
            yield
        except GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/"
                f"{self._repository}, then log in with `hf auth login`, or set HF_TOKEN."
            ) from error
        except RevisionNotFoundError as error:
            raise ModelError(
                f"{self._repository} has no revision {self._revision!r}. "
                "Name a branch, a tag or a commit."
            ) from error
        except Exception as error:  # the client's errors share no base class
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise self._not_found(f"the Hub did not supply it ({cause})") from error

    def _not_found(self, why: str) -> ModelError:
        return ModelError(
            f"Cannot load {self.name!r}: there is no such folder, and {why}. Check the name and "
            "the network, log in with `hf auth login` if the model is private, or use a short "
            f"name: {listed(SHORT_NAMES, len(SHORT_NAMES))}."
        )


def full_name(
    model: str | os.PathLike[str], subfolder: str | None, revision: str | None
) -> str | os.PathLike[str]:
    """A model's name with its subfolder and revision, in the form that `Location` takes."""
    if not (subfolder or revision):
        return model
    if Path(model).expanduser().is_dir():
        if revision:
            raise ModelError(f"{model} is a folder, which has no revisions. Leave out --revision.")
        return Path(model).expanduser() / (subfolder or "")
    name = SHORT_NAMES.get(str(model), str(model))
    if subfolder and "/" not in name:
        raise ModelError(f"With --subfolder, give the model's owner too, as in owner/{name}.")
    name = f"{name}/{subfolder.strip('/')}" if subfolder else name
    return f"{name}@{revision}" if revision else name


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*TOKENIZER_FILES[:2], BPE_FILES[1]))


def _has_weights(folder: Path) -> bool:
    """Whether all the weights are there. An interrupted download leaves shards missing."""
    if "export" in read_json_object(folder / "config.json").get("bertie", {}):
        return (folder / ONNX_FILE).exists()
    found = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if found is None or found.suffix != ".json":
        return found is not None
    return all((folder / name).exists() for name in read_json_object(found)["weight_map"].values())
