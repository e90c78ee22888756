"""This process's share of the machine: its threads and its memory."""

import ctypes
import gc
import math
import os
import platform
import sys
import threading
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

# Held while a model loads. A fork waits for it, as its child would inherit a load that never ends.
LOADING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release
    )


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores that a container or an affinity mask allows, if that is fewer than the host's."""
    host = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    groups = root / "sys/fs/cgroup"
    own = [line[3:].strip("/") for line in _words(root / "proc/self/cgroup") if line[:3] == "0::"]
    # In cgroup v2 any ancestor may set the limit. Version 1 keeps its two numbers apart.
    leaf = Path(*own[:1])
    limits = [_words(groups / folder / "cpu.max") for folder in (leaf, *leaf.parents)]
    limits.append(
        _words(groups / "cpu/cpu.cfs_quota_us") + _words(groups / "cpu/cpu.cfs_period_us")
    )
    for limit in limits:
        if len(limit) == 2 and limit[0].isdecimal():
            allowed = min(allowed, math.ceil(int(limit[0]) / int(limit[1])))
    return allowed if allowed < host else None


def thread_count(wanted: int | None = None) -> int | None:
    """None leaves it to the runtime, which takes one for each physical core."""
    from_environment = os.environ.get("OMP_NUM_THREADS", "")
    return wanted or (int(from_environment) if from_environment.isdecimal() else 0) or cpu_quota()


def core_count(wanted: int | None = None) -> int:
    return thread_count(wanted) or os.cpu_count() or 1


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def keep_freed_memory() -> None:
    """Stops glibc handing each large tensor back to the kernel, to be faulted in a step later."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    gc.collect()
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    is_glibc = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if is_glibc else None
