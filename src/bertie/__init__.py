"""Train a BERT model on your texts, learn how good it is, and use it.

The public API is what `__all__` names here, in `bertie.nn` and in `bertie.sklearn`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertie.errors import (
    BadRowsError,
    BertieError,
    DistillError,
    DivergedError,
    ExportError,
    InputError,
    ModelError,
    TrainingError,
    WorseModelError,
)
from bertie.version import __version__ as __version__

if TYPE_CHECKING:
    from bertie.inference.model import Model
    from bertie.model.config import EncoderConfig
    from bertie.serving.server import serve
    from bertie.workflows.check import check
    from bertie.workflows.convert import convert
    from bertie.workflows.distill.workflow import distill
    from bertie.workflows.export import export
    from bertie.workflows.finetune.workflow import finetune
    from bertie.workflows.glue import glue
    from bertie.workflows.inspect import inspect
    from bertie.workflows.predict import embed, evaluate, load, predict, search
    from bertie.workflows.prepare import prepare, vocab
    from bertie.workflows.pretrain.workflow import pretrain
    from bertie.workflows.review.workflow import review
    from bertie.workflows.score import score
    from bertie.workflows.studies.study import study

__all__ = [
    "BadRowsError",
    "BertieError",
    "DistillError",
    "DivergedError",
    "EncoderConfig",
    "ExportError",
    "InputError",
    "Model",
    "ModelError",
    "TrainingError",
    "WorseModelError",
    "check",
    "convert",
    "distill",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "glue",
    "inspect",
    "load",
    "predict",
    "prepare",
    "pretrain",
    "review",
    "score",
    "search",
    "serve",
    "study",
    "vocab",
]

# Imported on first use, so that `import bertie` and `--help` stay instant.
_HOMES = {
    "EncoderConfig": "model.config",
    "Model": "inference.model",
    "distill": "workflows.distill.workflow",
    "finetune": "workflows.finetune.workflow",
    "pretrain": "workflows.pretrain.workflow",
    "review": "workflows.review.workflow",
    "serve": "serving.server",
    "study": "workflows.studies.study",
    "vocab": "workflows.prepare",
    **dict.fromkeys(("embed", "evaluate", "load", "predict", "search"), "workflows.predict"),
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "sklearn"):
        return import_module(f"bertie.{name}")
    if name in __all__:
        return getattr(import_module("bertie." + _HOMES.get(name, f"workflows.{name}")), name)
    raise AttributeError(f"module 'bertie' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "nn", "sklearn", "__version__"]
