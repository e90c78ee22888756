"""The commands that run a model, as functions. Each takes a loaded model or a model's name."""

from collections.abc import Mapping
from typing import Any

from bertie.formats.sources import Source
from bertie.inference.model import Model
from bertie.scoring.metrics import Metrics
from bertie.settings import PathLike


def load(model: PathLike, **settings: Any) -> Model:
    """Opens a folder, a Hub name or a short name. `settings` become the model's defaults."""
    return Model(model, **settings)


def predict(model: Model | PathLike, inputs: Any = None, **settings: Any) -> Any:
    """See `Model.predict`."""
    return _loaded(model, settings).predict(inputs, **settings)


def evaluate(model: Model | PathLike, data: Source, **settings: Any) -> Metrics:
    """See `Model.evaluate`."""
    return _loaded(model, settings).evaluate(data, **settings)


def embed(model: Model | PathLike, inputs: Any = None, **settings: Any) -> Any:
    """See `Model.embed`."""
    return _loaded(model, settings).embed(inputs, **settings)


def search(model: Model | PathLike, queries: Any = None, **settings: Any) -> Any:
    """See `Model.search`."""
    return _loaded(model, settings).search(queries, **settings)


def _loaded(model: Model | PathLike, settings: Mapping[str, Any]) -> Model:
    if isinstance(model, Model):
        return model
    return Model(model, subfolder=settings.get("subfolder"), revision=settings.get("revision"))
