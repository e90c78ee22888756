"""Distillation, from a trained model and some texts to a smaller model that answers alike."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bertie.errors import DistillError, InputError
from bertie.files import read_json_object, write_json
from bertie.formats.sources import Source
from bertie.inference.model import Model, trained_model
from bertie.inference.model_tasks import embedding_task, trained_task
from bertie.inference.predictor import Scored
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder, read_run
from bertie.notes import note, warn
from bertie.settings import DistillSettings, EmbedSettings, FinetuneSettings, PathLike
from bertie.tasks.base import TrainableTask
from bertie.tasks.scoring.wording import title
from bertie.training.run import Run, digest, require_same_run, started_run
from bertie.workflows.describing import describe_embedder, describe_finetuning
from bertie.workflows.distill.material import Material, read_material, with_variations
from bertie.workflows.distill.students import ladder
from bertie.workflows.distill.teacher import Teacher
from bertie.workflows.finetune.start import digest_of_records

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
        # Read, check and split.
        folder = ModelFolder(
            teacher.name if isinstance(teacher, Model) else teacher,
            options.subfolder,
            options.revision,
        )
        if folder.path.resolve() == run.out.resolve():
            raise InputError(
                f"The student would replace its teacher in {out}. Choose another --out."
            )
        taught = Teacher(folder, options, run.group)
        material = read_material(_sources(data), valid, test, folder, taught.task, options)
        starts, own_rows = ladder(folder, material.training, options), len(material.training)
        material = with_variations(material, taught.task, options)
        if ended := run.begin(None, **_identity(folder, starts, material, options)):
            return trained_model(run.out, options.device, ended)
        cache, record = run.group.on_main(lambda: _kept_files(run))

        from bertie.workflows.distill.fitting import teach
        from bertie.workflows.distill.judging import Judge

        # Ask the teacher, once.
        lessons = taught.lessons(material.training, cache)
        judge = Judge(taught, material, options)
        tried = read_json_object(record).get("tried") or [run.group.on_main(judge.measure_teacher)]
        least = _bar(folder, tried[0]["score"], judge.metric, material, valid) - options.max_loss

        # Train students until one is good enough.
        for start in starts[len(tried) - 1 :]:
            student = teach(taught, start, material.training, lessons, options, run)
            measured = run.group.on_main(partial(judge.measure, student))
            tried.append({"model": _name(start), "seconds": student.facts["seconds"]} | measured)
            speedup = measured["rows_per_second"] / tried[0]["rows_per_second"]
            note(
                f"{_name(start)}: {title(judge.metric)} {measured['score']:.3f}, "
                f"at {speedup:.1f} times the speed."
            )
            if measured["score"] >= least or start is starts[-1]:
                break
            run.group.on_main(lambda: _remove(run.checkpoint))
            run.group.on_main(lambda: write_json(record, {"tried": tried}))
        summary, scored = judge.save(student, run)

        # Score, and report.
        valid_scores = summary.get("valid", measured["valid"])
        summary |= {
            "valid": valid_scores
            | {"optimistic": len(starts) > 1 or valid_scores.get("optimistic", False)},
            "teacher": {"valid": tried[0]["valid"], "test": None},
            "agreement": measured["valid"]["agreement"],
            "speedup": speedup,
            "student": _name(start),
            "students": [{k: v for k, v in own.items() if k != "valid"} for own in tried],
            "candidates": [
                {"method": "full", **{k: own[k] for k in ("model", "seconds", "valid")}}
                for own in tried[1:]
            ],
            "warnings": _warnings(least + options.max_loss, material),
        }
        saved = ModelFolder(run.draft)
        task = trained_task(saved) or embedding_task(saved, EmbedSettings())
        if test is not None:
            summary["teacher"]["test"], _ = judge.test(taught.task, taught.runners)
            summary["test"], answers = judge.test(task, Runners(saved))
            scored = Scored(material.tested, answers, summary["test"])
        if isinstance(task, TrainableTask) and scored:
            part, scored = (
                ("test", scored)
                if test is not None
                else ("valid", replace(scored, metrics=summary["valid"]))
            )
            describe = partial(
                describe_finetuning,
                run,
                FinetuneSettings.shared_with(options, "layers"),
                start,
                task,
                summary,
                part,
                scored,
                own_rows,
            )
        else:
            describe = partial(
                describe_embedder, run, options, start, summary, f"{own_rows:,} texts"
            )
        run.group.on_main(describe)
        run.group.on_main(lambda: _remove(cache, record))
        if measured["score"] < least:
            run.group.on_main(run.drop_checkpoint)
            raise DistillError(
                f"The student's {title(judge.metric)} is "
                f"{least + options.max_loss - measured['score']:.3f} below the teacher's, and "
                f"--max-loss is {options.max_loss:g}, so it is not saved to {run.out}. It lies in "
                f"{run.draft}. More texts, even without labels, or a larger student would help.",
                summary,
            )
        run.end("default", summary)
    return trained_model(run.out, options.device, summary)


def _sources(data: Source) -> list[Source]:
    """A list is of sources if its first entry is one, and otherwise of texts or rows."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    if isinstance(first, str):
        is_source = os.path.lexists(first) or first == "-" or bool(_FILE_NAME.fullmatch(first))
    else:
        has_rows = isinstance(first, list) and all(isinstance(row, Mapping) for row in first)
        is_source = has_rows or isinstance(first, os.PathLike) or hasattr(first, "columns")
    return list(data) if is_source else [data]


def _name(folder: ModelFolder) -> str:
    """A report is often shared, so it names a local model without its path."""
    return folder.path.resolve().name if Path(folder.name).expanduser().is_dir() else folder.name


def _identity(
    teacher: ModelFolder,
    starts: Sequence[ModelFolder],
    material: Material,
    options: DistillSettings,
) -> dict[str, Any]:
    records = (*material.training, *material.held, *material.tested)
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
    key, folder = digest([np.frombuffer(ascii(identity).encode(), np.uint8)]), run.checkpoint.parent
    own = folder / f"distill-{key}.safetensors", folder / f"distill-{key}.json"
    _remove(
        *(p for p in folder.glob(f"distill-{'?' * len(key)}.*") if not (run.resuming and p in own))
    )
    return own


def _remove(*paths: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _bar(
    teacher: ModelFolder, score: float, metric: str, material: Material, valid: Source
) -> float:
    """The teacher's score, unless it has learnt the held-out rows and so does too well on them."""
    own = (read_run(teacher.path).get("summary", {}).get("valid") or {}).get(metric)
    if valid is not None or not material.has_held_labels or own is None or own >= score:
        return score
    note(
        f"The teacher scores {score:.3f} on the held-out rows, which it may have learnt. Students "
        f"are held to the {own:.3f} of its own validation. For a fair comparison, add --valid."
    )
    return own


def _warnings(teachers_score: float, material: Material) -> list[str]:
    warnings = []
    if not (material.has_held_labels or material.held_pairs):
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
