"""What a few labels give, on public data. Each check prints lines of JSON.

python benchmarks/few_labels.py DATA_DIR [CHECK...] [--model auto]
"""

import random
import re
import tempfile
from pathlib import Path

import numpy as np
from contest import NO_EXTRAS, as_rows, parser_for, print_json, records_of, start_quietly

import bertie


def rows_of(path):
    return as_rows(records_of(path))


def shots(data, train):
    """Accuracy, its cross-validated estimate, calibration and "none of these"."""
    wanted = ("accuracy", "calibration_error", "out_of_scope_auroc", "out_of_scope_recall")
    for name in ("banking77", "clinc150"):
        model = train(data / name / "train-5-shot.csv")
        others = data / name / "out-of-scope-test.csv" if name == "clinc150" else None
        scores = model.evaluate(data / name / "test.csv", out_of_scope=others)
        kept = {key: model.summary[key] for key in ("model", "layers", "method", "estimate")}
        yield {"data": name, **kept, **{key: scores[key] for key in wanted if key in scores}}


def unlabelled(data, train):
    folder = data / "banking77"
    extras = {"unlabelled": folder / "train.csv", "test": folder / "test.csv"}
    yield line_of("banking77", train(folder / "train-5-shot.csv", **extras))


def line_of(name, model):
    summary = model.summary
    kept = {key: summary[key] for key in ("model", "layers", "method", "estimate")}
    return {"data": name, "test": summary["test"][summary["metric"]], **kept}


def sampled(train, name, files, count):
    rows, test = map(rows_of, files)
    return line_of(name, train(random.Random(0).sample(rows, count), test=test[:1000]))


def pairs(data, train):
    files = [data / f"glue/MRPC/{part}.tsv" for part in ("train", "dev")]
    yield sampled(train, "mrpc", files, 600)


def label_sets(data, train):
    files = [data / "goemotions" / name for name in ("train.tsv.gz", "dev.tsv")]
    yield sampled(train, "goemotions", files, 1000)


def long_texts(data, train):
    folder = data / "small/long-reviews"
    yield line_of("long-reviews", train(folder / "train-a.csv.gz", test=folder / "test.csv.gz"))


def many_rows(data, train):
    folder = data / "banking77"
    yield line_of("banking77", train(folder / "train.csv", test=folder / "test.csv"))


def languages(data, train):
    for language in ("deu_Latn", "zho_Hans"):
        rows, test = (data / "sib200" / language / f"{part}.tsv" for part in ("train", "test"))
        yield line_of(language, train(rows, test=test, text="text", label="category"))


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
        found = [row["line"] - 1 for row in bertie.review(rows)]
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
            found = bertie.review(sheet, top_k=100)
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


JOBS = (shots, unlabelled, pairs, label_sets, long_texts, many_rows, languages)
CHECKS = {check.__name__: check for check in (*JOBS, flips, rounds, evidence)}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checks", nargs="*", default=list(CHECKS), help=", ".join(CHECKS))
    parser.add_argument("--model", default="auto")
    arguments = parser.parse_args()
    start_quietly()
    with tempfile.TemporaryDirectory() as out:

        def train(rows, **settings):
            settings |= NO_EXTRAS | {"model": arguments.model, "overwrite": True}
            return bertie.finetune(rows, out, **settings)

        for name in arguments.checks:
            for line in CHECKS[name](arguments.data, train):
                print_json({"check": name, **line})


if __name__ == "__main__":
    main()
