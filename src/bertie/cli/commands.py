"""The commands. Each hands its flags, by name, to the function of the same name."""

from collections.abc import Callable
from typing import Annotated

import typer

import bertie
from bertie.cli import research, running, training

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


_PANELS: dict[str, list[Callable[..., None]]] = {
    "From a labelled file": [training.check, training.finetune, training.glue],
    "From raw text": [training.vocab, training.prepare, training.pretrain],
    "Using a model": [running.evaluate, running.predict, running.embed, running.score],
    "Moving a model": [running.export, running.serve, running.convert],
    "Asking why": [research.study, research.inspect],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        _kind = research.PairedDownstream if _command is research.study else None
        app.command(cls=_kind, rich_help_panel=_panel)(_command)
