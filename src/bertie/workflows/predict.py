"""The commands that run a model, as functions. Each takes a loaded model or a model's name."""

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
    return _loaded(model).predict(inputs, **settings)


def evaluate(model: Model | PathLike, data: Source, **settings: Any) -> Metrics:
    """See `Model.evaluate`."""
    return _loaded(model).evaluate(data, **settings)


def embed(model: Model | PathLike, inputs: Any = None, **settings: Any) -> Any:
    """See `Model.embed`."""
    return _loaded(model).embed(inputs, **settings)


def _loaded(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else Model(model)
