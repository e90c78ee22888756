"""What freezing the lower layers saves in time, and costs in score, over three epochs.

python benchmarks/freezing.py TRAIN_FILE TEST_FILE [--model base] [--rows 800] [--frozen N...]
"""

import argparse
import random
import tempfile
from dataclasses import replace

import bertie
from bertie.cli.process import keep_freed_memory
from bertie.formats.sources import read_table
from bertie.settings import ReadSettings
from bertie.tasks import TASKS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="base")
    parser.add_argument("--rows", type=int, default=800, help="a random sample of the file")
    parser.add_argument("--frozen", type=int, nargs="+", default=[8, 0, 0, 8])  # against drift
    arguments = parser.parse_args()
    keep_freed_memory()
    table = read_table(arguments.train, ReadSettings(), labelled=True)
    sample = replace(table, rows=random.Random(0).sample(table.rows, arguments.rows))
    print("| frozen layers | seconds of training | score |\n|---|---|---|")
    for frozen in arguments.frozen:
        with tempfile.TemporaryDirectory() as out:
            settings = {"model": arguments.model, "epochs": 3, "freeze": frozen, "patience": 0}
            model = bertie.finetune(sample, out, test=arguments.test, **settings)
        score = model.summary["test"][TASKS[model.task]().metric]
        print(f"| {frozen} | {model.summary['seconds']:.0f} | {score:.3f} |", flush=True)


if __name__ == "__main__":
    main()
