"""Choosing a probe's side block on held-out rows, and offering the columns that it leaves out."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.batch import objects, spread
from bertie.datasets.splitting import Fold, k_folds
from bertie.errors import InputError
from bertie.formats.tables.features import feature_value, spelling_of
from bertie.formats.tables.records import Dataset
from bertie.notes import note
from bertie.tasks.base import tokens_in
from bertie.tasks.scoring.wording import title
from bertie.tasks.side import OVERLAP, WORDS, Input
from bertie.training.calibration import HeldOut
from bertie.training.choice import CLEAR, lead
from bertie.training.probes.linear import Rows
from bertie.training.probes.probe import Probe
from bertie.workflows.finetune.job import Job

Validate = Callable[[Probe], HeldOut]

_SIZES, _FIRST_SIZE = (0.03, 0.1, 0.3, 1.0, 3.0), 2
_LONG_TOKENS, _MOST_ROWS_OF_WORDS, _MOST_LABELS_OF_WORDS = 200, 5000, 50
_MOST_SPARE_COLUMNS, _ROWS_TO_OFFER, _FEWEST_TO_OFFER, _FOLDS = 30, 1500, 30, 5
_GIVES_AWAY = 0.98
_NAMES = {"overlap": "how far the two texts overlap", "words": "which words a text has"}


def column_inputs(conventions: Mapping[str, Any]) -> tuple[Input, ...]:
    features = conventions.get("features", {})
    return tuple({"column": name, "kind": how["kind"]} for name, how in features.items())


def with_side_block(
    job: Job, probe: Probe, held: HeldOut, validate: Validate
) -> tuple[Probe, HeldOut, dict[str, Any]]:
    """The probe with the user's columns, and with what the texts themselves give, if that helps."""
    facts: dict[str, Any] = {}
    if columns := column_inputs(job.remembered["conventions"]):
        facts["estimate_without_features"] = held.score
        plain, (probe, held) = held, best_block(probe, columns, validate)
        facts["features"] = []
        for column in columns:
            others = tuple(other for other in columns if other != column)
            without = validate(replace(probe, side_inputs=others)) if others else plain
            facts["features"].append({**column, "gain": held.score - without.score})
    if job.options.text_features is not False and (extra := _of_the_texts(job)):
        trial, with_it = best_block(probe, (*columns, extra), validate)
        if lead(with_it, held).exceeds(CLEAR):
            scores = f"{title(job.task.metric)} from {held.score:.3f} to {with_it.score:.3f}"
            note(f"The model also reads {_NAMES[extra['kind']]}, which takes the {scores}.")
            probe, held, facts["text_features"] = trial, with_it, extra["kind"]
    return probe, held, facts


def best_block(probe: Probe, inputs: Sequence[Input], validate: Validate) -> tuple[Probe, HeldOut]:
    """At the size with the least held-out loss. Beside a strong block, the text may count less."""
    probe = Probe(
        probe.loss, probe.penalty, side_inputs=tuple(inputs), side_size=_SIZES[_FIRST_SIZE]
    )
    held = validate(probe)

    def has_improved(**changes: Any) -> bool:
        nonlocal probe, held
        trial = validate(changed := replace(probe, **changes))
        if is_better := trial.loss < 0.995 * held.loss:
            probe, held = changed, trial
        return is_better

    for sizes in (_SIZES[_FIRST_SIZE + 1 :], _SIZES[_FIRST_SIZE - 1 :: -1]):
        if probe.side_size == _SIZES[_FIRST_SIZE]:
            all(has_improved(side_size=size) for size in sizes)
    for _ in range(3):
        if not has_improved(penalty=9 * probe.penalty, side_size=3 * probe.side_size):
            break
    return probe, held


def _of_the_texts(job: Job) -> Input | None:
    if job.labelled[0].pair is not None:
        return OVERLAP
    is_small = (
        len(job.training) <= _MOST_ROWS_OF_WORDS and len(job.task.labels) <= _MOST_LABELS_OF_WORDS
    )
    return WORDS if is_small and tokens_in(job.items) > _LONG_TOKENS * len(job.items) else None


def spare_columns(data: Dataset) -> dict[str, tuple[str, dict[int, Any]]]:
    """The unused columns that could be features: each one's kind, and its value on each line."""
    table, lines = data.table, {record.line for record in spread(data.records, _ROWS_TO_OFFER)}
    spare: dict[str, tuple[str, dict[int, Any]]] = {}
    names = [] if data.files else data.unused_columns[:_MOST_SPARE_COLUMNS]
    table = replace(table, rows=[row for row in table.rows if row.line in lines])
    for column in (column for column in table.columns if column.name in names):
        is_id = len(column.distinct) == len(lines) and all(map(str.isdecimal, column.distinct))
        with suppress(InputError):  # as for prose, or for dates that could be read in two ways
            how = spelling_of(table, column, None, None)
            cells = ((line, cells[column.index]) for line, cells in table.rows)
            values = {line: feature_value(cell, column.name, how) for line, cell in cells}
            spare |= {} if is_id else {column.name: (how["kind"], values)}
    return spare


def offered_columns(
    job: Job, probe: Probe, rows: Rows, validate: Callable[[Probe, Rows, Sequence[Fold]], HeldOut]
) -> dict[str, Any]:
    """Says which unused columns would help. None is used unasked, as it may follow the label."""
    lines = next(iter(job.spare.values()), ("", {}))[1]
    own = np.array([row for row in job.training if job.labelled[row].line in lines], np.int64)
    if len(own) < _FEWEST_TO_OFFER or job.groups is None or not job.run.clock.left():
        return {}
    parts = k_folds(job.groups[own], job.task.strata(job.records(own)), _FOLDS, job.options.seed)
    folds, records = [Fold(own[train], own[held]) for train, held in parts], list(job.labelled)
    for row in own:
        more = {name: values[records[row].line] for name, (_, values) in job.spare.items()}
        records[row] = replace(records[row], features={**(records[row].features or {}), **more})
    rows = rows._replace(records=objects(records))
    blind = rows._replace(vectors=np.zeros((len(records), 1), np.float32))
    helpful, giveaways = list[Input](), list[Input]()
    nothing = validate(Probe(probe.loss), blind, folds)
    for name, (kind, _) in job.spare.items():
        column: Input = {"column": name, "kind": kind}
        alone = validate(Probe(probe.loss, 0.3, side_inputs=(column,)), blind, folds)
        if lead(alone, nothing).in_loss > CLEAR:
            (giveaways if alone.score >= _GIVES_AWAY > nothing.score else helpful).append(column)
    for column in giveaways:
        note(
            f"The column {column['column']!r} alone gives the label away. If it is known before "
            "the label is, you may need no model. If not, keep it out."
        )
    found: dict[str, Any] = (
        {"giveaway_columns": [c["column"] for c in giveaways]} if giveaways else {}
    )
    if not helpful:
        return found
    held = validate(probe, rows, folds)
    _, with_them = best_block(
        probe, [*probe.side_inputs, *helpful], lambda p: validate(p, rows, folds)
    )
    if not lead(with_them, held).exceeds(CLEAR):
        return found
    names, gain = [column["column"] for column in helpful], with_them.score - held.score
    return found | {"offered_features": names, "offered_gain": gain}


def offer_in_words(summary: Mapping[str, Any]) -> str:
    if not (names := summary.get("offered_features")):
        return ""
    flags = " ".join(f"--feature {shlex.quote(name)}" for name in names)
    return (
        f"Columns that are left out would add about {summary['offered_gain']:.2f}. If they are "
        f"known before the label is, add {flags}."
    )
