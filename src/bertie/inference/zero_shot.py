"""Classifying with an embedding model and the names of the classes, with no training."""

from collections.abc import Sequence

from bertie.batch import Array
from bertie.datasets.descriptions import named_classes, require_words
from bertie.errors import ModelError
from bertie.formats.tables.records import Record
from bertie.inference.predictor import Predictor, decode_all
from bertie.model.folder import ModelFolder
from bertie.tasks.embed import Embed


def class_names(folder: ModelFolder, is_trained: bool, classes: Sequence[str]) -> list[Record]:
    """The texts that stand for the classes. Refuses a model that could not read them."""
    if is_trained:
        raise ModelError(
            f"{folder.name} has been trained for labels of its own. Leave out --classes, or use "
            "an embedding model, such as e5-small."
        )
    if not folder.is_embedder:
        raise ModelError(
            f"{folder.name} was not trained to embed, so it cannot tell what the classes mean. "
            "Use an embedding model, such as e5-small."
        )
    require_words(names := named_classes(classes))
    return names


def vectors_of(predictor: Predictor, records: Sequence[Record]) -> Array:
    assert isinstance(predictor.task, Embed)
    items = predictor.task.encode(records, predictor.tokenizer)
    return decode_all(predictor.task, items, predictor.run(items)).columns["embedding"]
