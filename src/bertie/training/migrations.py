"""What a fine-tuning run from an earlier release went by, written out in today's terms."""

from collections.abc import Mapping
from typing import Any

# Each sentence had a window centred on it, with no [SEP] after it, and no model's cosines were
# stretched.
_EARLIER_FIELDS: dict[str, dict[str, Any]] = {
    "tag": {"shared_windows": False, "marks_sentences": False},
    "classify": {"least_spread": 0.0},
}


def migrated_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's identity, with the defaults of its release for what it does not state."""
    task = identity.get("task")
    if task is None:
        return dict(identity)
    # Release 0.2.0 left scored rows in training.
    migrated = {"keep_overlap": True, **identity}
    if isinstance(task, dict) and "method" not in identity:
        # Release 0.1.0 had no probes, and lower limits on the length.
        migrated["settings"] = {"method": "full", "max_length": task["bertie"]["max_length"]}
    elif isinstance(task, dict) and (task["bertie"]["task"], identity["method"]) == ("tag", "full"):
        # Release 0.2.0 had no probe for tags.
        migrated["settings"] = {"method": "full"}
    if isinstance(task, dict):
        earlier = _EARLIER_FIELDS.get(task["bertie"]["task"], {})
        migrated["task"] = task | {"bertie": earlier | task["bertie"]}
    if "effort" not in identity and identity.get("method") == "auto":
        # Release 0.2.0 went on from a probe in every layer, with the model's own dropout.
        planned = {name: identity[name] for name in ("steps", "batch_size", "lr")}
        migrated["effort"] = {"frozen": 0, "dropout": None, **planned}
    return migrated
