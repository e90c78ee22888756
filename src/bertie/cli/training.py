"""The commands that lead to a model."""

import bertie
from bertie.cli import options as o
from bertie.cli.options import as_arguments
from bertie.cli.printing import print_check, print_glue, print_json, print_run
from bertie.errors import SKIP_REMEDY, BadRowsError, Problem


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
    found = bertie.check(**as_arguments(locals()))
    print_json([found]) if json else print_check(found)
    if found["problems"] and not skip_bad_rows:
        problems = [Problem(**problem) for problem in found["problems"]]
        raise BadRowsError(str(data), problems, SKIP_REMEDY)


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
    compile: o.Compile = None,
    token_budget: o.TokenBudget = None,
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
    print_run(bertie.finetune(**as_arguments(locals())).summary, json)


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
    results = bertie.glue(**as_arguments(locals()))
    print_json([results]) if json else print_glue(results["tasks"])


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
    result = bertie.vocab(**as_arguments(locals()))
    print_json([result] * json)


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
    manifest = bertie.prepare(**as_arguments(locals()))
    print_json([manifest] * json)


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
    recipe: o.PretrainRecipe = None,
    architecture: o.Architecture = None,
    epochs: o.Epochs = None,
    max_steps: o.MaxSteps = None,
    max_tokens: o.MaxTokens = None,
    max_minutes: o.MaxMinutes = None,
    lr: o.Lr = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    mask_rate: o.MaskRate = None,
    objective: o.Objective = None,
    sentence_loss: o.SentenceLoss = None,
    input_format: o.InputFormat = None,
    whole_word_masking: o.WholeWordMasking = None,
    save_every: o.SaveEvery = None,
    resume: o.Resume = None,
    precision: o.Precision = None,
    compile: o.Compile = None,
    token_budget: o.TokenBudget = None,
    checkpoint_activations: o.CheckpointActivations = None,
    tensorboard: o.Tensorboard = None,
    device: o.Device = None,
    max_length: o.MaxLength = None,
) -> None:
    """Pre-train on raw text: a new model of some --size, or an existing --model further."""
    print_run(bertie.pretrain(**as_arguments(locals())).summary, json)
