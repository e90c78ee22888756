"""The task that a labelled file, the settings and the starting model come to."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import spread
from bertie.datasets.joining import read_each
from bertie.datasets.pair_files import is_beir, is_table
from bertie.errors import InputError, counted, listed
from bertie.formats.sources import Source, each_source
from bertie.formats.tables.labels import label_key
from bertie.formats.tables.records import Dataset, Record
from bertie.inference.model_tasks import apply_settings, trained_task
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.settings import FinetuneSettings, ReadSettings, flag
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.multilabel import Multilabel
from bertie.workflows.finetune.compatibility import method_asked
from bertie.workflows.finetune.recipes import paper_settings

_SHORT_WINDOW, _LONG_SHARE, _MEASURED_ROWS = 128, 0.1, 200
_SHORT_TEXT = 32  # tokens
_INHERITED = ("min_precision", "in_scope_share")  # settings of a model that is being updated


def read_for_training(
    data: Source, settings: ReadSettings, classes: Sequence[str] = ()
) -> list[Dataset] | None:
    """Each file's rows. None for an embedding model's folder, which is read with its model."""
    first, *others = each_source(data)
    if settings.task == "embed" or (settings.task is None and is_beir(first)):
        if others:
            raise InputError(
                "An embedding model learns from one file of pairs. Put them all in one."
            )
        if not is_table(first):
            return None
    return [] if first is None else read_each([first, *others], settings, classes)


def build_task(
    kind: type[TrainableTask], data: Dataset, options: FinetuneSettings, folder: ModelFolder
) -> TrainableTask:
    """The task that the data, the settings and the starting model come to."""
    task = task_of_data(kind, data, options).suited_to(data, folder)
    if options.recipe == "paper":
        task = replace(task, max_length=min(task.max_length, paper_settings(task).max_length))
        if "cut" in task.long_text_options:
            task = replace(task, long_text="cut")
    task = apply_settings(task, options, folder)
    is_own_choice = options.max_length or options.long_text or options.stride
    if isinstance(task, Classify | Multilabel) and not (task.paired or is_own_choice):
        task = replace(task, sentences_beyond=_longest_if_short(data.texts, task, folder))
    return task.continuing(trained_task(folder), folder.config) or task


def _longest_if_short(records: Sequence[Record], task: Task, folder: ModelFolder) -> int | None:
    """Where the texts are a sentence or two, the tokens beyond which one is unlike them all."""
    longest = heapq.nlargest(_MEASURED_ROWS, (record.text for record in records), len)
    usual, most = (
        list(map(len, folder.tokenizer.ids(texts, task.max_length)))
        for texts in ([record.text for record in spread(records, _MEASURED_ROWS)], longest)
    )
    if task.long_text != "windows" or np.median(usual) > _SHORT_TEXT:
        return None
    return min(max(*most, 2 * _SHORT_TEXT), task.max_length - 2)


def as_update(
    options: FinetuneSettings,
    kind: type[TrainableTask],
    data: Dataset,
    folder: ModelFolder,
    resumed: Mapping[str, Any],
    out: Path,
) -> FinetuneSettings:
    """The settings, with those inherited from a starting model that has some of the file's labels.

    Such a model is being updated, as is one that the run replaces. It must not lose its other
    labels unasked. `resumed` has the fields of a stopped run's task.
    """
    earlier = trained_task(folder)
    if earlier is None or options.forget_labels or earlier.architecture != kind.architecture:
        return options
    old = {label_key(name): name for name in earlier.label_names}
    new = set(map(label_key, data.label_names))
    replaced = {label_key(name) for record in data.replaced for name in record.label_names}
    if not new or ((new | replaced).isdisjoint(old) and folder.path.resolve() != out.resolve()):
        return options
    if (lost := [name for key, name in old.items() if key not in new]) and not resumed:
        cause, remedy = (
            f"{data.source} has no row",
            "To keep them, give the earlier file beside this one.",
        )
        if set(map(label_key, lost)) <= replaced:
            cause, remedy = (
                "A later file replaced the labels of every row",
                "To keep them, leave those rows out of it.",
            )
        raise InputError(
            f"{cause} of {listed(lost)}, so the model would forget {len(lost)} of the {len(old)} "
            f"labels of {folder.name}. {remedy} To start afresh, add --forget-labels."
        )
    inherited = resumed or vars(earlier)
    carried = {
        name: inherited[name]
        for name in _INHERITED
        if hasattr(kind, name)
        and getattr(options, name) is None
        and inherited.get(name) not in (None, getattr(kind, name))
    }
    for name, value in carried.items():
        note(f"{folder.name} was trained with {flag(name)} {value:g}, which carries over.")
    return replace(options, **carried)


def task_of_data(
    kind: type[TrainableTask], data: Dataset, options: FinetuneSettings
) -> TrainableTask:
    """The task as far as it is known without a model."""
    method_asked(kind.name, options, {})
    return with_head(kind.for_training(data, options), options)


def with_head(task: TrainableTask, options: FinetuneSettings) -> TrainableTask:
    layers, combine = tuple(options.layers or [-1]), options.combine or "join"
    return replace(task, head=options.head or "linear", layers=layers, combine=combine)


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


def with_short_windows(
    options: FinetuneSettings, records: Sequence[Record], folder: ModelFolder
) -> FinetuneSettings:
    """Where texts are long, they are read in short windows without overlap, which cost least."""
    sample = spread(records, _MEASURED_ROWS)
    if sample[0].pair is not None or options.max_length or options.stride:
        return options
    lengths = [len(ids) for ids in folder.tokenizer.ids([record.text for record in sample])]
    is_long = np.mean(np.array(lengths) > 2 * _SHORT_WINDOW) > _LONG_SHARE
    if not is_long or options.long_text not in (None, "windows"):
        return options
    return replace(options, max_length=_SHORT_WINDOW, stride=_SHORT_WINDOW - 2)
