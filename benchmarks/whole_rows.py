"""Side columns and pairs: bertie, beside scikit-learn on E5's vectors and the same columns.

python benchmarks/whole_rows.py DATA_DIR
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from contest import parser_for, print_header, print_row, start_quietly
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import bertie

TEXTS, LABEL = ["Title", "Review Text"], "Recommended IND"
NUMBERS = ["Age", "Rating", "Positive Feedback Count"]
CATEGORIES = ["Department Name", "Class Name"]


def clothing(folder, out):
    files = [folder / "train.csv", folder / "test.csv"]
    train, test = (pd.read_csv(file, keep_default_na=False) for file in files)
    model = bertie.finetune(
        files[0], out, text=TEXTS, label=LABEL, feature=NUMBERS + CATEGORIES, method="probe"
    )
    labels = [str(row["label"]) for row in model.predict(input=files[1])]
    print_row("clothing", "bertie", f"{np.mean(test[LABEL].astype(str) == labels):.3f}")

    columns = make_column_transformer(
        (StandardScaler(), NUMBERS),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), CATEGORIES),
    ).fit(train)

    def inputs(rows):
        texts = [" ".join(parts).strip() or "." for parts in rows[TEXTS].to_numpy()]
        return np.hstack([bertie.embed("e5-small", texts), columns.transform(rows)])

    learnt, scored = inputs(train), inputs(test)
    for head in (LogisticRegression(C=20, max_iter=1000), HistGradientBoostingClassifier()):
        accuracy = head.fit(learnt, train[LABEL]).score(scored, test[LABEL])
        print_row("clothing", type(head).__name__, f"{accuracy:.3f}")


def products(folder, out):
    truth = pd.read_csv(folder / "test.csv")["label"]
    for method in ("probe", "auto"):
        started = time.perf_counter()
        model = bertie.finetune(folder / "train.csv", out, method=method, overwrite=True)
        seconds = time.perf_counter() - started
        labels = [row["label"] for row in model.predict(input=folder / "test.csv")]
        f1 = f1_score(truth, labels, pos_label="same")
        print_row("products", f"bertie, {method}", f"{f1:.3f} in {seconds:.0f} s")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    start_quietly()
    print_header("job", "model", "accuracy, or F1 of the matches")
    with tempfile.TemporaryDirectory() as scratch:
        for job in (clothing, products):
            job(data / "small" / job.__name__, Path(scratch, job.__name__))


if __name__ == "__main__":
    main()
