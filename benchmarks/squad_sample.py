"""Scores a question-answering model on a seeded random sample of a SQuAD file.

python benchmarks/squad_sample.py SQUAD_FILE [--model MODEL] [--questions 300] [--seed 0]
"""

import argparse
import json
import random
from dataclasses import replace

import bertie
from bertie.formats.sources import read_table
from bertie.settings import ReadSettings

LARGE = "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    table = read_table(arguments.file, ReadSettings(), labelled=True)
    rows = random.Random(arguments.seed).sample(table.rows, arguments.questions)
    print(json.dumps(bertie.evaluate(arguments.model, replace(table, rows=rows))))


if __name__ == "__main__":
    main()
