"""What earlier releases stored in a model's folder, turned into today's form."""

from typing import Any

from bertie.model.hub import ONNX_FILE, WEIGHT_FILES


def migrated_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json, as this release would have written them."""
    if not (settings := dict(stored.get("bertie", {}))):
        return stored
    # Release 0.2.0 recorded the SHA-256 of the weights alone, and not of each file.
    if sha := settings.pop("weights_sha", None):
        weights = ONNX_FILE if settings.get("export") else WEIGHT_FILES[0]
        settings["files"] = settings.get("files", {}) | {weights: sha}
    # In release 0.1.0, a tagger's words were the tokeniser's own.
    if settings.get("task") == "tag":
        settings.setdefault("tokenizer_words", True)
    return stored | {"bertie": settings}
