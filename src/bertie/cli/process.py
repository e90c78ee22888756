"""Settings of the whole process, which a command may change and a library must not."""

import ctypes
import io
import os
import platform
import sys

from bertie.cpu import cpu_quota

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_process() -> None:
    keep_freed_memory()
    if quota := cpu_quota():
        # torch would start a thread for each of the host's cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))
    # Results are JSON, which is UTF-8 whatever the console's own encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step faults it in again."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
