"""How settings check themselves, and where their values come from."""

import math
import numbers
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from bertie.errors import InputError, suggestion

PathLike = str | os.PathLike[str]

_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)

_KINDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


def number(default: Any = None, **limits: float) -> Any:
    """A numeric field, with any of the limits `least`, `above`, `most` and `below`."""
    return field(default=default, metadata=limits)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks its own fields. None always means "work it out"."""

    def __post_init__(self) -> None:
        hints = _hints(type(self))
        for setting in fields(self):
            value = _plain(getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)
            _check(setting.name, value, hints[setting.name], setting.metadata)

    @classmethod
    def of(cls, arguments: Mapping[str, Any], config: PathLike | None = None) -> Self:
        """Arguments beat the TOML file `config`, which beats the defaults."""
        given = {name: value for name, value in arguments.items() if value is not None}
        stored = {} if config is None else _with_underscores(read_toml(Path(config)))
        known = [setting.name for setting in fields(cls)]
        for name in (*stored, *arguments):
            if name not in known:
                where = f" (in {config})" if name in stored else ""
                raise InputError(f"There is no setting {name!r}{where}. {suggestion(name, known)}")
        return cls(**(stored | given))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"The settings file {path} cannot be read: {error}") from error


def _with_underscores(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("-", "_"): value for name, value in stored.items()}


def _plain(value: Any) -> Any:
    """NumPy's numbers and tuples as the built-in types that JSON and TOML have."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _fits(value: Any, hint: Any) -> bool:
    if get_origin(hint) is Literal:
        return value in get_args(hint)
    if get_origin(hint) is list:
        items = _options(get_args(hint)[0])
        filled = isinstance(value, list) and bool(value)
        return filled and all(any(_fits(item, kind) for kind in items) for item in value)
    if get_origin(hint) is dict:
        return isinstance(value, dict)
    if isinstance(value, bool):
        return hint is bool
    if hint is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, hint)


def _check(name: str, value: Any, hint: Any, limits: Mapping[str, float]) -> None:
    kinds = _options(hint)
    if not any(_fits(value, kind) for kind in kinds):
        wanted = [
            ", ".join(get_args(kind))
            if get_origin(kind) is Literal
            else f"any of {', '.join(get_args(get_args(kind)[0]))}"
            if get_origin(kind) is list and get_origin(get_args(kind)[0]) is Literal
            else _KINDS.get(get_origin(kind) or kind, "a path")
            for kind in kinds
            if kind is not NoneType
        ]
        raise InputError(f"{flag(name)} takes {' or '.join(wanted)}, not {value!r}.")
    for word, limit in limits.items() if value is not None else ():
        holds = {
            "least": value >= limit,
            "above": value > limit,
            "most": value <= limit,
            "below": value < limit,
        }
        if not holds[word]:
            relation = f"at {word}" if word in ("least", "most") else word
            raise InputError(f"{flag(name)} must be {relation} {limit:g}, not {value:g}.")
