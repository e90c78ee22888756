"""What a run from an earlier release went by, written out in today's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.splitting import Fold, Separation
from bertie.formats.tables.records import Record

# Each sentence had a window centred on it, with no [SEP] after it. No model's cosines were
# stretched, and no class was taken for rare.
_EARLIER_FIELDS: dict[str, dict[str, Any]] = {
    "tag": {"shared_windows": False, "marks_sentences": False},
    "classify": {"least_spread": 0.0, "rare_labels": []},
}
# The strategy has the first four, and the unlabelled rows among the extras were chosen otherwise.
_REPLACED = ("method", "start", "effort", "folds", "extras")


def migrated_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's identity. Up to release 0.3.0 it had no `separation`, and no `strategy`."""
    if "separation" in identity or not ("task" in identity or "teacher" in identity):
        return dict(identity)
    # Release 0.2.0 left scored rows in fine-tuning, and 0.3.0 took them out of it.
    keeps = identity.get("keep_overlap", "teacher" not in identity)
    migrated = {**identity, "separation": "exact, shared" if keeps else "exact"}
    migrated.pop("keep_overlap", None)
    if not isinstance(identity.get("task"), dict):
        return migrated
    migrated = {name: value for name, value in migrated.items() if name not in _REPLACED}
    return migrated | {"strategy": _strategy(identity)}


def _strategy(identity: Mapping[str, Any]) -> dict[str, Any]:
    """As much of a strategy as the run recorded. The rest follows from its rows."""
    start, fields = identity.get("start") or {}, identity["task"]["bertie"]
    method, effort = identity.get("method", "full"), identity.get("effort")  # 0.1.0 had no probes
    if "effort" not in identity and method == "auto":
        # Release 0.2.0 went on from a probe in every layer, with the model's own dropout.
        planned = {name: identity[name] for name in ("steps", "batch_size", "lr")}
        effort = {"frozen": 0, "dropout": None, **planned}
    winner = {"model": start.get("model"), "layers": start.get("layers")}
    return {
        "winner": winner | {"method": method, "training_budget": effort},
        "optimism": start.get("optimism", 0.0),
        "task_fields": {"sentences_beyond": None}
        | _EARLIER_FIELDS.get(fields["task"], {})
        | fields,
    }


def separation_of(identity: Mapping[str, Any]) -> Separation:
    """How a run keeps rows apart, from its migrated identity. A new one has none."""
    name = identity.get("separation", Separation.name)
    return Separation() if name == Separation.name else _ExactSeparation(name)


def exact_key(record: Record) -> tuple[str, ...]:
    """What made two records copies, up to release 0.3.0."""
    parts = (record.text, record.pair or "", *record.choices)
    return tuple(" ".join(part.casefold().split()) for part in parts)


class _ExactSeparation(Separation):
    """A training row gave way to an exact copy that was scored."""

    def __init__(self, name: str) -> None:
        self.name = name

    def copies(self, records: Sequence[Record]) -> Array:
        numbers: dict[tuple[str, ...], int] = {}
        return np.array([numbers.setdefault(exact_key(r), len(numbers)) for r in records], np.int64)

    def apart(
        self, training: Sequence[Record], valid: Sequence[Record], tested: Sequence[Record]
    ) -> Fold:
        scored = set(map(exact_key, (*valid, *tested))) if self.name == "exact" else set()
        is_kept = [exact_key(record) not in scored for record in training]
        return Fold(np.flatnonzero(is_kept), np.arange(len(valid)))
