"""Reviewing a file: the labels that are probably wrong, and the rows worth labelling next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.reading import read_labelled
from bertie.datasets.splitting import Fold, k_folds
from bertie.errors import InputError, counted
from bertie.formats.sheets import TABLE_SUFFIXES, Survey, distinct_names, write_rows
from bertie.formats.sources import JSON_SUFFIXES, Source, read_table
from bertie.formats.tables.columns import BAD_ROW, LABEL_NEXT, LIKELY_WRONG, REVIEW_COLUMNS
from bertie.formats.tables.records import Dataset, Record, Table
from bertie.formats.writing import check_destination
from bertie.inference.model_tasks import apply_settings
from bertie.inference.pooling import MeanVectors
from bertie.inference.predictor import encode_all
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.settings import FinetuneSettings, PathLike, ReviewSettings
from bertie.tasks.base import LOGITS, Encoded
from bertie.tasks.pooled import PooledTask
from bertie.tasks.scoring.calibration import fit_temperature
from bertie.tasks.scoring.losses import losses_and_slopes
from bertie.training.choice import cross_validate
from bertie.training.probes.linear import Rows
from bertie.training.probes.probe import Probe, best_penalty
from bertie.training.probes.selection import uncertain_and_varied
from bertie.workflows.finetune.probing import labelled_rows

_ROWS_TO_LABEL = 100
_FEWEST_LABELLED = 10


def review(data: Source, *, out: PathLike | None = None, **settings: Any) -> list[dict[str, Any]]:
    """Lists the rows of `data` that deserve a look, the most urgent first.

    With `out`, it also writes every row to that file, these first, ready to be corrected and given
    to `finetune`. `settings` are the fields of `ReviewSettings`.
    """
    options = ReviewSettings.of(settings)
    sheet = None if out is None else Path(out).expanduser()
    if sheet is not None:
        check_destination(sheet, (*TABLE_SUFFIXES, *JSON_SUFFIXES), data)
        if sheet.exists() and not options.overwrite:
            raise InputError(
                f"{sheet} exists, and may hold your corrections. Choose another --out, or add "
                "--overwrite."
            )
    table = read_table(data, options, labelled=True)
    kind, dataset = read_labelled(table, options, partly=True)
    if not issubclass(kind, PooledTask):
        raise InputError(f"review is for classes, sets of labels and numbers, not for {kind.name}.")

    folder = ModelFolder(options.model, options.subfolder, options.revision).without_mean_layer()
    can_learn = (
        len(dataset.records) >= _FEWEST_LABELLED and len({r.label for r in dataset.records}) > 1
    )
    task = kind.for_training(dataset, FinetuneSettings()) if can_learn else kind()
    task = replace(task, max_length=min(task.max_length, folder.longest_text))
    task = apply_settings(task, replace(options, top_k=None), folder)
    embed = MeanVectors(folder, task, options)
    items = encode_all(task, [*dataset.records, *dataset.unlabelled], folder.tokenizer)
    labelled, unlabelled = items[: len(dataset.records)], items[len(dataset.records) :]

    wrong, head, temperature = [], None, 1.0
    if can_learn:
        rows = labelled_rows(task, labelled, embed(labelled))
        probe, logits, temperature = _out_of_fold(task, dataset.records, rows, options)
        wrong = _likely_wrong(task, labelled, logits / temperature, rows.targets)[: options.top_k]
        head = probe.fit(rows) if unlabelled else None
    else:
        note("There are too few labels to learn from, so the rows to label are only varied.")
    worth_labelling = []
    if unlabelled:
        vectors = embed(unlabelled)
        guesses = None if head is None else head(vectors) / temperature
        worth_labelling = _label_next(task, unlabelled, vectors, guesses, options)
    found = [*wrong, *worth_labelling]
    note(
        f"{counted(len(wrong), 'label')} to check, and "
        f"{counted(len(worth_labelling), 'row')} to label next."
    )
    if sheet is not None:
        _write_sheet(sheet, table, dataset, found)
    return found


def _out_of_fold(
    task: PooledTask, records: Sequence[Record], rows: Rows, options: ReviewSettings
) -> tuple[Probe, Array, float]:
    """The best probe, each row's logits from a head that did not see it, and their temperature."""
    folds = k_folds(records, task.strata(records), options.folds, options.seed)
    if not folds:
        raise InputError("Every labelled row has the same text. Check --text.")

    @cache
    def at(penalty: float) -> tuple[Array, float]:
        def answer(fold: Fold) -> list[Array]:
            head = Probe(task.loss, penalty).fit(rows.take(fold.train))
            return list(head(rows.vectors[fold.held]))

        order, answers = cross_validate(folds, answer)
        logits = np.array(answers)[np.argsort(order)]
        gold = rows.targets.argmax(1)
        return logits, fit_temperature(logits, gold) if task.ranks_classes else 1.0

    def loss_at(penalty: float) -> float:
        logits, temperature = at(penalty)
        losses, _ = losses_and_slopes(logits / np.float64(temperature), rows.targets, task.loss)
        return float(losses.mean())

    penalty = best_penalty(loss_at)
    return Probe(task.loss, penalty), *at(penalty)


