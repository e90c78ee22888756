"""The time and memory of each verb with tiny, at a usual size and at ten times that.

    python benchmarks/verbs.py DATA_DIR [--other CHECKOUT] [--only predict review]

The texts are CLINC150's and Banking77's, with a word changed in each repeat. A command's time
includes its start. The time from Python is that of the call alone, in a new process. With --other,
that checkout of bertie runs the same commands by turns. Memory leaves out mapped files.
"""

import csv
import itertools
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from command_costs import measured
from contest import BERTIE, parser_for, print_header, print_row, start_quietly

import bertie

TIMED = """
import sys, time, numpy, bertie
from bertie.cli.process import prepare_process
from bertie.inference import model, runners
from bertie.runtimes.base import Runner

class Idle(Runner):
    token_budget, pads = 4096, False
    values = numpy.random.default_rng(0).normal(size=(4096, 128)).astype("float32")

    def __init__(self, model, tensors, outputs, *others):
        self.outputs = outputs

    def __call__(self, batch):
        return {o.name: self.values[: len(batch.rows[o.name]), : o.size] for o in self.outputs}

if sys.argv[1] == "idle":
    runners.build_runner = Idle
    prepare_process(sys.argv[2])
verb = getattr(bertie, sys.argv[2])
arguments = eval(sys.argv[3])
started = time.perf_counter()
verb(**arguments)
print(time.perf_counter() - started)
"""
POSITIONAL = {"model", "data"}


def sample(data, work, count):
    """A labelled file of so many different rows."""
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    words = (data / "clinc150/train.csv").read_text(encoding="utf-8").replace(",", " ").split()
    generator, path = random.Random(0), work / f"{count}.csv"
    generator.shuffle(rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        changed = ((f"{generator.choice(words)} {t}", label) for t, label in itertools.cycle(rows))
        csv.writer(file).writerows(
            itertools.islice(itertools.chain([("text", "label")], rows, changed), count + 1)
        )
    return str(path)


def jobs(model, file, out):
    """Each job's name, usual rows, verb and arguments."""
    reading = {"model": model, "input": file, "overwrite": True}
    yield "predict, idle model", 10_000, "predict", reading | {"out": f"{out}.csv"}
    yield "embed, idle model", 10_000, "embed", reading | {"out": f"{out}.parquet"}
    yield "predict --int8", 10_000, "predict", reading | {"out": f"{out}.csv", "int8": True}
    yield "predict to a workbook", 3000, "predict", reading | {"out": f"{out}.xlsx"}
    yield "embed", 3000, "embed", reading | {"out": f"{out}.npy"}
    scoring = {"model": model, "data": file, "keep_overlap": True}
    yield "evaluate", 3000, "evaluate", scoring | {"against": model}
    searching = {"model": model, "corpus": file, "duplicates": True}
    yield "search", 3000, "search", searching | {"out": f"{out}.jsonl", "overwrite": True}
    learning = {"data": file, "model": "tiny", "overwrite": True}
    yield "review", 2000, "review", learning | {"out": f"{out}.csv"}
    yield "review --groups", 2000, "review", learning | {"out": f"{out}.csv", "groups": 50}
    yield "finetune, a probe", 2000, "finetune", learning | {"out": out, "method": "probe"}


def as_command(verb, arguments):
    positional = POSITIONAL - {"model"} if verb in ("review", "finetune") else POSITIONAL
    words = [value for name, value in arguments.items() if name in positional]
    for name, value in arguments.items():
        if name not in positional:
            words += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
    return [*BERTIE, verb, *words]


def cells(tree, name, verb, arguments):
    prefix, is_idle = ["env", f"PYTHONPATH={tree / 'src'}"], "idle" in name
    if "keep_overlap" in arguments and not (tree / "src/bertie/datasets/fingerprints.py").exists():
        arguments = {key: value for key, value in arguments.items() if key != "keep_overlap"}
    call = [sys.executable, "-c", TIMED, "idle" if is_idle else "real", verb, repr(arguments)]
    if is_idle:
        return ["", f"{seconds_of([*prefix, *call]):.2f} s", ""]
    seconds, megabytes = measured(*prefix, *as_command(verb, arguments))
    in_python = f"{seconds_of([*prefix, *call]):.1f} s" if tree == HERE else ""
    return [f"{seconds:.1f} s", in_python, f"{megabytes:,.0f} MB"]


def seconds_of(command):
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


HERE = Path(__file__).parents[1]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--other", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the jobs' names")
    arguments = parser.parse_args()
    start_quietly()
    trees = [HERE, *filter(None, [arguments.other])]
    print_header("work", "rows", *["command", "from Python", "memory"] * len(trees))
    with tempfile.TemporaryDirectory() as scratch:
        work, train = Path(scratch), arguments.data / "banking77/train-10-shot.csv"
        model = str(bertie.finetune(train, work / "model", model="tiny", method="probe").path)
        for number, (name, usual, *_) in enumerate(jobs(model, "", "")):
            for rows in (usual, 10 * usual) if name.startswith(tuple(arguments.only)) else ():
                file = sample(arguments.data, work, rows)
                *_, verb, settings = list(jobs(model, file, str(work / "out")))[number]
                found = [cell for tree in trees for cell in cells(tree, name, verb, settings)]
                print_row(name, f"{rows:,}", *found)


if __name__ == "__main__":
    main()
