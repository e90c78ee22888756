"""Working out what a folder's model was trained to do."""

from dataclasses import fields, replace
from typing import TypeVar

from bertie.errors import InputError, ModelError
from bertie.folder import ModelFolder
from bertie.settings import Settings, flag
from bertie.tasks import TASKS
from bertie.tasks.base import Task, TrainableTask

AnyTask = TypeVar("AnyTask", bound=Task)

# Settings that change how a task runs, wherever they are given.
_OVERRIDES = ("max_length", "long_text", "stride", "top_k", "pooling", "normalize")


def trained_task(folder: ModelFolder) -> TrainableTask | None:
    """None for a model that has not been fine-tuned."""
    if name := folder.own.get("task"):
        if name not in TASKS:
            raise ModelError(f"{folder.name} is for the task {name!r}. Upgrade bertie to run it.")
        return TASKS[name].from_config(folder.labels, folder.own)
    kinds = [kind for kind in TASKS.values() if kind.architecture == folder.architecture]
    if len(kinds) > 1:
        unstated = "regression" if len(folder.labels) == 1 else "single_label_classification"
        problem = folder.stored.get("problem_type") or unstated
        kinds = [kind for kind in kinds if kind.problem_type == problem]
    if not kinds:
        return None
    if kinds[0].problem_type == "regression" and len(folder.labels) > 1:
        raise ModelError(f"{folder.name} predicts several numbers at once, and bertie only one.")
    task = kinds[0].from_config(folder.labels, {})
    return replace(task, max_length=min(task.max_length, folder.config.max_position_embeddings))


def no_head(folder: ModelFolder) -> ModelError:
    return ModelError(
        f"{folder.name} has no trained head for this, so its answers would be random. Train one: "
        f"bertie finetune YOUR_FILE --model {folder.name} --out DIR"
    )


def adjusted(task: AnyTask, settings: Settings, folder: ModelFolder) -> AnyTask:
    """The task under the user's settings, checked against the model."""
    given = {n: value for n in _OVERRIDES if (value := getattr(settings, n, None)) is not None}
    if foreign := given.keys() - {field.name for field in fields(task)}:
        raise InputError(f"{flag(min(foreign))} does not apply to {task.name}. Leave it out.")
    if "max_length" in given and given["max_length"] < task.max_length:
        given.setdefault("stride", None)  # a remembered stride may not fit the shorter window
    task = replace(task, **given)
    task.check(folder.config, folder.tokenizer)
    return task