def _likely_wrong(
    task: PooledTask, items: Sequence[Encoded], logits: Array, targets: Array
) -> list[dict[str, Any]]:
    scores, flagged = task.doubts(logits, targets)
    order = [index for index in np.argsort(-scores, kind="stable") if flagged[index]]
    return [_entry(task, items[i], logits[i], scores[i], LIKELY_WRONG) for i in order]


def _label_next(
    task: PooledTask,
    items: Sequence[Encoded],
    vectors: Array,
    logits: Array | None,
    options: ReviewSettings,
) -> list[dict[str, Any]]:
    uncertainty = None if logits is None else task.uncertainty(logits)
    if uncertainty is None:
        uncertainty = np.random.default_rng(options.seed).uniform(0.999, 1, len(items))
    chosen = uncertain_and_varied(vectors, uncertainty, options.top_k or _ROWS_TO_LABEL)
    return [
        _entry(task, items[i], None if logits is None else logits[i], uncertainty[i], LABEL_NEXT)
        for i in chosen
    ]


def _entry(
    task: PooledTask, item: Encoded, logits: Array | None, score: float, reason: str
) -> dict[str, Any]:
    record, suggested = item.record, None
    if logits is not None:
        suggested = task.answer(item, [{LOGITS: logits[None]}])[task.answer_key]
    texts = {"text": record.text} | ({} if record.pair is None else {"text_pair": record.pair})
    label = list(record.label) if isinstance(record.label, tuple) else record.label
    verdict = {"suggested": suggested, "score": float(score), "reason": reason}
    return {"line": record.line, **texts, "label": label, **verdict}


def _write_sheet(
    out: Path, table: Table, dataset: Dataset, found: Sequence[Mapping[str, Any]]
) -> None:
    """Every row under its own columns, so that the corrected sheet is the whole training file."""
    cells, survey = dict(table.rows), Survey(len(table.columns))
    listed_rows: dict[int, Mapping[str, Any]] = {}
    for problem in sorted(dataset.problems):
        listed_rows[problem.line] = {
            "line": problem.line,
            "suggested": problem.message,
            "reason": BAD_ROW,
        }
        if problem.line not in cells:
            # All of it goes in the text's cell, so that no part of it is taken for a label.
            text = dataset.columns["text"][0]
            cells[problem.line] = [problem.content if n == text else None for n in table.columns]
    listed_rows |= {entry["line"]: entry for entry in found}
    rows = []
    for line in (*listed_rows, *(line for line in cells if line not in listed_rows)):
        survey.add(cells[line])
        entry = listed_rows.get(line, {"line": line})
        rows.append([*cells[line], *map(entry.get, REVIEW_COLUMNS)])
    survey.check_fits(out)
    names = distinct_names(table.columns, list(REVIEW_COLUMNS))
    write_rows(out, names, rows, [*survey.kinds(), int, str, float, str], None)
    note(f"Wrote all {len(rows):,} rows to {out}, these first. Correct it for finetune.")
