"""The commands. Each hands its flags, by name, to the function of the same name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup

import bertie
from bertie.cli import printing
from bertie.cli.flags import NO_VALUE, add_flags, flags_of
from bertie.errors import (
    SKIP_REMEDY,
    BadRowsError,
    DistillError,
    ExportError,
    InputError,
    Problem,
    WorseModelError,
)
from bertie.settings import (
    MODEL_HELP,
    CheckSettings,
    ComparisonSettings,
    ConvertSettings,
    DistillSettings,
    EmbeddingEvaluateSettings,
    EmbedSettings,
    EvaluateSettings,
    ExportSettings,
    FinetuneSettings,
    InspectSettings,
    PairSettings,
    PredictSettings,
    PrepareSettings,
    PretrainSettings,
    ReadSettings,
    ReviewSettings,
    RunSettings,
    SearchSettings,
    ServeSettings,
    Settings,
    VocabSettings,
)

_TRAINING, _USING, _DATA = "Train a model", "Use it", "Check your data"
_MOVING, _RESEARCH = "Make it smaller, or move it", "Pre-training and research"
# Each command's panel and example, in the order in which --help lists them.
_COMMANDS = {
    "finetune": (
        _TRAINING,
        "tickets.csv --out router",
        "inbox.csv --classes billing,delivery,bug --out router",
    ),
    "evaluate": (_TRAINING, "router test.csv", "router-new test.csv --against router"),
    "predict": (_USING, 'router "My parcel is late"', "router --input inbox.csv --out routed.xlsx"),
    "serve": (_USING, "router --port 8080"),
    "embed": (_USING, "minilm --input inbox.csv --out inbox.parquet"),
    "search": (_USING, 'minilm "a lost parcel" --corpus help/'),
    "check": (_DATA, "tickets.csv"),
    "review": (
        _DATA,
        "tickets.csv --out sheet.xlsx",
        "inbox.csv --classes billing,delivery,bug --out sheet.xlsx",
    ),
    "distill": (_MOVING, "router tickets.csv inbox.csv --out quick"),
    "export": (_MOVING, "router --int8 --check test.csv --out small"),
    "convert": (_MOVING, "uncased_L-12_H-768_A-12 --out base"),
    "pretrain": (_RESEARCH, "texts/ --model base --max-minutes 60 --out domain-bert"),
    "vocab": (_RESEARCH, "texts/ --out vocabulary"),
    "prepare": (_RESEARCH, "texts/ --out corpus"),
    "glue": (_RESEARCH, "glue/ --tasks mrpc,rte --recipe paper --out results"),
    "score": (_RESEARCH, "test.csv predictions.csv"),
    "study": (_RESEARCH, "masking-rate --corpus texts/ --out rates --dry-run"),
    "inspect": (_RESEARCH, 'base "A text" --out plots'),
}
_LABEL_FLAGS = (
    "label",
    "feature",
    "missing_label",
    "empty_labels",
    "decimal_mark",
    "offsets",
    "answers",
)
_UNLABELLED = ("task", *_LABEL_FLAGS)
_NO_COLUMNS = (*_UNLABELLED, "text_pair", "long_text", "stride")
_NOT_FOR_GLUE = {f.name for f in (*fields(ReadSettings), *fields(PairSettings))} - {"skip_bad_rows"}
_NOT_FOR_GLUE.add("classes")


_MORE = "More files"


def _option(text: str, value: str, panel: str | None = None) -> Any:
    return Option(help=text, metavar=value, show_default=False, rich_help_panel=panel)


ModelName = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Files = Annotated[list[Path], Argument(metavar="FILE", help="Labelled files, the newest last.")]
Texts = Annotated[list[str] | None, Argument(metavar="[TEXT]...", show_default=False)]
Sources = Annotated[list[str], Argument(metavar="CORPUS", help="Files, folders or patterns.")]
Json = Annotated[bool, Option("--json", help="Print only JSON.", metavar=NO_VALUE)]
OutFolder = Annotated[Path, _option("The folder to write.", "DIR")]
OutFile = Annotated[Path | None, _option("Write the results here, as its suffix says.", "FILE")]
Input = Annotated[Path | None, _option("Read the texts from a file; - is standard input.", "FILE")]
Pair = Annotated[str | None, _option("The second text of a pair.", "TEXT")]
Unlabelled = Annotated[Path | None, _option("More texts, without labels.", "FILE", _MORE)]
OutOfScope = Annotated[Path | None, _option("Texts that fit none of the labels.", "FILE", _MORE)]
Documents = Annotated[Path | None, _option("The documents that queries look among.", "FILE", _MORE)]
Config = Annotated[Path | None, _option("A TOML file of settings. Flags beat it.", "FILE", _MORE)]


class _PlainHelp(TyperCommand):
    def get_help_option(self, ctx: Any) -> Any:
        option: Any = super().get_help_option(ctx)
        option.metavar = NO_VALUE
        return option


class _Root(TyperGroup, _PlainHelp):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)


class _PairedDownstream(_PlainHelp):
    """A command whose --downstream takes two values and may be repeated, which typer cannot say."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeated, rest = [], iter(args)
        for argument in rest:
            if argument == "--downstream":
                repeated += [f"--downstream={file}" for file in islice(rest, 2)]
            else:
                repeated.append(argument)
        return super().parse_args(ctx, repeated)


