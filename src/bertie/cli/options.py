"""The flags. Each has the name of its setting, and None leaves the choice to the library."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bertie.errors import InputError


def _panel(name: str) -> Any:
    def option(text: str, *names: str, **details: Any) -> Any:
        return Option(*names, help=text, rich_help_panel=name, show_default=False, **details)

    return option


_main, _reading = _panel("Options"), _panel("Reading a file (inferred where it leaves no doubt)")
_running, _training = _panel("Running the model"), _panel("Training (the recipe sets the rest)")

_MODEL_HELP = "A folder, a Hub name, or tiny, minilm, base, base-cased, multilingual or large."
ModelName = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
LabelledFile = Annotated[Path, Argument(metavar="FILE", help="A labelled file.")]
ScoredFile = Annotated[Path, Argument(metavar="FILE", help="A labelled file, or a corpus.")]
Texts = Annotated[list[str] | None, Argument(metavar="[TEXT]...", show_default=False)]

Json = Annotated[bool, _main("Print only JSON.", "--json")]
StartingModel = Annotated[str | None, _main(_MODEL_HELP, metavar="MODEL")]
OutFolder = Annotated[Path, _main("The folder to write.", metavar="DIR")]
OutFile = Annotated[
    Path | None, _main("Write the results here, in the format of its suffix.", metavar="FILE")
]
Input = Annotated[
    Path | None, _main("Read the texts from a file; - is standard input.", metavar="FILE")
]
Pair = Annotated[str | None, _main("The second text of a pair.", metavar="TEXT")]
Valid = Annotated[Path | None, _main("Picks the best checkpoint and thresholds.", metavar="FILE")]
Test = Annotated[Path | None, _main("Scored once, at the end.", metavar="FILE")]
Overwrite = Annotated[bool | None, _main("Replace what is in --out.", "--overwrite")]
Config = Annotated[Path | None, _main("A TOML file of settings. Flags beat it.", metavar="FILE")]

Task = Annotated[
    str | None,
    _reading(
        "classify, multilabel, regress, tag, qa or choice. "
        "A pre-trained model predicts fill-mask or next-sentence.",
        metavar="NAME",
    ),
]
Text = Annotated[
    list[str] | None,
    _reading(
        "The text's column: a name, or a number from 1. Repeat it to join columns.", metavar="COL"
    ),
]
TextPair = Annotated[str | None, _reading("The second text's column.", metavar="COL")]
Label = Annotated[
    list[str] | None,
    _reading("The label's column. Repeat it for 0/1 columns, one a label.", metavar="COL"),
]
Encoding = Annotated[str | None, _reading("Such as utf-8 or cp1252.", metavar="NAME")]
Delimiter = Annotated[str | None, _reading("One character, or tab.", metavar="CHAR")]
Header = Annotated[
    bool | None, _reading("Whether the first row names the columns.", "--header/--no-header")
]
Sheet = Annotated[str | None, _reading("A workbook's sheet: a name or a number.", metavar="NAME")]
SkipBadRows = Annotated[
    bool | None, _reading("Leave out bad rows, and count them.", "--skip-bad-rows")
]

Device = Annotated[str | None, _running("auto, cpu, mps, cuda or cuda:N.", metavar="NAME")]
MaxLength = Annotated[int | None, _running("The most tokens in a sequence.", metavar="N")]
LongText = Annotated[str | None, _running("cut, head-tail or windows.", metavar="HOW")]
Stride = Annotated[int | None, _running("Tokens from one window to the next.", metavar="N")]
TopK = Annotated[int | None, _running("How many of the best to list.", metavar="N")]
Pooling = Annotated[
    str | None, _running("cls, mean or max for a text; none for tokens; words.", metavar="HOW")
]
Layers = Annotated[
    str | None,
    _running("The layers to read, as in --layers=-1,-2. 0 is the embeddings.", metavar="LIST"),
]
Combine = Annotated[
    str | None,
    _running("How to combine layers: join, sum, or in training weighted.", metavar="HOW"),
]
Normalize = Annotated[
    bool | None, _running("Scale vectors to length 1.", "--normalize/--no-normalize")
]

Recipe = Annotated[
    str | None, _training("default, which needs no tuning, or paper.", metavar="NAME")
]
Epochs = Annotated[float | None, _training("Passes over the data.", metavar="N")]
MaxSteps = Annotated[int | None, _training("Optimiser steps.", metavar="N")]
Lr = Annotated[float | None, _training("The peak learning rate.", metavar="RATE")]
BatchSize = Annotated[int | None, _training("Examples in an optimiser step.", metavar="N")]
Seed = Annotated[int | None, _training("0 unless given.", metavar="N")]
Freeze = Annotated[
    int | None, _training("Freeze the embeddings and the lowest N layers.", metavar="N")
]

Head = Annotated[
    str | None,
    _training("linear, or bilstm: on a frozen encoder unless --freeze 0.", metavar="NAME"),
]
DocumentContext = Annotated[
    bool | None,
    _main("Tag each sentence amid its document.", "--document-context/--no-document-context"),
]

Context = Annotated[str | None, _main("The passage that answers the question.", metavar="TEXT")]
Choice = Annotated[list[str] | None, _main("One of the choices. Repeat it.", metavar="TEXT")]
AlwaysAnswer = Annotated[bool | None, _running("Never abstain from answering.", "--always-answer")]
NoAnswerThreshold = Annotated[float | None, _running("Abstain above these null odds.", metavar="X")]
Format = Annotated[
    str | None, _main("bertie, or original for extract_features.py's.", metavar="NAME")
]

Gold = Annotated[Path, Argument(help="The labelled file.")]
Predictions = Annotated[
    Path | None, Argument(help="Leave it out for one CoNLL file with both tags.")
]
GlueFolders = Annotated[
    list[Path], Argument(metavar="DATA_DIR...", help="Folders that hold CoLA, MRPC and the rest.")
]
Tasks = Annotated[
    str | None, _main("Such as mrpc,rte. By default, all that are found.", metavar="LIST")
]
Lrs = Annotated[str | None, _training("Rates to try, such as 2e-5,3e-5; or paper.", metavar="LIST")]
Seeds = Annotated[int | None, _training("How many seeds to run.", metavar="N")]

SaveEvery = Annotated[
    int | None, _training("Steps between checkpoints. By default, ten minutes.", metavar="STEPS")
]
Resume = Annotated[bool | None, _training("Go on from the checkpoint in --out.", "--resume")]
Precision = Annotated[str | None, _training("auto, fp32, bf16 or fp16.", metavar="NAME")]
Compile = Annotated[bool | None, _training("Use torch.compile. It starts slowly.", "--compile")]
TokenBudget = Annotated[int | None, _training("The most tokens in one pass.", metavar="N")]
CheckpointActivations = Annotated[
    bool | None, _training("Use less memory and more time.", "--checkpoint-activations")
]
Tensorboard = Annotated[bool | None, _training("Also log for TensorBoard.", "--tensorboard")]

Corpus = Annotated[
    list[str],
    Argument(metavar="CORPUS...", help="Files, folders or patterns, or a prepared corpus."),
]
Lines = Annotated[
    str | None,
    _reading("What a text file's lines are: sentences, paragraphs or wrapped.", metavar="KIND"),
]
Documents = Annotated[
    str | None, _reading("Where a document ends: blank-line, line or file.", metavar="KIND")
]
Language = Annotated[
    str | None, _reading("For splitting sentences; en unless given.", metavar="CODE")
]
VocabSize = Annotated[int | None, _main("30,522 unless given.", metavar="N")]
Cased = Annotated[bool | None, _main("Keep capitals and accents.", "--cased")]
Vocab = Annotated[
    str | None,
    _main("A model, or a folder from vocab. By default, BERT's uncased one.", metavar="MODEL"),
]
Size = Annotated[
    str | None, _main("tiny, mini, small, medium, base (the default) or large.", metavar="NAME")
]
MaxTokens = Annotated[int | None, _training("Stop after so many tokens.", metavar="N")]
MaxMinutes = Annotated[float | None, _training("Fit the schedule into this time.", metavar="N")]
MaskRate = Annotated[float | None, _training("The share of tokens to predict.", metavar="SHARE")]
SentenceLoss = Annotated[str | None, _training("nsp, sop or none.", metavar="NAME")]
PretrainRecipe = Annotated[
    str | None, _training("default, paper, roberta, wettig, cramming or albert.", metavar="NAME")
]
Architecture = Annotated[
    str | None, _training("Take the architecture from another recipe.", metavar="NAME")
]
Objective = Annotated[str | None, _training("masked or left-to-right.", metavar="NAME")]
InputFormat = Annotated[
    str | None,
    _training(
        "segment-pairs, sentence-pairs, full-sentences, document-sentences or packed.",
        metavar="NAME",
    ),
]
WholeWordMasking = Annotated[bool | None, _training("Select whole words.", "--whole-word-masking")]
MaxExamples = Annotated[int | None, _running("How many examples to measure.", metavar="N")]

ClassWeights = Annotated[
    bool | None, _training("Make every class count the same.", "--class-weights")
]
MinPrecision = Annotated[
    float | None,
    _training("Flag rows for review, so that this share of the rest is right.", metavar="P"),
]
ReviewBelow = Annotated[
    float | None, _running("Flag rows up to this score for review.", metavar="SCORE")
]

Runtime = Annotated[str | None, _running("auto, torch or onnx.", metavar="NAME")]
Int8 = Annotated[bool | None, _running("Quicker on a CPU, and slightly less exact.", "--int8")]
Threads = Annotated[
    int | None, _running("For ONNX Runtime. By default, the CPU quota.", metavar="N")
]
Check = Annotated[Path | None, _main("Compare the export with fp32 on this file.", metavar="FILE")]
MaxLoss = Annotated[float | None, _main("What --check may lose; 0.01 unless given.", metavar="X")]

Host = Annotated[str | None, _main("127.0.0.1 unless given.", metavar="ADDRESS")]
Port = Annotated[int | None, _main("8080 unless given; 0 takes a free one.", metavar="N")]
ApiKey = Annotated[
    str | None, _main("Require this bearer token.", metavar="KEY", envvar="BERTIE_API_KEY")
]
MaxBodyBytes = Annotated[int | None, _main("2,000,000 unless given.", metavar="N")]
MaxInputs = Annotated[int | None, _main("In one request; 256 unless given.", metavar="N")]
MaxQueue = Annotated[int | None, _main("Inputs that may wait; 1,024 unless given.", metavar="N")]

Checkpoint = Annotated[
    Path,
    Argument(
        metavar="TF_CHECKPOINT_DIR", help="Or one checkpoint in it, such as DIR/model.ckpt-343."
    ),
]
StatedCase = Annotated[
    bool | None, _main("By default, what the vocabulary shows.", "--cased/--uncased")
]
HeadTask = Annotated[
    str | None,
    _main("What a fine-tuned head does: classify, multilabel, regress or tag.", metavar="NAME"),
]
Labels = Annotated[str | None, _main("The head's labels, in order.", metavar="LIST")]

Study = Annotated[
    str,
    Argument(
        metavar="STUDY",
        help="A TOML file, or objectives, training-steps, model-size, features, masking-mix, "
        "masking-rate, input-format or cramming.",
    ),
]
StudyCorpus = Annotated[
    list[str] | None, _main("The text to pre-train on. Repeat it for more.", metavar="CORPUS")
]
Downstream = Annotated[
    list[str] | None,
    _main("Labelled files to fine-tune and score on. Repeat it.", metavar="TRAIN TEST"),
]
Scale = Annotated[str | None, _main("smoke, laptop or published.", metavar="NAME")]
DryRun = Annotated[bool | None, _main("Only list the runs and their costs.", "--dry-run")]
Without = Annotated[str | None, _main("Switch off skips, feed-forward or both.", metavar="LIST")]
PlotFolder = Annotated[Path | None, _main("Write the plots here.", metavar="DIR")]


def as_arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the library takes them."""
    given = {name: value for name, value in flags.items() if value is not None and name != "json"}
    if layers := given.get("layers"):
        try:
            given["layers"] = [int(layer) for layer in layers.split(",")]
        except ValueError:
            raise InputError(f"--layers takes numbers and commas, not {layers!r}.") from None
    if labels := given.get("labels"):
        given["labels"] = [label.strip() for label in labels.split(",")]
    if texts := given.pop("texts", None):
        given["inputs"] = texts
    return given
