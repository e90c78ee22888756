"""Distillation, from a trained model and some texts to a smaller model that answers alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertie.datasets.copies import sketched
from bertie.datasets.fingerprints import read_fingerprints
from bertie.errors import DistillError, InputError
from bertie.formats.sources import Source, each_source
from bertie.inference.model import Model, saved_model
from bertie.model.folder import ModelFolder, read_run
from bertie.notes import note, warn
from bertie.settings import DistillSettings, PathLike
from bertie.tasks.scoring.wording import title
from bertie.training.run import Run, started_run
from bertie.workflows.describing import describe, public_name
from bertie.workflows.distill.resuming import Kept, identity_of
from bertie.workflows.distill.students import ladder
from bertie.workflows.distill.teacher import Teacher
from bertie.workflows.distill.texts import Texts, read_distill_texts, with_variations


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
    folder = teacher.folder
    texts = read_distill_texts(each_source(data), valid, test, folder, teacher.task, run)
    starts, given_rows = ladder(folder, texts.training, options), len(texts.training)
    texts = with_variations(texts, teacher.task, options)
    identity = identity_of(folder, starts, texts, options)
    if ended := run.begin(None, separation=run.separation.name, **identity):
        return ended

    from bertie.workflows.distill.judging import judge_for  # late, as it needs torch

    # Ask the teacher, once.
    labelled = [record for record in texts.training if record.label is not None]
    learnt = [*read_fingerprints(folder.path), sketched(labelled)]
    texts, overlap = texts.without(learnt)
    kept, judge = Kept(run), judge_for(teacher, texts, run)
    targets = teacher.soft_targets(texts.training, kept.targets)
    kept.tried = kept.tried or [{"model": "the teacher"} | judge.measure(teacher)]
    bar = _bar(folder, kept.tried[0]["score"], judge.metric, texts, valid)

    # Train the students that have not been tried, until one is good enough.
    for start in starts[len(kept.tried) - 1 :]:
        student, facts, scored = judge.taught(start, targets)
        kept.tried.append(
            {"model": public_name(start), "seconds": facts["seconds"]} | judge.measure(student)
        )
        summary = _summary(facts, kept.tried, judge.metric, was_chosen=len(starts) > 1)
        loss = bar - kept.tried[-1]["score"]
        is_good = loss <= options.max_loss
        if is_good or start is starts[-1]:
            break
        kept.move_on()
    student.save(run.draft)

    # Score, and report.
    summary["warnings"] = _warnings(bar, texts)
    if texts.tested or texts.tested_pairs:
        summary["teacher"]["test"], _ = judge.test(teacher)
        summary["test"], scored = judge.test(student)
    if test is not None:
        summary["test"] = summary.get("test", {"examples": 0}) | {"overlap": overlap}
    describe(run, start, summary, f"{given_rows:,} {'rows' if scored else 'texts'}", scored)
    kept.clear()
    if not is_good:
        run.group.on_main(run.drop_checkpoint)
        raise DistillError(_too_poor(judge.metric, loss, options, run), summary)
    run.end(summary, learnt)
    return summary


def _summary(
    facts: Mapping[str, Any], tried: Sequence[Mapping[str, Any]], metric: str, was_chosen: bool
) -> dict[str, Any]:
    """What is said of the last student. `tried` has the teacher's measures, then each student's."""
    teacher, *students = tried
    valid = facts.get("valid", students[-1]["valid"])
    last, speedup = students[-1], students[-1]["rows_per_second"] / teacher["rows_per_second"]
    note(f"{last['model']}: {title(metric)} {last['score']:.3f}, at {speedup:.1f} times the speed.")
    return {
        "method": "full",
        "metric": metric,
        "speedup": speedup,
        **facts,
        "valid": valid | {"optimistic": was_chosen or valid.get("optimistic", False)},
        "teacher": {"valid": teacher["valid"], "test": None},
        "agreement": last["valid"]["agreement"],
        "student": last["model"],
        "students": [{k: v for k, v in model.items() if k != "valid"} for model in tried],
        "candidates": [
            {"method": "full", **{k: model[k] for k in ("model", "seconds", "valid")}}
            for model in students
        ],
    }


def _too_poor(metric: str, loss: float, options: DistillSettings, run: Run) -> str:
    return (
        f"The student's {title(metric)} is {loss:.3f} below the teacher's, and --max-loss is "
        f"{options.max_loss:g}, so it is not saved to {run.out}. It lies in {run.draft}. More "
        "texts, even without labels, or a larger student would help."
    )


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
