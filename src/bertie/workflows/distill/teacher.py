"""What the teacher says of each text, in a form that does not depend on its vocabulary."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bertie.batch import FIRST_ROW, offsets_of
from bertie.errors import InputError, ModelError
from bertie.files import whole_file
from bertie.formats.tables.records import Record
from bertie.group import Group
from bertie.inference.model_tasks import apply_settings, embedding_task, trained_task
from bertie.inference.predictor import Predictor
from bertie.inference.runners import Runners, settings_in_run
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.outputs import Output
from bertie.progress import Bar
from bertie.settings import DistillSettings, EmbedSettings, InferenceSettings
from bertie.tasks.base import has_plain_head
from bertie.tasks.columns import Arrays
from bertie.tasks.embed import Embed
from bertie.tasks.pooled import PooledTask
from bertie.tasks.teaching import VECTOR, Teachable

_RECORDS_AT_ONCE = 1000


class Teacher:
    """The model that is distilled. It stays in its folder, so it may be an export."""

    def __init__(self, folder: ModelFolder, options: DistillSettings, group: Group) -> None:
        self.folder, self._group, self._runners = folder, group, Runners(folder)
        self.settings = settings_in_run(group, options)
        trained = None if options.task == Embed.name else trained_task(folder)
        if trained is None and not (folder.is_embedder or options.task == Embed.name):
            raise ModelError(
                f"{folder.name} has not been trained for a task, so it has nothing to teach. "
                "Fine-tune it first, or to teach its vectors add --task=embed."
            )
        if trained is not None and options.task not in (None, trained.name):
            raise InputError(f"{folder.name} was trained for {trained.name}. Leave out --task.")
        if trained is not None and not isinstance(trained, Teachable):
            raise InputError(
                "A model for multiple choice cannot be distilled. Fine-tune a smaller one."
            )
        if trained is not None and "features" in folder.own.get("conventions", {}):
            raise InputError(
                f"{folder.name} reads side columns, which a student cannot learn. Fine-tune a "
                "smaller model with the same --feature."
            )
        self.task: Any = (
            embedding_task(folder, EmbedSettings.shared_with(options, "layers"))
            if trained is None
            else apply_settings(trained, options, folder)
        )
        self._outputs = self.task.outputs(folder.config)[:1]
        if isinstance(trained, PooledTask) and has_plain_head(trained):
            self._outputs += (Output(name=VECTOR, mixer="pooler"),)

    def predictor(self, settings: InferenceSettings | None = None) -> Predictor:
        return self._runners.predictor(self.task, settings or self.settings)

    def soft_targets(self, records: Sequence[Record], cache: Path) -> list[Arrays]:
        """For each record, arrays of rows. They are kept in the file `cache`, for a resumed run."""
        if not self._group.on_main(cache.exists):
            targets = self._group.map(self._soft_targets, records)
            self._group.on_main(lambda: _write(targets, cache))
            return list(targets)
        note("The teacher's answers are taken from the run that was stopped.")
        stored = safetensors.numpy.load_file(cache)
        names = [name for name in stored if f"{name}_edges" in stored]
        parts = [np.split(stored[name], stored[f"{name}_edges"]) for name in names]
        return [dict(zip(names, arrays, strict=True)) for arrays in zip(*parts, strict=True)]

    def _soft_targets(self, records: Sequence[Record]) -> list[Arrays]:
        task, tokenizer = self.task, self.folder.tokenizer
        predictor = Predictor(task, tokenizer, self._runners.get(self._outputs, self.settings))
        more_rows = {output.name: FIRST_ROW for output in self._outputs[1:]}
        targets: list[Arrays] = []
        with Bar("Asking the teacher") as bar:
            for start in range(0, len(records), _RECORDS_AT_ONCE):
                items = list(task.encode(records[start : start + _RECORDS_AT_ONCE], tokenizer))
                for sequence in (sequence for item in items for sequence in item.sequences):
                    sequence.rows = {**sequence.rows, **more_rows}
                targets += map(task.soft_targets, items, predictor.run(items))
                bar.show(len(targets) / len(records), f"{len(targets):,} of {len(records):,} rows")
        return targets


def _write(targets: Sequence[Arrays], cache: Path) -> None:
    stored = {}
    for name in targets[0]:
        stored[name] = np.concatenate([arrays[name] for arrays in targets])
        stored[f"{name}_edges"] = offsets_of([len(arrays[name]) for arrays in targets])[1:-1]
    with whole_file(cache) as partial:
        safetensors.numpy.save_file(stored, partial)
