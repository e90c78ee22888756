"""Published models of each family on real data: agreement with their own libraries, and scores.

python benchmarks/family_checks.py DATA agreement|models|whole|languages [--models ...]
"""

import csv
import gzip
import json
import random
import tempfile
from pathlib import Path

import numpy as np
from contest import NO_EXTRAS, parser_for, print_json, start_quietly

import bertie

QUICKLY = NO_EXTRAS | {"method": "probe", "overwrite": True}


def column(path, name, delimiter=","):
    with path.open(encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file, delimiter=delimiter)]


def agreement(data, models, out):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    texts = column(data / "glue/SST-2/dev.tsv", "sentence", "\t")
    mixed = [*texts[:60], "  Grüße aus Köln!", "今天的天气很好。", " ".join(texts[:40]), "😀 \n ok"]
    for name in ("mpnet", "multilingual-minilm"):
        model = bertie.load(name)
        gap = np.abs(model.embed(mixed) - SentenceTransformer(model.name).encode(mixed)).max()
        yield {"model": name, "largest gap from sentence-transformers": float(gap)}

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    theirs = transformers.pipeline("text-classification", name)(texts, batch_size=16)
    same = [
        a["label"] == b["label"] for a, b in zip(bertie.predict(name, texts), theirs, strict=True)
    ]
    yield {"model": name, "same labels": sum(same), "of": len(same)}

    name = "distilbert/distilbert-base-cased-distilled-squad"
    articles = json.loads(gzip.decompress((data / "squad/dev-v1.1.json.gz").read_bytes()))["data"]
    rows = [
        {"question": question["question"], "context": passage["context"]}
        for article in articles
        for passage in article["paragraphs"]
        for question in passage["qas"]
    ]
    rows = random.Random(0).sample(rows, 200)
    one_window = {"always_answer": True, "max_length": 512}  # as the reference has
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference, same = transformers.AutoModelForQuestionAnswering.from_pretrained(name), []
    for row, ours in zip(rows, bertie.predict(name, rows, **one_window), strict=True):
        inputs = tokenizer(*row.values(), truncation=True, return_tensors="pt")
        with torch.inference_mode():
            found = reference(**inputs)
        inside = torch.tensor([side == 1 for side in inputs.sequence_ids()])
        allowed = (inside[:, None] & inside).triu().tril(29)
        totals = (found.start_logits.T + found.end_logits).masked_fill(~allowed, -torch.inf)
        first, last = map(inputs.token_to_chars, divmod(int(totals.argmax()), len(totals)))
        same.append(ours["answer"] == row["context"][first.start : last.end])
    yield {"model": name, "same answers": sum(same), "of": len(same)}


def ten_shots(data, models, out):
    for name in models:
        bertie.finetune(data / "banking77/train-10-shot.csv", out, model=name, **QUICKLY)
        test = data / "banking77/test.csv"
        fp32, int8 = (bertie.evaluate(out, test, int8=on)["accuracy"] for on in (False, True))
        yield {"model": name, "accuracy": fp32, "in int8": int8}


def whole(data, models, out):
    for name in models:
        for file in ("train-5-shot.csv", "train.csv"):
            test = data / "banking77/test.csv"
            model = bertie.finetune(test.with_name(file), out, model=name, test=test, **QUICKLY)
            yield {"model": name, "file": file, "accuracy": model.summary["test"]["accuracy"]}


def languages(data, models, out):
    for name in models:
        model = bertie.finetune(data / "sib200/eng_Latn/train.tsv", out, model=name, **QUICKLY)
        folders = sorted((data / "sib200").iterdir())
        yield {"model": name} | {
            f.name: model.evaluate(f / "test.tsv")["accuracy"] for f in folders
        }


CHECKS = {"agreement": agreement, "models": ten_shots, "whole": whole, "languages": languages}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--models", nargs="+", default=["minilm"])
    arguments = parser.parse_args()
    start_quietly()
    with tempfile.TemporaryDirectory() as out:
        for result in CHECKS[arguments.check](arguments.data, arguments.models, out):
            print_json(result)


if __name__ == "__main__":
    main()
