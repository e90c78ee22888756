"""The commands that run a model, as functions. Each takes a loaded model or a model's name."""

from collections.abc import Mapping
from typing import Any

from bertie.formats.sources import Source
from bertie.inference.model import Model
from bertie.settings import PathLike
from bertie.tasks.scoring.metrics import Metrics

_FEW_TEXTS, _FEW_CHARACTERS = 8, 10_000


def load(model: PathLike, **settings: Any) -> Model:
    """Opens a folder, a Hub name or a short name. `settings` become the model's defaults."""
    return Model(model, **settings)


def predict(model: Model | PathLike, inputs: Any = None, **settings: Any) -> Any:
    """See `Model.predict`."""
    return loaded_for(model, settings, inputs).predict(inputs, **settings)


def evaluate(model: Model | PathLike, data: Source, **settings: Any) -> Metrics:
    """See `Model.evaluate`."""
    return loaded_for(model, settings).evaluate(data, **settings)


def embed(model: Model | PathLike, inputs: Any = None, **settings: Any) -> Any:
    """See `Model.embed`."""
    return loaded_for(model, settings, inputs).embed(inputs, **settings)


def search(model: Model | PathLike, queries: Any = None, **settings: Any) -> Any:
    """See `Model.search`."""
    return loaded_for(model, settings).search(queries, **settings)


def loaded_for(model: Model | PathLike, settings: Mapping[str, Any], inputs: Any = None) -> Model:
    """A model for one call. For a few texts, its weights are read from the file where they lie."""
    if isinstance(model, Model):
        return model
    few = inputs if isinstance(inputs, list | tuple) else [inputs]
    is_little = len(few) <= _FEW_TEXTS and all(isinstance(x, str | tuple | Mapping) for x in few)
    place = {name: settings.get(name) for name in ("subfolder", "revision")}
    # Starting CUDA would take longer than the answer.
    if is_little and len(str(few)) < _FEW_CHARACTERS and settings.get("precision") is None:
        place["device"] = "cpu"
    return Model(model, prepack=not is_little, **place)
