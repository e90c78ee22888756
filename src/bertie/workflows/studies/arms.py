"""From a study's grid to its arms, each with its own settings."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bertie.errors import InputError
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.settings import FinetuneSettings, PretrainSettings
from bertie.workflows.finetune.task import with_freezing
from bertie.workflows.pretrain.recipes import overridden
from bertie.workflows.pretrain.workflow import resolve_recipe
from bertie.workflows.studies.definition import Definition, Table, within
from bertie.workflows.studies.migrations import NO_MIGRATION, Migration

CONTROL = "no pre-training"
_RESERVED = ("seed", "model", "vocab", "resume", "overwrite", "snapshots")


@dataclass(frozen=True)
class Arm:
    """One combination of the grid's levels, or a control, with its settings."""

    name: str
    levels: Mapping[str, str]  # for each axis of the grid
    config: EncoderConfig
    pretrain: Table | None  # None where it starts from a given model, or is a control
    finetune: Table
    is_control: bool = False
    compared_with: str | None = None
    control: str | None = None  # the name of its own
    init: str | None = None  # its first weights, which its control has too
    stated: Table | None = None  # `pretrain` before any migration
    key_extras: Table = field(default_factory=dict)

    @property
    def identity(self) -> tuple[Table, Table | None]:
        """The model and its pre-training, as the keys of the arm's runs hold them."""
        start = {"init": self.init} if self.init == "neighbours" else {}
        return self.config.to_json() | self.config.variations | start | self.key_extras, self.stated

    def finetuning(self, task_settings: Table) -> Table:
        return overridden(self.finetune, task_settings)


def arms_of(study: Definition, migration: Migration = NO_MIGRATION) -> list[Arm]:
    """An arm for each combination of the grid's levels, and then the controls."""
    axes = {axis: _levels(axis, values) for axis, values in study.grid.items() if values != []}
    given = ModelFolder(study.model).config if study.model else None
    arms = []
    for labels in itertools.product(*axes.values()):
        name = ", ".join(labels) or "baseline"
        with within(f"the arm {name!r}"):
            settings = [axes[axis][label] for axis, label in zip(axes, labels, strict=True)]
            levels = dict(zip(axes, labels, strict=True))
            arm = _arm(study, name, levels, settings, given, migration)
            with_freezing(FinetuneSettings.of(arm.finetune), arm.config)
        arms.append(arm)
    arms = [replace(arm, compared_with=_reference(arm, arms)) for arm in arms]
    return _with_controls(arms) if study.control else arms


def check_spelling(study: Definition, migration: Migration) -> None:
    """Checks every setting's name and type, without loading a model."""
    levels = [v for axis, values in study.grid.items() for v in _levels(axis, values).values()]
    for level in (study.pretrain | {"finetune": study.finetune}, *levels):
        pretrain, finetune = _split(level)
        PretrainSettings.of(migration.without_removed(pretrain))
        FinetuneSettings.of(finetune)
        refuse_reserved_settings(pretrain | finetune)


def refuse_reserved_settings(settings: Table) -> None:
    if reserved := [name for name in _RESERVED if name in settings]:
        raise InputError(f"The study sets {reserved[0]} itself. Leave it out.")


def _levels(axis: str, values: Any) -> dict[str, Table]:
    """Each level's label and settings. A list varies the setting that the axis names."""
    if isinstance(values, dict) and values and all(isinstance(v, dict) for v in values.values()):
        return values
    if not isinstance(values, list):
        raise InputError(
            f"The grid's {axis} takes a list of values, or named tables of settings. For a "
            'fine-tuning setting, quote the key: "finetune.lr".'
        )
    stage, _, name = axis.rpartition(".")
    levels = {
        f"{name} {value}": {stage: {name: value}} if stage else {name: value} for value in values
    }
    if len(levels) < len(values):
        raise InputError(f"The grid's {axis} repeats a value. List each once.")
    return levels


def _split(level: Table) -> tuple[Table, Table]:
    finetune = level.get("finetune", {})
    if not isinstance(finetune, dict):
        raise InputError("finetune takes a table of settings.")
    return {name: value for name, value in level.items() if name != "finetune"}, finetune


def _arm(
    study: Definition,
    name: str,
    levels: Mapping[str, str],
    settings: Sequence[Table],
    given: EncoderConfig | None,
    migration: Migration,
) -> Arm:
    budget = {"max_tokens": study.tokens and int(study.tokens), "max_minutes": study.minutes}
    stated = overridden(study.pretrain, {k: v for k, v in budget.items() if v})
    finetune = study.finetune
    for level_pretrain, level_finetune in map(_split, settings):
        if given and level_pretrain:
            raise InputError(
                f"With a model nothing is pre-trained, so {min(level_pretrain)} cannot vary."
            )
        stated, finetune = overridden(stated, level_pretrain), overridden(finetune, level_finetune)
    if given:
        return Arm(name, levels, given, None, finetune)
    pretrain = migration.settings(stated)
    options, config = resolve_recipe(PretrainSettings.of(pretrain))
    has_batch = options.batch_size or options.batch_tokens
    if not (options.max_tokens or options.max_minutes or (options.max_steps and has_batch)):
        raise InputError("It has no budget. Give the study tokens or minutes.")
    arm = Arm(name, levels, config, pretrain, finetune, init=options.init, stated=stated)
    return replace(arm, key_extras=migration.key_extras(stated))


def _reference(arm: Arm, arms: Sequence[Arm]) -> str | None:
    """The arm that differs only in having the first level of the last axis that can differ."""
    first = arms[0].levels
    for axis in reversed(list(first)):
        if arm.levels[axis] != first[axis]:
            return next(a.name for a in arms if a.levels == {**arm.levels, axis: first[axis]})
    return None


def _with_controls(arms: Sequence[Arm]) -> list[Arm]:
    """Adds a control for each architecture, start and head, fine-tuned like their first arm."""
    groups: dict[tuple[EncoderConfig, bool, str], list[Arm]] = {}
    for arm in arms:
        kind = arm.config, arm.init == "neighbours", arm.finetune.get("head", "linear")
        groups.setdefault(kind, []).append(arm)
    controls: list[Arm] = []
    control_of: dict[str, str] = {}
    for first, *others in groups.values():
        shared = {
            axis: label
            for axis, label in first.levels.items()
            if len(groups) > 1 and all(other.levels[axis] == label for other in others)
        }
        name = ", ".join([*shared.values(), CONTROL])
        if any(control.name == name for control in controls):
            name = f"{first.name}, {CONTROL}"
        control = Arm(name, shared, first.config, None, first.finetune, is_control=True)
        controls.append(replace(control, compared_with=first.name, init=first.init))
        control_of |= {arm.name: name for arm in (first, *others)}
    return [*(replace(arm, control=control_of[arm.name]) for arm in arms), *controls]
