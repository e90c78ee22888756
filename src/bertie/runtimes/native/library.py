"""Loading the kernels that suit this CPU, and the types that `c/steps.h` and `c/run.c` declare."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from importlib import import_module
from pathlib import Path

from bertie.notes import warn
from bertie.runtimes.native.compiling import INSTRUCTION_SETS, library_in

Kind = IntEnum("Kind", "EMBED NORM QUANTISE LINEAR ATTEND AVERAGE TAKE EMIT", start=0)
ACTIVATION_CODES = ("linear", "gelu", "gelu_tanh", "relu", "tanh")
BYTES_AT = 16  # in a quantised row, counted in floats


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Buffer(ctypes.Structure):
    _fields_ = _fields(c_int64, "start stride width")


class Step(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "kind pruned"),
        *_fields(Buffer, "source out other"),
        *_fields(c_void_p, "words positions segments gain bias"),
        ("epsilon", c_float),
        *_fields(c_void_p, "usual outliers"),
        *_fields(c_int64, "exact zero"),
        ("least_scale", c_float),
        ("fours", c_int64),
        *_fields(c_void_p, "weights exact_weights scales sums"),
        *_fields(c_int64, "activation heads"),
        ("share", c_float),
        *_fields(c_int64, "rows_are_tokens output"),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("steps", c_void_p),
        *_fields(c_int64, "step_count part_tokens sequences"),
        *_fields(c_void_p, "ids segments positions offsets rows row_offsets scratch outputs"),
        *_fields(c_int64, "taken done"),
    )


class Library:
    """One instruction set's kernels. A call of `run` releases the GIL."""

    def __init__(self, path: Path) -> None:
        loaded = ctypes.CDLL(str(path))
        self.name = path.stem.removeprefix("kernels-")
        self.panel = c_int64.in_dll(loaded, "panel").value
        self.largest_weight = c_int64.in_dll(loaded, "largest_weight").value
        self.run = loaded.run
        self.run.argtypes, self.run.restype = (ctypes.POINTER(Call), c_void_p), None


def runnable_here() -> list[str]:
    """The instruction sets of this CPU, the quickest first."""
    has = import_module("numpy._core._multiarray_umath").__cpu_features__
    return [name for name, each in INSTRUCTION_SETS.items() if all(map(has.get, each.features))]


@cache
def installed_library() -> Library | None:
    paths = [library_in(Path(__file__).parent, name) for name in runnable_here()]
    for path in filter(Path.exists, paths):
        try:
            return Library(path)
        except (OSError, ValueError, AttributeError) as error:
            warn(f"Going on without {path.name}, which does not load ({error}).")
    return None
