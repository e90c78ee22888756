"""The commands. Each hands its flags, by name, to the function of the same name."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

import bertie
from bertie.cli import options as o
from bertie.cli.printing import print_check, print_glue, print_json, print_metrics, print_run
from bertie.errors import SKIP_REMEDY, BadRowsError, ExportError, InputError, Problem

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"bertie {bertie.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """BERT without padding: from a labelled file to a trained model to predictions."""


@app.command()
def check(
    data: o.LabelledFile,
    model: o.StartingModel = None,
    json: o.Json = False,
    task: o.Task = None,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    label: o.Label = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    max_length: o.MaxLength = None,
) -> None:
    """Show how a labelled file is read, and what is wrong with it. Exits 2 if it has bad rows."""
    found = bertie.check(**_arguments(locals()))
    print_json([found]) if json else print_check(found)
    if found["problems"] and not skip_bad_rows:
        problems = [Problem(**problem) for problem in found["problems"]]
        raise BadRowsError(str(data), problems, SKIP_REMEDY)


@app.command()
def finetune(
    data: o.LabelledFile,
    out: o.OutFolder,
    model: o.StartingModel = None,
    valid: o.Valid = None,
    test: o.Test = None,
    overwrite: o.Overwrite = None,
    config: o.Config = None,
    json: o.Json = False,
    task: o.Task = None,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    label: o.Label = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    max_steps: o.MaxSteps = None,
    lr: o.Lr = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    save_every: o.SaveEvery = None,
    resume: o.Resume = None,
    precision: o.Precision = None,
    checkpoint_activations: o.CheckpointActivations = None,
    tensorboard: o.Tensorboard = None,
    class_weights: o.ClassWeights = None,
    min_precision: o.MinPrecision = None,
    freeze: o.Freeze = None,
    head: o.Head = None,
    layers: o.Layers = None,
    combine: o.Combine = None,
    document_context: o.DocumentContext = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
    long_text: o.LongText = None,
    stride: o.Stride = None,
) -> None:
    """Train a model on a labelled file. It starts from BERT-base unless --model names another."""
    print_run(bertie.finetune(**_arguments(locals())).summary, json)


@app.command()
def evaluate(
    model: o.ModelName,
    data: o.ScoredFile,
    json: o.Json = False,
    task: o.Task = None,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    label: o.Label = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    runtime: o.Runtime = None,
    int8: o.Int8 = None,
    threads: o.Threads = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
    long_text: o.LongText = None,
    stride: o.Stride = None,
    always_answer: o.AlwaysAnswer = None,
    no_answer_threshold: o.NoAnswerThreshold = None,
    document_context: o.DocumentContext = None,
    review_below: o.ReviewBelow = None,
    max_examples: o.MaxExamples = None,
) -> None:
    """Score a model on a labelled file, or a pre-trained model on a corpus."""
    metrics = bertie.evaluate(**_arguments(locals()))
    print_json([metrics]) if json else print_metrics(metrics)


@app.command()
def predict(
    model: o.ModelName,
    texts: o.Texts = None,
    pair: o.Pair = None,
    context: o.Context = None,
    choice: o.Choice = None,
    input: o.Input = None,
    out: o.OutFile = None,
    json: o.Json = False,
    task: o.Task = None,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    top_k: o.TopK = None,
    review_below: o.ReviewBelow = None,
    runtime: o.Runtime = None,
    int8: o.Int8 = None,
    threads: o.Threads = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
    long_text: o.LongText = None,
    stride: o.Stride = None,
    always_answer: o.AlwaysAnswer = None,
    no_answer_threshold: o.NoAnswerThreshold = None,
    document_context: o.DocumentContext = None,
) -> None:
    """Predict for texts or a file: one JSON object a line, or an --out table of any size."""
    arguments = _arguments(locals())
    loaded = bertie.load(arguments.pop("model"))
    loaded.predict(**arguments) if out else print_json(loaded.stream(**arguments))


@app.command()
def embed(
    model: o.ModelName,
    texts: o.Texts = None,
    pair: o.Pair = None,
    input: o.Input = None,
    out: o.OutFile = None,
    json: o.Json = False,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    format: o.Format = None,
    pooling: o.Pooling = None,
    layers: o.Layers = None,
    combine: o.Combine = None,
    normalize: o.Normalize = None,
    runtime: o.Runtime = None,
    int8: o.Int8 = None,
    threads: o.Threads = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
    long_text: o.LongText = None,
    stride: o.Stride = None,
) -> None:
    """Turn texts into vectors: one JSON object a line, or a .npy or .jsonl --out."""
    results = bertie.embed(**_arguments(locals()), details=True)
    if out is None:
        print_json(results)


@app.command()
def score(
    gold: o.Gold,
    predictions: o.Predictions = None,
    json: o.Json = False,
    task: o.Task = None,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    label: o.Label = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
) -> None:
    """Score a predictions file against a gold file. No model is needed."""
    metrics = bertie.score(**_arguments(locals()))
    print_json([metrics]) if json else print_metrics(metrics)


@app.command()
def glue(
    data: o.GlueFolders,
    out: o.OutFolder,
    model: o.StartingModel = None,
    tasks: o.Tasks = None,
    overwrite: o.Overwrite = None,
    config: o.Config = None,
    json: o.Json = False,
    skip_bad_rows: o.SkipBadRows = None,
    recipe: o.Recipe = None,
    lrs: o.Lrs = None,
    seeds: o.Seeds = None,
    epochs: o.Epochs = None,
    max_steps: o.MaxSteps = None,
    lr: o.Lr = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    resume: o.Resume = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
) -> None:
    """Fine-tune on the GLUE tasks, score on dev, and write the leaderboard's files."""
    results = bertie.glue(**_arguments(locals()))
    print_json([results]) if json else print_glue(results["tasks"])


