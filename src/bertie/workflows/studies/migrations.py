"""Going on with a study that an earlier release began: with its defaults, and under its keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bertie.files import read_json_object
from bertie.settings import PretrainSettings
from bertie.workflows.pretrain.migrations import first_recipe

# Of the file that marks a study's folder. Release 0.1.0 left it empty, and 0.2.0 wrote 1.
MARK_VERSION = 2

_FIRST_LAPTOP_SCALE: dict[str, Any] = {
    "seeds": 3,
    "tokens": 2_500_000,
    "vocab_size": 8192,
    "pretrain": {
        "size": "tiny",
        "hidden_size": 64,
        "max_length": 32,
        "batch_tokens": 2048,
        "lr": 4e-3,
    },
    "finetune": {"max_steps": 800, "lr": 3e-3, "valid_share": 0},
}

_SECOND_LAPTOP_SCALE = {
    "seeds": 3,
    "tokens": 1_000_000,
    "vocab_size": 8192,
    "pretrain": _FIRST_LAPTOP_SCALE["pretrain"] | {"lr": 6e-3, "validate_every": 1000},
    "finetune": {"max_steps": 400, "lr": 3e-3, "dropout": 0, "valid_share": 0},
}


@dataclass(frozen=True)
class Migration:
    """What turns a study into today's form. It changes nothing in one of today's version."""

    version: int = MARK_VERSION

    @classmethod
    def of(cls, mark: Path) -> Self:
        if not mark.exists():
            return cls()
        return cls(read_json_object(mark).get("format", 0) if mark.stat().st_size else 0)

    @property
    def scales(self) -> dict[str, Any]:
        """The scales whose usual values have changed since."""
        laptop = {0: _FIRST_LAPTOP_SCALE, 1: _SECOND_LAPTOP_SCALE}.get(self.version)
        return {"laptop": laptop} if laptop else {}

    def without_removed(self, pretrain: dict[str, Any]) -> dict[str, Any]:
        """A table of the study's file, less the settings that no longer exist."""
        removed = ["edition"] if self.version < 2 else []
        return {name: value for name, value in pretrain.items() if name not in removed}

    def settings(self, pretrain: dict[str, Any]) -> dict[str, Any]:
        """An arm's pre-training settings, with any defaults that have changed written out."""
        settings = self.without_removed(pretrain)
        if self.version < 2 and settings.get("recipe", "default") == "default":
            settings = {"dropout": 0.0} | settings
        if self._edition(pretrain) == 1:
            settings |= first_recipe(PretrainSettings.of(settings))
        return settings

    def key_extras(self, pretrain: dict[str, Any]) -> dict[str, Any]:
        """What the keys of an arm's runs hold that today's do not."""
        return {"edition": 2} if self._edition(pretrain) == 2 else {}

    def _edition(self, pretrain: dict[str, Any]) -> int | None:
        is_default = pretrain.get("recipe", "default") == "default"
        if self.version == 0:
            return pretrain.get("edition", 1)
        if self.version == 1:
            return pretrain.get("edition", 2 if is_default else None)
        return None


NO_MIGRATION = Migration()
