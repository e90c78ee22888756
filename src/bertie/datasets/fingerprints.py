"""What a model has learnt from, so that no score counts those rows.

Fingerprints let their holder confirm a guessed text, or search for its words. So they lie beside
the model's folder, which is often shared, and not in it.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from bertie.batch import Array
from bertie.datasets.copies import Sketches, groups_of, sketched
from bertie.errors import InputError
from bertie.files import read_json_object, whole_file
from bertie.formats.tables.records import Record
from bertie.model.folder import FILE_SHAS
from bertie.notes import note

FORMAT_VERSION = 1
_ENDING = "-learnt.safetensors"

Fingerprints = Sequence[Sketches]  # of each run that led to a model


def are_learnt(records: Sequence[Record], fingerprints: Fingerprints) -> Array:
    """For each record, whether it is a near copy of one that has a fingerprint."""
    found = np.zeros(len(records), bool)
    for learnt, boilerplate in fingerprints:
        asked = sketched(records, boilerplate).values
        if asked.shape[1] == learnt.shape[1]:  # no single text is a copy of a pair
            groups = groups_of(np.concatenate([learnt, asked]))
            found |= np.isin(groups[len(learnt) :], groups[: len(learnt)])
    return found


def write_fingerprints(folder: Path, fingerprints: Fingerprints) -> None:
    path = folder.resolve().with_name(folder.resolve().name + _ENDING)
    arrays = {
        f"{number}.{name}": array
        for number, sketches in enumerate(fingerprints)
        for name, array in sketches._asdict().items()
    }
    try:
        with whole_file(path) as partial:
            partial.write_bytes(safetensors.numpy.save(arrays, _mark(folder)))
    except InputError:
        note(f"{path} cannot be written, so evaluate cannot tell which rows were learnt.")
    else:
        note(f"{path.name} tells evaluate which rows were learnt. Keep it, but do not share it.")


def read_fingerprints(folder: Path) -> Fingerprints:
    """Those of the very model in this folder, which may have been renamed. Else none."""
    mark = _mark(folder)
    for path in sorted(folder.resolve().parent.glob(f"*{_ENDING}")):
        with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
            if file.metadata() == mark:
                return [
                    Sketches(*(file.get_tensor(f"{number}.{name}") for name in Sketches._fields))
                    for number in range(len(file.keys()) // len(Sketches._fields))
                ]
    return []


def _mark(folder: Path) -> dict[str, str]:
    shas = read_json_object(folder / "config.json").get("bertie", {}).get(FILE_SHAS)
    model = hashlib.sha256(json.dumps(shas, sort_keys=True).encode()).hexdigest()
    return {"format": str(FORMAT_VERSION), "model": model}
