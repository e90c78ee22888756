"""Every setting, once. A field is a Python argument and a TOML key; the common ones are flags."""

import codecs
import math
import numbers
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from bertie.errors import InputError, suggestion

Column = str | int  # a name, or a number from 1
PathLike = str | os.PathLike[str]
LongText = Literal["cut", "head-tail", "windows"]
Pooling = Literal["cls", "mean", "max", "none", "words"]

_KINDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
}


def _number(default: Any = None, **limits: float) -> Any:
    """A numeric field, with any of the limits `least`, `above`, `most` and `below`."""
    return field(default=default, metadata=limits)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks its own fields. None always means "work it out"."""

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for setting in fields(self):
            value = _plain(getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)
            _check(setting.name, value, hints[setting.name], setting.metadata)

    @classmethod
    def of(cls, arguments: Mapping[str, Any], config: PathLike | None = None) -> Self:
        """Arguments beat the TOML file `config`, which beats the defaults."""
        given = {name: value for name, value in arguments.items() if value is not None}
        stored = {} if config is None else _read_toml(Path(config))
        known = [setting.name for setting in fields(cls)]
        for name in (*stored, *arguments):
            if name not in known:
                where = f" (in {config})" if name in stored else ""
                raise InputError(f"There is no setting {name!r}{where}. {suggestion(name, known)}")
        return cls(**(stored | given))


@dataclass(frozen=True, kw_only=True)
class ReadSettings(Settings):
    """How to read a file."""

    task: str | None = None
    text: Column | list[Column] | None = None
    text_pair: Column | None = None
    label: Column | list[Column] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    sheet: Column | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--delimiter must be one character or 'tab', not {self.delimiter!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"There is no encoding {self.encoding!r}. Try utf-8, cp1252 or utf-16."
            ) from None


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """How to run a model."""

    device: str = "auto"
    token_budget: int | None = _number(least=1)
    max_length: int | None = _number(least=8)
    long_text: LongText | None = None
    stride: int | None = _number(least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise InputError(
                f"--device must be auto, cpu, mps, cuda or cuda:N, not {self.device!r}."
            )


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(RunSettings):
    runtime: Literal["auto", "torch", "onnx"] = "auto"
    int8: bool = False
    threads: int | None = _number(least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8 and self.runtime == "torch":
            raise InputError("--int8 runs on ONNX Runtime. Leave out --runtime torch.")
        if (self.int8 or self.runtime == "onnx") and self.device not in ("auto", "cpu"):
            raise InputError("ONNX Runtime and --int8 run on the CPU. Leave out --device.")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ReadSettings, InferenceSettings):
    always_answer: bool | None = None
    no_answer_threshold: float | None = None
    max_answer_length: int | None = _number(least=1)
    document_context: bool | None = None
    review_below: float | None = _number(least=0, most=1)


@dataclass(frozen=True, kw_only=True)
class CheckSettings(ReadSettings):
    model: str | Path | None = None
    max_length: int | None = _number(least=8)


@dataclass(frozen=True, kw_only=True)
class PredictSettings(EvaluateSettings):
    top_k: int | None = _number(least=1)


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(ReadSettings, InferenceSettings):
    pooling: Pooling | None = None
    layers: list[int] | None = None
    combine: Literal["join", "sum"] = "join"
    normalize: bool | None = None
    format: Literal["bertie", "original"] = "bertie"


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings):
    """What all training shares. The recipe fills in whatever is None."""

    epochs: float | None = _number(above=0)
    max_steps: int | None = _number(least=1)
    lr: float | None = _number(above=0, most=1)
    batch_size: int | None = _number(least=1)
    seed: int = _number(0, least=0)
    warmup: float | None = _number(least=0, most=1)
    weight_decay: float | None = _number(least=0)
    clip_norm: float | None = _number(least=0)
    beta1: float | None = _number(least=0, below=1)
    beta2: float | None = _number(least=0, below=1)
    epsilon: float | None = _number(above=0)
    bias_correction: bool | None = None
    dropout: float | None = _number(least=0, below=1)
    validate_every: int | None = _number(least=1)
    precision: Literal["fp32", "bf16"] = "fp32"
    checkpoint_activations: bool = False
    save_every: int | None = _number(least=1)
    tensorboard: bool = False
    report: bool = True
    resume: bool = False
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(ReadSettings, TrainSettings):
    model: str | Path | None = None
    recipe: Literal["default", "paper"] = "default"
    valid_share: float | None = _number(least=0, most=0.5)
    patience: int | None = _number(least=0)
    freeze: int | None = _number(least=0)
    class_weights: bool = False
    min_precision: float | None = _number(above=0, below=1)
    calibrate: bool | None = None
    baseline: bool = True
    head: Literal["linear", "bilstm"] | None = None
    layers: list[int] | None = None
    combine: Literal["join", "sum", "weighted"] | None = None
    document_context: bool | None = None
    max_answer_length: int | None = _number(least=1)


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(ReadSettings):
    """How to read raw text."""

    lines: Literal["sentences", "paragraphs", "wrapped"] | None = None
    documents: Literal["blank-line", "line", "file"] | None = None
    language: str = "en"


@dataclass(frozen=True, kw_only=True)
class CorpusEvaluateSettings(CorpusSettings, InferenceSettings):
    max_examples: int | None = _number(least=1)


@dataclass(frozen=True, kw_only=True)
class VocabSettings(CorpusSettings):
    vocab_size: int = _number(30522, least=64)
    cased: bool = False
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(CorpusSettings):
    vocab: str | Path | None = None
    valid_share: float | None = _number(least=0, most=0.5)
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(PrepareSettings, TrainSettings):
    model: str | Path | None = None
    size: str | None = None
    recipe: Literal["default", "paper"] = "default"
    max_tokens: int | None = _number(least=1)
    max_minutes: float | None = _number(above=0)
    lengths: list[int] | None = None
    length_shares: list[float] | None = None
    sentence_loss: Literal["nsp", "none"] = "nsp"
    short_share: float | None = _number(least=0, most=1)
    mask_rate: float = _number(0.15, above=0, below=1)
    mask_mix: list[float] = field(default_factory=lambda: [0.8, 0.1, 0.1])
    whole_word_masking: bool = False
    masks: Literal["fresh", "static"] | None = None
    dupe_factor: int = _number(10, least=1)
    max_examples: int | None = _number(least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths, shares = self.lengths or [], self.length_shares
        if self.model is not None and (self.size or self.vocab):
            raise InputError(
                "--model has its own size and vocabulary. Leave out --size and --vocab."
            )
        if len(self.mask_mix) != 3 or not _are_shares(self.mask_mix):
            raise InputError("mask_mix takes three shares that sum to 1: [MASK], random, same.")
        if lengths and self.max_length:
            raise InputError("--max-length sets one length for the whole run. Leave out lengths.")
        if min(lengths, default=8) < 8 or len(set(lengths)) < len(lengths):
            raise InputError("lengths takes distinct lengths of at least 8.")
        if shares and (len(shares) != len(lengths) or not _are_shares(shares) or 0 in shares):
            raise InputError(
                "length_shares takes a share above 0 for each of lengths, summing to 1."
            )


@dataclass(frozen=True, kw_only=True)
class ExportSettings(ReadSettings):
    int8: bool = False
    max_loss: float = _number(0.01, least=0, most=1)
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(Settings):
    task: Literal["classify", "multilabel", "regress", "tag"] | None = None
    labels: list[str] | None = None
    cased: bool | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class ServeSettings(InferenceSettings):
    host: str = "127.0.0.1"
    port: int = _number(8080, least=0, most=65535)
    api_key: str | None = field(default=None, repr=False)
    review_below: float | None = _number(least=0, most=1)
    max_body_bytes: int = _number(2_000_000, least=1)
    max_inputs: int = _number(256, least=1)  # in one request
    max_request_tokens: int = _number(131_072, least=1)
    max_queue: int = _number(1024, least=1)  # inputs that wait, over all requests


def _are_shares(values: list[float]) -> bool:
    return min(values) >= 0 and math.isclose(sum(values), 1)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"The settings file {path} cannot be read: {error}") from error
    return {name.replace("-", "_"): value for name, value in stored.items()}


def _plain(value: Any) -> Any:
    """NumPy's numbers and tuples as the built-in types that JSON and TOML have."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _fits(value: Any, hint: Any) -> bool:
    if get_origin(hint) is Literal:
        return value in get_args(hint)
    if get_origin(hint) is list:
        items = _options(get_args(hint)[0])
        filled = isinstance(value, list) and bool(value)
        return filled and all(any(_fits(item, kind) for kind in items) for item in value)
    if isinstance(value, bool):
        return hint is bool
    if hint is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, hint)


def _check(name: str, value: Any, hint: Any, limits: Mapping[str, float]) -> None:
    kinds = _options(hint)
    if not any(_fits(value, kind) for kind in kinds):
        wanted = [
            ", ".join(get_args(kind))
            if get_origin(kind) is Literal
            else _KINDS.get(get_origin(kind) or kind, "a path")
            for kind in kinds
            if kind is not NoneType
        ]
        raise InputError(f"{flag(name)} takes {' or '.join(wanted)}, not {value!r}.")
    for word, limit in limits.items() if value is not None else ():
        holds = {
            "least": value >= limit,
            "above": value > limit,
            "most": value <= limit,
            "below": value < limit,
        }
        if not holds[word]:
            relation = f"at {word}" if word in ("least", "most") else word
            raise InputError(f"{flag(name)} must be {relation} {limit:g}, not {value:g}.")
