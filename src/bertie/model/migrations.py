"""What earlier releases stored in a model's folder, turned into today's form."""

from typing import Any

from bertie.model.hub import ONNX_FILE, WEIGHT_FILES


def migrated_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json, as this release would have written them."""
    settings = dict(stored.get("bertie", {}))
    # Release 0.2.0 recorded the SHA-256 of the weights alone, and not of each file.
    if not (sha := settings.pop("weights_sha", None)):
        return stored
    weights = ONNX_FILE if settings.get("export") else WEIGHT_FILES[0]
    settings["files"] = settings.get("files", {}) | {weights: sha}
    return stored | {"bertie": settings}
