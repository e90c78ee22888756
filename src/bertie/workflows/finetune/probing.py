"""The probe: embed the rows once, then fit linear heads on the vectors, which costs little."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.datasets.descriptions import name_as_words
from bertie.datasets.splitting import Fold
from bertie.formats.tables.records import Record
from bertie.inference.pooling import MeanVectors
from bertie.inference.trained import TrainedModel
from bertie.notes import note
from bertie.tasks.base import LOGITS, SCOPE, Encoded, Results, TrainableTask, tokens_in
from bertie.tasks.pooled import PooledTask
from bertie.tasks.scoring.wording import title
from bertie.training.calibration import HeldOut
from bertie.training.choice import choose, cross_validate
from bertie.training.probes.linear import LinearHead, Rows, centroids
from bertie.training.probes.probe import Probe, best_penalty
from bertie.workflows.finetune.job import Candidate, Job

# With more rows than this for each label, a name or an unlabelled text has nothing to add.
_PLENTY_A_LABEL = 100
_CURVE_SHARES = (0.25, 0.5)
_SURENESS = 0.3


class Probing:
    """The probe on one job's rows."""

    def __init__(self, job: Job, known: Mapping[int, Array]) -> None:
        """`known` has the vectors of any rows that have already been read."""
        assert isinstance(job.task, PooledTask)
        self._started = time.perf_counter()
        self.job, self._task, self._group = job, job.task, job.run.group
        self._folder = job.folder.without_mean_layer()
        self._embed = MeanVectors(self._folder, job.task, job.options, self._group)
        vectors = np.empty((len(job.items), self._folder.config.hidden_size), np.float32)
        unread = np.setdiff1d(np.arange(len(job.items)), list(known))
        vectors[unread] = self._embed(job.rows(unread))
        for row, vector in known.items():
            vectors[row] = vector
        self.rows = labelled_rows(self._task, job.items, vectors)
        self.probe = Probe(self._task.loss)

    @cached_property
    def candidate(self) -> Candidate:
        """Chooses the penalty and the extras on held-out rows, then fits a head on all rows."""
        job, extras = self.job, self._extras()
        self.probe, held, used = self._group.on_main(lambda: self._choose(extras))
        heads = self._group.on_main(lambda: self._heads(self.probe, job.training))
        encoder = TrainedModel.of(self._folder, job.task, job.options, self._group)
        model = replace(encoder.with_mean_pooling().with_heads(heads), remembered=job.remembered)
        model = replace(model, task=job.task.with_centroids(SCOPE in heads))
        seconds, tokens = time.perf_counter() - self._started, tokens_in(job.items)
        facts: dict[str, Any] = {"steps": 0, "kept_step": 0, "tokens": tokens, "seconds": seconds}
        facts |= {"tokens_per_second": tokens / seconds, "extras": used}
        if not len(job.training):
            facts["zero_shot"] = True
        return Candidate("probe", model, held, job.training, facts)

    def head_for(self, indices: Array) -> LinearHead:
        """The chosen probe on some of the rows, for fine-tuning to start from.

        It is made less sure of itself, or the rows that it has learnt would teach nothing more.
        """
        rows = self.rows.take(indices)
        weight, bias = head = self._group.on_main(lambda: self.probe.fit(rows))
        usual = head(rows.vectors.mean(0))
        return LinearHead(_SURENESS * weight, _SURENESS * bias + (1 - _SURENESS) * usual)

    def learning_curve(self, held: HeldOut) -> list[dict[str, float]]:
        """The held-out score after learning from a quarter, a half and all of the rows."""
        job, plain = self.job, replace(self.probe, unlabelled=None)
        points: list[tuple[Sequence[Fold], HeldOut]] = []
        for share in _CURVE_SHARES:
            folds = [Fold(job.sample(train, share), held_rows) for train, held_rows in job.folds]
            points.append((folds, self._validate(plain, folds)))
        points.append((job.folds, held if self.probe.unlabelled is None else self._validate(plain)))
        return [{"rows": len(folds[0].train), "score": scored.score} for folds, scored in points]

    def _extras(self) -> dict[str, Rows | Array]:
        """What else there is to learn from, embedded."""
        job, task, tokenizer = self.job, self._task, self._folder.tokenizer
        is_short = len(job.training) < _PLENTY_A_LABEL * len(task.labels)
        texts = {"label descriptions": job.descriptions}
        if job.options.label_names and is_short and not task.paired and task.has_classes:
            texts["label names"] = [
                Record(words, label=task.label_named(label))
                for label in task.labels
                if (words := name_as_words(label))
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
        probe, held = replace(probe, penalty=penalty), at_penalty(penalty)
        for name, extra in extras.items():
            if isinstance(extra, Rows):
                trial = replace(probe, extra_rows=(*probe.extra_rows, extra))
            else:
                trial = replace(probe, unlabelled=extra)
            with_extra = self._validate(trial)
            used[name] = choose(with_extra, held) is with_extra
            verdict = "kept" if used[name] else "left out, as that is worse beyond noise"
            if used[name] and with_extra.score < held.score:
                verdict = "kept, as that is within noise"
            note(
                f"With the {name}, {title(job.task.metric)} goes from {held.score:.3f} to "
                f"{with_extra.score:.3f}: {verdict}."
            )
            if used[name]:
                probe, held = trial, with_extra
        return probe, held, used

    def _heads(self, probe: Probe, indices: Array) -> dict[str, LinearHead]:
        rows = self.rows.take(indices)
        heads = {LOGITS: probe.fit(rows)}
        if self._task.keeps_centroids:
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