@app.command()
def vocab(
    corpus: o.Corpus,
    out: o.OutFolder,
    vocab_size: o.VocabSize = None,
    cased: o.Cased = None,
    overwrite: o.Overwrite = None,
    config: o.Config = None,
    json: o.Json = False,
    text: o.Text = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    lines: o.Lines = None,
    documents: o.Documents = None,
    language: o.Language = None,
) -> None:
    """Train a WordPiece vocabulary on raw text."""
    result = bertie.vocab(**_arguments(locals()))
    print_json([result] * json)


@app.command()
def prepare(
    corpus: o.Corpus,
    out: o.OutFolder,
    vocab: o.Vocab = None,
    overwrite: o.Overwrite = None,
    config: o.Config = None,
    json: o.Json = False,
    text: o.Text = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    lines: o.Lines = None,
    documents: o.Documents = None,
    language: o.Language = None,
) -> None:
    """Tokenise a corpus once, for any number of pre-training runs."""
    manifest = bertie.prepare(**_arguments(locals()))
    print_json([manifest] * json)


@app.command()
def pretrain(
    corpus: o.Corpus,
    out: o.OutFolder,
    size: o.Size = None,
    model: o.StartingModel = None,
    vocab: o.Vocab = None,
    overwrite: o.Overwrite = None,
    config: o.Config = None,
    json: o.Json = False,
    text: o.Text = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    lines: o.Lines = None,
    documents: o.Documents = None,
    language: o.Language = None,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    max_steps: o.MaxSteps = None,
    max_tokens: o.MaxTokens = None,
    max_minutes: o.MaxMinutes = None,
    lr: o.Lr = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    mask_rate: o.MaskRate = None,
    sentence_loss: o.SentenceLoss = None,
    whole_word_masking: o.WholeWordMasking = None,
    save_every: o.SaveEvery = None,
    resume: o.Resume = None,
    precision: o.Precision = None,
    checkpoint_activations: o.CheckpointActivations = None,
    tensorboard: o.Tensorboard = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
) -> None:
    """Pre-train on raw text: a new model of some --size, or an existing --model further."""
    print_run(bertie.pretrain(**_arguments(locals())).summary, json)


@app.command()
def export(
    model: o.ModelName,
    out: o.OutFolder,
    int8: o.Int8 = None,
    check: o.Check = None,
    max_loss: o.MaxLoss = None,
    overwrite: o.Overwrite = None,
    json: o.Json = False,
    task: o.Task = None,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    label: o.Label = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
) -> None:
    """Write a folder with one ONNX file, for predict, serve and other programs."""
    arguments = _arguments(locals())
    try:
        report = bertie.export(**arguments)
    except ExportError as failure:
        print_json([failure.report]) if json else print_metrics(failure.report)
        raise
    print_json([report]) if json else print_metrics(report)


@app.command()
def serve(
    model: o.ModelName,
    host: o.Host = None,
    port: o.Port = None,
    api_key: o.ApiKey = None,
    max_body_bytes: o.MaxBodyBytes = None,
    max_inputs: o.MaxInputs = None,
    max_queue: o.MaxQueue = None,
    config: o.Config = None,
    runtime: o.Runtime = None,
    int8: o.Int8 = None,
    threads: o.Threads = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
    long_text: o.LongText = None,
    review_below: o.ReviewBelow = None,
) -> None:
    """Serve a model over HTTP, with a page to try it."""
    bertie.serve(**_arguments(locals()))


@app.command()
def convert(
    checkpoint: o.Checkpoint,
    out: o.OutFolder,
    cased: o.StatedCase = None,
    task: o.HeadTask = None,
    labels: o.Labels = None,
    overwrite: o.Overwrite = None,
) -> None:
    """Turn a checkpoint in Google's TensorFlow format into a model folder."""
    bertie.convert(**_arguments(locals()))


def _arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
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
