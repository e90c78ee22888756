"""Peak memory and speed of `bertie finetune` on texts that fill the length, with default settings.

    python benchmarks/long_sequences.py [--model base] [--lengths 128 512 128] [--steps 2]

Each step is followed by a validation, so that the copy of the best weights is counted too.
"""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from contest import BERTIE, parser_for, peak_bytes, print_header, print_row

WORDS = "the parcel was late again so we asked for a refund and nobody answered our call".split()  # noqa: SIM905
ROWS = 60


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="base")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 128])
    parser.add_argument("--steps", default="2")
    parser.add_argument("--batch-size", default="32")
    arguments = parser.parse_args()
    generator = random.Random(0)
    rows = [f"{' '.join(generator.choices(WORDS, k=600))},{'ab'[n % 2]}" for n in range(ROWS)]
    print_header("length", "tokens/s", "peak memory")
    with tempfile.TemporaryDirectory() as scratch:
        data, config = Path(scratch, "long.csv"), Path(scratch, "config.toml")
        data.write_text("\n".join(["text,label", *rows]))
        config.write_text("validate_every = 1")
        for length in arguments.lengths:
            command = [*BERTIE, "finetune", data, "--config", config, "--json"]
            command += ["--model", arguments.model, "--out", Path(scratch, "model"), "--overwrite"]
            command += ["--max-length", str(length), "--max-steps", arguments.steps]
            command += ["--batch-size", arguments.batch_size]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                speed = json.load(process.stdout)["tokens_per_second"]
                peak = peak_bytes(os.wait4(process.pid, 0)[2])
            print_row(length, f"{speed:,.0f}", f"{peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
