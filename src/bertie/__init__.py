"""BERT without padding: from a labelled file to a trained model to predictions.

The public API is what `__all__` names here and in `bertie.nn`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from bertie.config import EncoderConfig
    from bertie.errors import BadRowsError, BertieError, InputError, ModelError, TrainingError
    from bertie.workflows.check import check
    from bertie.workflows.finetune import finetune
    from bertie.workflows.glue import glue
    from bertie.workflows.model import Model
    from bertie.workflows.prepare import prepare, vocab
    from bertie.workflows.pretrain import pretrain
    from bertie.workflows.score import score
    from bertie.workflows.verbs import embed, evaluate, load, predict

__all__ = [
    "BadRowsError",
    "BertieError",
    "EncoderConfig",
    "InputError",
    "Model",
    "ModelError",
    "TrainingError",
    "check",
    "embed",
    "evaluate",
    "finetune",
    "glue",
    "load",
    "predict",
    "prepare",
    "pretrain",
    "score",
    "vocab",
]

# Searched in this order, on first use, so that `import bertie` and `--help` stay instant.
_HOMES = (
    "errors",
    "config",
    "workflows.verbs",
    "workflows.check",
    "workflows.finetune",
    "workflows.score",
    "workflows.glue",
    "workflows.prepare",
    "workflows.pretrain",
)


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("bertie.nn")
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"bertie.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'bertie' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "nn", "__version__"]
