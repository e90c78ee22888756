"""Distillation, from a trained model and some texts to a smaller model that answers alike."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from bertie.errors import DistillError, InputError
from bertie.files import read_json_object, write_json
from bertie.formats.sources import Source
from bertie.inference.model import Model, saved_model
from bertie.model.folder import ModelFolder, read_run
from bertie.notes import note, warn
from bertie.settings import DistillSettings, PathLike
from bertie.tasks.scoring.wording import title
from bertie.training.choice import Margin, Standing, choose
from bertie.training.run import (
    Run,
    digest_of_records,
    digest_of_text,
    require_same_run,
    started_run,
)
from bertie.workflows.describing import describe, public_name
from bertie.workflows.distill.students import ladder
from bertie.workflows.distill.teacher import Teacher
from bertie.workflows.distill.texts import Texts, read_distill_texts, with_variations

_FILE_NAME = re.compile(r"hf:\S+|\S+\.(csv|tsv|txt|jsonl?|parquet|xlsx|conllu?|gz)")
# These change how a run goes, and not what it comes to.
_FREE_SETTINGS = (
    *("resume", "overwrite", "device", "token_budget", "save_every", "compile"),
    *("checkpoint_activations", "tensorboard", "report"),
)


def distill(
    teacher: Model | PathLike,
    data: Source,
    out: PathLike,
    *,
    valid: Source = None,
    test: Source = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Model:
    """Teaches a smaller model the `teacher`'s answers, writes it to `out`, and returns it.

    `data` is one source or a list of files, with labels or without. With neither `student` nor
    `layers`, students are tried from the quickest up, and the first within `max_loss` is kept.
    `settings` are the fields of `DistillSettings`, and beat those in the TOML file `config`.
    """
    options = DistillSettings.of(settings, config)
    with started_run(out, options) as run:
        name = teacher.name if isinstance(teacher, Model) else teacher
        folder = ModelFolder(name, options.subfolder, options.revision)
        if folder.path.resolve() == run.out.resolve():
            raise InputError(
                f"The student would replace its teacher in {out}. Choose another --out."
            )
        summary = _distill(Teacher(folder, options, run.group), data, valid, test, options, run)
    return saved_model(run.out, options.device, summary)


def _distill(
    teacher: Teacher, data: Source, valid: Source, test: Source, options: DistillSettings, run: Run
) -> dict[str, Any]:
    """Writes a student to the run's folder, and returns the summary."""
    # Read, check and split.
    folder, on_main = teacher.folder, run.group.on_main
    texts = read_distill_texts(_sources(data), valid, test, folder, teacher.task, options)
    starts, given_rows = ladder(folder, texts.training, options), len(texts.training)
    texts = with_variations(texts, teacher.task, options)
    if ended := run.begin(None, **_identity(folder, starts, texts, options)):
        return ended

    from bertie.workflows.distill.judging import judge_for  # late, as it needs torch

    # Ask the teacher, once.
    cache, record = on_main(lambda: _kept_files(run))
    targets, judge = teacher.soft_targets(texts.training, cache), judge_for(teacher, texts, run)
    tried = read_json_object(record).get("tried")
    tried = tried or [{"model": "the teacher"} | on_main(lambda: judge.measure(teacher))]
    bar = Standing(score=_bar(folder, tried[0]["score"], judge.metric, texts, valid))

    # Train students until one is good enough.
    for start in starts[len(tried) - 1 :]:
        student, facts, scored = judge.taught(start, targets)
        measured, name = on_main(partial(judge.measure, student)), public_name(start)
        tried.append({"model": name, "seconds": facts["seconds"]} | measured)
        score, speedup = (
            measured["score"],
            measured["rows_per_second"] / tried[0]["rows_per_second"],
        )
        note(f"{name}: {title(judge.metric)} {score:.3f}, at {speedup:.1f} times the speed.")
        is_good = choose(Standing(score=score), bar, Margin(score=options.max_loss)) is not bar
        if is_good or start is starts[-1]:
            break
        on_main(lambda: _remove(run.checkpoint))
        on_main(lambda: write_json(record, {"tried": tried}))
    student.save(run.draft)

    # Score, and report.
    summary = _summary(facts, tried, was_chosen=len(starts) > 1)
    summary |= {"metric": judge.metric, "speedup": speedup, "warnings": _warnings(bar.score, texts)}
    scored = scored and replace(scored, metrics=summary["valid"])
    if test is not None:
        summary["teacher"]["test"], _ = judge.test(teacher)
        summary["test"], scored = judge.test(student)
    describe(run, start, summary, f"{given_rows:,} {'rows' if scored else 'texts'}", scored)
    on_main(lambda: _remove(cache, record))
    if not is_good:
        on_main(run.drop_checkpoint)
        raise DistillError(
            f"The student's {title(judge.metric)} is {bar.score - score:.3f} below the teacher's, "
            f"and --max-loss is {options.max_loss:g}, so it is not saved to {run.out}. It lies in "
            f"{run.draft}. More texts, even without labels, or a larger student would help.",
            summary,
        )
    run.end(summary)
    return summary


