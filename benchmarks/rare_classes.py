"""One row in twenty: bertie with no flags, beside logistic regression on E5.

python benchmarks/rare_classes.py DATA_DIR

Each job has 400 rows to learn from, and 2,000 to score. The script's F1 is that of its own answers.
"""

import csv
import gzip
import random
import tempfile
from pathlib import Path

from contest import parser_for, print_header, print_row, start_quietly
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import bertie

CARD_TROUBLE = {"report_fraud", "report_lost_card", "damaged_card", "card_declined", "new_card"}


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [tuple(row[:2]) for row in csv.reader(file)][1:]


def cut(rows):
    """Training and test rows, from texts that each are rare or not."""
    generator = random.Random(0)
    rare, other = ([text for text, is_rare in rows if is_rare == side] for side in (True, False))
    rare = [(text, "rare") for text in generator.sample(rare, 120)]
    other = [(text, "other") for text in generator.sample(other, 2280)]
    parts = rare[:20] + other[:380], rare[20:] + other[380:]
    return [generator.sample(part, len(part)) for part in parts]


def jobs(data):
    yield (
        "angry comments",
        *(rows_of(data / f"small/rare-anger/{n}.csv") for n in ("train", "test")),
    )
    surprise = str((data / "goemotions/labels.txt").read_text().split().index("surprise"))
    with gzip.open(data / "goemotions/train.tsv.gz", "rt", encoding="utf-8") as file:
        comments = [line.split("\t") for line in file]
    yield "surprised comments", *cut([(c[0], surprise in c[1].split(",")) for c in comments])
    requests = rows_of(data / "clinc150/train.csv")
    yield "trouble with a card", *cut([(text, name in CARD_TROUBLE) for text, name in requests])


def with_bertie(train, texts, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        rows = [{"text": text, "label": label} for text, label in train]
        model = bertie.finetune(rows, Path(scratch, "model"), **settings)
        answers, rare = model.predict(texts), model.summary["rare_label"]
    return [row["label"] for row in answers], [row["scores"][rare] for row in answers]


def with_script(train, texts):
    from sentence_transformers import SentenceTransformer

    encoder, (learnt, labels) = (
        SentenceTransformer("intfloat/e5-small-v2"),
        zip(*train, strict=True),
    )
    head = LogisticRegression(C=20, max_iter=300).fit(encoder.encode(learnt), labels)
    vectors, rare = encoder.encode(texts), list(head.classes_).index(min(labels, key=labels.count))
    return head.predict(vectors), head.predict_proba(vectors)[:, rare]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    start_quietly()
    print_header("F1, and average precision", "bertie", "--method probe", "the script")
    for name, train, test in jobs(data):
        texts, labels = map(list, zip(*test, strict=True))
        rare, cells = min(set(labels), key=labels.count), []
        for answers, chances in (
            with_bertie(train, texts),
            with_bertie(train, texts, method="probe"),
            with_script(train, texts),
        ):
            f1 = metrics.f1_score(labels, answers, pos_label=rare)
            precision = metrics.average_precision_score(labels, chances, pos_label=rare)
            cells.append(f"{f1:.3f}, {precision:.3f}")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
