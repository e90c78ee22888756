"""The settings for reading files and running a model."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bertie.errors import InputError
from bertie.settings.base import Settings, option, setting

ColumnName = str | int  # a name, or a number from 1
ColumnNames = ColumnName | list[ColumnName]
LongText = Literal["cut", "head-tail", "windows"]
InputFormat = Literal[
    "segment-pairs", "sentence-pairs", "full-sentences", "document-sentences", "packed"
]
PAIRED_FORMATS = ("segment-pairs", "sentence-pairs")
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Pooling = Literal["cls", "mean", "max", "none", "words"]
MODEL_HELP = (
    "A folder, a Hub name, or a short name: minilm, e5-small, e5-base, mpnet, "
    "multilingual-minilm, modernbert, tiny, base, base-cased, large, multilingual, distilbert, "
    "roberta or xlm-roberta."
)
LAYERS_HELP = "The layers to read, as in --layers=-1,-2. 0 is the embeddings."
_KEEP_OVERLAP = "Also score the rows that the model has learnt."


@dataclass(frozen=True, kw_only=True)
class ReadSettings(Settings):
    heading = "Reading a file (inferred where it leaves no doubt)"
    task: str | None = option(
        "classify, multilabel, multitarget, regress, tag, qa, choice or embed; or fill-mask or "
        "next-sentence."
    )
    text: ColumnNames | None = option(
        "The text's column: a name or number. Repeat it to join columns."
    )
    text_pair: ColumnName | None = option("The second text's column.")
    label: ColumnNames | None = option(
        "The label's column. Repeat it for several class columns, or 0/1 columns."
    )
    feature: ColumnNames | None = option(
        "A side column to learn from too: numbers, categories or dates. Repeat it."
    )
    encoding: str | None = option("Such as utf-8 or cp1252.")
    delimiter: str | None = option("One character, or tab.", shown="CHAR")
    quote: str | None = option("The mark around a cell that holds the delimiter.", shown="CHAR")
    header: bool | None = option("Whether the first row names the columns.")
    sheet: ColumnName | None = option("A workbook's sheet: a name or a number.")
    split: str | None = option("The part to read, of a file with splits or of a BEIR folder.")
    decimal_mark: Literal["point", "comma"] | None = option("The decimal mark of numeric labels.")
    offsets: Literal["characters", "utf-16"] | None = option("What the offsets of spans count.")
    empty_labels: Literal["none-apply", "unlabelled"] | None = option(
        "What an empty cell for a set of labels, or for entities, means."
    )
    missing_label: str | None = option("The label that means there is none, such as -1; or none.")
    answers: Literal["from-0", "from-1", "text"] | None = option("How the right choice is named.")
    skip_bad_rows: bool = option("Leave out bad rows, and count them.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.missing_label == "none":
            object.__setattr__(self, "missing_label", "")
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--delimiter must be one character or 'tab', not {self.delimiter!r}.")
        if self.quote is not None and (len(self.quote) != 1 or self.quote in "\r\n,;|\t"):
            raise InputError(f"--quote must be one quote mark, not {self.quote!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"There is no encoding {self.encoding!r}. Try utf-8, cp1252 or utf-16."
            ) from None


@dataclass(frozen=True, kw_only=True)
class ClassSettings(Settings):
    classes: list[str] | None = option(
        "The classes' names, as in billing,delivery,bug. No labelled row is needed."
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    overwrite: bool = option("Replace what is in --out.", False)


@dataclass(frozen=True, kw_only=True)
class HubSettings(Settings):
    heading = "A model on the Hub"
    revision: str | None = option("A branch, a tag or a commit.")
    subfolder: str | None = option("Where the model is within its repository.")


@dataclass(frozen=True, kw_only=True)
class RunSettings(HubSettings):
    heading = "Running the model"
    device: str = option("auto, cpu, mps, cuda or cuda:N.", "auto")
    token_budget: int | None = option("The most tokens in one pass.", ge=1)
    max_length: int | None = option("The most tokens in a sequence.", ge=8)
    long_text: LongText | None = option("What to do with a longer text.")
    stride: int | None = option("Tokens from one window to the next.", ge=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise InputError(
                f"--device must be auto, cpu, mps, cuda or cuda:N, not {self.device!r}."
            )


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(RunSettings):
    runtime: Literal["auto", "torch", "onnx", "native"] = option("The engine.", "auto")
    int8: bool = option("Quicker on a CPU, and slightly less exact.", False)
    precision: Precision = option("bf16 or fp16 is far quicker on a GPU. auto is fp32.", "auto")
    threads: int | None = option("On a CPU. By default, the CPU quota.", ge=1)
    prepack: bool = setting("Whether to copy the weights into a quicker layout.", True)

    @property
    def is_half(self) -> bool:
        return self.precision in ("bf16", "fp16")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_half and (self.int8 or self.runtime in ("onnx", "native")):
            raise InputError(
                f"--precision={self.precision} runs on torch. Leave out --int8 and --runtime."
            )
        if self.int8 and self.runtime == "torch":
            raise InputError("--int8 does not run on torch. Leave out --runtime=torch.")
        if (self.int8 or self.runtime in ("onnx", "native")) and self.device not in ("auto", "cpu"):
            raise InputError(
                "ONNX Runtime, the native runtime and --int8 run on the CPU. Leave out --device."
            )


@dataclass(frozen=True, kw_only=True)
class FlaggingSettings(InferenceSettings):
    review_below: float | None = option("Flag rows up to this score for review.", ge=0, le=1)
    out_of_scope_below: float | None = option("Flag rows whose in_scope is lower.", ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(Settings):
    heading = "Tags and answers"
    document_context: bool | None = option("Tag each sentence amid its document.")
    max_answer_length: int | None = setting("The most pieces in an answer.", ge=1)


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(DecodingSettings, FlaggingSettings, ReadSettings):
    always_answer: bool | None = option("Never abstain from answering.")
    no_answer_threshold: float | None = option("Abstain above these null odds.")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(AnswerSettings):
    keep_overlap: bool = option(_KEEP_OVERLAP, False)


@dataclass(frozen=True, kw_only=True)
class ComparisonSettings(OutputSettings):
    heading = "Comparing two models"
    max_loss: float | None = option("Exit 1 if the model is worse by more than this.", ge=0)


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ClassSettings, OutputSettings, AnswerSettings):
    heading = "Options"
    top_k: int | None = option("How many of the best to list.", ge=1)
    explain: bool | None = option("List the words that moved each prediction.")
    format: Literal["doccano", "label-studio"] | None = option("Write entities for this tool.")


@dataclass(frozen=True, kw_only=True)
class CheckSettings(HubSettings, ReadSettings):
    heading = "Options"
    model: str | Path | None = option(MODEL_HELP, shown="MODEL")
    max_length: int | None = option("The most tokens in a sequence.", ge=8)


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Settings):
    heading = "Embedding models"
    query_prompt: str | None = option("What goes before each query.", shown="TEXT")
    document_prompt: str | None = option("What goes before each document.", shown="TEXT")


@dataclass(frozen=True, kw_only=True)
class VectorSettings(PromptSettings):
    dimensions: int | None = option("Keep only the first so many of each vector.", ge=1)


@dataclass(frozen=True, kw_only=True)
class RankingSettings(VectorSettings):
    rerank: str | Path | None = option("A cross-encoder that orders the best hits.", shown="MODEL")
    relevant_label: str | None = option("The cross-encoder's label for a match.", shown="LABEL")
    rerank_depth: int = setting("How many hits the cross-encoder reads.", 100, ge=1)


@dataclass(frozen=True, kw_only=True)
class SearchSettings(OutputSettings, RankingSettings, InferenceSettings, ReadSettings):
    heading = "Options"
    top_k: int = option("How many hits to list.", 10, ge=1)
    query_text: ColumnName | None = option(
        "The queries' column in --input. --text is the corpus's."
    )
    duplicates: bool = option("List the near-duplicates within --corpus.", False)
    min_score: float | None = option("Leave out lower hits. For --duplicates, 0.9 by default.")


@dataclass(frozen=True, kw_only=True)
class EmbeddingEvaluateSettings(RankingSettings, InferenceSettings, ReadSettings):
    baseline: bool = setting("Whether to score BM25 too.", True)
    keep_overlap: bool = option(_KEEP_OVERLAP, False)


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(OutputSettings, VectorSettings, InferenceSettings, ReadSettings):
    heading = "The vectors"
    pooling: Pooling | None = option("One vector a text, a token (none) or a word.")
    layers: list[int] | None = option(LAYERS_HELP)
    combine: Literal["join", "sum"] = option("How to combine layers.", "join")
    normalize: bool | None = option("Scale vectors to length 1.")
    prompt_name: str | None = option("One of the model's prompts, such as query.")
    format: Literal["bertie", "original"] = option("Ours, or extract_features.py's.", "bertie")


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(ReadSettings):
    lines: Literal["sentences", "paragraphs", "wrapped"] | None = option("What a file's lines are.")
    documents: Literal["blank-line", "line", "file"] | None = option("Where a document ends.")
    language: str = option("For splitting sentences.", "en", shown="CODE")


@dataclass(frozen=True, kw_only=True)
class CorpusEvaluateSettings(InferenceSettings, CorpusSettings):
    max_examples: int | None = option("How many of a corpus's examples to score.", ge=1)
    input_format: InputFormat | None = setting("What an example is.")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(HubSettings, ReadSettings):
    heading = "Options"
    without: list[Literal["skips", "feed-forward"]] | None = option("The parts to switch off.")
    max_examples: int = option("How many texts to measure.", 32, ge=1)
    max_length: int = option("The most tokens in a sequence.", 128, ge=8)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(HubSettings, OutputSettings, ReadSettings):
    int8: bool = option("Quicker on a CPU, and slightly less exact.", False)
    max_loss: float = option("How much of its score --check may find lost.", 0.01, ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(OutputSettings):
    task: Literal["classify", "multilabel", "regress", "tag"] | None = option("What its head does.")
    labels: list[str] | None = option("The head's labels, in order.")
    cased: bool | None = option("By default, what the vocabulary shows.", shown="--uncased")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(FlaggingSettings):
    heading = "The server"
    host: str = option("The address to listen on.", "127.0.0.1", shown="ADDRESS")
    port: int = option("0 takes a free one.", 8080, ge=0, le=65535)
    workers: int = option("Processes, which share the cores.", 1, ge=1, le=256)
    reload: bool = option("Switch to a new model when the folder changes.", False)
    api_key: str | None = option("Require this bearer token.", shown="KEY", env="BERTIE_API_KEY")
    no_api_key: bool = option("Let anyone who can reach --host use the model.", False)
    max_body_bytes: int = option("The largest request.", 2_000_000, ge=1)
    max_inputs: int = option("The most inputs in one request.", 256, ge=1)
    max_request_tokens: int = setting("The most tokens in one request.", 131_072, ge=1)
    request_timeout: float = setting("Seconds that a client may take to send a request.", 20, gt=0)
    max_queue: int = option("The most inputs that may wait.", 1024, ge=1)
