"""Compiling the kernels, as one library for each instruction set. It needs only Python itself."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "c"


class InstructionSet(NamedTuple):
    machines: tuple[str, ...]
    flags: tuple[str, ...]
    features: tuple[str, ...]  # that the CPU must have, by NumPy's names


_X86, _ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
# The quickest comes first.
INSTRUCTION_SETS = {
    "avx512-vnni": InstructionSet(
        _X86, ("-mavx512f", "-mavx512vnni", "-mfma"), ("AVX512F", "AVX512VNNI", "FMA3")
    ),
    "avx2": InstructionSet(_X86, ("-mavx2", "-mfma"), ("AVX2", "FMA3")),
    "arm-dotprod": InstructionSet(_ARM, ("-march=armv8.2-a+dotprod",), ("ASIMDDP",)),
}
_FLAGS = ("-std=c11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wextra", "-shared")
_POSIX_FLAGS = ("-fPIC", "-fvisibility=hidden", "-lm")
# MinGW misaligns the vectors that it spills (GCC bug 54412). Without this cure, nothing is built.
_WINDOWS_FLAGS = ("-Wa,-muse-unaligned-vector-move",)


def library_in(folder: Path, name: str) -> Path:
    return folder / f"kernels-{name}{'.dll' if os.name == 'nt' else '.so'}"


def compile_kernels(name: str, folder: Path, flags: Sequence[str] = ()) -> Path:
    """Compiles an instruction set's library, or the `plain` one. Only GCC and Clang can."""
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    compiler = shlex.split(os.environ.get("CC") or found, posix=os.name != "nt")
    own = () if name == "plain" else INSTRUCTION_SETS[name].flags
    sources = [SOURCES / "run.c", SOURCES / ("plain.c" if name == "plain" else "vector.c")]
    path, system = library_in(folder, name), _WINDOWS_FLAGS if os.name == "nt" else _POSIX_FLAGS
    command = [*compiler, *sources, "-o", path, *_FLAGS, *system, *own, *flags]
    subprocess.run(list(map(str, command)), check=True)
    return path


def compile_for_this_platform(folder: Path) -> list[Path]:
    """The libraries that could be compiled. Without any, int8 runs on ONNX Runtime."""
    built = []
    for name, instructions in INSTRUCTION_SETS.items():
        if platform.machine().lower() in instructions.machines:
            try:
                built.append(compile_kernels(name, folder))
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"bertie is built without its {name} kernels: {error}")
    return built
