"""Trains each task on its public data with default settings, and prints a JSON line for each.

python benchmarks/task_scores.py DATA_DIR OUT_DIR [NAME...] [--model tiny]
"""

from pathlib import Path

import numpy as np
from contest import labelled_table, parser_for, print_json

import bertie
from bertie.cpu import keep_freed_memory

RUNS = {
    "conll": ("conll2003/train.txt", "conll2003/testa.txt", {}),
    "conll-bilstm": (
        "conll2003/train.txt",
        "conll2003/testa.txt",
        {"head": "bilstm", "layers": [-1, -2]},
    ),
    "goemotions": ("goemotions/train.tsv.gz", "goemotions/dev.tsv", {}),
    "swag": ("swag/val.subset-b.csv", "swag/val.subset-a.csv", {}),
    "squad1": ("squad/train-v1.1.subset.json", "squad/dev-v1.1.json.gz", {}),
    "squad2": ("squad/dev-v2.0.json.gz", None, {}),
}


def split_by_article(path):
    """Seven articles to score on, five to tune the threshold on, and the rest to train on."""
    table = labelled_table(path)
    rows = [dict(zip(table.columns, row.cells, strict=True)) for row in table.rows]
    titles = np.random.default_rng(0).permutation(sorted({row["title"] for row in rows}))
    parts = {"test": titles[:7], "valid": titles[7:12], "data": titles[12:]}
    return {name: [row for row in rows if row["title"] in own] for name, own in parts.items()}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--model", default="tiny")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.names:
        train, test, settings = RUNS[name]
        train = arguments.data / train
        files = {"data": train, "test": arguments.data / test} if test else split_by_article(train)
        model = bertie.finetune(
            out=arguments.out / name, model=arguments.model, **files, **settings
        )
        print_json({"name": name, **model.summary})


if __name__ == "__main__":
    main()
