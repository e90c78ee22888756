"""The pre-training recipes, which are files of settings, and how the user's own go over them."""

import tomllib
from dataclasses import asdict, replace
from importlib.resources import files
from typing import Any

from bertie.errors import InputError
from bertie.model.config import POSITION_DIMENSIONS, VARIATIONS, EncoderConfig
from bertie.model.families import BERT
from bertie.notes import note
from bertie.settings import MASKING, PAIRED_FORMATS, SHAPE, PretrainSettings, flag
from bertie.workflows.finetune.recipes import size_ratio

DEFAULT_SIZE = "base"
_LARGEST_SMALL_MODEL = EncoderConfig.of_size("mini")
_SMALL_MODELS_FACTOR = 1.75  # of the rate, which their slow climb allows
# What a recipe's file need not repeat.
_BERT = {"mask_rate": 0.15, "mask_mix": [0.8, 0.1, 0.1], "whole_word_masking": False}
# To give one of a group is to replace all that the recipe says of it.
_GROUPS = (
    ("epochs", "max_steps", "max_tokens", "max_minutes"),
    ("max_length", "lengths", "length_shares"),
    ("batch_size", "batch_tokens"),
)
# The paper goes from 1e-4 for a new model to 2e-5 for a trained one.
_CONTINUING_SLOWDOWN = 5
_SWITCHES = tuple(name for name in VARIATIONS if name != "causal")


def read_recipe(name: str) -> dict[str, dict[str, Any]]:
    return tomllib.loads(files("bertie").joinpath(f"recipes/{name}.toml").read_text("utf-8"))


def architecture_of(given: PretrainSettings, existing: EncoderConfig | None) -> EncoderConfig:
    """The model to train: `existing`, or a new one. Its vocabulary is not known yet."""
    named = read_recipe(given.architecture or given.recipe)["architecture"]
    changed = {n: value for n in (*SHAPE, *_SWITCHES) if (value := getattr(given, n)) is not None}
    if existing is None:
        sized = {name: value for name, value in named.items() if not (given.size and name in SHAPE)}
        architecture = sized | changed | {"causal": given.objective == "left-to-right"}
        architecture["embedding_size"] = architecture.get("embedding_size") or None
        return EncoderConfig.of_size(given.size or DEFAULT_SIZE, **architecture)
    if changed or given.architecture:
        name = min(changed, default="architecture")
        raise InputError(f"--model has its own architecture. Leave out {flag(name)}.")
    if given.objective and existing.causal != (given.objective == "left-to-right"):
        kind = "left-to-right" if existing.causal else "masked"
        raise InputError(f"--model is a {kind} model, and stays one. Leave out --objective.")
    if named:
        note(f"The model keeps its architecture. Only the training of {given.recipe} applies.")
    return existing


def with_recipe(given: PretrainSettings, config: EncoderConfig) -> PretrainSettings:
    """The settings, with the recipe's wherever the user gave none."""
    stated = {name: value for name, value in asdict(given).items() if value is not None}
    recipe = _unless_given(_BERT | _training(given, config), stated)
    if config.causal:
        recipe = {name: value for name, value in recipe.items() if name not in MASKING}
        recipe |= {"objective": "left-to-right", "sentence_loss": "none"}
    if config.family is not BERT and recipe["sentence_loss"] != "none":
        recipe["sentence_loss"] = config.family.pair_loss or "none"
    if given.model is not None and "lr" in recipe:
        recipe["lr"] /= _CONTINUING_SLOWDOWN
    if given.init == "neighbours" and not config.can_start_on_neighbours:
        raise InputError(
            "--init neighbours needs learned positions as wide as the layers, a width of 32 and "
            "heads of 16. Use --init=paper."
        )
    if "lengths" in recipe:
        shares = dict(zip(recipe["lengths"], recipe.get("length_shares", [1.0]), strict=True))
        fitted = fitted_lengths(shares, config.max_position_embeddings)
        recipe |= {"lengths": list(fitted), "length_shares": list(fitted.values())}

    # The loss and the format are separate choices, and the recipe's yields to the user's.
    loss, layout = given.sentence_loss, given.input_format
    if loss is None:
        loss = recipe["sentence_loss"] if layout is None or layout in PAIRED_FORMATS else "none"
    if layout is None:
        unpaired = recipe.get("input_format", "document-sentences")
        layout = unpaired if loss == "none" else "segment-pairs"
    recipe |= {"sentence_loss": loss, "input_format": layout}
    if layout == "sentence-pairs" and "batch_size" in recipe:
        # As in RoBERTa's comparison, the batch grows to hold as many tokens as full sequences.
        length = given.max_length or (given.lengths or recipe["lengths"])[0]
        recipe["batch_tokens"] = recipe.pop("batch_size") * length
    return replace(given, **{k: v for k, v in recipe.items() if getattr(given, k) is None})


def _training(given: PretrainSettings, config: EncoderConfig) -> dict[str, Any]:
    """The recipe's settings. The default one has more to say of a new model."""
    tables = read_recipe(given.recipe)
    if given.model is not None or given.recipe != "default":
        return tables["training"]
    training = tables["training"]
    # In a narrower model, the position would take too much of the words' room.
    suits = config.can_start_on_neighbours and config.hidden_size >= 4 * POSITION_DIMENSIONS
    if suits and config.dense_weights <= _LARGEST_SMALL_MODEL.dense_weights:
        training |= tables["small"] | {"lr": _SMALL_MODELS_FACTOR * usual_rate(config, True)}
        if given.schedule not in (None, training["schedule"]):
            training["warmup"] = tables["training"]["warmup"]
    return training | {"init": "neighbours" if suits else "paper"}


def usual_rate(config: EncoderConfig, is_new: bool) -> float:
    return (2e-4 if is_new else 4e-5) * size_ratio(config) ** 0.45


def overridden(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """Two tables of settings as one. One from `upper` replaces its whole group in `lower`."""
    return _unless_given(lower, upper) | upper


def _unless_given(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    replaced = {name for group in _GROUPS if upper.keys() & group for name in group}
    replaced |= set(SHAPE) if "size" in upper else set()
    return {name: value for name, value in lower.items() if name not in replaced}


def fitted_lengths(shares: dict[int, float], positions: int) -> dict[int, float]:
    """A recipe's lengths, each with its share of the budget, cut to what the model can hold."""
    fitted: dict[int, float] = {}
    for length, share in shares.items():
        fitted[min(length, positions)] = fitted.get(min(length, positions), 0) + share
    return fitted
