"""Fine-tuning, from the user's files to a model folder. All input is checked before torch loads."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bertie.datasets.copies import sketched
from bertie.datasets.descriptions import named_classes, read_descriptions
from bertie.datasets.fingerprints import read_fingerprints
from bertie.errors import NoRowsError
from bertie.formats.sources import Source, each_source
from bertie.inference.model import Model, saved_model
from bertie.notes import note
from bertie.settings import FinetuneSettings, PathLike
from bertie.tasks.base import SCOPE
from bertie.training.calibration import Supervised, calibrated
from bertie.training.run import Run, started_run
from bertie.workflows.describing import describe, start_of
from bertie.workflows.finetune.assessment import announcement
from bertie.workflows.finetune.base_models import say_what_it_has_learnt
from bertie.workflows.finetune.choosing import choose_base_model, probing_for
from bertie.workflows.finetune.embedding import train_embedder
from bertie.workflows.finetune.job import Candidate, Job
from bertie.workflows.finetune.judging import judged
from bertie.workflows.finetune.planning import planned, with_split
from bertie.workflows.finetune.preparing import Sources, prepare_jobs
from bertie.workflows.finetune.task import read_for_training
from bertie.workflows.finetune.text_probing import TextProbing


def finetune(
    data: Source,
    out: PathLike | None = None,
    *,
    valid: Source = None,
    test: Source = None,
    config: PathLike | None = None,
    unlabelled: Source = None,
    label_descriptions: Source = None,
    out_of_scope: Source = None,
    corpus: Source = None,
    names: Source = None,
    **settings: Any,
) -> Model:
    """Trains a model on `data`, which may be a list of files, writes it to `out`, and returns it.

    Without `out`, the model lies in a temporary folder until its `save` is called.
    `valid` picks the best model. `test` is scored once, at the end, and steers nothing. A probe
    also learns from `unlabelled` texts, and from the `classes` or `label_descriptions`, with which
    no row needs a label. `out_of_scope` holds texts that fit no label. For an embedding model,
    `corpus` holds the documents that pairs may name. For a tagger, `names` holds known names with
    their types.

    `settings` are the fields of `FinetuneSettings`, and beat those in the TOML file `config`. The
    returned model's `summary` holds the scores.
    """
    options = FinetuneSettings.of(settings, config)
    scratch = (
        TemporaryDirectory(prefix="bertie-", ignore_cleanup_errors=True) if out is None else None
    )
    with started_run(Path(scratch.name, "model") if scratch else out or "", options) as run:
        implied = "embed" if corpus is not None and options.task is None else options.task
        described = named_classes(options.classes) if options.classes else []
        if label_descriptions is not None:
            described += read_descriptions(label_descriptions, options.encoding)
        try:
            classes = [record.label for record in described]
            files = read_for_training(data, replace(options, task=implied), classes)
        except NoRowsError as error:  # the names of the classes need no row beside them
            if not described or error.problems or len(each_source(data)) > 1:
                raise
            files = []
        extras = (valid, test, unlabelled, label_descriptions, out_of_scope, corpus, names)
        if files is None or any(file.reading.for_embedding for file in files):
            train, sources = (
                train_embedder,
                Sources(files[0] if files else each_source(data)[0], *extras),
            )
        else:
            train, sources = _train, Sources(files, *extras, described)
        summary = train(sources, options, run)
    return saved_model(run.out, options.device, summary, scratch)


def _train(sources: Sources, options: FinetuneSettings, run: Run) -> dict[str, Any]:
    """Writes a model for a task with labels to the run's folder, and returns the summary."""
    # Read, decide on a strategy, split, and let the rows choose the start.
    jobs, asked = prepare_jobs(sources, options, run)
    strategy = planned(jobs, asked)
    choice = choose_base_model(with_split(jobs, strategy.workload), strategy)
    job, method = choice.job, choice.job.course.method
    if ended := job.begin():
        return ended
    learnt = read_fingerprints(job.folder.path)  # now, since the run may write over that folder

    # Probe. If fine-tuning follows, save that at once, so that a model exists whatever happens.
    needs_probe = method != "full" or job.has_features
    probing = probing_for(job)(job, choice.vectors) if needs_probe or job.training_budget else None
    candidates = [probing.candidate] if probing and needs_probe else []
    if method == "auto":
        _, summary = _saved(job, candidates[0])
        note(announcement(candidates[0], run.keep_interim(summary), run.out))
    elif job.course.lacks_time:
        note("--max-minutes leaves no time to try fine-tuning.")

    # Fine-tune, and keep the last candidate that has not lost.
    if method == "full" or (method == "auto" and (run.clock.left() or run.has_checkpoint)):
        from bertie.workflows.finetune.tuning import Tuning  # late, as a probe needs no torch

        candidates.append(Tuning(job, probing).candidate())
    kept = [candidate for candidate in candidates if candidate.model][-1]
    model, summary = _saved(job, kept)
    summary["candidates"] = [_listed(candidate, candidates[0]) for candidate in candidates]
    summary |= start_of(job.folder, summary, choice.models) | dict(job.files)
    summary |= say_what_it_has_learnt(job.folder)
    if isinstance(probing, TextProbing):
        summary |= probing.side_facts | probing.offers()
    if strategy.is_sample:
        read, given = (len(each.labelled) + len(each.unlabelled) for each in (job, jobs[0]))
        summary["cut_short"] = f"more than a probe on {read:,} of the {given:,} rows"

    # Judge, and report.
    learnt = [*learnt, sketched(job.records(kept.rows))]
    scored, summary = judged(job, model, candidates, probing, learnt, summary)
    describe(run, job.folder, summary, f"{len(kept.rows):,} rows", scored)
    run.end(summary, () if options.keep_overlap else learnt)
    if isinstance(probing, TextProbing):  # only now, since a folder holds none of the user's texts
        summary |= probing.typical_texts
    if len(options.models) > 1:  # the record has no paths, but the caller may need them
        summary |= {"model": job.folder.name, "models": choice.models or summary["models"]}
    return summary


def _saved(job: Job, candidate: Candidate) -> tuple[Supervised, dict[str, Any]]:
    """The candidate's model, calibrated and written as the run's draft, and its summary."""
    model, options = candidate.model, job.options
    assert model is not None
    summary = {"method": candidate.method, "metric": job.task.metric, **candidate.facts}
    if candidate.held is not None:
        # The top probability alone does not tell foreign texts, so it flags them only on request.
        is_usual = options.recipe == "default" and model.has_head(SCOPE)
        flags_scope = is_usual or bool(options.in_scope_share)
        model, calibration = calibrated(model, candidate.held, flags_scope, job.out_of_scope)
        summary |= calibration | ({"folds": len(job.folds)} if len(job.folds) > 1 else {})
        summary["valid"]["optimistic"] |= options.recipe != "paper"  # where the rows steer training
    model.save(job.run.draft)
    return model, summary


def _listed(candidate: Candidate, first: Candidate) -> dict[str, Any]:
    """A candidate's line in the summary, beside the probe's score on the same rows."""
    line = {"method": candidate.method, "seconds": candidate.facts["seconds"], "valid": None}
    if candidate.held is not None:
        line["valid"] = {k: v for k, v in candidate.held.metrics.items() if "/" not in k}
        if candidate is not first and first.held is not None:
            line["probe_score"] = first.held.score_on_first(len(candidate.held.items))
    return line
