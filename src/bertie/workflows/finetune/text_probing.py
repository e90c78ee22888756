"""The probe for classes, sets of labels and numbers: a linear head on each text's mean vector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.descriptions import name_as_words
from bertie.datasets.splitting import Fold
from bertie.formats.tables.records import Record
from bertie.inference.pooling import MeanVectors
from bertie.inference.trained import TrainedModel
from bertie.notes import note
from bertie.tasks.base import LOGITS, SCOPE
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Stacked
from bertie.tasks.pooled import PooledTask
from bertie.training.calibration import HeldOut, Supervised
from bertie.training.choice import NOISE, lead
from bertie.training.probes.linear import LinearHead, Rows, centroids, labelled_rows
from bertie.training.probes.names import name_records, sorting_of, with_names
from bertie.training.probes.probe import Fitted, Probe, held_out_logits
from bertie.training.probes.ridge import leave_one_out
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.probing import JudgedLayer, Probing
from bertie.workflows.finetune.side_block import column_inputs, offered_columns, with_side_block

# With more rows than this for each label, a name or an unlabelled text has nothing to add.
_PLENTY_A_LABEL = 100
_SURENESS = 0.3
_FOR_A_RARE_CLASS = 3  # on so few rows, the loss asks for too low a penalty


class TextProbing(Probing):
    def __init__(self, job: Job, known: Mapping[int, Array]) -> None:
        assert isinstance(job.task, PooledTask)
        self._task, self.probe = job.task, Probe(job.task.head_loss)
        folder = job.folder.without_probe()
        self._embed = MeanVectors(folder, job.options, job.run.group, int8=bool(job.listed))
        self.typical_texts: dict[str, Any] = {}  # of each class, where no labelled row shows them
        self.side_facts: dict[str, Any] = {}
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
        job, unlabelled = self.job, self._vectors_of(self.job.unlabelled)
        named = None if job.has_features else self._named(unlabelled)
        self.probe, held, used = self._group.on_main(lambda: self._choose(named, unlabelled))
        if held is None or not len(job.training):
            self.probe = replace(
                self.probe, side_inputs=column_inputs(job.remembered["conventions"])
            )
        else:
            choice = partial(with_side_block, job, self.probe, held, self._validate)
            self.probe, held, self.side_facts = self._group.on_main(choice)
        head, side = self._group.on_main(lambda: self.probe.fitted(self.rows.take(job.training)))
        task, heads = replace(self._task, side=side), {LOGITS: head}
        if isinstance(task, Classify):
            task, heads[SCOPE] = (
                replace(task, centroids=True),
                self._centroids(self.probe, job.training),
            )
        facts: dict[str, Any] = {"extras": used}
        if job.unlabelled and (job.options.classes or held is None):
            facts |= sorting_of(head(unlabelled), task.labels, job.unlabelled)
            self.typical_texts = {"typical_texts": facts.pop("typical_texts")}
        encoder: Supervised = TrainedModel.of(self._folder, task, job.options, self._group)
        return encoder.with_mean_pooling().with_heads(heads), held, facts

    def offers(self) -> dict[str, Any]:
        """What the summary says of the columns that the model leaves out."""

        def validate(probe: Probe, rows: Rows, folds: Sequence[Fold]) -> HeldOut:
            logits = held_out_logits(probe.fit_folds(rows, folds), rows, folds)
            order = np.concatenate([fold.held for fold in folds])
            return self.job.held_out(self._task, order, Stacked.of_rows({LOGITS: logits}))

        return self._group.on_main(
            lambda: offered_columns(self.job, self.probe, self.rows, validate)
        )

    def _validated(self, folds: Sequence[Fold]) -> HeldOut:
        return self._validate(replace(self.probe, unlabelled=None), folds)

    def start_for(self, indices: Array) -> Fitted:
        """The chosen probe on some of the rows, for fine-tuning to start from.

        It is made less sure of itself, or the rows that it has learnt would teach nothing more.
        """
        rows = self.rows.take(indices)
        head, side = self._group.on_main(lambda: self.probe.fitted(rows))
        bias = _SURENESS * head.bias + (1 - _SURENESS) * head(rows.vectors.mean(0))
        return Fitted(LinearHead(_SURENESS * head.weight, bias), side)

    def _vectors_of(self, records: Sequence[Record]) -> Array:
        return self._embed(self._task.encode(records, self._folder.tokenizer))

    def _named(self, unlabelled: Array) -> Probe | None:
        """The probe that also learns from what the labels are called, if that could help."""
        job, task = self.job, self._task
        is_short = len(job.training) < _PLENTY_A_LABEL * len(task.labels) and not task.paired
        if not (
            names := name_records(task, job.descriptions, job.options.label_names and is_short)
        ):
            return None
        texts = np.concatenate([self.rows.vectors[job.training], unlabelled])
        return with_names(
            self.probe, task, names, job.records(job.training), texts, self._vectors_of
        )

    def _choose(
        self, named: Probe | None, unlabelled: Array
    ) -> tuple[Probe, HeldOut | None, dict[str, bool]]:
        """Returns the probe, its held-out answers, and which extras it uses."""
        job, probe, used = self.job, self.probe, dict[str, bool]()
        only_names = {name_as_words(name) for name in job.options.classes or ()}
        is_described = any(record.text not in only_names for record in job.descriptions)
        name = "label descriptions" if is_described else "label names"
        if not (job.folds and len(job.training)):
            probe, used = named or probe, {name: True} if named else {}
            used |= {"unlabelled rows": probe.prior is not None} if job.unlabelled else {}
            if job.unlabelled and probe.prior is None:
                note(
                    "The unlabelled rows are left out, as no validation could show that they help."
                )
            return probe, self._validate(probe) if job.folds else None, used

        probe = probe.with_best_penalty(self.rows, job.folds)
        if job.has_rare_class:
            probe = replace(probe, penalty=_FOR_A_RARE_CLASS * probe.penalty)
        held = self._validate(probe)
        if named:
            trial, with_it = self._with_best_prior(replace(named, penalty=probe.penalty))
            # A label without rows has only its name, whatever validation says of the others.
            seen = {name for record in job.records(job.training) for name in record.label_names}
            used[name] = len(seen) < len(self._task.labels) or self._is_kept(name, with_it, held)
            probe, held = (trial, with_it) if used[name] else (probe, held)
        if job.unlabelled:
            with_it = self._validate(trial := replace(probe, unlabelled=unlabelled))
            used["unlabelled rows"] = self._is_kept("unlabelled rows", with_it, held)
            probe, held = (trial, with_it) if used["unlabelled rows"] else (probe, held)
        return probe, held, used

    def _with_best_prior(self, probe: Probe) -> tuple[Probe, HeldOut]:
        """The names count for less only while that lowers the held-out loss beyond noise."""
        held = self._validate(probe)
        for weaker in (probe.prior.times(1 / 3), None) if probe.prior else ():
            with_less = self._validate(trial := replace(probe, prior=weaker))
            if lead(with_less, held).in_loss <= NOISE:
                break
            probe, held = trial, with_less
        return probe, held

    def _centroids(self, probe: Probe, indices: Array) -> LinearHead:
        assert isinstance(self._task, Classify)
        return centroids(self.rows.take(indices).join(*probe.extra_rows), self._task.least_spread)

    def _validate(self, probe: Probe, folds: Sequence[Fold] = ()) -> HeldOut:
        folds = folds or self.job.folds
        heads = {LOGITS: probe.fit_folds(self.rows, folds)}
        if isinstance(self._task, Classify):
            heads[SCOPE] = [Fitted(self._centroids(probe, fold.train)) for fold in folds]
        outputs = {name: held_out_logits(each, self.rows, folds) for name, each in heads.items()}
        order = np.concatenate([fold.held for fold in folds])
        return self.job.held_out(self._task, order, Stacked.of_rows(outputs))