app = typer.Typer(
    cls=_Root,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


# Each command's flags, and the settings that its --config takes.
WORDS_OF_COMMANDS: dict[str, tuple[set[str], set[str]]] = {}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"bertie {bertie.__version__}")
        raise typer.Exit


_VERSION = Option("--version", callback=_print_version, help="Print the version.", metavar=NO_VALUE)


@app.callback()
def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Train a BERT model on your texts, learn how good it is, and use it.

    Start with bertie finetune FILE --out MODEL, and then bertie predict MODEL "A text".
    If your texts have no labels yet, name their classes with --classes.
    """


def _command(
    group: type[Settings], skip: Collection[str] = (), cls: Any = _PlainHelp
) -> Callable[[Callable[..., None]], object]:
    """Registers a command, with a flag for each of the group's options but those to `skip`."""

    def register(function: Callable[..., None]) -> object:
        add_flags(function, group, skip)
        flags = flags_of(function)
        settings = {field.name for field in fields(group) if "--config" in flags} - set(skip)
        WORDS_OF_COMMANDS[function.__name__] = flags, settings
        panel, *examples = _COMMANDS[function.__name__]
        lines = (f"Example: bertie {function.__name__} {example}" for example in examples)
        text = "\n\n".join([str(function.__doc__), *lines])
        return app.command(cls=cls, help=text, rich_help_panel=panel)(function)

    return register


@_command(CheckSettings)
def check(data: Files, json: Json = False, **settings: Any) -> None:
    """Show how labelled files are read, and what is wrong with them. Exits 2 on bad rows."""
    found = bertie.check(data, **settings)
    printing.show(found, json, printing.print_check)
    if found["problems"] and not settings["skip_bad_rows"]:
        by_file = groupby(found["problems"], lambda problem: problem.get("file", str(data[0])))
        errors = [
            BadRowsError(file, [Problem(p["line"], p["message"]) for p in problems], SKIP_REMEDY)
            for file, problems in by_file
        ]
        raise InputError("\n".join(map(str, errors)))


@_command(FinetuneSettings)
def finetune(
    out: OutFolder,
    data: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="Tables or text files, the newest last.")
    ] = None,
    valid: Annotated[
        Path | None, _option("Picks the best model and thresholds.", "FILE", _MORE)
    ] = None,
    test: Annotated[Path | None, _option("Scored once, at the end.", "FILE")] = None,
    unlabelled: Unlabelled = None,
    label_descriptions: Annotated[Path | None, _option("What each label means.", "FILE")] = None,
    out_of_scope: OutOfScope = None,
    corpus: Documents = None,
    names: Annotated[
        Path | None, _option("Known names and their types, for tags.", "FILE", _MORE)
    ] = None,
    config: Config = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Train a model on labelled files, or on raw texts and the names of their --classes."""
    settings |= {"unlabelled": unlabelled, "label_descriptions": label_descriptions, "names": names}
    settings |= {"valid": valid, "test": test, "out_of_scope": out_of_scope, "corpus": corpus}
    model = bertie.finetune(data or None, out, config=config, **settings)
    printing.show(model.summary, json, partial(printing.print_verdict, out=out, task=model.task))


@_command(DistillSettings, ["model", "validate_every"])
def distill(
    teacher: Annotated[str, Argument(help="The trained model to learn from.")],
    data: Annotated[list[Path], Argument(metavar="FILE", help="Labelled or unlabelled texts.")],
    out: OutFolder,
    valid: Annotated[Path | None, _option("Judges the students, and calibrates.", "FILE")] = None,
    test: Annotated[Path | None, _option("Scored once, at the end.", "FILE")] = None,
    config: Config = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Teach a smaller, quicker model to give a trained one's answers."""
    settings |= {"valid": valid, "test": test}
    try:
        model = bertie.distill(teacher, data, out, config=config, **settings)
    except DistillError as failure:
        printing.show(failure.report, json, printing.print_run)
        raise
    printing.show(model.summary, json, printing.print_run)


