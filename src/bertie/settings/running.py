"""The settings for reading files and running a model."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bertie.errors import InputError
from bertie.settings.base import Settings, number

Column = str | int  # a name, or a number from 1
LongText = Literal["cut", "head-tail", "windows"]
InputFormat = Literal[
    "segment-pairs", "sentence-pairs", "full-sentences", "document-sentences", "packed"
]
PAIRED_FORMATS = ("segment-pairs", "sentence-pairs")
Pooling = Literal["cls", "mean", "max", "none", "words"]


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
    token_budget: int | None = number(least=1)
    max_length: int | None = number(least=8)
    long_text: LongText | None = None
    stride: int | None = number(least=1)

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
    threads: int | None = number(least=1)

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
    max_answer_length: int | None = number(least=1)
    document_context: bool | None = None
    review_below: float | None = number(least=0, most=1)


@dataclass(frozen=True, kw_only=True)
class CheckSettings(ReadSettings):
    model: str | Path | None = None
    max_length: int | None = number(least=8)


@dataclass(frozen=True, kw_only=True)
class PredictSettings(EvaluateSettings):
    top_k: int | None = number(least=1)


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(ReadSettings, InferenceSettings):
    pooling: Pooling | None = None
    layers: list[int] | None = None
    combine: Literal["join", "sum"] = "join"
    normalize: bool | None = None
    format: Literal["bertie", "original"] = "bertie"


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(ReadSettings):
    """How to read raw text."""

    lines: Literal["sentences", "paragraphs", "wrapped"] | None = None
    documents: Literal["blank-line", "line", "file"] | None = None
    language: str = "en"


@dataclass(frozen=True, kw_only=True)
class CorpusEvaluateSettings(CorpusSettings, InferenceSettings):
    max_examples: int | None = number(least=1)
    input_format: InputFormat | None = None


@dataclass(frozen=True, kw_only=True)
class InspectSettings(ReadSettings):
    without: list[Literal["skips", "feed-forward"]] | None = None
    max_examples: int = number(32, least=1)
    max_length: int = number(128, least=8)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(ReadSettings):
    int8: bool = False
    max_loss: float = number(0.01, least=0, most=1)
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
    port: int = number(8080, least=0, most=65535)
    api_key: str | None = field(default=None, repr=False)
    review_below: float | None = number(least=0, most=1)
    max_body_bytes: int = number(2_000_000, least=1)
    max_inputs: int = number(256, least=1)  # in one request
    max_request_tokens: int = number(131_072, least=1)
    max_queue: int = number(1024, least=1)  # inputs that wait, over all requests
