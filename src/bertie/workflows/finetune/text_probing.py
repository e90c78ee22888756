"""The probe for classes, sets of labels and numbers: a linear head on each text's mean vector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.descriptions import name_as_words
from bertie.datasets.splitting import Fold
from bertie.formats.tables.records import Record
from bertie.inference.pooling import MeanVectors
from bertie.inference.trained import TrainedModel
from bertie.notes import note
from bertie.tasks.base import LOGITS, SCOPE, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Stacked
from bertie.tasks.pooled import PooledTask
from bertie.training.calibration import HeldOut, Supervised
from bertie.training.probes.linear import LinearHead, Rows, centroids
from bertie.training.probes.probe import Probe, held_out_logits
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
        self._embed = MeanVectors(folder, job.options, job.run.group, int8=bool(job.listed))
        super().__init__(job, known)
        vectors = np.array(self._vectors, np.float32).reshape(-1, folder.config.hidden_size)
        self.rows = labelled_rows(self._task, job.labelled, vectors)

    @classmethod
    def judged_layers(cls, job: Job, rows: Array, depths: Sequence[int]) -> list[JudgedLayer]:
        """The losses are the squared errors of ridge regression, which tell on few rows."""
        folder, task, group = job.folder.without_probe(), job.task, job.run.group
        records = job.records(rows)
        items = task.encode(records, folder.tokenizer)
        read = MeanVectors(folder, job.options, group, depths, int8=bool(job.listed))
        each = np.hsplit(read(items), len(depths))

        def judged(vectors: Array) -> HeldOut:
            answers, errors = leave_one_out(labelled_rows(task, records, vectors))
            results = Stacked.of_rows({LOGITS: answers})
            return replace(HeldOut.of(task, items, results, calibrates=False), row_losses=errors)

        held = group.on_main(lambda: list(map(judged, each)))
        return list(zip(map(list, each), held, strict=True))

    def _read(self, rows: Sequence[int]) -> Sequence[Array]:
        return list(self._embed([self.job.items[row] for row in rows]))

    def _fitted(self) -> tuple[Supervised, HeldOut | None, dict[str, Any]]:
        """Chooses the penalty and the extras on held-out rows, then fits a head on all rows."""
        job, extras = self.job, self._extras()
        self.probe, held, used = self._group.on_main(lambda: self._choose(extras))
        heads = self._group.on_main(
            lambda: self._heads(
                self.probe, job.training, self.probe.fit(self.rows.take(job.training))
            )
        )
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
                extras[name] = labelled_rows(task, records, self._embed(items))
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
            seen = {name for record in job.records(job.training) for name in record.label_names}
            is_new = np.array([seen.isdisjoint(r.label_names) for r in job.descriptions])
            probe = replace(probe, extra_rows=(described.take(is_new),))
        probe = probe.with_best_penalty(self.rows, job.folds)
        if job.has_rare_class:
            probe = replace(probe, penalty=_FOR_A_RARE_CLASS * probe.penalty)
        held = self._validate(probe)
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

    def _heads(self, probe: Probe, indices: Array, fitted: LinearHead) -> dict[str, LinearHead]:
        if not isinstance(self._task, Classify):
            return {LOGITS: fitted}
        rows = self.rows.take(indices).join(*probe.extra_rows)
        return {LOGITS: fitted, SCOPE: centroids(rows, self._task.least_spread)}

    def _validate(self, probe: Probe, folds: Sequence[Fold] = ()) -> HeldOut:
        folds = folds or self.job.folds
        fitted = zip(folds, probe.fit_folds(self.rows, folds), strict=True)
        heads = [self._heads(probe, fold.train, head) for fold, head in fitted]
        outputs = {n: held_out_logits([h[n] for h in heads], self.rows, folds) for n in heads[0]}
        order = np.concatenate([fold.held for fold in folds])
        return self.job.held_out(self._task, order, Stacked.of_rows(outputs))


def labelled_rows(task: TrainableTask, records: Sequence[Record], vectors: Array) -> Rows:
    assert isinstance(task, PooledTask)
    weights = np.array([task.weight(record.label) for record in records])
    return Rows(vectors, task.target_matrix(records), weights, len(task.labels))
