"""Writing a model folder, in place of any model that is there."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bertie.errors import InputError, NotFiniteError, listed
from bertie.files import file_sha, keep_permissions, read_json, write_json
from bertie.model.config import OWN_MODEL_TYPE, EncoderConfig
from bertie.model.families import BERT
from bertie.model.folder import EXACT_BIAS, FILE_SHAS, FORMAT_VERSION, LOGITS_BIAS, RUN_NAME
from bertie.model.hub import (
    BPE_FILES,
    ONNX_FILE,
    SCOPE_FILE,
    SENTENCE_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
)
from bertie.model.mean_layer import is_lifted, lifted, with_mean_layer
from bertie.model.names import Names, Tensors
from bertie.model.tokenizer import Tokenizer
from bertie.model.weights import write_weights
from bertie.notes import note
from bertie.staging import files_in, staged_folder

REPORT_NAME, LOG_NAME, CARD_NAMES = "report.html", "metrics.jsonl", ("README.md", "MODEL_CARD.md")
CARD_MARK = "<!-- written by bertie -->"
_MODEL_FILES = (
    "config.json",
    ONNX_FILE,
    SCOPE_FILE,
    *WEIGHT_FILES,
    *TOKENIZER_FILES,
    *SENTENCE_FILES,
)
# Beside a config.json, these are parts of its model too, whichever program saved it.
_OTHER_PARTS = (
    *(*BPE_FILES, "spiece.model", "sentencepiece.bpe.model"),
    *("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin"),
    *("tf_model.h5", "flax_model.msgpack", "training_args.bin"),
    *(RUN_NAME, REPORT_NAME),
)


def claim_folder(out: Path, overwrite: bool, also: Sequence[str] = ()) -> None:
    """Fails, before any work is done, if a model in `out` would replace anything unasked."""
    present = [name for name in (*also, *_MODEL_FILES) if (out / name).exists()]
    if present and not overwrite:
        raise InputError(
            f"{out} already holds {listed(present, 3)}. Choose another --out, or "
            "replace it with --overwrite."
        )


def write_folder(
    out: Path,
    config: EncoderConfig,
    task_config: Mapping[str, Any],
    tokenizer: Tokenizer,
    tensors: Tensors,
    more_files: Mapping[str, bytes] | None = None,
) -> None:
    """Writes a model. One already there is untouched until the new one is whole on disk."""
    if broken := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise NotFiniteError(
            f"The weights {listed(broken, 2)} are not finite, so the model is not saved. Check "
            "the labels for huge numbers, or try a lower --lr."
        )
    family = config.family
    is_probe = config.probe_pooler
    if is_lifted(config):
        tensors = lifted(config, tensors, 1)
        config = replace(config, pooler_act=family.fixed["pooler_act"])
    config, tensors = with_mean_layer(config, tensors)
    if is_probe and config.variations:
        note(
            f"transformers has no {config.model_type} classifier that reads the mean of the "
            "tokens, so this folder is for bertie and its exports. For one that transformers "
            "loads, use --method=full."
        )
    stored = {"model_type": config.model_type, **config.to_json(), "dtype": "float32"}
    stored |= task_config
    architecture = task_config["architectures"][0]
    stored["architectures"] = [architecture.replace("Bert", family.classes, 1)]
    stored["bertie"] = {"format": FORMAT_VERSION, **task_config["bertie"]}
    stored["bertie"].pop("mean_layer", None)
    stored["bertie"] |= {"mean_layer": True} if is_probe else {}
    if offset := stored["bertie"].get("target_offset"):
        # Other programs get the whole bias, as nearly as float32 holds it.
        stored["bertie"][EXACT_BIAS] = bias = float(tensors[LOGITS_BIAS][0])
        tensors = tensors | {LOGITS_BIAS: np.array([offset + bias], np.float32)}
    if config.variations:
        stored |= {"model_type": OWN_MODEL_TYPE}
        stored["bertie"]["variations"] = config.variations
    if stored["model_type"] == OWN_MODEL_TYPE and family is not BERT:
        stored["bertie"]["family"] = config.model_type
    with staged_model(out) as staging:
        write_weights(staging, Names(config, architecture), tensors)
        for name, content in (more_files or {}).items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
        # transformers cuts texts at the tokeniser's limit, and has no windows for tags.
        settings = stored["bertie"]
        has_limit = "problem_type" in stored and "max_length" in settings
        cuts = settings.get("long_text") == "cut" or has_limit
        limit = settings["max_length"] if cuts else config.max_position_embeddings
        tokenizer = tokenizer.with_prefix_space() if settings.get("one_by_one") else tokenizer
        tokenizer.save(staging, limit, config)
        write_config(staging, stored)
        for path in staging.glob("*.safetensors"):
            keep_permissions(staging / "config.json", path)  # safetensors makes its files private


def write_config(staging: Path, stored: Mapping[str, Any]) -> None:
    """Writes config.json with each other file's SHA-256, by which a reader knows a whole copy."""
    shas = {n: file_sha(staging / n) for n in files_in(staging) if n != "config.json"}
    write_json(staging / "config.json", {**stored, "bertie": stored["bertie"] | {FILE_SHAS: shas}})


def staged_model(out: Path) -> AbstractContextManager[Path]:
    """A scratch folder, whose files replace the model in `out` only if the block finishes."""
    return staged_folder(out, "config.json", model_files(out))


def model_files(folder: Path) -> list[str]:
    """The files of the model in a folder, with its snapshots and all that describes it."""
    paths = [folder / name for name in _MODEL_FILES]
    if (folder / "config.json").exists():
        paths += [path for pattern in _OTHER_PARTS for path in folder.glob(pattern)]
        paths += filter(is_our_card, (folder / name for name in CARD_NAMES))
        if (folder / RUN_NAME).exists():
            paths.append(folder / LOG_NAME)
        with suppress(InputError, KeyError, TypeError):  # if it has none, or they are damaged
            modules = [folder / module["path"] for module in read_json(folder / "modules.json")]
            modules = [module for module in modules if module.resolve().parent == folder.resolve()]
            paths += [module / name for module in modules for name in _MODEL_FILES]
        paths += [folder / name for name in snapshot_files(folder)]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def snapshot_files(folder: Path) -> list[str]:
    """The files of the models that a pre-training run saved on its way."""
    return [
        f"snapshots/{config.parent.name}/{name}"
        for config in folder.glob("snapshots/*/config.json")
        if config.is_file() and b'"pretraining"' in config.read_bytes()
        for name in model_files(config.parent)
    ]


def is_our_card(path: Path) -> bool:
    return path.is_file() and CARD_MARK.encode() in path.read_bytes()
