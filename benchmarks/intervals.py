"""How often the interval of the estimate holds the score on fresh rows.

python benchmarks/intervals.py JOBS_DIR [--draws 6]

Each draw has 200 rows and gets a probe, and the job's other rows are the fresh ones, which are
scored in int8. With copies, the 200 are made of 80 texts. The width is given against Wilson's over
the independent rows.
"""

import random
import statistics
import tempfile
from pathlib import Path

from contest import parser_for, print_header, print_row, start_quietly
from rare_classes import rows_of
from scipy import stats

import bertie

JOBS = (
    *((name, False) for name in ("sst2", "trec", "news", "emotion")),
    *((name, True) for name in ("subj", "trec")),
    ("rare-anger", False),
    ("rare-anger", True),
)
FORMS = ("RE: {}", "FW: {}", "{}.", "Hello, {}", "{} Thanks")
MOST_FRESH = 1200


def drawn(pool, has_copies, seed):
    """The rows to learn from, how many of them are independent, and the fresh rows."""
    generator, distinct = random.Random(seed), 80 if has_copies else 200
    rows = generator.sample(pool, len(pool))
    copies = generator.choices(rows[:distinct], k=200 - distinct)
    train = rows[:distinct] + [(generator.choice(FORMS).format(t), label) for t, label in copies]
    train, fresh = ([{"text": t, "label": n} for t, n in part] for part in (train, rows[200:]))
    return train, distinct, fresh[:MOST_FRESH]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--draws", type=int, default=6)
    arguments = parser.parse_args()
    start_quietly()
    print_header("job", "holds", "mean error", "widest, for accuracy")
    for name, has_copies in JOBS:
        pool = [
            row for file in sorted((arguments.data / name).glob("*.csv")) for row in rows_of(file)
        ]
        holds, errors, widths = 0, [], []
        for seed in range(arguments.draws):
            train, distinct, fresh = drawn(pool, has_copies, seed)
            with tempfile.TemporaryDirectory() as scratch:
                settings = {"method": "probe", "report": False, "baseline": False}
                model = bertie.finetune(train, Path(scratch, "model"), **settings)
                summary = model.summary
                score = bertie.evaluate(model.path, fresh, int8=True)[summary["metric"]]
            low, high = summary["estimate_low"], summary["estimate_high"]
            holds += low <= score <= high
            errors.append(summary["estimate"] - score)
            if summary["metric"] == "accuracy":
                right = round(summary["estimate"] * distinct)
                binomial = stats.binomtest(right, distinct).proportion_ci(method="wilson")
                widths.append((high - low) / (binomial.high - binomial.low))
        job, widest = name + ", with copies" * has_copies, f"{max(widths):.2f}" if widths else ""
        print_row(job, f"{holds} of {arguments.draws}", f"{statistics.mean(errors):+.3f}", widest)


if __name__ == "__main__":
    main()
