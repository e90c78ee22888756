"""Turns the declared settings into a command's flags."""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

import typer
from typer.models import OptionInfo

from bertie.settings import ColumnName, Settings, flag

NO_VALUE = " "  # in place of typer's <bool>
_COMMON = (  # which --help lists first
    *("text", "label", "feature", "classes", "model", "max_minutes", "min_precision", "method"),
    *("top_k", "explain", "int8", "host", "port", "student", "size", "groups", "overwrite"),
)


def add_flags(function: Callable[..., None], group: type[Settings], skip: Collection[str]) -> None:
    """Gives a command that takes `**settings` one flag for each option in `group`."""
    written = inspect.signature(function).parameters
    parameters = [parameter for name, parameter in written.items() if name != "settings"]
    for declared in fields(group):
        if "shown" in declared.metadata and declared.name not in (*written, *skip):
            owner = next(c for c in group.__mro__ if declared.name in inspect.get_annotations(c))
            heading = getattr(owner, "heading")  # noqa: B009
            parameters.append(_parameter(declared, None if declared.name in _COMMON else heading))
    vars(function)["__signature__"] = inspect.Signature(parameters)


def flags_of(function: Callable[..., None]) -> set[str]:
    """The flags of a command that `add_flags` has completed."""
    flags = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(option := get_args(parameter.annotation)[-1], OptionInfo):
            # Within Annotated, an option's first argument is its names.
            names = option.default if isinstance(option.default, str) else flag(name)
            flags.update(names.split("/"))
    return flags


def _parameter(declared: Field[Any], heading: str | None) -> inspect.Parameter:
    """A setting's flag. Its default is None, which leaves the choice to the library or --config."""
    kinds = list(_parts(declared.type))
    names, text, shown = flag(declared.name), declared.metadata["help"], declared.metadata["shown"]
    kind: Any
    parser: Any = None
    if bool in kinds:
        if NoneType in kinds:
            names += "/" + (shown or flag(f"no_{declared.name}"))
        kind, shown = bool, NO_VALUE
    elif str in kinds and int in kinds:
        kind, shown = list[str] if list[ColumnName] in kinds else str, "NAME"
    elif list[str | Path] in kinds:
        kind = list[str]
    elif list[int] in kinds:
        kind, shown, parser = str, "LIST", _numbers
    elif any(getattr(part, "__origin__", None) is list for part in kinds):
        kind, shown, parser = str, "LIST", _words
    else:
        kind = next((number for number in (int, float) if number in kinds), str)
    if choices := [part for part in kinds if isinstance(part, str)]:
        text += f" Choose from: {', '.join(choices)}."
    if declared.default:
        text += f" The default is {declared.default}."
    option = typer.Option(
        names,
        help=text,
        metavar=shown or {int: "N", float: "X"}.get(kind, "NAME"),
        parser=parser,
        envvar=declared.metadata["env"] or None,
        show_default=False,
        rich_help_panel=heading,
    )
    keyword, annotation = inspect.Parameter.KEYWORD_ONLY, Annotated[kind | None, option]
    return inspect.Parameter(declared.name, keyword, default=None, annotation=annotation)


def _parts(hint: Any) -> Iterator[Any]:
    """A type, and every type and literal value within it."""
    yield hint
    for inner in get_args(hint):
        yield from _parts(inner)


def _words(value: str) -> list[str]:
    return [word.strip() for word in value.split(",")]


def _numbers(value: str) -> list[int]:
    try:
        return [int(word) for word in _words(value)]
    except ValueError:
        raise typer.BadParameter(f"it takes numbers and commas, not {value!r}.") from None
