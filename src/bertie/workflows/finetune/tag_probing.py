"""The probe for tags: two linear heads on the vectors of each word."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.splitting import Fold, k_folds
from bertie.inference.pooling import WordVectors
from bertie.inference.trained import TrainedModel
from bertie.notes import note
from bertie.tasks.base import LOGITS, TrainableTask
from bertie.tasks.columns import Encoded, Results
from bertie.tasks.tag import Tag
from bertie.training.calibration import HeldOut, Supervised
from bertie.training.choice import cross_validate
from bertie.training.probes.linear import LinearHead
from bertie.training.probes.spans import TaggedWords, fit_span_heads
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.probing import JudgedLayer, Probing

_FOLDS_TO_CHOOSE = 2
# What a known name may add to the logits. Of those that do equally well, the first is taken.
_NAME_WEIGHTS = (12.0, 6.0, 3.0, 1.5)


class TaggedRows:
    """Texts with the vectors of their words, from which heads are fitted."""

    def __init__(self, task: Tag, items: Sequence[Encoded], vectors: Sequence[Array]) -> None:
        self._task, self._items, self._vectors = task, items, vectors

    def fit(self, rows: Array) -> LinearHead:
        types, texts = self._task.label_names, []
        for row in rows:
            chunks = self._task.gold_chunks(self._items[row])
            spans = [
                (first, end, types.index(kind)) for first, end, kind in chunks if kind in types
            ]
            texts.append(TaggedWords(self._vectors[row], np.array(spans, np.int64).reshape(-1, 3)))
        return fit_span_heads(texts, len(types), self._task.plain)

    def results(self, head: LinearHead, rows: Array) -> Results:
        """What the network would give with this head."""
        words = ((self._items[row].layout, head(self._vectors[row])) for row in rows)
        return [[{LOGITS: layout.for_each_piece(outputs)}] for layout, outputs in words]

    def out_of_fold(self, folds: Sequence[Fold]) -> tuple[Array, Results]:
        """The held-out rows, and what a head that did not see them gives."""
        return cross_validate(folds, lambda fold: self.results(self.fit(fold.train), fold.held))


class TagProbing(Probing):
    def __init__(self, job: Job, known: Mapping[int, Array]) -> None:
        assert isinstance(job.task, Tag)
        self._task = job.task.as_probe(job.folder.without_probe().config)
        super().__init__(job, known)

    @classmethod
    def judged_layers(cls, job: Job, rows: Array, depths: Sequence[int]) -> list[JudgedLayer]:
        assert isinstance(job.task, Tag)
        folder, group, records = job.folder.without_probe(), job.run.group, job.records(rows)
        tasks = [job.task.as_probe(folder.first_layers(depth).config) for depth in depths]
        sums = [[d + 1 + layer for layer in t.layers] for d, t in zip(depths, tasks, strict=True)]
        task, items = tasks[0], tasks[0].encode(records, folder.tokenizer)
        read = WordVectors(folder, sums, job.options, group)(items)
        each = list(zip(*(np.hsplit(vectors, len(depths)) for vectors in read), strict=True))
        folds = k_folds(
            job.run.separation.groups(records),
            task.strata(records),
            _FOLDS_TO_CHOOSE,
            job.options.seed,
        )

        def judged(vectors: Sequence[Array]) -> HeldOut:
            order, results = TaggedRows(task, items, vectors).out_of_fold(folds)
            return HeldOut.of(task, [items[row] for row in order], results, calibrates=False)

        return list(zip(each, group.on_main(lambda: list(map(judged, each))), strict=True))

    @cached_property
    def _rows(self) -> TaggedRows:
        return TaggedRows(self._task, self.job.items, self._vectors)

    def _read(self, rows: Sequence[int]) -> Sequence[Array]:
        job, folder = self.job, self._folder
        items = self._task.encode([job.labelled[row] for row in rows], folder.tokenizer)
        return WordVectors(folder, [self._task.layers], job.options, self._group)(items)

    def _fitted(self) -> tuple[Supervised, HeldOut | None, dict[str, Any]]:
        job = self.job
        self._task, held, facts = self._group.on_main(self._with_any_names)
        if self._task.names:
            count = sum(map(len, self._task.names.values()))
            note(f"The probe needs the {count:,} known names to predict, so its folder holds them.")
        head = self._group.on_main(lambda: self._rows.fit(job.training))
        task: TrainableTask = self._task
        model = TrainedModel.of(self._folder, task, job.options, self._group)
        used = {"known names": bool(self._task.names)} if job.names else {}
        return model.with_heads({LOGITS: head}), held, facts | {"extras": used}

    def _with_any_names(self) -> tuple[Tag, HeldOut | None, dict[str, Any]]:
        """The task, with the known names at the weight that does best, and its held-out answers."""
        job, plain = self.job, self._task
        weights = _NAME_WEIGHTS if job.names else ()
        named = [replace(plain, names=job.names, name_weight=weight) for weight in weights]
        if not job.folds:
            return [*named, plain][0], None, {}
        answers = self._rows.out_of_fold(job.folds)
        held = job.held_out(plain, *answers)
        if named:
            tried = ((task, job.held_out(task, *answers)) for task in named)
            best, with_names = max(tried, key=lambda pair: pair[1].score)
            if self._is_kept("known names", with_names, held):
                return best, with_names, {"score_without_names": held.score}
        return plain, held, {}

    def _validated(self, folds: Sequence[Fold]) -> HeldOut:
        order, results = self._rows.out_of_fold(folds)
        return HeldOut.of(self._task, self.job.rows(order), results, calibrates=False)
