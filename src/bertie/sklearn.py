"""A classifier and an embedder for scikit-learn's pipelines, cross-validation and searches."""

import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from bertie.batch import Array
from bertie.errors import InputError, counted, listed
from bertie.formats.tables.labels import label_key, spelt_as_in
from bertie.formats.tables.table import cell_text
from bertie.notes import note, quiet
from bertie.settings import PathLike
from bertie.workflows.finetune.workflow import finetune
from bertie.workflows.predict import embed, load

__all__ = ["Classifier", "Embedder"]


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Learns one label for each text, or for each pair of texts, with `bertie.finetune`.

    With `feature`, X is a data frame: those are its side columns, and the others its texts.
    `settings` holds any of its other settings. After `fit`, `model_` is the `bertie.Model`.
    """

    def __init__(
        self,
        model: PathLike = "auto",
        *,
        method: str | None = None,
        seed: int = 0,
        max_length: int | None = None,
        class_weights: bool = False,
        epochs: float | None = None,
        lr: float | None = None,
        device: str = "auto",
        feature: list[str] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.method, self.seed, self.max_length = model, method, seed, max_length
        self.class_weights, self.epochs, self.lr = class_weights, epochs, lr
        self.device, self.feature, self.settings = device, feature, settings

    def fit(self, X: Any, y: Any) -> Self:
        inputs, y = self._rows(X), column_or_1d(y, warn=True)
        check_consistent_length(inputs, y)
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        names = [" ".join(str(label).split()) for label in classes]
        # bertie would merge labels that differ only in case, which scikit-learn keeps apart.
        if len(set(map(label_key, names)) - {""}) < len(names):
            names = [str(number) for number in range(len(names))]
        rows = [row | {"label": names[n]} for row, n in zip(inputs, numbers, strict=True)]
        if empty := [
            n for n, row in enumerate(inputs) if not any(map(str.strip, map(str, row.values())))
        ]:
            note(f"Left out {counted(len(empty), 'row')} without a text, from row {empty[0]}.")
            rows = [rows[n] for n in np.setdiff1d(np.arange(len(rows)), empty)]
        settings: dict[str, Any] = {"report": False, "baseline": False, "missing_label": "none"}
        settings |= self.get_params() | (self.settings or {})
        del settings["settings"]
        with quiet():
            model = finetune(rows, task="classify", **settings)
        # Only now, so that a fit which is refused leaves the last one as it was.
        self.model_, self.classes_ = model, classes
        self._names = [spelt_as_in(self.model_.labels, name) for name in names]
        return self

    def predict_proba(self, X: Any) -> Array:
        check_is_fitted(self)
        predictions = self._predictions(X)
        scores = [[row["scores"][name] for name in self._names] for row in predictions]
        return np.array(scores).reshape(-1, len(self._names))

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        numbers = {name: number for number, name in enumerate(self._names)}
        return self.classes_[[numbers[row["label"]] for row in self._predictions(X)]]

    def _predictions(self, X: Any) -> Any:
        return self.model_.predict(self._rows(X) if self.feature else _inputs(X))

    def _rows(self, X: Any) -> list[dict[str, Any]]:
        if missing := [
            name for name in self.feature or () if name not in getattr(X, "columns", ())
        ]:
            raise InputError(f"X should be a data frame with the column {listed(missing)}.")
        texts = _inputs(X.drop(columns=self.feature) if self.feature else X)
        rows = [
            {"text": x} if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in texts
        ]
        for name in self.feature or ():
            for row, cell in zip(
                rows, X[name].astype(object).where(X[name].notna(), None), strict=True
            ):
                row[name] = cell
        return rows

    def __getstate__(self) -> dict[str, Any]:
        """The model's files go along, so that a pickle works on another machine."""
        state = dict(vars(self))
        if state.pop("model_", None) is not None:
            state.pop("_folder", None)
            folder = self.model_.path
            state["_files"] = {
                path.relative_to(folder).as_posix(): path.read_bytes()
                for path in folder.rglob("*")
                if path.is_file()
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"feature": None} | state)  # which a pickle of release 0.3.0 lacks
        if files := self.__dict__.pop("_files", None):
            self._folder = tempfile.TemporaryDirectory(prefix="bertie-", ignore_cleanup_errors=True)
            for name, content in files.items():
                path = Path(self._folder.name, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            self.model_ = load(Path(self._folder.name), device=self.device)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array = True, True
        return tags


class Embedder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns texts into vectors, with `bertie.embed`. It learns nothing."""

    def __init__(
        self,
        model: PathLike = "minilm",
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_length: int | None = None,
        int8: bool = False,
        device: str = "auto",
    ) -> None:
        self.model, self.pooling, self.normalize = model, pooling, normalize
        self.max_length, self.int8, self.device = max_length, int8, device

    def fit(self, X: Any, y: Any = None) -> Self:
        self.model_ = load(self.model)
        return self

    def set_params(self, **params: Any) -> Self:
        """It needs no `fit`, so another `model` takes effect at once."""
        if "model" in params and hasattr(self, "model_"):
            del self.model_
        return super().set_params(**params)

    def transform(self, X: Any) -> Array:
        if self.pooling in ("none", "words"):
            raise InputError("An Embedder gives one vector a text. Use mean, cls or max pooling.")
        settings = self.get_params()
        model = settings.pop("model")
        return embed(getattr(self, "model_", model), _inputs(X), **settings)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        return np.array([f"embedder{n}" for n in range(self.transform([""]).shape[1])], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array = True, True
        tags.requires_fit = False
        return tags


def _inputs(X: Any) -> list[Any]:
    """Texts from a list or one column, and pairs from two columns. A missing text is empty."""
    table = np.asarray(X, dtype=object)
    if table.ndim not in (1, 2) or table.shape[1:] not in ((), (1,), (2,)):
        raise InputError("X takes a list or a column of texts, or two columns of pairs.")
    rows = [tuple(map(cell_text, row)) for row in (table[:, None] if table.ndim == 1 else table)]
    return [row[0] if len(row) == 1 else row for row in rows]
