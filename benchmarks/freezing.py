"""What freezing the lower layers saves in time, and costs in score, over three epochs.

python benchmarks/freezing.py TRAIN_FILE TEST_FILE [--model base] [--rows 800] [--frozen N...]
"""

import tempfile

from contest import labelled_table, parser_for, print_header, print_row, sampled_table

import bertie
from bertie.cpu import keep_freed_memory
from bertie.tasks import TASKS


def main():
    parser = parser_for(__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="base")
    parser.add_argument("--rows", type=int, default=800, help="a random sample of the file")
    parser.add_argument("--frozen", type=int, nargs="+", default=[8, 0, 0, 8])  # against drift
    arguments = parser.parse_args()
    keep_freed_memory()
    sample = sampled_table(labelled_table(arguments.train), arguments.rows)
    print_header("frozen layers", "seconds of training", "score")
    for frozen in arguments.frozen:
        with tempfile.TemporaryDirectory() as out:
            settings = {"model": arguments.model, "epochs": 3, "freeze": frozen, "patience": 0}
            model = bertie.finetune(sample, out, test=arguments.test, **settings)
        score = model.summary["test"][TASKS[model.task]().metric]
        print_row(frozen, f"{model.summary['seconds']:.0f}", f"{score:.3f}")


if __name__ == "__main__":
    main()
