"""A classifier from raw texts on: `review`'s groups, and several class columns in one model.

python benchmarks/whole_life.py DATA_DIR CHECK...

groups    The groups of 3,000 Banking77 texts and of CLINC150's test set, beside k-means on the same
          vectors with the true number of classes, and with ours.
labels    A probe on the top 200 rows of the sheet, and on 200 random rows, for three seeds.
many      The time and memory to group 100,000 different texts, and the time to embed them.
columns   One model for both of TREC's levels, beside a model for each.
"""

import csv
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path

from contest import BERTIE, as_rows, parser_for, peak_bytes, print_row, records_of, start_quietly
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score
from xopen import xopen

import bertie


def sample(file, count, seed=0):
    return random.Random(seed).sample(as_rows(records_of(file)), count)


def unlabelled(rows):
    return [{"text": row["text"]} for row in rows]


def groups(data, scratch):
    for file, count in (("banking77/train.csv", 3000), ("clinc150/test.csv", 4500)):
        rows = sample(data / file, count)
        found = sorted(bertie.review(unlabelled(rows)), key=lambda row: row["line"])
        truth, ours = [row["label"] for row in rows], [row["group"] for row in found]
        vectors = bertie.embed("minilm", [row["text"] for row in rows])
        cells = [f"{len(set(ours))} groups: {adjusted_mutual_info_score(truth, ours):.3f}"]
        for count in (len(set(truth)), len(set(ours))):
            theirs = KMeans(count, n_init=10, random_state=0).fit_predict(vectors)
            cells.append(f"k-means with {count}: {adjusted_mutual_info_score(truth, theirs):.3f}")
        print_row(file, *cells, f"{sum(row['reason'] == 'no-group' for row in found)} in no group")


def labels(data, scratch):
    tested = sample(data / "banking77/test.csv", 1500)
    for seed in range(3):
        rows, cells = sample(data / "banking77/train.csv", 3000, seed), []
        top = [rows[row["line"] - 1] for row in bertie.review(unlabelled(rows), seed=seed)[:200]]
        for name, chosen in (("the top", top), ("random", rows[:200])):
            model = bertie.finetune(
                chosen, scratch, model="minilm", method="probe", overwrite=True, report=False
            )
            cells.append(f"{name}: {model.evaluate(tested)['accuracy']:.3f}")
        print_row(seed, *cells)


def many(data, scratch):
    files = (
        "banking77/train.csv",
        "clinc150/train.csv",
        "goemotions/train.tsv.gz",
        "glue/SST-2/train.tsv",
    )
    texts = {}
    for name in files:
        with xopen(data / name, encoding="utf-8", newline="") as file:
            dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if ".tsv" in name else {}
            texts |= {row[0].casefold(): row[0] for row in list(csv.reader(file, **dialect))[1:]}
    with (scratch / "texts.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([text] for text in ["text", *list(texts.values())[:100_000]])
    review = ["review", scratch / "texts.csv", "--out", scratch / "sheet.csv"]
    embed = ["embed", "minilm", "--input", scratch / "texts.csv", "--out", scratch / "v.parquet"]
    for command in (review, embed):
        started = time.perf_counter()
        subprocess.run([*BERTIE, *command], check=True, capture_output=True)
        peak = peak_bytes(resource.getrusage(resource.RUSAGE_CHILDREN))
        print_row(
            command[0],
            f"{time.perf_counter() - started:.0f} s",
            f"at most {peak / 1e9:.2f} GB so far",
        )


def columns(data, scratch):
    job, models = data / "small/trec-two-levels", {}
    for label in (["coarse", "fine"], ["coarse"], ["fine"]):
        name, started = "+".join(label), time.perf_counter()
        models[name] = bertie.finetune(
            job / "train.csv", scratch / name, label=label, test=job / "test.csv"
        )
        summary = models[name].summary
        scores = {
            key: round(x, 3)
            for key, x in summary["test"].items()
            if key.split("/")[0] == "accuracy"
        }
        start = f"{summary['method']} on {summary['layers']} layers of {summary['model']}"
        print_row(name, scores, start, f"{time.perf_counter() - started:.0f} s")

    with (job / "test.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    answers = [row["targets"] for row in models["coarse+fine"].predict(texts)]
    clashes = sum(not row["fine"]["label"].startswith(row["coarse"]["label"]) for row in answers)
    print_row("contradictions", clashes)

    # The times are those of one encoder, since the rows may have chosen others above.
    timed = {
        len(label): bertie.finetune(
            job / "train.csv",
            scratch / str(len(label)),
            label=label,
            model="minilm",
            method="probe",
        )
        for label in (["fine"], ["coarse", "fine"])
    }
    seconds = {count: [] for count in timed}
    for _ in range(4):
        for count, model in timed.items():
            started = time.perf_counter()
            model.predict(texts * 2)
            seconds[count].append(time.perf_counter() - started)
    print_row(
        "time to predict two columns, against one", f"{min(seconds[2]) / min(seconds[1]):.2f}"
    )


def main():
    checks = {check.__name__: check for check in (groups, labels, many, columns)}
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checks", nargs="+", choices=checks)
    arguments = parser.parse_args()
    start_quietly()
    for name in arguments.checks:
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](arguments.data, Path(scratch))


if __name__ == "__main__":
    main()
