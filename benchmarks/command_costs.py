"""The time and memory of whole commands.

    python benchmarks/command_costs.py start MODEL               against a transformers pipeline
    python benchmarks/command_costs.py prepare CORPUS            once over, and ten times

Memory is the peak of the process's own pages, without mapped files. It needs Linux.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contest import BERTIE, print_row

from bertie.model.folder import ModelFolder

PIPELINE = "import sys, transformers; print(transformers.pipeline(*sys.argv[1:3])(sys.argv[3]))"


def measured(*command):
    """Seconds and megabytes."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - started, peak / 1000


def show(name, seconds, megabytes):
    print_row(name, f"{seconds:.2f} s", f"{megabytes:,.0f} MB")


def start(work, model):
    path, text = ModelFolder(model).path, "Paris is the [MASK] of France."
    commands = {
        "bertie predict": [*BERTIE, "predict", model, text],
        "transformers pipeline": [sys.executable, "-c", PIPELINE, "fill-mask", path, text],
    }
    runs = [[measured(*command) for command in commands.values()] for _ in range(4)][1:]
    for name, results in zip(commands, zip(*runs, strict=True), strict=True):
        show(name, *map(statistics.median, zip(*results, strict=True)))


def prepare(work, corpus):
    for copies in (1, 10):
        flags = ["--out", work / "corpus", "--overwrite"]
        show(f"{copies} times over", *measured(*BERTIE, "prepare", *[corpus] * copies, *flags))


if __name__ == "__main__":
    commands = {"start": start, "prepare": prepare}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        commands[sys.argv[1]](Path(scratch), *sys.argv[2:])
