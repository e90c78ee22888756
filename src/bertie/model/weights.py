"""Tensors on disk: reading, writing and checking them as NumPy arrays."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from bertie.batch import Array
from bertie.errors import ModelError, counted, listed
from bertie.files import read_json_object
from bertie.model.config import EncoderConfig
from bertie.model.hub import SCOPE_FILE, WEIGHT_FILES
from bertie.model.names import Names, Tensors

_CAN_REPLACE_MAPPED = os.name == "posix"  # Windows cannot replace a file that is mapped


def read_weights(folder: Path, names: Names, mapped: bool = False) -> tuple[Tensors, list[str]]:
    """Every tensor that we know, in float32 and under our names, and the names of the others.

    If `mapped`, they may be read-only views of the file, for a caller that makes its own copy.
    """
    known: Tensors = {}
    unused = []
    for path in (*weight_files(folder), *folder.glob(SCOPE_FILE)):
        for name, tensor in read_tensor_file(path, mapped).items():
            if names.ours(name):
                if "float" not in tensor.dtype.name:
                    raise ModelError(f"{path} is quantised. Use the model's float weights.")
                known[name] = tensor.astype(np.float32, copy=False)
            elif not name.endswith(("position_ids", "token_type_ids")):  # mere counters
                unused.append(name)
    return names.from_stored(known), unused


def read_tensor_file(path: Path, mapped: bool = False) -> Tensors:
    try:
        return _read_pickle(path) if path.suffix == ".bin" else _read_safetensors(path, mapped)
    except Exception as error:  # a damaged file can fail in any way
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise ModelError(f"{path} cannot be read ({cause}). Fetch it again.") from error


def write_weights(folder: Path, names: Names, tensors: Mapping[str, Array]) -> None:
    files: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in names.to_stored(tensors).items():
        file = SCOPE_FILE if name.startswith("scope.") else WEIGHT_FILES[0]
        files[file][name] = np.ascontiguousarray(tensor)
    for file, stored in files.items():
        safetensors.numpy.save_file(stored, folder / file, metadata={"format": "pt"})


def check_tensors(
    shapes: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, Array],
    optional: tuple[str, ...],
    model_name: str,
    config: EncoderConfig,
) -> None:
    stored_name = Names(config).stored
    missing = [name for name in shapes if name not in tensors and not name.startswith(optional)]
    surplus = [name for name in tensors if name.startswith("encoder.") and name not in shapes]
    remedy = "Use the config.json and the weights that were saved together."
    for names, fault in ((missing, "lacks"), (surplus, "has no place in its config for")):
        if names:
            raise ModelError(
                f"{model_name} {fault} {counted(len(names), 'tensor')}: "
                f"{listed(map(stored_name, names), 4)}. {remedy}"
            )
    for name, shape in shapes.items():
        if name in tensors and tensors[name].shape != shape:
            raise ModelError(
                f"{model_name} stores {stored_name(name)} as {list(tensors[name].shape)}, but its "
                f"config asks for {list(shape)}. {remedy}"
            )


def weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        path = folder / name
        if path.exists() and path.suffix == ".json":
            shards = set(read_json_object(path).get("weight_map", {}).values())
            return [folder / shard for shard in sorted(shards)]
        if path.exists():
            return [path]
    raise ModelError(f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin.")


def _read_safetensors(path: Path, mapped: bool) -> Tensors:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)

    with safetensors.safe_open(path, "np") as file:  # which also checks the header
        views = _views(path) if mapped and _CAN_REPLACE_MAPPED else {}
        names = sorted(file.keys())
        return {name: views[name] if name in views else file.get_tensor(name) for name in names}


def _views(path: Path) -> Tensors:
    """The float32 tensors as views of the file. The library would copy each one."""
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    return {
        name: content[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in json.loads(content[8:start].tobytes()).items()
        if name != "__metadata__" and entry["dtype"] == "F32"
    }


def _read_pickle(path: Path) -> Tensors:
    import torch

    stored = torch.load(path, map_location="cpu", weights_only=True)
    return {
        name: (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        for name, tensor in stored.items()
    }
