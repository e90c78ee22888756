"""How a setting is declared and checked, and where its value comes from."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from bertie.errors import InputError, suggestion

PathLike = str | os.PathLike[str]

# Our words for pydantic's kinds of error.
_REQUIREMENTS = {
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than": "must be below {lt:g}",
    "less_than_equal": "must be at most {le:g}",
    "literal_error": "takes {expected}",
    "finite_number": "takes a number",
    "float_type": "takes a number",
    "int_type": "takes a whole number",
    "string_type": "takes text",
    "bool_type": "takes true or false",
    "dict_type": "takes a table",
    "list_type": "takes a list",
}


def setting(help: str, default: Any = None, **limits: float) -> Any:
    """Declares a Python argument and TOML key. `limits` are any of `gt`, `ge`, `lt` and `le`."""
    return field(default=default, metadata={"help": help, "limits": limits})


def option(help: str, default: Any = None, shown: str = "", env: str = "", **limits: float) -> Any:
    """Declares a setting that is also a flag. `shown` is how --help writes its value."""
    metadata = {"help": help, "limits": limits, "shown": shown, "env": env}
    return field(default=default, metadata=metadata, repr=not env)  # `env` may hold a secret


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings that checks its own values. None always means "work it out"."""

    heading: ClassVar[str] = "Options"  # of its flags in --help

    def __post_init__(self) -> None:
        from pydantic import ValidationError

        for name, validator in _validators(fields(self)).items():
            value = _plain(getattr(self, name))
            object.__setattr__(self, name, value)
            if value == []:
                raise InputError(f"{flag(name)} is an empty list. Fill it, or leave it out.")
            try:
                validator.validate_python(value, strict=True)
            except ValidationError as failure:
                error = failure.errors()[0]
                wording = _REQUIREMENTS.get(error["type"], "takes another kind of value")
                requirement = (
                    wording.format(**error.get("ctx", {})).replace("' or '", ", ").replace("'", "")
                )
                raise InputError(f"{flag(name)} {requirement}, not {error['input']!r}.") from None

    @classmethod
    def of(cls, arguments: Mapping[str, Any], config: PathLike | None = None) -> Self:
        """Builds the settings. Arguments beat the TOML file `config`, which beats the defaults."""
        given = {name: value for name, value in arguments.items() if value is not None}
        stored = {} if config is None else read_toml(Path(config))
        stored = {name.replace("-", "_"): value for name, value in stored.items()}
        known = [declared.name for declared in fields(cls)]
        for name in (*stored, *arguments):
            if name not in known:
                where = f" (in {config})" if name in stored else ""
                raise InputError(f"There is no setting {name!r}{where}. {suggestion(name, known)}")
        return cls(**(stored | given))

    @classmethod
    def shared_with(cls, other: "Settings", *names: str, **changes: Any) -> Self:
        """These settings, with `other`'s values for the same fields, apart from `names`."""
        common = {f.name for f in fields(cls)} & {f.name for f in fields(other)} - set(names)
        return cls.of({name: getattr(other, name) for name in common} | changes)


def flag(name: str) -> str:
    """The command line's spelling of a setting's name."""
    return "--" + name.replace("_", "-")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"The settings file {path} cannot be read: {error}") from error


@cache
def _validators(declarations: tuple[Field[Any], ...]) -> dict[str, Any]:
    import pydantic  # late, to keep --help quick

    validators = {}
    for declared in declarations:
        limits = pydantic.Field(**declared.metadata.get("limits", {}))
        kind: Any = Annotated[declared.type, limits]
        validators[declared.name] = pydantic.TypeAdapter(kind, config={"allow_inf_nan": False})
    return validators


def _plain(value: Any) -> Any:
    """Turns tuples and NumPy's values into the built-in types that JSON and TOML have."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
