"""The commands that use a model."""

import bertie
from bertie.cli import options as o
from bertie.cli.options import as_arguments
from bertie.cli.printing import print_json, print_metrics
from bertie.errors import ExportError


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
    metrics = bertie.evaluate(**as_arguments(locals()))
    print_json([metrics]) if json else print_metrics(metrics)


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
    arguments = as_arguments(locals())
    loaded = bertie.load(arguments.pop("model"))
    loaded.predict(**arguments) if out else print_json(loaded.stream(**arguments))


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
    results = bertie.embed(**as_arguments(locals()), details=True)
    if out is None:
        print_json(results)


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
    metrics = bertie.score(**as_arguments(locals()))
    print_json([metrics]) if json else print_metrics(metrics)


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
    arguments = as_arguments(locals())
    try:
        report = bertie.export(**arguments)
    except ExportError as failure:
        print_json([failure.report]) if json else print_metrics(failure.report)
        raise
    print_json([report]) if json else print_metrics(report)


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
    bertie.serve(**as_arguments(locals()))


def convert(
    checkpoint: o.Checkpoint,
    out: o.OutFolder,
    cased: o.StatedCase = None,
    task: o.HeadTask = None,
    labels: o.Labels = None,
    overwrite: o.Overwrite = None,
) -> None:
    """Turn a checkpoint in Google's TensorFlow format into a model folder."""
    bertie.convert(**as_arguments(locals()))
