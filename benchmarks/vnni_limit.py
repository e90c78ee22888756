"""The most int8 multiply-adds a second that this CPU's cores can do together, with AVX-512 VNNI.

    python benchmarks/vnni_limit.py

Each core runs nothing but the instruction, on registers alone.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

SUMS, ROUNDS = 16, 10**9
BODY = "".join(f"vpdpbusd %zmm30, %zmm31, %zmm{number};" for number in range(SUMS))
PROGRAM = f'int main() {{ for (long n = 0; n < {ROUNDS}; n++) __asm__ volatile("{BODY}"); }}'

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "limit")
        subprocess.run(
            ["cc", "-O2", "-xc", "-", "-o", program], input=PROGRAM, text=True, check=True
        )
        started = time.perf_counter()
        for process in [subprocess.Popen([program]) for _ in range(os.cpu_count())]:
            process.wait()
        total = os.cpu_count() * ROUNDS * SUMS * 64
        print(f"{total / (time.perf_counter() - started) / 1e9:.0f} billion multiply-adds a second")
