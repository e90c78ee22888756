"""What a few labels give, on public data. Each check prints lines of JSON.

python benchmarks/few_labels.py DATA_DIR [CHECK...] [--model minilm]
"""

import random
import re
import tempfile
from pathlib import Path

import numpy as np
from contest import NO_EXTRAS, as_rows, parser_for, print_json, records_of, start_quietly

import bertie

SAMPLES = ("sst2-200", "sst2-1000", "goemotions-1000", "mrpc-600")


def rows_of(path):
    return as_rows(records_of(path))


def shots(data, train):
    """Accuracy, its cross-validated estimate, calibration and "none of these"."""
    for name in ("banking77", "clinc150"):
        for count in (5, 10):
            model = train(data / name / f"train-{count}-shot.csv")
            others = data / name / "out-of-scope-test.csv" if name == "clinc150" else None
            scores = model.evaluate(data / name / "test.csv", out_of_scope=others)
            wanted = (
                "accuracy",
                "calibration_error",
                "out_of_scope_auroc",
                "out_of_scope_recall",
                "in_scope_recall",
            )
            estimate = {
                "method": model.summary["method"],
                "estimate": model.summary["valid"]["accuracy"],
            }
            yield {
                "data": f"{name}, {count}",
                **estimate,
                **{k: scores[k] for k in wanted if k in scores},
            }
    folder = data / "banking77"
    model = train(
        folder / "train-5-shot.csv", unlabelled=folder / "train.csv", test=folder / "test.csv"
    )
    yield {"data": "banking77, 5, unlabelled", "accuracy": model.summary["test"]["accuracy"]}


def methods(data, train):
    """`auto` beside the two methods that it chooses between. Each seed draws its own rows."""
    files = {
        "sst2": ("glue/SST-2/train.tsv", "glue/SST-2/dev.tsv"),
        "goemotions": ("goemotions/train.tsv.gz", "goemotions/dev.tsv"),
        "mrpc": ("glue/MRPC/train.tsv", "glue/MRPC/dev.tsv"),
    }
    for name in train.samples:
        source, count = name.split("-")
        rows, test = (rows_of(data / path) for path in files[source])
        for seed in range(3):
            sample, line = (
                random.Random(seed).sample(rows, int(count)),
                {"data": name, "seed": seed},
            )
            for method in ("probe", "full", "auto"):
                summary = train(sample, test=test[:1000], method=method, seed=seed).summary
                seconds = sum(candidate["seconds"] for candidate in summary["candidates"])
                line[method] = [round(summary["test"][summary["metric"]], 4), round(seconds)]
            yield line | {"kept": summary["method"]}


def flips(data, train):
    """The share of 150 flipped labels, among 3,000, that the first 150 rows of a review hold."""
    every = rows_of(data / "banking77/train.csv")
    labels = sorted({row["label"] for row in every})
    for seed in range(3):
        generator = random.Random(seed)
        rows = [dict(row) for row in generator.sample(every, 3000)]
        flipped = generator.sample(range(3000), 150)
        for index in flipped:
            rows[index]["label"] = generator.choice(
                [n for n in labels if n != rows[index]["label"]]
            )
        found = [row["line"] - 1 for row in bertie.review(rows, model=train.model)]
        yield {
            "seed": seed,
            "listed": len(found),
            "caught": len(set(found[:150]) & set(flipped)) / 150,
        }


def rounds(data, train):
    """From 200 random labels in a pool of 3,000, five rounds of 100 more: suggested, or random."""
    every, test = rows_of(data / "banking77/train.csv"), data / "banking77/test.csv"
    for seed in range(3):
        pool, known = random.Random(seed).sample(every, 3000), set(range(200))
        for _ in range(5):
            sheet = [row if n in known else {"text": row["text"]} for n, row in enumerate(pool)]
            found = bertie.review(sheet, model=train.model, top_k=100)
            known |= {row["line"] - 1 for row in found if row["reason"] == "label-next"}
        chosen = {"suggested": [pool[n] for n in sorted(known)], "random": pool[: len(known)]}
        models = {name: train(rows, test=test, method="probe") for name, rows in chosen.items()}
        yield {"seed": seed} | {name: m.summary["test"]["accuracy"] for name, m in models.items()}


def evidence(data, train):
    """The mean score of the predicted label, after deleting the first two words of the evidence."""
    model, generator = train(data / "banking77/train-10-shot.csv"), random.Random(0)
    texts = [row["text"] for row in generator.sample(rows_of(data / "banking77/test.csv"), 300)]
    predictions, variants = (
        model.predict(texts, explain=True),
        {"whole": texts, "first": [], "random": []},
    )
    for text, prediction in zip(texts, predictions, strict=True):
        first = [(word["start"], word["end"]) for word in prediction["evidence"][:2]]
        drawn = generator.sample([word.span() for word in re.finditer(r"\w+", text)], len(first))
        for name, spans in (("first", first), ("random", drawn)):
            gone = {place for start, end in spans for place in range(start, end)}
            variants[name].append("".join(c for place, c in enumerate(text) if place not in gone))
    yield {
        name: float(
            np.mean(
                [
                    q["scores"][p["label"]]
                    for p, q in zip(predictions, model.predict(own), strict=True)
                ]
            )
        )
        for name, own in variants.items()
    }


CHECKS = {check.__name__: check for check in (shots, methods, flips, rounds, evidence)}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checks", nargs="*", default=list(CHECKS), help=", ".join(CHECKS))
    parser.add_argument("--model", default="minilm")
    parser.add_argument("--samples", nargs="+", default=SAMPLES, help="for methods: a set and rows")
    arguments = parser.parse_args()
    start_quietly()
    with tempfile.TemporaryDirectory() as out:

        def train(rows, **settings):
            settings |= NO_EXTRAS | {"model": arguments.model, "overwrite": True}
            return bertie.finetune(rows, out, **settings)

        train.model, train.samples = arguments.model, arguments.samples
        for name in arguments.checks:
            for line in CHECKS[name](arguments.data, train):
                print_json({"check": name, **line})


if __name__ == "__main__":
    main()
