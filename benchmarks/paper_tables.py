"""The paper's tables: base with the paper's recipe, beside the published figures.

    python benchmarks/paper_tables.py DATA WORK [TABLE...] [--seeds 1] [--precision bf16]

DATA holds `glue/`, `conll2003/`, `squad/` and `swag/`, as each set is published. A set that is
absent is passed over. With fewer training rows than the published set has, a figure is marked as
a sample, and is scored on at most 1,000 rows. Runs that WORK holds are not repeated, and one that
was stopped goes on.
"""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from contest import NO_EXTRAS, labelled_table, parser_for, print_header, print_row, sampled_table

import bertie
from bertie.cli.process import prepare_process
from bertie.formats.glue import GLUE_TASKS, read_glue
from bertie.training.frozen import shared_states

SAMPLE_ROWS = 1000
WHOLE_SHARE = 0.95  # copies of a set differ by a few rows


@dataclass(frozen=True)
class Run:
    """One fine-tuning. Each file is a list of patterns, of which the first that matches is used."""

    name: str
    train: list[str]
    rows: int  # in the published training set
    scored: dict[str, list[str]]  # `valid` and `test`; neither steers the paper's recipe
    figures: dict[str, tuple[str, str, float]]  # the part, the metric and the published score
    settings: dict = field(default_factory=dict)


def glue(task, rows, metric, published, dev="dev"):
    train, test = [f"glue/{task}/train.tsv"], [f"glue/{task}/{dev}.tsv"]
    return Run(
        task, train, rows, {"test": test}, {f"{task}, {metric}": ("test", metric, published)}
    )


def conll(name, scored, figures, **settings):
    files = {part: [f"conll2003/{file}.txt"] for part, file in scored.items()}
    return Run(
        name, ["conll2003/train.txt"], 14_041, files, figures, {"model": "base-cased"} | settings
    )


def features(name, published, layers, combine=None):
    """A row of Table 7, from sentences alone. As `valid`, the dev file's features are stored."""
    figures = {f"Table 7, {name}": ("valid", "f1", published)}
    head = {"head": "bilstm", "layers": layers, "combine": combine}
    return conll(name, {"valid": "testa"}, figures, **head)


LAST_FOUR = [-4, -3, -2, -1]
TABLES = {
    # The paper has no dev scores for the first three. Those are from transformers' run_glue.py.
    "rte": [glue("RTE", 2490, "accuracy", 0.657)],
    "cola": [glue("CoLA", 8551, "matthews", 0.565)],
    "sts-b": [glue("STS-B", 5749, "spearman", 0.885)],
    "mrpc": [glue("MRPC", 3668, "accuracy", 0.867)],
    "conll": [
        conll(
            "CoNLL",
            {"valid": "testa", "test": "testb"},
            {"CoNLL dev, f1": ("valid", "f1", 0.964), "CoNLL test, f1": ("test", "f1", 0.924)},
            document_context=True,
        )
    ],
    "features": [
        features("embeddings", 0.910, [0]),
        features("last layer", 0.949, [-1]),
        features("second to last", 0.956, [-2]),
        features("last four weighted", 0.959, LAST_FOUR, "weighted"),
        features("last four joined", 0.961, LAST_FOUR),
        features("all twelve weighted", 0.955, list(range(1, 13)), "weighted"),
    ],
    "swag": [
        Run(
            "SWAG",
            ["swag/train.csv", "swag/val.subset-b.csv"],
            73_546,
            {"test": ["swag/val.csv", "swag/val.subset-a.csv"]},
            {"SWAG, accuracy": ("test", "accuracy", 0.816)},
        )
    ],
    "squad": [
        Run(
            "SQuAD",
            ["squad/train-v1.1.json*", "squad/train-v1.1.*"],
            87_599,
            {"test": ["squad/dev-v1.1.json*"]},
            {"SQuAD 1.1, f1": ("test", "f1", 0.885)},
        )
    ],
    "sst-2": [glue("SST-2", 67_349, "accuracy", 0.927)],
    "mnli": [glue("MNLI", 392_702, "accuracy", 0.844, "dev_matched")],
}


def found(data, patterns):
    return next((path for pattern in patterns for path in sorted(data.glob(pattern))), None)


def table_of(run, path):
    task = next((task for task in GLUE_TASKS if task.name == run.name), None)
    return read_glue(task, path, labelled=True) if task else labelled_table(path)


def lines_of(run, given):
    """A line of the table for each of the run's figures."""
    paths = {part: found(given.data, patterns) for part, patterns in run.scored.items()}
    if not ((train := found(given.data, run.train)) and all(paths.values())):
        return [(name, "no data", "", figure[2]) for name, figure in run.figures.items()]
    training = table_of(run, train)
    files = {part: table_of(run, path) for part, path in paths.items()}
    mark = ""
    if len(training.rows) < WHOLE_SHARE * run.rows:
        mark = f", a sample of {len(training.rows):,} training rows"
        files = {part: sampled_table(table, SAMPLE_ROWS) for part, table in files.items()}
    settings = NO_EXTRAS | {"model": "base", "recipe": "paper", "keep_overlap": True} | run.settings
    settings |= {"precision": given.precision, "resume": True}
    settings |= {"model": given.model} if given.model else {}
    summaries = [
        bertie.finetune(
            training, given.work / f"{run.name}-{seed}", seed=seed, **files, **settings
        ).summary
        for seed in range(given.seeds)
    ]
    lines = []
    for name, (part, metric, published) in run.figures.items():
        scores = [summary[part][metric] for summary in summaries]
        each = ", ".join(f"{score:.3f}" for score in scores)
        lines.append((name + mark, f"{statistics.mean(scores):.3f}", each, f"{published:.3f}"))
    return lines


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--model", help="in place of base, to try the script")
    given = parser.parse_args()
    prepare_process("finetune")
    print_header("dev set", "bertie", "each seed", "published")
    for table in given.tables:
        with shared_states():  # which take 15 GB of disk for Table 7
            for run in TABLES[table]:
                for line in lines_of(run, given):
                    print_row(*line)


if __name__ == "__main__":
    main()
