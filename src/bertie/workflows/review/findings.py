"""What `review` says of a row, whatever the task."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.splitting import Fold, Separation, k_folds
from bertie.errors import InputError
from bertie.formats.tables.records import Record
from bertie.notes import note
from bertie.settings import ReviewSettings
from bertie.tasks.base import TrainableTask
from bertie.training.probes.selection import uncertain_and_varied

Finding = dict[str, Any]
FEWEST_LABELLED = 10
_ROWS_TO_LABEL = 100


def finding(record: Record, label: Any, suggested: Any, score: float, reason: str) -> Finding:
    texts = {"text": record.text} | ({} if record.pair is None else {"text_pair": record.pair})
    verdict = {"suggested": suggested, "score": float(score), "reason": reason}
    return {"line": record.line, **texts, "label": label, **verdict}


def folds_of(task: TrainableTask, records: Sequence[Record], options: ReviewSettings) -> list[Fold]:
    groups, strata = Separation().groups(records), task.strata(records)
    if not (folds := k_folds(groups, strata, options.folds, options.seed)):
        raise InputError("Every labelled row has the same text. Check --text.")
    return folds


def worth_labelling(
    vectors: Array, uncertainty: Array | None, options: ReviewSettings
) -> list[tuple[int, float]]:
    """The unlabelled rows to label first, each with how unsure its answer is."""
    if uncertainty is None:
        uncertainty = np.random.default_rng(options.seed).uniform(0.999, 1, len(vectors))
    chosen = uncertain_and_varied(vectors, uncertainty, options.top_k or _ROWS_TO_LABEL)
    return [(row, float(uncertainty[row])) for row in chosen]


def say_too_few() -> None:
    note("There are too few labels to learn from, so the rows to label are only varied.")