@_command(ReviewSettings, ["stride", "token_budget"])
def review(
    data: Annotated[Path, Argument(metavar="FILE", help="Texts, with labels or without.")],
    unlabelled: Unlabelled = None,
    out: OutFile = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """List the labels that are probably wrong and the rows to label next, or group raw texts."""
    found = bertie.review(data, unlabelled=unlabelled, out=out, **settings)
    if out is None or json:
        printing.print_json(found)
    elif found and "group" in found[0]:
        printing.print_groups(found)


@_command(FinetuneSettings, _NOT_FOR_GLUE)
def glue(
    data: Annotated[list[Path], Argument(metavar="DATA_DIR...", help="Where GLUE's folders are.")],
    out: OutFolder,
    tasks: Annotated[str | None, _option("Such as mrpc,rte. By default, all.", "LIST")] = None,
    lrs: Annotated[str | None, _option("Rates to try, as 2e-5,3e-5; or paper.", "LIST")] = None,
    seeds: Annotated[int, _option("How many seeds to run.", "N")] = 1,
    config: Config = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Fine-tune on the GLUE tasks, score on dev, and write the leaderboard's files."""
    results = bertie.glue(data, out, tasks=tasks, lrs=lrs, seeds=seeds, config=config, **settings)
    printing.show(results, json, printing.print_glue)


@_command(VocabSettings, _NO_COLUMNS)
def vocab(
    corpus: Sources, out: OutFolder, config: Config = None, json: Json = False, **settings: Any
) -> None:
    """Train a WordPiece vocabulary on raw text, or --extend a model's with the text's own words."""
    printing.show(bertie.vocab(corpus, out, config=config, **settings), json)


@_command(PrepareSettings, _NO_COLUMNS)
def prepare(
    corpus: Sources, out: OutFolder, config: Config = None, json: Json = False, **settings: Any
) -> None:
    """Tokenise a corpus once, for any number of pre-training runs."""
    printing.show(bertie.prepare(corpus, out, config=config, **settings), json)


@_command(PretrainSettings, _NO_COLUMNS)
def pretrain(
    corpus: Sources, out: OutFolder, config: Config = None, json: Json = False, **settings: Any
) -> None:
    """Pre-train on raw or prepared text: a new model of some --size, or a --model further."""
    model = bertie.pretrain(corpus, out, config=config, **settings)
    printing.show(model.summary, json, printing.print_run)


@dataclass(frozen=True, kw_only=True)
class _AnyEvaluation(ComparisonSettings, EmbeddingEvaluateSettings, EvaluateSettings):
    """The flags of both kinds of model."""


@_command(_AnyEvaluation)
def evaluate(
    model: ModelName,
    data: Annotated[
        Path, Argument(metavar="FILE", help="A labelled file, a BEIR folder or raw text.")
    ],
    out_of_scope: OutOfScope = None,
    corpus: Documents = None,
    against: Annotated[str | None, _option("The model that it would replace.", "MODEL")] = None,
    out: Annotated[Path | None, _option("Write the rows on which they differ.", "FILE")] = None,
    max_examples: Annotated[int | None, _option("How much of a corpus to score.", "N")] = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Score a model on a labelled file, an embedding model on pairs, or a pre-trained on text."""
    settings |= {"max_examples": max_examples, "out_of_scope": out_of_scope, "corpus": corpus}
    in_words = printing.print_metrics if against is None else printing.print_comparison
    try:
        metrics = bertie.evaluate(model, data, **_given(against=against, out=out, **settings))
    except WorseModelError as failure:
        printing.show(failure.report, json, in_words)
        raise
    printing.show(metrics, json, in_words)


@_command(PredictSettings, _LABEL_FLAGS)
def predict(
    model: ModelName,
    texts: Texts = None,
    pair: Pair = None,
    context: Annotated[str | None, _option("The passage that holds the answer.", "TEXT")] = None,
    choice: Annotated[list[str] | None, _option("One of the choices. Repeat it.", "TEXT")] = None,
    input: Input = None,
    out: OutFile = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Predict for texts or a file: one JSON object a line, or an --out table of any size."""
    arguments = _given(pair=pair, context=context, choice=choice, input=input, **settings)
    if out is None:
        from bertie.workflows.predict import loaded_for

        loaded = loaded_for(model, settings, texts or None)
        printing.print_json(loaded.stream(texts or None, **arguments))
    else:
        bertie.predict(model, texts or None, out=out, **arguments)


@_command(EmbedSettings, _UNLABELLED)
def embed(
    model: ModelName,
    texts: Texts = None,
    pair: Pair = None,
    input: Input = None,
    out: OutFile = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Turn texts into vectors: one JSON object a line, or a .parquet, .npy or .jsonl --out."""
    arguments = _given(pair=pair, input=input, out=out, **settings)
    results = bertie.embed(model, texts or None, details=out is None, **arguments)
    if out is None:
        printing.print_json(results)


@_command(SearchSettings, (*_UNLABELLED, "text_pair"))
def search(
    model: ModelName,
    corpus: Annotated[Path, _option("Texts, a folder of documents, or what embed wrote.", "FILE")],
    queries: Annotated[list[str] | None, Argument(metavar="[QUERY]...", show_default=False)] = None,
    input: Input = None,
    out: OutFile = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Find the documents that are nearest to each query: one JSON object a line, or an --out."""
    arguments = _given(input=input, out=out, **settings)
    results = bertie.search(model, queries or None, corpus=corpus, **arguments)
    if out is None:
        printing.print_json(results)


@_command(ReadSettings)
def score(
    gold: Annotated[Path, Argument(help="The labelled file.")],
    predictions: Annotated[Path | None, Argument(help="None, for CoNLL with both tags.")] = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Score a predictions file against a gold file. No model is needed."""
    printing.show(bertie.score(gold, predictions, **settings), json, printing.print_metrics)


@_command(ExportSettings)
def export(
    model: ModelName,
    out: OutFolder,
    check: Annotated[Path | None, _option("Compare it with fp32 on this file.", "FILE")] = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Write a folder with one ONNX file, for predict, serve and other programs."""
    try:
        report = bertie.export(model, out, check=check, **settings)
    except ExportError as failure:
        printing.show(failure.report, json, printing.print_metrics)
        raise
    printing.show(report, json, printing.print_metrics)


@_command(ServeSettings)
def serve(model: ModelName, config: Config = None, **settings: Any) -> None:
    """Serve a model over HTTP, with a page to try it."""
    bertie.serve(model, config=config, **settings)


@_command(ConvertSettings)
def convert(
    checkpoint: Annotated[Path, Argument(help="Its folder, or such as DIR/model.ckpt-343.")],
    out: OutFolder,
    **settings: Any,
) -> None:
    """Turn a checkpoint in Google's TensorFlow format into a model folder."""
    bertie.convert(checkpoint, out, **settings)


@_command(
    RunSettings, {field.name for field in fields(RunSettings)} - {"device"}, _PairedDownstream
)
def study(
    study: Annotated[str, Argument(help="A TOML file, or a shipped study such as objectives.")],
    out: OutFolder,
    corpus: Annotated[list[str] | None, _option("The text to pre-train on.", "CORPUS")] = None,
    downstream: Annotated[list[str] | None, _option("Labelled files.", "TRAIN TEST")] = None,
    scale: Annotated[str | None, _option("smoke, laptop or published.", "NAME")] = None,
    seeds: Annotated[int | None, _option("How many seeds to run.", "N")] = None,
    max_tokens: Annotated[int | None, _option("The budget of each run.", "N")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the costs.", metavar=NO_VALUE)] = False,
    json: Json = False,
    **settings: Any,
) -> None:
    """Run a grid of pre-training and fine-tuning runs, and say which differences are noise."""
    files = downstream or []
    if len(files) % 2 or any(file.startswith("--") for file in files):
        raise InputError("--downstream takes two files: one to train on, and one to score on.")
    pairs = list(zip(files[::2], files[1::2], strict=True))
    arguments = _given(corpus=corpus, scale=scale, seeds=seeds, max_tokens=max_tokens, **settings)
    results = bertie.study(study, out, downstream=pairs, dry_run=dry_run, **arguments)
    printing.show(results, json, printing.print_study)


@_command(InspectSettings, _UNLABELLED)
def inspect(
    model: ModelName,
    texts: Texts = None,
    input: Input = None,
    out: Annotated[Path | None, _option("Write the plots here.", "DIR")] = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Show a model's size, heads, case and limits. With texts, its rank collapse and attention."""
    found = bertie.inspect(model, texts or None, input=input, out=out, **settings)
    printing.show(found, json, printing.print_inspection)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}
