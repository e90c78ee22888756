"""Fine-tuning, from the user's files to a model folder. All input is checked before torch loads."""

from dataclasses import replace
from typing import Any

from bertie.config import EncoderConfig
from bertie.errors import InputError, counted
from bertie.folder import ModelFolder
from bertie.formats.records import Dataset, Record
from bertie.formats.sources import Source
from bertie.notes import note
from bertie.settings import FinetuneSettings, PathLike, flag
from bertie.tasks import TASKS
from bertie.tasks.base import TrainableTask
from bertie.tasks.findings import in_rows, overlap, report_findings, vocabulary_fit
from bertie.tasks.reading import read_for, read_labelled
from bertie.tasks.splitting import hold_out
from bertie.workflows.describing import describe_finetuning
from bertie.workflows.heads import adjusted, with_length
from bertie.workflows.model import Model
from bertie.workflows.recipes import held_out_share
from bertie.workflows.run import Run, started_run
from bertie.workflows.verdict import verdict

_FEWEST_HELD_OUT = 5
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
        summary = _finetune(data, valid, test, options, run)
    model = Model(run.out, device=options.device)
    model.summary = summary
    return model


def _finetune(
    data: Source, valid: Source, test: Source, options: FinetuneSettings, run: Run
) -> dict[str, Any]:
    kind, training = read_labelled(data, options)
    task = task_for(kind, training, options)
    report_findings(training, in_rows(training))
    validation, testing = (
        None if source is None else _read_beside(training, source, task, options)
        for source in (valid, test)
    )
    records, held = training.records, [] if validation is None else validation.records
    if validation is None:
        records, held = _split(training, task, options)

    if options.min_precision and not held:
        raise InputError("--min-precision needs validation rows. Add --valid, or more rows.")

    folder = ModelFolder(options.model or kind.default_model)
    task = adjusted(with_length(task, folder, options.recipe == "paper"), options, folder)
    report_findings(training, vocabulary_fit(training.records, folder.tokenizer).findings())
    options = with_freezing(options, folder.config)

    from bertie.workflows.fitting import Fitting

    fitting = Fitting(folder, task, options, run)
    if (ended := fitting.prepare(records, held, testing.records if testing else [])) is not None:
        return ended
    summary = fitting.train()
    run.group.on_main(lambda: fitting.save(training.columns))
    note(f"Saved the model to {run.out}.")
    if testing is not None:
        part, judged = "test", fitting.judge(testing.records)
        summary["test"] = judged.metrics
    elif fitting.validation is not None:
        part, judged = "valid", fitting.validation
    else:
        part, judged = "training", fitting.judge(records[:: len(records) // _SELF_CHECK_ROWS + 1])

    def conclude() -> dict[str, Any]:
        task = fitting.task
        if options.baseline and part != "training":
            judged.metrics.update(task.baseline(records, judged.records))
        summary["warnings"] = verdict(task, judged.metrics, summary.get("valid"))
        describe_finetuning(run, options, folder, task, summary, part, judged, len(records))
        return summary

    summary = run.group.on_main(conclude)
    run.end(options.recipe, summary)
    return summary


def task_for(kind: type[TrainableTask], data: Dataset, options: FinetuneSettings) -> TrainableTask:
    for other in TASKS.values():
        for name in set(other.own_settings) - set(kind.own_settings):
            if getattr(options, name) not in (None, False):
                raise InputError(
                    f"{flag(name)} is for {other.name}, not {kind.name}. Leave it out."
                )
    return kind.for_training(data, options).with_head(options)


def with_freezing(options: FinetuneSettings, config: EncoderConfig) -> FinetuneSettings:
    """A BiLSTM goes on a frozen encoder, unless `freeze` says otherwise."""
    depth = config.num_hidden_layers
    if options.freeze is None:
        return replace(options, freeze=depth) if options.head == "bilstm" else options
    if options.freeze > depth:
        layers = counted(depth, "layer")
        raise InputError(f"--freeze {options.freeze} is more than the model's {layers}.")
    if config.shared_layers and 0 < options.freeze < depth:
        raise InputError(f"The model's layers share their weights. Use --freeze 0 or {depth}.")
    return options


def _read_beside(
    training: Dataset, source: Source, task: TrainableTask, options: FinetuneSettings
) -> Dataset:
    dataset = read_for(type(task), source, options, training.columns)
    task.accept(dataset.records, dataset.source)
    report_findings(dataset, overlap(training, dataset))
    return dataset


def _split(
    training: Dataset, task: TrainableTask, options: FinetuneSettings
) -> tuple[list[Record], list[Record]]:
    records = training.records
    share = held_out_share(options, len(records))
    if not share:
        return records, []
    kept, held = hold_out(records, task.strata(records), share, options.seed)
    if len(held) < _FEWEST_HELD_OUT:
        note("Too few rows to hold any out: training on all of them, without validation.")
        return records, []
    note(f"Holding out {len(held):,} of {len(records):,} rows for validation.")
    return kept, held
