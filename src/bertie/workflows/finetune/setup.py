"""What fine-tuning works out before it runs a model: the task, the settings and the split."""

from dataclasses import replace

from bertie.datasets.checks import overlap, report_findings
from bertie.datasets.reading import read_for
from bertie.datasets.splitting import hold_out
from bertie.errors import InputError, counted
from bertie.folders.config import EncoderConfig
from bertie.folders.folder import ModelFolder
from bertie.formats.sources import Source
from bertie.inference.model_tasks import apply_settings, trained_task
from bertie.notes import note
from bertie.settings import FinetuneSettings, flag
from bertie.tables.records import Dataset, Record
from bertie.tasks import TASKS
from bertie.tasks.base import TrainableTask
from bertie.workflows.finetune.recipes import held_out_share

_FEWEST_HELD_OUT = 5


def build_task(
    kind: type[TrainableTask], data: Dataset, options: FinetuneSettings, folder: ModelFolder
) -> TrainableTask:
    """The task that the data, the settings and the starting model come to."""
    task = task_of_data(kind, data, options)
    # Without padding, a high limit costs nothing on short texts.
    limit = min(task.max_length, folder.config.max_position_embeddings)
    if options.recipe == "paper":
        limit = min(limit, task.paper.max_length)
    task = apply_settings(replace(task, max_length=limit), options, folder)
    return task.continuing(trained_task(folder), folder.config) or task


def task_of_data(
    kind: type[TrainableTask], data: Dataset, options: FinetuneSettings
) -> TrainableTask:
    """The task as far as it is known without a model."""
    for other in TASKS.values():
        for name in set(other.specific_settings) - set(kind.specific_settings):
            if getattr(options, name) not in (None, False):
                raise InputError(
                    f"{flag(name)} is for {other.name}, not {kind.name}. Leave it out."
                )
    return kind.for_training(data, options).with_head(options)


def read_beside(
    training: Dataset, source: Source, task: TrainableTask, options: FinetuneSettings
) -> list[Record]:
    """The rows of a validation or test file, if one is given, read like the training file's."""
    if source is None:
        return []
    dataset = read_for(type(task), source, options, training.columns)
    task.check_records(dataset.records, dataset.source)
    report_findings(dataset, overlap(training, dataset))
    return dataset.records


def split(
    records: list[Record], task: TrainableTask, options: FinetuneSettings
) -> tuple[list[Record], list[Record]]:
    """The rows to train on, and those to validate on."""
    share = held_out_share(options, len(records))
    if not share:
        return records, []
    kept, held = hold_out(records, task.strata(records), share, options.seed)
    if len(held) < _FEWEST_HELD_OUT:
        note("Too few rows to hold any out: training on all of them, without validation.")
        return records, []
    note(f"Holding out {len(held):,} of {len(records):,} rows for validation.")
    return kept, held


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
