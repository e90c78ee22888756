"""Fine-tuning, from the user's files to a model folder. All input is checked before torch loads."""

from dataclasses import replace
from typing import Any

from bertie.batch import spread
from bertie.datasets.baselines import baseline_scores
from bertie.datasets.pair_files import is_beir
from bertie.datasets.plausibility import EmbeddingPairsError
from bertie.errors import InputError
from bertie.formats.sources import Source
from bertie.inference.model import Model, trained_model
from bertie.notes import note
from bertie.settings import FinetuneSettings, PathLike
from bertie.training.run import started_run
from bertie.workflows.describing import describe_finetuning
from bertie.workflows.finetune.assessment import announcement, assess
from bertie.workflows.finetune.candidate import save_model
from bertie.workflows.finetune.embedder.workflow import train_embedder
from bertie.workflows.finetune.job import Sources, prepare_jobs
from bertie.workflows.finetune.probing import Probing, best_start
from bertie.workflows.finetune.start import begin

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
    **settings: Any,
) -> Model:
    """Trains a model on `data`, writes it to the folder `out`, and returns it.

    `valid` picks the best model. `test` is scored once, at the end, and steers nothing. A probe
    also learns from `unlabelled` texts and `label_descriptions`, and `out_of_scope` holds texts
    that fit no label. For an embedding model, `corpus` holds the documents that pairs may name.
    `settings` are the fields of `FinetuneSettings`, and beat those in the TOML file `config`. The
    returned model's `summary` holds the scores.
    """
    options = FinetuneSettings.of(settings, config)
    sources = Sources(data, valid, test, unlabelled, label_descriptions, out_of_scope)
    with started_run(out, options) as run:
        # Read, check, split and encode. An embedding model goes its own way.
        try:
            is_implied = options.task is None and (corpus is not None or is_beir(data))
            is_embedding = options.task == "embed" or is_implied
            jobs = (
                []
                if is_embedding
                else prepare_jobs(sources, options, run.earlier_identity(), run.out)
            )
        except EmbeddingPairsError as found:
            if options.task is not None:
                raise
            sources, jobs = sources._replace(data=found.table), []
        if not jobs:
            return trained_model(
                run.out, options.device, train_embedder(sources, corpus, options, run)
            )
        if corpus is not None:
            raise InputError(f"--corpus is for embed, not {options.task}. Leave it out.")
        job, *others = jobs
        probing, models = None, None
        if others:
            job, probing, models = best_start([job, *others], run.group)
        if ended := begin(job, run):
            return trained_model(run.out, options.device, ended)

        # Probe. If fine-tuning follows, save that at once, so that a model exists whatever happens.
        # Without validation there is no telling which is better, and the likelier winner is taken.
        is_trying = job.method == "auto" and (job.folds or not job.starts_from_probe)
        candidates, rival = [], None
        if job.method != "full":
            probing = probing or Probing(job, run.group)
            kept = probing.candidate
            candidates, rival = [kept], kept.held
        if is_trying:
            _, summary = save_model(job, kept, run)
            note(announcement(kept, run.keep_interim(options.recipe, summary), run.out))

        # Fine-tune.
        if job.method == "full" or is_trying:
            from bertie.workflows.finetune.fitting import fine_tune

            candidates.append(fine_tune(job, run, probing, rival))
            if candidates[-1].weights is not None:
                kept = candidates[-1]
        task, summary = save_model(job, kept, run)
        summary["candidates"] = [candidate.summary(rival) for candidate in candidates]
        if models:
            summary |= {"model": job.folder.name, "models": models}

        # Score, and report.
        assert kept.weights is not None
        learnt = job.records(kept.weights.rows)
        if job.tested:
            part, scored = "test", kept.score(job, task, job.tested)
            summary["test"] = scored.metrics
            if job.flatters_test:
                summary["test"]["optimistic"] = True
            splits = [(learnt, job.tested)]
        elif kept.held is not None:
            part, scored = "valid", replace(kept.held.scored, metrics=summary["valid"])
            splits = [
                (job.records(train), job.records(held))
                for train, held in job.folds_of(len(scored.records))
            ]
        else:
            part, splits = "training", []
            scored = kept.score(job, task, spread(learnt or job.descriptions, _SELF_CHECK_ROWS))
        if options.baseline and splits:
            scored.metrics.update(run.group.on_main(lambda: baseline_scores(task, splits)))
        if probing and rival and learnt and options.report:
            summary["learning_curve"] = run.group.on_main(lambda: probing.learning_curve(rival))
        summary["warnings"] = assess(task, scored.metrics, summary)
        run.group.on_main(
            lambda: describe_finetuning(
                run, job.options, job.folder, task, summary, part, scored, len(learnt)
            )
        )
        run.end(options.recipe, summary)
    return trained_model(run.out, options.device, summary)
