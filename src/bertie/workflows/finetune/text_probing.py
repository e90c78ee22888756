"""The probe for classes, sets of labels and numbers: a linear head on each text's mean vector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.descriptions import name_as_words
from bertie.datasets.splitting import Fold
from bertie.formats.tables.records import Record
from bertie.inference.pooling import MeanVectors
from bertie.inference.trained import TrainedModel
from bertie.notes import note
from bertie.tasks.base import LOGITS, SCOPE, Encoded, Results, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.pooled import PooledTask
from bertie.training.calibration import HeldOut, Supervised
from bertie.training.choice import cross_validate
from bertie.training.probes.linear import LinearHead, Rows, centroids
from bertie.training.probes.probe import Probe, best_penalty
from bertie.training.probes.ridge import leave_one_out
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.probing import JudgedLayer, Probing

# With more rows than this for each label, a name or an unlabelled text has nothing to add.
_PLENTY_A_LABEL = 100
_SURENESS = 0.3
_FOR_A_RARE_CLASS = 3  # on so few rows, the loss asks for too low a penalty. See docs/results.md.


class TextProbing(Probing):
    def __init__(self, job: Job, known: Mapping[int, Array]) -> None:
        assert isinstance(job.task, PooledTask)
        self._task, self.probe = job.task, Probe(job.task.head_loss)
        folder = job.folder.without_probe()
        self._embed = MeanVectors(folder, job.options, job.run.group)
        super().__init__(job, known)
        vectors = np.array(self._vectors, np.float32).reshape(-1, folder.config.hidden_size)
        self.rows = labelled_rows(self._task, job.items, vectors)

    @classmethod
    def judged_layers(cls, job: Job, rows: Array, depths: Sequence[int]) -> list[JudgedLayer]:
        """The losses are the squared errors of ridge regression, which tell on few rows."""
        folder, task, group = job.folder.without_probe(), job.task, job.run.group
        items = task.encode(job.records(rows), folder.tokenizer)
        each = np.hsplit(MeanVectors(folder, job.options, group, depths)(items), len(depths))

        def judged(vectors: Array) -> HeldOut:
            answers, errors = leave_one_out(labelled_rows(task, items, vectors))
            results = [[{LOGITS: answer[None]}] for answer in answers]
            return replace(HeldOut.of(task, items, results, calibrates=False), row_losses=errors)

        held = group.on_main(lambda: list(map(judged, each)))
        return list(zip(map(list, each), held, strict=True))

    def _read(self, rows: Sequence[int]) -> Sequence[Array]:
        return list(self._embed([self.job.items[row] for row in rows]))

    def _fitted(self) -> tuple[Supervised, HeldOut | None, dict[str, Any]]:
        """Chooses the penalty and the extras on held-out rows, then fits a head on all rows."""
        job, extras = self.job, self._extras()
        self.probe, held, used = self._group.on_main(lambda: self._choose(extras))
        heads = self._group.on_main(lambda: self._heads(self.probe, job.training))
        task = replace(job.task, centroids=True) if isinstance(job.task, Classify) else job.task
        encoder = TrainedModel.of(self._folder, task, job.options, self._group)
        return encoder.with_mean_pooling().with_heads(heads), held, {"extras": used}

    def _validated(self, folds: Sequence[Fold]) -> HeldOut:
        return self._validate(replace(self.probe, unlabelled=None), folds)

    def head_for(self, indices: Array) -> LinearHead:
        """The chosen probe on some of the rows, for fine-tuning to start from.

        It is made less sure of itself, or the rows that it has learnt would teach nothing more.
        """
        rows = self.rows.take(indices)
        weight, bias = head = self._group.on_main(lambda: self.probe.fit(rows))
        usual = head(rows.vectors.mean(0))
        return LinearHead(_SURENESS * weight, _SURENESS * bias + (1 - _SURENESS) * usual)

    def _extras(self) -> dict[str, Rows | Array]:
        """What else there is to learn from, embedded."""
        job, task, tokenizer = self.job, self._task, self._folder.tokenizer
        is_short = len(job.training) < _PLENTY_A_LABEL * len(task.labels)
        texts = {"label descriptions": job.descriptions}
        if job.options.label_names and is_short and not task.paired:
            texts["label names"] = [
                Record(words, label=label)
                for name, label in task.named_labels()
                if (words := name_as_words(name))
            ]
        extras: dict[str, Rows | Array] = {}
        for name, records in texts.items():
            if items := task.encode(records, tokenizer):
                extras[name] = labelled_rows(task, items, self._embed(items))
        if job.unlabelled and not job.folds:
            note("The unlabelled rows are left out, since no validation could show that they help.")
        elif job.unlabelled:
            extras["unlabelled rows"] = self._embed(task.encode(job.unlabelled, tokenizer))
        return extras

    def _choose(
        self, extras: Mapping[str, Rows | Array]
    ) -> tuple[Probe, HeldOut | None, dict[str, bool]]:
        """Returns the probe, its held-out answers, and which extras it uses."""
        job, probe, used = self.job, self.probe, dict.fromkeys(extras, True)
        given = tuple(rows for rows in extras.values() if isinstance(rows, Rows))
        if not (job.folds and len(job.training)):
            probe = replace(probe, extra_rows=given)
            used = {name: isinstance(rows, Rows) for name, rows in extras.items()}
            return probe, self._validate(probe) if job.folds else None, used

        # A label without rows has only its description, whatever validation says of the others.
        if isinstance(described := extras.get("label descriptions"), Rows):
            is_unseen = ~self.rows.targets[job.training].any(0)
            probe = replace(probe, extra_rows=(described.take(described.targets @ is_unseen > 0),))
        at_penalty = cache(lambda penalty: self._validate(replace(probe, penalty=penalty)))
        penalty = best_penalty(lambda penalty: at_penalty(penalty).loss)
        penalty *= _FOR_A_RARE_CLASS if job.has_rare_class else 1
        probe, held = replace(probe, penalty=penalty), at_penalty(penalty)
        for name, extra in extras.items():
            if isinstance(extra, Rows):
                trial = replace(probe, extra_rows=(*probe.extra_rows, extra))
            else:
                trial = replace(probe, unlabelled=extra)
            with_extra = self._validate(trial)
            used[name] = self._is_kept(name, with_extra, held)
            if used[name]:
                probe, held = trial, with_extra
        return probe, held, used

    def _heads(self, probe: Probe, indices: Array) -> dict[str, LinearHead]:
        rows = self.rows.take(indices)
        heads = {LOGITS: probe.fit(rows)}
        if isinstance(self._task, Classify):
            heads[SCOPE] = centroids(rows.join(*probe.extra_rows), self._task.least_spread)
        return heads

    def _validate(self, probe: Probe, folds: Sequence[Fold] = ()) -> HeldOut:
        def answer(fold: Fold) -> Results:
            heads, vectors = self._heads(probe, fold.train), self.rows.vectors[fold.held]
            outputs = {name: head(vectors) for name, head in heads.items()}
            return [[{name: x[[n]] for name, x in outputs.items()}] for n in range(len(vectors))]

        return self.job.held_out(self._task, *cross_validate(folds or self.job.folds, answer))


def labelled_rows(task: TrainableTask, items: Sequence[Encoded], vectors: Array) -> Rows:
    assert isinstance(task, PooledTask)
    records = [item.record for item in items]
    weights = np.array([task.weight(record.label) for record in records])
    return Rows(vectors, task.target_matrix(records), weights)
