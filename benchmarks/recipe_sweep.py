"""The grid behind the default recipe. It reads training files only, and scores on rows held out.

    python benchmarks/recipe_sweep.py DATA_DIR [--model tiny] [--sets banking77,mrpc] [--rows 200]
        [--rates 1e-4,3e-4] [--steps 100,300] [--seeds 1]

A rate or a number of steps of 0 leaves that choice to the recipe. Prints a JSON line a run.
"""

import itertools
import json
import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy as np
from contest import NO_EXTRAS, as_rows, parser_for, print_json, start_quietly

import bertie
from bertie.datasets.reading import accept, read, task_named
from bertie.datasets.splitting import Separation
from bertie.settings import ReadSettings

FILES = {
    "banking77": "banking77/train.csv",
    "sst-2": "glue/SST-2/train.tsv",
    "mrpc": "glue/MRPC/train.tsv",
    "sts-b": "glue/STS-B/train.tsv",
}
HELD_OUT = 800


def run(job):
    data, model, rows, name, rate, steps, seed = job
    start_quietly()
    dataset = accept(read(data / FILES[name], ReadSettings()), ReadSettings())
    kind = task_named(dataset.reading.task)
    records = dataset.records
    fold = Separation().hold_out(records, kind().strata(records), HELD_OUT / len(records), seed=0)
    kept, held = ([records[index] for index in part] for part in fold)
    if rows:
        kept = [kept[index] for index in np.random.default_rng(seed).permutation(len(kept))[:rows]]

    with tempfile.TemporaryDirectory() as out:
        settings = {"lr": rate or None, "max_steps": steps or None, "seed": seed, "task": kind.name}
        trained = bertie.finetune(
            as_rows(kept),
            out,
            test=as_rows(held),
            model=model,
            method="full",
            **NO_EXTRAS,
            **settings,
        )
        plan = json.loads(Path(out, "run.json").read_text())["plan"]
        log = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        curve = [round(line["valid"][kind().metric], 3) for line in log if "valid" in line]
    test = trained.summary["test"]
    return {
        "model": model,
        "set": name,
        "rows": len(kept),
        "seed": seed,
        "rate": plan["lr"],
        "steps": plan["steps"],
        "kept_step": trained.summary["kept_step"],
        "held_out": round(test.get("accuracy", test.get("spearman")), 4),
        "validation": curve,
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--sets", default=",".join(FILES))
    parser.add_argument("--rows", type=int, default=0, help="train on a sample of this size")
    parser.add_argument("--rates", default="0")
    parser.add_argument("--steps", default="0")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    grid = itertools.product(
        arguments.sets.split(","),
        map(float, arguments.rates.split(",")),
        map(int, arguments.steps.split(",")),
        range(arguments.seeds),
    )
    jobs = [(arguments.data, arguments.model, arguments.rows, *point) for point in grid]
    os.environ["OMP_NUM_THREADS"] = "1"  # small runs are quicker side by side than threaded
    with multiprocessing.get_context("spawn").Pool() as pool:
        for result in pool.imap_unordered(run, jobs):
            print_json(result)


if __name__ == "__main__":
    main()
