"""Settings of the whole process, which a command may change and a library must not."""

import atexit
import gc
import io
import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress

from bertie.cpu import cpu_quota, keep_freed_memory


def prepare_process(verb: str) -> None:
    if verb != "serve":  # whose memory has to follow its load
        keep_freed_memory()
    if verb in ("predict", "embed", "serve"):
        # Rows form no cycles, and looking for them every 700 objects takes a tenth of the time.
        gc.set_threshold(50_000)
    if threading.current_thread() is threading.main_thread():
        # As after Ctrl-C, scratch files are removed. Training and the server have their own ways.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    _keep_plots_out_of_home()
    if quota := cpu_quota():
        # torch would start a thread for each of the host's cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))
    # Results are JSON, which is UTF-8 whatever the console's own encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def _keep_plots_out_of_home() -> None:
    """Stops matplotlib listing the system's fonts in the home folder. Plots use only its own."""
    if "MPLCONFIGDIR" not in os.environ:
        with suppress(OSError):  # a server may have no folder to write to, and draws nothing
            scratch = tempfile.mkdtemp(prefix="bertie-")
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)
            os.environ.update(MPLCONFIGDIR=scratch, MPL_IGNORE_SYSTEM_FONTS="1")
