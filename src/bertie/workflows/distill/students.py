"""Which students to try, from the quickest up."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from bertie.datasets.checks import vocabulary_fit
from bertie.errors import InputError, ModelError, counted
from bertie.formats.tables.records import Record
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.settings import DistillSettings
from bertie.tasks.base import TrainableTask
from bertie.workflows.finetune.recipes import QUICKER_MODELS

_PUBLISHED = ("tiny", "minilm")
_OF_THE_TEACHER_ALONE = (
    *("head", "layers", "combine", "centroids", "calibration", "names", "name_weight"),
    *("out_of_scope_below", "review_below", "review_labels_below"),
    "side",  # whose share is in the teacher's answers already
)


def ladder(
    teacher: ModelFolder, records: Sequence[Record], options: DistillSettings
) -> list[ModelFolder]:
    """The student that the user named, or else all that take at most half of the teacher's time."""
    if options.student is not None:
        return [ModelFolder(options.student).without_probe()]
    if options.layers is not None:
        return [_first_layers(teacher, options.layers)]
    config = teacher.config
    depth = config.num_hidden_layers
    students: list[ModelFolder] = []
    if config.layer_groups * config.group_size <= 1:
        counts = sorted({max(depth // 3, 1), depth // 2} - {0})
        students += [_first_layers(teacher, count) for count in counts]
    for name in _PUBLISHED:
        if 2 * QUICKER_MODELS[name].dense_weights > config.dense_weights:
            continue
        try:
            folder = ModelFolder(name)
        except ModelError as error:
            note(f"Going on without {name} as a student. {error}")
            continue
        if not vocabulary_fit(records, folder.tokenizer).findings():  # both are English
            students.append(folder)
    if not students:
        raise InputError(
            f"{teacher.name} is too small to make a quicker model of. Name a --student."
        )
    return sorted(students, key=lambda folder: folder.config.dense_weights)


def student_task(teachers: TrainableTask, has_labels: bool) -> TrainableTask:
    """The teacher's task as a student learns it. `has_labels` is true of the held-out rows."""
    own = {*_OF_THE_TEACHER_ALONE}
    if not has_labels:  # to agree with the teacher is not to be right, so it promises no precision
        own.add("min_precision")
    defaults: dict[str, Any] = {f.name: f.default for f in fields(teachers) if f.name in own}
    return replace(teachers, **defaults)


def _first_layers(teacher: ModelFolder, count: int) -> ModelFolder:
    config = teacher.config
    if count >= config.num_hidden_layers:
        layers = counted(config.num_hidden_layers, "layer")
        raise InputError(f"{teacher.name} has {layers}. Give --layers a lower number.")
    if config.layer_groups * config.group_size > 1:
        raise InputError(f"{teacher.name} runs its layers in groups. Use --student instead.")
    student = teacher.first_layers(count)
    student.name = f"the teacher's first {counted(count, 'layer')}"
    return student
