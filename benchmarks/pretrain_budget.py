"""What some minutes of pre-training buy: the default recipe, the plain one and none.

    python benchmarks/pretrain_budget.py PREPARED_CORPUS WORK_FOLDER --minutes 7 \\
        --downstream conll/train.txt conll/testa.txt --downstream banking/train.csv banking/test.csv

Each model is fine-tuned on each task. The control has the default's first weights and no
pre-training. Models that WORK_FOLDER already holds are not trained again.
"""

import logging
import tempfile
from pathlib import Path

from contest import NO_EXTRAS, parser_for, print_header, print_row

import bertie
from bertie.cli.process import prepare_process
from bertie.notes import quiet
from bertie.settings import PretrainSettings
from bertie.workflows.pretrain.migrations import first_recipe

FINETUNING = NO_EXTRAS | {"max_steps": 1200, "lr": 1e-3, "valid_share": 0, "keep_overlap": True}
ARMS = ("default", "plain", "control")


def changes_for(arm, settings):
    if arm == "plain":  # random first weights, every word scored, and BERT's 15%
        return first_recipe(PretrainSettings.of(settings))
    # One step at a rate that is too low to move a weight.
    return {"max_steps": 1, "lr": 1e-30} if arm == "control" else {}


def score(model, train, test, seed):
    with tempfile.TemporaryDirectory() as out:
        tuned = bertie.finetune(train, out, test=test, model=model.path, seed=seed, **FINETUNING)
        return tuned.summary["test"][tuned.summary["metric"]]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--downstream", type=Path, nargs=2, action="append", default=[])
    parser.add_argument("--minutes", type=float, default=7)
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    prepare_process("pretrain")

    tasks = [train.parent.name for train, _ in given.downstream]
    print_header("recipe", "seed", "tokens", "loss on [MASK]", *tasks)
    for seed in range(given.seeds):
        for arm in given.arms:
            out = given.work / f"{given.size}-{given.minutes:g}-{arm}-{seed}"
            settings = {"size": given.size, "max_minutes": given.minutes, "seed": seed}
            settings |= changes_for(arm, settings) | {"max_examples": 200, "report": False}
            with quiet(logging.ERROR):
                model = bertie.pretrain(given.corpus, out, resume=out.exists(), **settings)
                scores = [f"{score(model, *files, seed):.3f}" for files in given.downstream]
            tokens, loss = model.summary["tokens"], model.summary["valid"]["mask_loss"]
            print_row(arm, seed, f"{tokens:,}", f"{loss:.3f}", *scores)


if __name__ == "__main__":
    main()
