"""How many threads this process should use."""

import math
import os
from pathlib import Path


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
