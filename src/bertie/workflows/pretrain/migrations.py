"""Going on with a pre-training run that an earlier release began.

Release 0.1.0 had another default recipe for a new model, which 0.2.0 offered as `edition = 1`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bertie.model.config import SIZES
from bertie.settings import PretrainSettings
from bertie.workflows.pretrain.budget import leaves_size_open
from bertie.workflows.pretrain.recipes import DEFAULT_SIZE, architecture_of, usual_rate


def first_recipe(given: PretrainSettings) -> dict[str, Any]:
    """The settings to add to `given`, so that it trains as in release 0.1.0."""
    if given.model is not None or given.recipe != "default":
        return {}
    config, has_budget = architecture_of(given, None), given.max_tokens or given.max_minutes
    defaults = {
        "size": DEFAULT_SIZE if has_budget and leaves_size_open(given) else None,
        "init": "paper",
        "sampled_words": 0,
        "mask_rate": None if config.causal else 0.15,
        "schedule": "linear",
        "warmup": 0.06,
        "lr": usual_rate(config, is_new=True),
    }
    return {k: v for k, v in defaults.items() if v is not None and getattr(given, k) is None}


def migrated_settings(given: PretrainSettings, stored: Mapping[str, Any]) -> PretrainSettings:
    """The settings with the defaults of the run being resumed, whose identity is `stored`."""
    if stored and given.operations_a_second is None:
        # Up to release 0.3.0 none was stored, and every card was taken to have the usual speed.
        given = replace(given, operations_a_second=stored.get("operations_a_second"))
    if given.dropout is None and given.model is None and given.recipe == "default":
        # Up to release 0.2.0, a new model had none however often it read its corpus.
        given = replace(given, dropout=stored.get("hidden_dropout_prob"))
    return replace(given, **first_recipe(given)) if _edition(stored) == 1 else given


def stored_size(stored: Mapping[str, Any]) -> str | None:
    """The size of the run being resumed. Release 0.2.0 chose it without regard to the corpus."""
    shape = tuple(stored.get(name) for name in ("num_hidden_layers", "hidden_size"))
    return next((size for size, own in SIZES.items() if own[:2] == shape), None)


def groups_copies(stored: Mapping[str, Any]) -> bool:
    """Up to release 0.3.0, a document was held out without its copies."""
    return not stored or "groups_copies" in stored


def migrated_identity(identity: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The identity as the resumed run spells it. It keeps its edition, for the next stop."""
    edition = _edition(stored)
    identity = identity | {"groups_copies": True} if groups_copies(stored) else identity
    if edition == 1 and not (identity["sampled_words"] or stored.get("sampled_words")):
        identity = identity | {"sampled_words": stored.get("sampled_words")}  # None and 0 mean all
    return identity | {"edition": edition} if edition else identity


def _edition(stored: Mapping[str, Any]) -> int | None:
    """The default recipe's edition. Release 0.1.0 recorded neither that nor `sampled_words`."""
    return 1 if stored and "sampled_words" not in stored else stored.get("edition")
