"""What the teacher says of each text, in a form that does not depend on its vocabulary."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bertie.batch import FIRST_ROW, offsets_of
from bertie.errors import InputError, ModelError
from bertie.files import whole_file
from bertie.formats.squad import Answer
from bertie.formats.tables.labels import sorted_names
from bertie.formats.tables.records import Record, Span
from bertie.group import Group
from bertie.inference.model_tasks import apply_settings, embedding_task, trained_task
from bertie.inference.predictor import Predictor
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.outputs import Output
from bertie.progress import Bar
from bertie.settings import DistillSettings, EmbedSettings, InferenceSettings
from bertie.tasks.base import LOGITS, Arrays, Encoded, Prediction, Task, TrainableTask
from bertie.tasks.choice import Choice
from bertie.tasks.embed import Embed
from bertie.tasks.multilabel import Multilabel
from bertie.tasks.pooled import PooledTask, mean_logits
from bertie.tasks.qa import SPAN, QuestionAnswering
from bertie.tasks.sequences.windows import best_windows
from bertie.tasks.tag import Tag

VECTOR, OFFSETS = "vector", "offsets"
_RECORDS_AT_ONCE = 1000


class Teacher:
    def __init__(self, folder: ModelFolder, options: DistillSettings, group: Group) -> None:
        self.folder, self._group = folder, group
        trained = None if options.task == Embed.name else trained_task(folder)
        if trained is None and not (folder.is_embedder or options.task == Embed.name):
            raise ModelError(
                f"{folder.name} has not been trained for a task, so it has nothing to teach. "
                "Fine-tune it first, or to teach its vectors add --task embed."
            )
        if trained is not None and options.task not in (None, trained.name):
            raise InputError(f"{folder.name} was trained for {trained.name}. Leave out --task.")
        if isinstance(trained, Choice):
            raise InputError(
                "A model for multiple choice cannot be distilled. Fine-tune a smaller one."
            )
        self.task: Task = (
            embedding_task(folder, EmbedSettings.shared_with(options, "layers"))
            if trained is None
            else apply_settings(trained, options, folder)
        )
        self.runners = Runners(folder)
        self.settings = InferenceSettings(
            device=group.device_name(options.device), token_budget=options.token_budget
        )

    def lessons(self, records: Sequence[Record], cache: Path) -> list[Arrays]:
        """For each record, arrays of rows. They are kept in the file `cache`, for a resumed run."""
        if not self._group.on_main(cache.exists):
            lessons = self._group.map(self._lessons, records)
            self._group.on_main(lambda: _write(lessons, cache))
            return lessons
        note("The teacher's answers are taken from the run that was stopped.")
        stored = safetensors.numpy.load_file(cache)
        names = [name for name in stored if f"{name}_edges" in stored]
        parts = [np.split(stored[name], stored[f"{name}_edges"]) for name in names]
        return [dict(zip(names, own, strict=True)) for own in zip(*parts, strict=True)]

    def _lessons(self, records: Sequence[Record]) -> list[Arrays]:
        task, tokenizer, outputs = (
            self.task,
            self.folder.tokenizer,
            self.task.outputs(self.folder.config)[:1],
        )
        has_vector = isinstance(task, PooledTask) and task.has_plain_head
        if has_vector:
            outputs += (Output(name=VECTOR, mixer="pooler"),)
        predictor = Predictor(task, tokenizer, self.runners.get(outputs, self.settings))
        lessons: list[Arrays] = []
        with Bar("Asking the teacher") as bar:
            for start in range(0, len(records), _RECORDS_AT_ONCE):
                items = task.encode(records[start : start + _RECORDS_AT_ONCE], tokenizer)
                for sequence in (
                    sequence for item in items for sequence in item.sequences if has_vector
                ):
                    sequence.rows = dict.fromkeys((LOGITS, VECTOR), FIRST_ROW)
                lessons += map(self._lesson, items, predictor.run(items))
                bar.show(len(lessons) / len(records), f"{len(lessons):,} of {len(records):,} rows")
        return lessons

    def _lesson(self, item: Encoded, results: Sequence[Arrays]) -> Arrays:
        task = self.task
        if isinstance(task, Tag):
            logits = np.concatenate(
                [np.zeros((0, len(task.labels)), np.float32), *(r[LOGITS] for r in results)]
            )
            return {LOGITS: logits, OFFSETS: np.array(item.layout.offsets, np.int64).reshape(-1, 2)}
        if isinstance(task, QuestionAnswering):
            # Each piece of the passage from its best window, and last the logits of "no answer".
            offsets, starts, room, shift = item.layout
            owners = best_windows(len(offsets), starts, room).tolist()
            rows = [results[w][SPAN][piece - starts[w] + shift] for piece, w in enumerate(owners)]
            nothing = min((result[SPAN][0] for result in results), key=sum)
            return {LOGITS: np.array([*rows, nothing]), OFFSETS: offsets.astype(np.int64)}
        if isinstance(task, Embed):
            return {VECTOR: task.decode(item, results)["embedding"][None]}
        return {name: mean_logits(results, name)[None].astype(np.float32) for name in results[0]}


def _write(lessons: Sequence[Arrays], cache: Path) -> None:
    stored = {}
    for name in lessons[0]:
        stored[name] = np.concatenate([lesson[name] for lesson in lessons])
        stored[f"{name}_edges"] = offsets_of([len(lesson[name]) for lesson in lessons])[1:-1]
    with whole_file(cache) as partial:
        safetensors.numpy.save_file(stored, partial)


def as_label(task: TrainableTask, prediction: Prediction) -> Any:
    """One of the teacher's predictions, in the form of a record's label."""
    answer = prediction[task.answer_key]
    if isinstance(task, Tag):
        return [Span(entity["start"], entity["end"], entity["label"]) for entity in answer]
    if isinstance(task, QuestionAnswering):
        return [] if answer is None else [Answer(answer, prediction["start"])]
    return sorted_names(answer) if isinstance(task, Multilabel) else answer
