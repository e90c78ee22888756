"""Six unlike jobs of 200 rows: bertie with no flags, beside the scripts that one could write.

python benchmarks/small_jobs.py JOBS_DIR [RIVAL...] [--train train-b.csv] [--jobs sst2 trec]

Each job's folder has the training file and test.csv. Each run is a fresh process. Its time runs
until it has a model, with imports and loading included, and leaves out the scoring of the test
file. A cell holds the test accuracy, then any estimate that bertie gave of it, then the seconds.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from contest import parser_for, print_header, print_row, start_quietly
from time_to_accuracy import read, with_scikit_learn, with_setfit

from bertie.model.hub import SHORT_NAMES

JOBS = ("sst2", "reviews", "emotion", "trec", "news", "subj")


def with_bertie(arguments, scratch):
    import bertie

    model = bertie.finetune(arguments.train, Path(scratch, "model"), **arguments.settings)
    arguments.estimate = model.summary.get("estimate")
    yield lambda texts: [row["label"] for row in model.predict(texts)]


def with_tfidf(arguments, scratch):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    counts = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    yield make_pipeline(counts, LinearSVC()).fit(*read(arguments.train)).predict


# Each rival's trainer, and what that needs beside the training file.
RIVALS = {
    "default": (with_bertie, {"settings": {}}),
    "probe": (with_bertie, {"settings": {"method": "probe"}}),
    "minilm": (with_bertie, {"settings": {"model": "minilm"}}),
    "ten-minutes": (with_bertie, {"settings": {"max_minutes": 10}}),
    "tfidf": (with_tfidf, {}),
    "script-minilm": (with_scikit_learn, {"model": SHORT_NAMES["minilm"]}),
    "script-e5": (with_scikit_learn, {"model": "intfloat/e5-small-v2"}),
    "setfit": (with_setfit, {"model": SHORT_NAMES["minilm"]}),
}


def run(name, train, test):
    start_quietly()
    trainer, needs = RIVALS[name]
    arguments = argparse.Namespace(train=train, estimate=None, **needs)
    texts, labels = read(test)
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        predict = next(trainer(arguments, scratch))
        seconds = time.perf_counter() - started
        right = sum(a == b for a, b in zip(predict(texts), labels, strict=True))
    return right / len(labels), arguments.estimate, seconds


def cell(accuracy, estimate, seconds):
    return f"{accuracy:.3f}" + (f" ({estimate:.3f})" if estimate else "") + f", {seconds:.0f} s"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rivals", nargs="*", default=list(RIVALS), help=", ".join(RIVALS))
    parser.add_argument("--train", default="train-b.csv")
    parser.add_argument("--jobs", nargs="+", default=JOBS)
    arguments = parser.parse_args()
    print_header("", *arguments.jobs, "mean")
    for name in arguments.rivals:
        results = []
        for job in arguments.jobs:
            files = (arguments.data / job / file for file in (arguments.train, "test.csv"))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(run, name, *files).result())
        means = [None not in part and statistics.mean(part) for part in zip(*results, strict=True)]
        print_row(name, *(cell(*result) for result in (*results, means)))


if __name__ == "__main__":
    main()
