"""Classifiers from the names of their classes, and from a few labelled rows beside those.

    python benchmarks/no_labels.py DATA_DIR [names] [uneven] [few] [pipeline]

The texts of train-a.csv and test.csv are the unlabelled file, and test.csv is scored. `uneven` cuts
them so that five texts in six are of one class. `few` labels some rows of train-a.csv. `pipeline`
sets transformers with facebook/bart-large-mnli beside bertie, on a sample of each job.
"""

import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from contest import NO_EXTRAS, parser_for, print_header, print_row, start_quietly
from rare_classes import rows_of
from sklearn.metrics import accuracy_score, f1_score
from small_jobs import JOBS

import bertie

SAMPLE = 30


def job_of(data, name):
    if name == "banking77":
        return rows_of(data / "banking77/train-10-shot.csv"), rows_of(data / "banking77/test.csv")
    return [rows_of(data / "small" / name / file) for file in ("train-a.csv", "test.csv")]


def classes_of(rows):
    return sorted({label for _, label in rows})


def trained(scratch, classes, labelled, unlabelled, **settings):
    rows = [{"text": text, "label": label} for text, label in labelled]
    rows += [{"text": text, "label": None} for text, _ in unlabelled]
    settings |= NO_EXTRAS | {"classes": classes, "overwrite": True}
    return bertie.finetune(rows, scratch, method="probe", **settings)


def labels_by(model, rows, **settings):
    return [row["label"] for row in model.predict([text for text, _ in rows], **settings)]


def by_cosines(e5, classes, rows):
    names = e5.embed([name.replace("_", " ") for name in classes], query_prompt="")
    texts = e5.embed([text for text, _ in rows], query_prompt="")
    return [classes[best] for best in (texts @ names.T).argmax(1)]


def accuracy(rows, guesses):
    return accuracy_score([label for _, label in rows], guesses)


def print_table(columns):
    """`columns` has each job's figures by name. The mean is of the six small jobs."""
    print_header("", *columns, "mean")
    for name in next(iter(columns.values())):
        values = [column[name] for column in columns.values()]
        print_row(name, *(f"{x:.3f}" for x in (*values, statistics.mean(values[: len(JOBS)]))))


def names(data, scratch):
    e5, columns = bertie.load("e5-small", int8=True), {}
    for job in (*JOBS, "banking77"):
        train, test = job_of(data, job)
        classes = classes_of(train + test)
        model = trained(scratch, classes, [], train + test)
        columns[job] = {
            "finetune --classes": accuracy(test, labels_by(model, test, int8=True)),
            "predict --classes": accuracy(test, labels_by(e5, test, classes=classes)),
            "plain cosines": accuracy(test, by_cosines(e5, classes, test)),
        }
    print_table(columns)


def uneven(data, scratch):
    """The mean over the job's two commonest classes, each as the large one."""
    e5, columns = bertie.load("e5-small", int8=True), {}
    for job in JOBS:
        rows, found = [row for part in job_of(data, job) for row in part], []
        for large, _ in Counter(label for _, label in rows).most_common(2):
            own, others = ([r for r in rows if (r[1] == large) == side] for side in (True, False))
            cut, classes = own + random.Random(0).sample(others, len(own) // 5), classes_of(rows)
            ours = labels_by(trained(scratch, classes, [], cut), cut, int8=True)
            gold, sides = [label for _, label in cut], (ours, by_cosines(e5, classes, cut))
            found.append(
                [accuracy(cut, x) for x in sides]
                + [f1_score(gold, x, average="macro") for x in sides]
            )
        titles = ("accuracy", "that of cosines", "macro F1", "the F1 of cosines")
        columns[job] = dict(zip(titles, np.mean(found, 0), strict=True))
    print_table(columns)


def few(data, scratch, seeds=3):
    columns = {}
    for job in JOBS:
        (train, test), scores = job_of(data, job), {}
        for count, seed in ((count, seed) for count in (2, 8, 32) for seed in range(seeds)):
            taken, labelled, rest = Counter(), [], []
            for row in random.Random(seed).sample(train, len(train)):
                taken[row[1]] += 1
                (labelled if taken[row[1]] <= count else rest).append(row)
            model = trained(scratch, classes_of(train + test), labelled, rest + test)
            scores.setdefault(f"{count} a class", []).append(
                accuracy(test, labels_by(model, test, int8=True))
            )
        columns[job] = {name: statistics.mean(values) for name, values in scores.items()}
    print_table(columns)


def pipeline(data, scratch):
    """Both models are loaded, and bertie's is trained, before the clock starts."""
    import transformers

    peer, columns = (
        transformers.pipeline("zero-shot-classification", "facebook/bart-large-mnli"),
        {},
    )
    for job in JOBS:
        train, test = job_of(data, job)
        classes, rows = classes_of(train + test), random.Random(0).sample(test, SAMPLE)
        model = trained(scratch, classes, [], train + test)
        model.predict("It loads")
        started = time.perf_counter()
        ours, middle = labels_by(model, rows), time.perf_counter()
        theirs = peer([text for text, _ in rows], classes, batch_size=len(classes))
        columns[job] = {
            "bertie": accuracy(rows, ours),
            "the pipeline": accuracy(rows, [answer["labels"][0] for answer in theirs]),
            "bertie's texts/s": SAMPLE / (middle - started),
            "the pipeline's texts/s": SAMPLE / (time.perf_counter() - middle),
        }
    print_table(columns)


def main():
    checks = {check.__name__: check for check in (names, uneven, few, pipeline)}
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks), help=", ".join(checks))
    arguments = parser.parse_args()
    start_quietly()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.checks:
            checks[name](arguments.data, Path(scratch, "model"))


if __name__ == "__main__":
    main()
