"""The files by which sentence-transformers turns a model's hidden states into one vector."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bertie.batch import Array
from bertie.errors import ModelError, listed
from bertie.files import read_json, read_json_object
from bertie.model.weights import read_tensor_file

_POOLINGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}
_ACTIVATIONS = {
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "linear": "torch.nn.modules.linear.Identity",
}


@dataclass(frozen=True, eq=False)
class DenseModule:
    """A layer on the pooled vector."""

    weight: Array
    bias: Array | None = None
    activation: str = "linear"

    def __call__(self, x: Array) -> Array:
        x = x @ self.weight.T + (0 if self.bias is None else self.bias)
        if self.activation == "linear":
            return x
        return np.tanh(x) if self.activation == "tanh" else x.clip(min=0)


def read_reading(folder: Path) -> dict[str, Any]:
    """How the model reads a text, as fields of the embedding task."""
    stored = read_json_object(folder / "sentence_bert_config.json")
    usage = read_json_object(folder / "config_sentence_transformers.json")
    prompts = usage.get("prompts") or {}
    lengths = {side: stored.get(f"{side}_length") for side in ("query", "document")}
    return {
        "side_lengths": {side: length for side, length in lengths.items() if length},
        "lowercase": stored.get("do_lower_case", False),
        "prompts": prompts,
        "prompt": prompts.get(usage.get("default_prompt_name"), ""),
    }


def read_modules(folder: Path, name: str) -> dict[str, Any]:
    """How the model makes its vector, as fields of the embedding task."""
    stored = read_json_object(folder / "sentence_bert_config.json")
    usage = read_json_object(folder / "config_sentence_transformers.json")
    found: dict[str, Any] = {
        "dimensions": usage.get("truncate_dim") or stored.get("truncate_dim"),
        "similarity": usage.get("similarity_fn_name") or "cosine",
        "dense": (),
    }
    for module in read_json(folder / "modules.json"):
        kind, path = module["type"].rpartition(".")[2], folder / module["path"]
        if kind == "Pooling":
            found |= _read_pooling(read_json(path / "config.json"), name)
        elif kind == "Dense" and "pooling" in found and "normalize" not in found:
            found["dense"] += (_read_dense(path, name),)
        elif kind == "Normalize":
            found["normalize"] = True
        elif kind != "Transformer":
            raise _unsupported(name, f"a {kind} module")
    return found


def _read_pooling(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    prefix = "pooling_mode_"
    modes = [key.removeprefix(prefix) for key, on in options.items() if prefix in key and on]
    named = options.get("pooling_mode") or []
    modes += [named] if isinstance(named, str) else named
    ours = [short for short, long in _POOLINGS.items() if modes in ([short], [long])]
    if not ours:
        raise _unsupported(name, f"the pooling {listed(modes)}")
    return {"pooling": ours[0], "include_prompt": options.get("include_prompt", True)}


def _read_dense(folder: Path, name: str) -> DenseModule:
    options = read_json(folder / "config.json")
    wanted = options.get("activation_function", "Tanh").rpartition(".")[2]
    ours = [short for short, full in _ACTIVATIONS.items() if full.endswith(f".{wanted}")]
    reads_vector = options.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if not ours or options.get("use_residual") or not reads_vector:
        raise _unsupported(name, "an unusual Dense module")
    files = [folder / "model.safetensors", folder / "pytorch_model.bin"]
    stored = read_tensor_file(next((file for file in files if file.exists()), files[0]))
    tensors = {key: tensor.astype(np.float32) for key, tensor in stored.items()}
    return DenseModule(tensors["linear.weight"], tensors.get("linear.bias"), ours[0])


def _unsupported(name: str, what: str) -> ModelError:
    return ModelError(
        f"{name} makes its vectors with {what}, which bertie does not compute. To get the "
        "encoder's own vectors instead, choose a --pooling."
    )


def sentence_files(fields: Mapping[str, Any], hidden_size: int) -> dict[str, bytes]:
    """The files that say what the embedding task's `fields` do, in the form of every release."""
    dense: Sequence[DenseModule] = fields["dense"]
    kinds = ["Transformer", "Pooling"] + ["Dense"] * len(dense)
    kinds += ["Normalize"] if fields["normalize"] else []
    prompts = dict(fields["prompts"] or {})
    default = [name for name, text in prompts.items() if text and text == fields["prompt"]]
    modes = {f"pooling_mode_{long}": name == fields["pooling"] for name, long in _POOLINGS.items()}
    objects: dict[str, Any] = {
        "modules.json": [
            {"idx": number, "name": str(number), "path": f"{number}_{kind}" if number else ""}
            | {"type": f"sentence_transformers.models.{kind}"}
            for number, kind in enumerate(kinds)
        ],
        "sentence_bert_config.json": {
            "max_seq_length": fields["max_length"],
            "do_lower_case": fields["lowercase"],
            **{f"{side}_length": length for side, length in (fields["side_lengths"] or {}).items()},
        },
        "config_sentence_transformers.json": {
            "prompts": prompts,
            "default_prompt_name": next(iter(default), None),
            "similarity_fn_name": fields["similarity"],
        }
        | ({"truncate_dim": fields["dimensions"]} if fields["dimensions"] else {}),
        "1_Pooling/config.json": {
            "word_embedding_dimension": hidden_size,
            "include_prompt": fields["include_prompt"],
            **modes,
        },
    }
    files = {}
    for number, module in enumerate(dense, 2):
        objects[f"{number}_Dense/config.json"] = {
            "in_features": module.weight.shape[1],
            "out_features": module.weight.shape[0],
            "bias": module.bias is not None,
            "activation_function": _ACTIVATIONS[module.activation],
        }
        tensors = {"linear.weight": module.weight, "linear.bias": module.bias}
        kept = {key: np.ascontiguousarray(x) for key, x in tensors.items() if x is not None}
        files[f"{number}_Dense/model.safetensors"] = safetensors.numpy.save(kept, {"format": "pt"})
    return files | {name: json.dumps(value, indent=2).encode() for name, value in objects.items()}
