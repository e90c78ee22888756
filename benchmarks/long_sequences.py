"""Peak memory and speed of `bertie finetune` on texts that fill the length, with default settings.

    python benchmarks/long_sequences.py [--model base] [--lengths 128 512 128] [--steps 2]

Each step is followed by a validation, so that the copy of the best weights is counted too.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

WORDS = "the parcel was late again so we asked for a refund and nobody answered our call".split()  # noqa: SIM905
ROWS = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="base")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 128])
    parser.add_argument("--steps", default="2")
    parser.add_argument("--batch-size", default="32")
    arguments = parser.parse_args()
    generator = random.Random(0)
    rows = [f"{' '.join(generator.choices(WORDS, k=600))},{'ab'[n % 2]}" for n in range(ROWS)]
    print("| length | tokens/s | peak memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data, config = Path(scratch, "long.csv"), Path(scratch, "config.toml")
        data.write_text("\n".join(["text,label", *rows]))
        config.write_text("validate_every = 1")
        for length in arguments.lengths:
            command = [
                sys.executable,
                "-m",
                "bertie",
                "finetune",
                data,
                "--config",
                config,
                "--json",
            ]
            command += ["--model", arguments.model, "--out", Path(scratch, "model"), "--overwrite"]
            command += ["--max-length", str(length), "--max-steps", arguments.steps]
            command += ["--batch-size", arguments.batch_size]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                speed = json.load(process.stdout)["tokens_per_second"]
                peak = os.wait4(process.pid, 0)[2].ru_maxrss * (
                    1 if sys.platform == "darwin" else 1024
                )
            print(f"| {length} | {speed:,.0f} | {peak / 1e9:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
