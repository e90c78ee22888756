"""What every probe does: read the rows once, then fit heads on their vectors at little cost."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from bertie.batch import Array
from bertie.datasets.splitting import Fold
from bertie.notes import note
from bertie.tasks.base import tokens_in
from bertie.tasks.scoring.wording import title
from bertie.training.calibration import HeldOut, Supervised
from bertie.training.choice import NOISE, lead
from bertie.workflows.finetune.job import Candidate, Job

_CURVE_SHARES = (0.25, 0.5)

JudgedLayer = tuple[Sequence[Array], HeldOut]  # each row's vectors, and how a probe does on them


class Probing(ABC):
    """The probe on one job's rows."""

    def __init__(self, job: Job, known: Mapping[int, Array]) -> None:
        """`known` has the vectors of any rows that have already been read."""
        self._started = time.perf_counter()
        self.job, self._group = job, job.run.group
        self._folder = job.folder.without_probe()
        unread = [row for row in range(len(job.items)) if row not in known]
        vectors = {**known, **dict(zip(unread, self._read(unread), strict=True))}
        self._vectors = [vectors[row] for row in range(len(job.items))]

    @classmethod
    @abstractmethod
    def judged_layers(cls, job: Job, rows: Array, depths: Sequence[int]) -> list[JudgedLayer]:
        """The job's model, as if it were cut at each depth, judged quickly on these rows."""

    @abstractmethod
    def _read(self, rows: Sequence[int]) -> Sequence[Array]:
        """The vectors of each row."""

    @abstractmethod
    def _fitted(self) -> tuple[Supervised, HeldOut | None, dict[str, Any]]:
        """The probe on all the rows, its held-out answers, and what to say of its extras."""

    @abstractmethod
    def _validated(self, folds: Sequence[Fold]) -> HeldOut:
        """The answers of the probe that was fitted, if it learns only from each fold's rows."""

    @cached_property
    def candidate(self) -> Candidate:
        job, (model, held, extras) = self.job, self._fitted()
        seconds, tokens = time.perf_counter() - self._started, tokens_in(job.items)
        facts: dict[str, Any] = {"steps": 0, "kept_step": 0, "tokens": tokens, "seconds": seconds}
        facts |= {"tokens_per_second": tokens / seconds, **extras}
        if not len(job.training):
            facts["zero_shot"] = True
        model = replace(model, remembered=job.remembered)
        return Candidate("probe", model, held, job.training, facts)

    def learning_curve(self, held: HeldOut) -> list[dict[str, float]]:
        """The held-out score after learning from a quarter, a half and all of the rows."""
        job = self.job
        points: list[tuple[Sequence[Fold], HeldOut]] = []
        for share in _CURVE_SHARES:
            folds = [Fold(job.sample(train, share), held_rows) for train, held_rows in job.folds]
            points.append((folds, self._validated(folds)))
        has_learnt_more = self.candidate.facts["extras"].get("unlabelled rows")
        points.append((job.folds, self._validated(job.folds) if has_learnt_more else held))
        curve = [{"rows": len(folds[0].train), "score": scored.score} for folds, scored in points]
        gain = points[-1][1].ahead_of(points[-2][1])
        curve[-1] |= {"gain": gain.value, "gain_low": gain.interval[0]}
        return curve

    def _is_kept(self, extra: str, with_it: HeldOut, without: HeldOut) -> bool:
        """Whether to use something more that the user gave. It says why."""
        is_kept = not lead(without, with_it).exceeds(NOISE)
        verdict = "kept" if is_kept else "left out, as that is worse beyond noise"
        if is_kept and with_it.score < without.score:
            verdict = "kept, as that is within noise"
        note(
            f"With the {extra}, {title(self.job.task.metric)} goes from {without.score:.3f} to "
            f"{with_it.score:.3f}: {verdict}."
        )
        return is_kept
