"""Scores a question-answering model on a seeded random sample of a SQuAD file.

python benchmarks/squad_sample.py SQUAD_FILE [--model MODEL] [--questions 300] [--seed 0]
"""

from contest import labelled_table, parser_for, print_json, sampled_table

import bertie

LARGE = "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sample = sampled_table(labelled_table(arguments.file), arguments.questions, arguments.seed)
    print_json(bertie.evaluate(arguments.model, sample))


if __name__ == "__main__":
    main()
