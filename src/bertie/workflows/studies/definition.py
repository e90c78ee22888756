"""A study's TOML file, at one scale, checked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from bertie.errors import InputError, listed, suggestion
from bertie.model.hub import SHORT_NAMES
from bertie.settings import PathLike, Settings, read_toml
from bertie.settings.base import setting
from bertie.workflows.pretrain.recipes import overridden
from bertie.workflows.studies.migrations import NO_MIGRATION, Migration

Table = dict[str, Any]

_SHIPPED = Path(__file__).with_name("shipped")
_SCALES = Path(__file__).with_name("scales.toml")
_MERGED = ("pretrain", "finetune", "grid")
# To give one of a group is to take back the other.
_ALTERNATIVES = (("tokens", "minutes"), ("vocab", "vocab_size"))


@dataclass(frozen=True, kw_only=True)
class Published(Settings):
    source: str = ""
    columns: list[str] | None = None
    rows: Table = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, row in self.rows.items():
            if not isinstance(row, list) or len(row) != len(self.columns or ()):
                raise InputError(f"The row {name!r} needs a figure for each of the columns.")


@dataclass(frozen=True, kw_only=True)
class Definition(Settings):
    title: str | None = None
    about: str = ""
    caveat: str = ""  # what this scale cannot show, which is said before the first run
    seeds: int = setting("How many runs of each arm.", 3, ge=1)
    tokens: int | float | None = setting("The budget of each run.", ge=1)
    minutes: float | None = setting("The budget of each run, in place of tokens.", gt=0)
    checkpoints: list[float] | None = None
    control: bool = True
    model: str | None = None  # start every arm from this, and pre-train nothing
    corpus: str | list[str] | None = None
    vocab: str | None = None
    vocab_size: int | None = setting("Train a vocabulary of this size on the corpus.", ge=64)
    cased: bool = False
    reading: Table = field(default_factory=dict)
    pretrain: Table = field(default_factory=dict)
    finetune: Table = field(default_factory=dict)
    grid: Table = field(default_factory=dict)
    downstream: list[Table] | None = None
    published: Table = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for first, second in _ALTERNATIVES:
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"Give {first} or {second}, and not both.")
        if not all(0 < share <= 1 for share in self.checkpoints or ()):
            raise InputError("checkpoints takes shares of the budget, above 0 and at most 1.")
        with within("[published]"):
            Published.of(self.published)


@dataclass(frozen=True)
class StudyFile:
    path: Path
    scale: str | None
    definition: Definition
    other_scales: Mapping[str, Definition]  # only to be checked


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read_study(
    study: PathLike,
    scale: str | None,
    changes: Mapping[str, Any],
    migration: Migration = NO_MIGRATION,
) -> StudyFile:
    """A study's file at one scale.

    Later values win: the scale's usual ones, the file's, the file's for that scale, `changes`.
    The smoke scale is there to shrink any study, so its usual values go over the file's.
    """
    path = Path(study).expanduser()
    if str(study) in shipped_studies():
        path = _SHIPPED / f"{study}.toml"
    elif not path.is_file():
        hint = suggestion(str(study), shipped_studies())
        raise InputError(f"{study} is neither a file nor a shipped study. {hint}")
    stored, usual = read_toml(path), read_toml(_SCALES) | migration.scales
    scales = stored.pop("scale", {})
    if not isinstance(scales, dict) or not all(isinstance(s, dict) for s in scales.values()):
        raise InputError(f"{path}: a scale is a table, such as [scale.laptop].")
    scale = scale or ("laptop" if "laptop" in scales else None)
    if scale is not None and scale not in usual | scales:
        raise InputError(f"There is no scale {scale!r}. Choose from {listed(usual | scales)}.")

    def at(name: str | None, *last: Mapping[str, Any]) -> Definition:
        first = [stored, usual["smoke"]] if name == "smoke" else [usual.get(name or "", {}), stored]
        merged = reduce(_merged, (*first, scales.get(name, {}), *last))
        with within(f"{path.name}{f', at the scale {name}' if name else ''}"):
            return Definition.of(merged)

    chosen = at(scale, changes)
    chosen = replace(chosen, model=_local(path, chosen.model), vocab=_local(path, chosen.vocab))
    return StudyFile(path, scale, chosen, {name: at(name) for name in scales if name != scale})


@contextmanager
def within(place: str) -> Iterator[None]:
    """Says where in a study a faulty setting is."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _local(file: Path, model: str | None) -> str | None:
    """A model's path or name. A folder beside the study's file comes before one elsewhere."""
    is_local = model and model not in SHORT_NAMES and (file.parent / model).exists()
    return str(file.parent / model) if model and is_local else model


def _merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Table:
    replaced = {name for group in _ALTERNATIVES if upper.keys() & group for name in group}
    merged = {name: value for name, value in lower.items() if name not in replaced} | dict(upper)
    for name in _MERGED:
        usual, given = lower.get(name), upper.get(name)
        if isinstance(usual, dict) and isinstance(given, dict):
            merged[name] = usual | given if name == "grid" else overridden(usual, given)
    return merged
