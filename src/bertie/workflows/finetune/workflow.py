"""Fine-tuning, from the user's files to a model folder. All input is checked before torch loads."""

from dataclasses import replace
from typing import Any

from bertie.batch import spread
from bertie.datasets.baselines import baseline_scores
from bertie.errors import NoRowsError
from bertie.formats.sources import Source, each_source
from bertie.inference.model import Model, saved_model
from bertie.inference.predictor import Scored, encode_all
from bertie.notes import note
from bertie.settings import FinetuneSettings, PathLike
from bertie.tasks.base import SCOPE
from bertie.training.calibration import Supervised, calibrated
from bertie.training.run import Run, started_run
from bertie.workflows.describing import describe, start_of
from bertie.workflows.finetune import budget
from bertie.workflows.finetune.assessment import announcement, assess
from bertie.workflows.finetune.choosing import choose_start, probing_for
from bertie.workflows.finetune.embedding import train_embedder
from bertie.workflows.finetune.job import Candidate, Job
from bertie.workflows.finetune.preparing import Sources, as_resumed, prepare_jobs
from bertie.workflows.finetune.task import read_for_training
from bertie.workflows.finetune.verdict import estimate_of, verdict

_SELF_CHECK_ROWS = 1000


def finetune(
    data: Source,
    out: PathLike,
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

    `valid` picks the best model. `test` is scored once, at the end, and steers nothing. A probe
    also learns from `unlabelled` texts and `label_descriptions`, and `out_of_scope` holds texts
    that fit no label. For an embedding model, `corpus` holds the documents that pairs may name. For
    a tagger, `names` holds known names with their types.

    `settings` are the fields of `FinetuneSettings`, and beat those in the TOML file `config`. The
    returned model's `summary` holds the scores.
    """
    options = FinetuneSettings.of(settings, config)
    with started_run(out, options) as run:
        implied = "embed" if corpus is not None and options.task is None else options.task
        try:
            files = read_for_training(data, replace(options, task=implied))
        except NoRowsError as error:  # descriptions of the labels need no row beside them
            if label_descriptions is None or error.problems or len(each_source(data)) > 1:
                raise
            files = []
        extras = (valid, test, unlabelled, label_descriptions, out_of_scope, corpus, names)
        if files is None or any(file.reading.for_embedding for file in files):
            train, sources = (
                train_embedder,
                Sources(files[0] if files else each_source(data)[0], *extras),
            )
        else:
            train, sources = _train, Sources(files, *extras)
        summary = train(sources, as_resumed(options, run), run)
    return saved_model(run.out, options.device, summary)


def _train(sources: Sources, options: FinetuneSettings, run: Run) -> dict[str, Any]:
    """Writes a model for a task with labels to the run's folder, and returns the summary."""
    # Read, check and split. The rows choose the start, and the time limit how far to go.
    choice = choose_start(prepare_jobs(sources, options, run))
    if run.clock.is_limited:
        run.clock.set_aside = budget.scoring_cost(choice.job)
    whole = job = budget.with_effort(choice.job)
    if ended := job.begin(choice.optimism):
        return ended

    # Probe. If fine-tuning follows, save that at once, so that a model exists whatever happens.
    probing = None
    if job.method != "full" or job.starts_from_probe:
        job = budget.with_rows_that_fit(whole)
        probing = probing_for(job)(job, choice.vectors if job is whole else {})
    candidates = [probing.candidate] if probing and job.method != "full" else []
    is_trying = job.method == "auto"
    if is_trying and not budget.has_time_to_tune(job):
        is_trying = False
        note("--max-minutes leaves no time to try fine-tuning.")
    if is_trying:
        _, summary = _saved(job, candidates[0])
        note(announcement(candidates[0], run.keep_interim(summary), run.out))

    # Fine-tune, and keep the last candidate that has not lost.
    if job.method == "full" or is_trying:
        from bertie.workflows.finetune.tuning import Tuning  # late, as a probe needs no torch

        candidates.append(Tuning(job, probing).candidate())
    kept = [candidate for candidate in candidates if candidate.model][-1]
    model, summary = _saved(job, kept)
    summary["candidates"] = [_listed(candidate, candidates[0]) for candidate in candidates]
    summary |= start_of(job.folder, summary, choice.models) | dict(job.files)
    has_curve = len(kept.rows) and budget.fits(job, budget.fitting_cost(job) / 4)
    if probing and has_curve and (held := probing.candidate.held):
        summary["learning_curve"] = run.group.on_main(lambda: probing.learning_curve(held))
    curve = summary.get("learning_curve", ())
    summary |= estimate_of(kept, candidates, choice.optimism, curve, options.seed)
    read, given = (len(each.labelled) + len(each.unlabelled) for each in (job, whole))
    if read < given or job.method != whole.method:
        summary["cut_short"] = f"more than a probe on {read:,} of the {given:,} rows"

    # Score, and report.
    scored = _scored(job, kept, model, summary)
    summary["warnings"] = assess(model.task, scored.metrics, summary, bool(job.names))
    summary = {"verdict": verdict(scored, summary, job)} | summary
    describe(run, job.folder, summary, f"{len(kept.rows):,} rows", scored)
    run.end(summary)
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
        line["valid"] = {k: v for k, v in candidate.held.scored.metrics.items() if "/" not in k}
        if candidate is not first and first.held is not None:
            line["probe_score"] = first.held.score_on_first(len(candidate.held.items))
    return line


def _scored(job: Job, kept: Candidate, model: Supervised, summary: dict[str, Any]) -> Scored:
    """The test rows, or else held-out or training rows. Their scores also go in the summary."""
    learnt, splits = job.records(kept.rows), []
    if job.tested or kept.held is None:
        records = job.tested or spread(learnt or job.descriptions, _SELF_CHECK_ROWS)
        items = encode_all(model.task, records, model.tokenizer)
        scored = Scored.of(model.task, items, model.run(items))
    else:
        scored = replace(kept.held.scored, task=model.task, metrics=summary["valid"])
        folds = job.folds_of(len(scored.records))
        splits = [(job.records(train), job.records(held)) for train, held in folds]
    if job.tested:
        scored.metrics.update({"optimistic": True} if job.flatters_test else {})
        summary["test"], splits = scored.metrics, [(learnt, list(job.tested))]
    job.run.clock.set_aside = 0
    if job.options.baseline and splits and job.run.clock.left():
        scored.metrics.update(job.run.group.on_main(lambda: baseline_scores(model.task, splits)))
    return scored
