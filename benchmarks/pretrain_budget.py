"""What some minutes of pre-training buy, with the default recipe.

    python benchmarks/pretrain_budget.py PREPARED_CORPUS CONLL_FOLDER WORK_FOLDER --minutes 7

Each model is fine-tuned on train.txt and scored on testa.txt. The control has the same first
weights and no pre-training. Models that WORK_FOLDER already holds are not trained again.
"""

import logging
import tempfile
from pathlib import Path

from contest import NO_EXTRAS, parser_for, print_header, print_row

import bertie
from bertie.cli.process import prepare_process
from bertie.notes import quiet

FINETUNING = NO_EXTRAS | {"max_steps": 500, "lr": 2e-3, "valid_share": 0}
ARMS = {
    "default": {},
    # One step at a rate that is too low to move a weight.
    "control": {"max_steps": 1, "lr": 1e-30, "max_examples": 1},
}


def entity_f1(model, conll, seed, rate):
    with tempfile.TemporaryDirectory() as out:
        settings = FINETUNING | {"test": conll / "testa.txt", "seed": seed, "lr": rate}
        tuned = bertie.finetune(conll / "train.txt", out, model=model.path, **settings)
        return tuned.summary["test"]["f1"]


def main():
    parser = parser_for(__doc__)
    for name in ("corpus", "conll", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--minutes", type=float, default=7)
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", type=int, default=3, help="of pre-training")
    parser.add_argument("--tunings", type=int, default=1, help="of each model")
    parser.add_argument("--tuning-rate", type=float, default=FINETUNING["lr"])
    given = parser.parse_args()
    prepare_process("pretrain")

    print_header("recipe", "seed", "tokens", "loss on [MASK]", "entity F1")
    for seed in range(given.seeds):
        for arm in given.arms:
            out = given.work / f"{given.size}-{given.minutes:g}-{arm}-{seed}"
            settings = {"size": given.size, "max_minutes": given.minutes, "seed": seed} | ARMS[arm]
            with quiet(logging.ERROR):
                model = bertie.pretrain(given.corpus, out, resume=out.exists(), **settings)
                seeds = range(seed * given.tunings, (seed + 1) * given.tunings)
                scores = [entity_f1(model, given.conll, own, given.tuning_rate) for own in seeds]
            tokens, loss = model.summary["tokens"], model.summary["valid"]["mask_loss"]
            shown = ", ".join(f"{score:.3f}" for score in scores)
            print_row(arm, seed, f"{tokens:,}", f"{loss:.3f}", shown)


if __name__ == "__main__":
    main()
