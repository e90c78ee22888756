"""Tagging from few sentences: scores and times, `review`, and what `--names` adds.

python benchmarks/tag_jobs.py CHECK JOB_DIR... [-- FLAGS FOR FINETUNE]

Each job's folder has train.conll and test.conll. The checks are:

scores   The whole `bertie finetune --test` command, scored by seqeval, beside looking up the names
         that the training file has.
flips    A type is changed in 25 of the first 250 test sentences. How many are in review's first 50?
rounds   From 20 sentences, five rounds of 16 more: those that review suggests, or random ones. The
         pool is the training file and half of the test file, and the other half is scored.
names    A list that has a random half of the names in both files.
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contest import BERTIE, parser_for, peak_bytes, print_row, records_of, start_quietly
from seqeval.metrics import f1_score

import bertie
from bertie.datasets.names import read_names
from bertie.formats.tables.tags import chunks_of, tags_of
from bertie.tasks.span_heads import KnownNames
from bertie.tasks.tag import Tag


def rows_of(file):
    sentences = (Tag().sentence(record, record.label) for record in records_of(file))
    return [{"words": sentence.words, "tags": sentence.tags} for sentence in sentences]


def names_in(rows):
    found = {(" ".join(r["words"][a:b]), kind) for r in rows for a, b, kind in chunks_of(r["tags"])}
    return [{"name": name, "type": kind} for name, kind in sorted(found)]


def f1_of(model, rows):
    predictions = bertie.predict(model, [{"words": row["words"]} for row in rows])
    return f1_score([row["tags"] for row in rows], [each["tags"] for each in predictions])


def f1_of_lookup(job):
    names = names_in(rows_of(job / "train.conll"))
    types = sorted({name["type"] for name in names})
    known, found = KnownNames(read_names(names, types, None), types), []
    for record in records_of(job / "test.conll"):
        matches = known.matches(record.text, record.words, 1)
        chunks = [(*match.run, types[match.types[0]]) for match in matches if match.weight == 1]
        found.append(tags_of(chunks, len(record.words)))
    return f1_score([row["tags"] for row in rows_of(job / "test.conll")], found)


def scores(job, scratch, flags):
    files = [job / "train.conll", "--test", job / "test.conll", "--out", scratch]
    started = time.perf_counter()
    done = subprocess.run(
        [*BERTIE, "finetune", *files, "--json", *flags], capture_output=True, check=True
    )
    seconds, summary = time.perf_counter() - started, json.loads(done.stdout)
    yield f"F1 {f1_of(scratch, rows_of(job / 'test.conll')):.3f}"
    yield f"estimate {summary['estimate']:.3f}"
    yield f"calibration error {summary['test']['calibration_error']:.3f}"
    yield f"{summary['method']} on {summary['layers']} layers of {summary['model']}"
    yield f"{seconds:.1f} s"
    yield f"at most {peak_bytes(resource.getrusage(resource.RUSAGE_CHILDREN)) / 1e9:.1f} GB so far"
    yield f"lookup {f1_of_lookup(job):.3f}"


def flips(job, scratch, flags):
    rows, generator = rows_of(job / "test.conll")[:250], random.Random(0)
    types = sorted({name["type"] for name in names_in(rows)})
    changed = generator.sample([n for n, row in enumerate(rows) if chunks_of(row["tags"])], 25)
    for number in changed:
        chunks = chunks_of(rows[number]["tags"])
        first, end, kind = chunks.pop(generator.randrange(len(chunks)))
        chunks.append((first, end, generator.choice([other for other in types if other != kind])))
        rows[number]["tags"] = tags_of(chunks, len(rows[number]["words"]))
    flagged = [entry["line"] - 1 for entry in bertie.review(rows)]
    yield f"{len(set(flagged[:50]) & set(changed))} of 25"
    yield f"{len(flagged)} flagged"


def rounds(job, scratch, flags):
    tested = rows_of(job / "test.conll")
    pool, tested = rows_of(job / "train.conll") + tested[::2], tested[1::2]
    random.Random(0).shuffle(pool)
    chosen = set(range(20))
    for _ in range(5):
        rows = [row if n in chosen else row | {"tags": None} for n, row in enumerate(pool)]
        found = bertie.review(rows, top_k=16, folds=2)
        chosen |= {entry["line"] - 1 for entry in found if entry["reason"] == "label-next"}
    for name, rows in (("suggested", [pool[n] for n in sorted(chosen)]), ("random", pool[:100])):
        model = bertie.finetune(rows, scratch, method="probe", overwrite=True, report=False)
        yield f"{name} {f1_of(model, tested):.3f}, {sum(len(row['words']) for row in rows):,} words"


def names(job, scratch, flags):
    training, tested = rows_of(job / "train.conll"), rows_of(job / "test.conll")
    every = names_in(training + tested)
    half = random.Random(0).sample(every, len(every) // 2)
    model = bertie.finetune(training, scratch, names=half, method="probe", report=False)
    yield f"F1 {f1_of(model, tested):.3f} with {len(half):,} names"


def main():
    checks = {check.__name__: check for check in (scores, flips, rounds, names)}
    parser = parser_for(__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("jobs", nargs="+", type=Path)
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:end])
    start_quietly()
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            print_row(job.name, *checks[arguments.check](job, Path(scratch), sys.argv[end + 1 :]))


if __name__ == "__main__":
    main()
