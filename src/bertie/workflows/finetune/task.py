"""The task that a labelled file, the settings and the starting model come to."""

from dataclasses import fields, replace

from bertie.errors import InputError, counted
from bertie.folders.config import EncoderConfig
from bertie.folders.folder import ModelFolder
from bertie.inference.model_tasks import apply_settings, at_usual_length, trained_task
from bertie.settings import FinetuneSettings, PairSettings, flag
from bertie.tables.records import Dataset
from bertie.tasks import TASKS
from bertie.tasks.base import TrainableTask
from bertie.tasks.pooled import PooledTask


def build_task(
    kind: type[TrainableTask], data: Dataset, options: FinetuneSettings, folder: ModelFolder
) -> TrainableTask:
    """The task that the data, the settings and the starting model come to."""
    task = task_of_data(kind, data, options)
    # Without padding, a high limit costs nothing on short texts.
    limit = at_usual_length(task, folder.config).max_length
    if isinstance(task, PooledTask):
        limit = min(limit, folder.longest_text)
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
    for declared in fields(PairSettings):
        if getattr(options, declared.name) is not None:
            raise InputError(f"{flag(declared.name)} is for embed, not {kind.name}. Leave it out.")
    return kind.for_training(data, options).with_head(options)


def with_freezing(options: FinetuneSettings, config: EncoderConfig) -> FinetuneSettings:
    """A BiLSTM goes on a frozen encoder, unless `freeze` says otherwise."""
    depth = config.num_hidden_layers
    if options.freeze is None:
        return replace(options, freeze=depth) if options.head == "bilstm" else options
    if options.freeze > depth:
        layers = counted(depth, "layer")
        raise InputError(f"--freeze {options.freeze} is more than the model's {layers}.")
    if config.distinct_layers < depth and 0 < options.freeze < depth:
        raise InputError(f"The model's layers share their weights. Use --freeze 0 or {depth}.")
    return options
