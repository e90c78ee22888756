"""Fine-tuning, from the user's files to a model folder. All input is checked before torch loads."""

from typing import Any

from bertie.batch import spread
from bertie.datasets.baselines import baseline_scores
from bertie.datasets.checks import check_rows, report_findings, vocabulary_fit
from bertie.datasets.reading import read_labelled
from bertie.errors import InputError
from bertie.folders.folder import ModelFolder, write_folder
from bertie.formats.sources import Source
from bertie.inference.model import Model, trained_model
from bertie.inference.predictor import Scored, encode_all
from bertie.notes import note
from bertie.settings import FinetuneSettings, PathLike
from bertie.training.run import started_run
from bertie.workflows.describing import describe_finetuning
from bertie.workflows.finetune.assessment import assess
from bertie.workflows.finetune.calibration import calibrate
from bertie.workflows.finetune.setup import build_task, read_beside, split, with_freezing

_SELF_CHECK_ROWS = 1000


def finetune(
    data: Source,
    out: PathLike,
    *,
    valid: Source = None,
    test: Source = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Model:
    """Trains a model on `data`, writes it to the folder `out`, and returns it.

    `valid` picks the best checkpoint. `test` is scored once, at the end, and steers nothing.
    `settings` are the fields of `FinetuneSettings`, and beat those in the TOML file `config`.
    The returned model's `summary` holds the scores.
    """
    options = FinetuneSettings.of(settings, config)
    with started_run(out, options) as run:
        # Read and check everything that the user gave.
        kind, training = read_labelled(data, options)
        folder = ModelFolder(options.model or kind.default_model)
        task, options = (
            build_task(kind, training, options, folder),
            with_freezing(options, folder.config),
        )
        fit = vocabulary_fit(training.records, folder.tokenizer)
        report_findings(training, [*check_rows(training), *fit.findings()])
        held, tested = (read_beside(training, source, task, options) for source in (valid, test))

        # Split and encode.
        kept, held = (training.records, held) if held else split(training.records, task, options)
        if options.min_precision and not held:
            raise InputError("--min-precision needs validation rows. Add --valid, or more rows.")
        items = encode_all(task, [*kept, *held], folder.tokenizer)
        training_items, held_items = items[: len(kept)], items[len(kept) :]

        # Train.
        from bertie.workflows.finetune.fitting import Fitting

        fitting = Fitting(folder, task, options, run, training_items, held_items)
        if summary := run.begin(fitting.plan, **fitting.identity(tested)):
            return trained_model(run.out, options.device, summary)
        summary = fitting.train()

        # Calibrate, and set thresholds.
        if held:
            calibrated = calibrate(task, held_items, fitting.run(held_items), options)
            fitting.network.divide_logits(calibrated.temperature)
            part, task, scored = "valid", calibrated.task, calibrated.scored
            summary |= calibrated.summary(steered=fitting.plan.keep_best)

        # Save, score and report.
        stored, tensors = task.to_config(training.columns), fitting.network.to_tensors()
        run.group.on_main(
            lambda: write_folder(run.out, folder.config, stored, folder.tokenizer, tensors)
        )
        note(f"Saved the model to {run.out}.")
        if tested or not held:
            part = "test" if tested else "training"
            items = encode_all(task, tested or spread(kept, _SELF_CHECK_ROWS), folder.tokenizer)
            scored = Scored.of(task, items, fitting.run(items))
            summary |= {"test": scored.metrics} if tested else {}
        if options.baseline and part != "training":
            scored.metrics.update(
                run.group.on_main(lambda: baseline_scores(task, kept, scored.records))
            )
        summary["warnings"] = assess(task, scored.metrics, summary.get("valid"))
        run.group.on_main(
            lambda: describe_finetuning(
                run, options, folder, task, summary, part, scored, len(kept)
            )
        )
        run.end(options.recipe, summary)
    return trained_model(run.out, options.device, summary)