def _summary(
    facts: Mapping[str, Any], tried: Sequence[Mapping[str, Any]], was_chosen: bool
) -> dict[str, Any]:
    """What is said of the last student. `tried` has the teacher's measures, then each student's."""
    teacher, *students = tried
    valid = facts.get("valid", students[-1]["valid"])
    return {
        "method": "full",
        **facts,
        "valid": valid | {"optimistic": was_chosen or valid.get("optimistic", False)},
        "teacher": {"valid": teacher["valid"], "test": None},
        "agreement": students[-1]["valid"]["agreement"],
        "student": students[-1]["model"],
        "students": [{k: v for k, v in model.items() if k != "valid"} for model in tried],
        "candidates": [
            {"method": "full", **{k: model[k] for k in ("model", "seconds", "valid")}}
            for model in students
        ],
    }


def _sources(data: Source) -> list[Source]:
    """A list is of sources if its first entry is one, and otherwise of texts or rows."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    if isinstance(first, str):
        is_source = os.path.lexists(first) or first == "-" or bool(_FILE_NAME.fullmatch(first))
    else:
        has_rows = isinstance(first, list) and all(isinstance(row, Mapping) for row in first)
        is_source = has_rows or isinstance(first, os.PathLike) or hasattr(first, "columns")
    return list(data) if is_source else [data]


def _identity(
    teacher: ModelFolder,
    starts: Sequence[ModelFolder],
    texts: Texts,
    options: DistillSettings,
) -> dict[str, Any]:
    records = (*texts.training, *texts.held, *texts.tested)
    given = {
        name: str(value) for name, value in asdict(options).items() if name not in _FREE_SETTINGS
    }
    return given | {
        "teacher": teacher.digest,
        "students": [[start.digest, start.config.num_hidden_layers] for start in starts],
        "data": digest_of_records(records),
    }


def _kept_files(run: Run) -> tuple[Path, Path]:
    """Where the teacher's answers and the students so far wait for a resumed run of the same."""
    # As the run began, since a later release may have more settings.
    identity = run.earlier_identity() or run.identity
    require_same_run(identity, run.identity, run.checkpoint)
    key, folder = digest_of_text([identity]), run.checkpoint.parent
    kept = folder / f"distill-{key}.safetensors", folder / f"distill-{key}.json"
    earlier = folder.glob(f"distill-{'?' * len(key)}.*")
    _remove(*(path for path in earlier if not (run.resuming and path in kept)))
    return kept


def _remove(*paths: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _bar(teacher: ModelFolder, score: float, metric: str, texts: Texts, valid: Source) -> float:
    """The teacher's score, unless it has learnt the held-out rows and so does too well on them."""
    earlier = (read_run(teacher.path).get("summary", {}).get("valid") or {}).get(metric)
    if valid is not None or not texts.has_held_labels or earlier is None or earlier >= score:
        return score
    note(
        f"The teacher scores {score:.3f} on the held-out rows, which it may have learnt. Students "
        f"are held to the {earlier:.3f} of its own validation. For a fair comparison, add --valid."
    )
    return earlier


def _warnings(teachers_score: float, texts: Texts) -> list[str]:
    warnings = []
    if not (texts.has_held_labels or texts.held_pairs):
        warnings.append(
            "No held-out row has a label, so the validation scores say only how well the student "
            "matches the teacher. To measure its accuracy and calibrate it, add a labelled --valid."
        )
    if teachers_score <= 0:
        warnings.append(
            "The teacher scores nothing on the held-out rows, so they judge no student."
        )
    for warning in warnings:
        warn(warning)
    return warnings
