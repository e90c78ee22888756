"""The commands for asking why a model works."""

from itertools import islice
from typing import Any

from typer.core import TyperCommand

import bertie
from bertie.cli import options as o
from bertie.cli.options import as_arguments
from bertie.cli.printing import print_inspection, print_json, print_study
from bertie.errors import InputError

_TWO_FILES = "--downstream takes two files: one to train on, and one to score on."


class PairedDownstream(TyperCommand):
    """typer has no type for an option that takes two values and may be repeated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeated, rest = [], iter(args)
        for argument in rest:
            if argument != "--downstream":
                repeated.append(argument)
                continue
            files = [file for file in islice(rest, 2) if not file.startswith("--")]
            if len(files) < 2:
                raise InputError(_TWO_FILES)
            repeated += [f"--downstream={file}" for file in files]
        return super().parse_args(ctx, repeated)


def study(
    study: o.Study,
    out: o.OutFolder,
    corpus: o.StudyCorpus = None,
    downstream: o.Downstream = None,
    scale: o.Scale = None,
    dry_run: o.DryRun = None,
    json: o.Json = False,
    seeds: o.Seeds = None,
    max_tokens: o.MaxTokens = None,
    device: o.Device = None,
) -> None:
    """Run a grid of pre-training and fine-tuning runs, and say which differences are noise."""
    arguments, files = as_arguments(locals()), downstream or []
    if len(files) % 2:
        raise InputError(_TWO_FILES)
    arguments["downstream"] = list(zip(files[::2], files[1::2], strict=True))
    print_study(bertie.study(**arguments), json)


def inspect(
    model: o.ModelName,
    texts: o.Texts = None,
    input: o.Input = None,
    without: o.Without = None,
    out: o.PlotFolder = None,
    json: o.Json = False,
    text: o.Text = None,
    text_pair: o.TextPair = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    skip_bad_rows: o.SkipBadRows = None,
    max_length: o.MaxLength = None,
    max_examples: o.MaxExamples = None,
) -> None:
    """Show a model's size, heads, case and limits. With texts, its rank collapse and attention."""
    found = bertie.inspect(**as_arguments(locals()))
    print_json([found]) if json else print_inspection(found)
