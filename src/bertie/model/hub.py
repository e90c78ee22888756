"""From a model's name to a folder on disk."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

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


class Published(NamedTuple):
    commit: str  # which is fetched unless the user names a revision
    licence: str


# The models that a run may start from by itself.
PINNED = {
    SHORT_NAMES["minilm"]: Published("1110a243fdf4706b3f48f1d95db1a4f5529b4d41", "apache-2.0"),
    SHORT_NAMES["e5-small"]: Published("ffb93f3bd4047442299a41ebb6fa998a38507c52", "mit"),
    SHORT_NAMES["e5-base"]: Published("f52bf8ec8c7124536f0efb74aca902b2995e5bcd", "mit"),
    SHORT_NAMES["multilingual-minilm"]: Published(
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42", "apache-2.0"
    ),
    SHORT_NAMES["roberta"]: Published("e2da8e2f811d1448a5b465c236feacd80ffbac7b", "mit"),
    SHORT_NAMES["xlm-roberta"]: Published("e73636d4f797dec63c3081bb6ed5c7b0bb3f2089", "mit"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": Published(
        "233902d25c440f23af6f7d6e94d2946bac0bee0a", "apache-2.0"
    ),
    "cross-encoder/nli-MiniLM2-L6-H768": Published(
        "b95119ce93d3e065de6214e38cd4a97b0f2f2c6d", "apache-2.0"
    ),
    "dslim/bert-base-NER": Published("d1a3e8f13f8c3566299d95fcfc9a8d2382a9affc", "mit"),
    "deepset/tinyroberta-squad2": Published(
        "12b287c9df677e28b07f0a023850dba68c997dbf", "cc-by-4.0"
    ),
    "distilbert/distilbert-base-cased-distilled-squad": Published(
        "564e9b582944a57a3e586bbb98fd6f0a4118db7f", "apache-2.0"
    ),
}
_PATIENCE_SECONDS = 5
_COMMIT = re.compile("[0-9a-f]{40}")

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
        self.commit: str | None = None  # of a model from the Hub, which all of its files come from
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
            self.commit = self._snapshot_of(self.path).name

    @property
    def has_weights(self) -> bool:
        return self._is_local or _has_weights(self.path)

    def fetch_weights(self, megabytes: int | None = None) -> Path:
        if self.has_weights:
            return self.path
        note(f"Downloading {self.name}" + (f", {megabytes} MB, once." if megabytes else ""))
        with self._explained():
            self._require_answer()
            files = self._listing(self.commit)
            chosen = next((n for n in (*WEIGHT_FILES, ONNX_FILE) if n in files), WEIGHT_FILES[0])
            self.path = self._download(
                [*SMALL_FILES, chosen, _SHARDS.get(chosen, chosen)], self.commit
            )
        return self.path

    def _small_files(self) -> Path:
        """The folder with all but the weights. Only a named branch or tag is refreshed."""
        from huggingface_hub.utils.tqdm import disable_progress_bars

        pinned = PINNED.get(self._repository)
        wanted = self._revision or (pinned.commit if pinned else None)
        cached = self._cached_folder(wanted)
        may_have_moved = wanted is not None and not _COMMIT.fullmatch(wanted)
        if cached and self._knows_its_modules(cached) and not may_have_moved:
            return cached
        try:
            with self._explained(), disable_progress_bars():
                self._require_answer()
                folder = self._download(SMALL_FILES, wanted)
                self._record_absence(folder)
        except ModelError:
            if (cached := cached or self._cached_folder(self._revision)) is None:
                raise
            if not self._knows_its_modules(cached):
                self._say_incomplete(cached)
            elif may_have_moved:
                note(f"The Hub did not supply {self.name}, so the cached copy is used.")
            return cached
        return folder

    def _require_answer(self) -> None:
        """One timed request, since the client's own would wait for ever on a silent Hub."""
        from huggingface_hub import model_info
        from huggingface_hub.errors import HfHubHTTPError

        with suppress(HfHubHTTPError):  # which is an answer, and the download will explain it
            model_info(self._repository, timeout=_PATIENCE_SECONDS)

    def _cached_folder(self, revision: str | None) -> Path | None:
        config = self._cached("config.json", revision) or self._cached("vocab.txt", revision)
        folder = Path(config).parent if isinstance(config, str) else None
        return folder if folder and _has_vocabulary(folder) else None

    def _snapshot_of(self, folder: Path) -> Path:
        return folder.parents[self._prefix.count("/") - 1] if self._prefix else folder

    def _knows_its_modules(self, folder: Path) -> bool:
        """transformers fetches a model without the files that say how it makes a text's vector."""
        if not (folder / "modules.json").exists():
            is_known_absent = self._cached("modules.json", self._snapshot_of(folder).name)
            return is_known_absent is not None or self._absence_mark(folder).exists()
        modules = read_json(folder / "modules.json")
        pooling = [m["path"] for m in modules if m["type"].endswith(("Pooling", "Dense"))]
        return all((folder / path / "config.json").exists() for path in pooling)

    def _absence_mark(self, folder: Path) -> Path:
        """Among the assets, which is where the Hub's client gives other libraries a place."""
        from huggingface_hub import constants

        place = (self._repository.replace("/", "--"), self._snapshot_of(folder).name, self._prefix)
        return Path(constants.HF_ASSETS_CACHE, "bertie", *place, "no-modules")

    def _record_absence(self, folder: Path) -> None:
        if (folder / "modules.json").exists():
            return
        if "modules.json" in self._listing(self._revision):  # the download gave what was there
            raise OSError("modules.json is missing")
        with suppress(OSError):  # the home may be read-only
            self._absence_mark(folder).parent.mkdir(parents=True, exist_ok=True)
            self._absence_mark(folder).touch()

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

    def _cached(self, name: str, revision: str | None) -> object:
        from huggingface_hub import try_to_load_from_cache

        file = self._prefix + name
        try:
            return try_to_load_from_cache(self._repository, file, revision=revision)
        except ValueError as error:
            raise self._not_found("it is no valid Hub name") from error

    def _listing(self, revision: str | None) -> list[str]:
        from huggingface_hub import list_repo_files

        files = list_repo_files(self._repository, revision=revision)
        return [name.removeprefix(self._prefix) for name in files if name.startswith(self._prefix)]

    def _download(self, patterns: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        wanted = [self._prefix + pattern for pattern in patterns]
        root = snapshot_download(self._repository, revision=revision, allow_patterns=wanted)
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
