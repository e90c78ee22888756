"""Scoring and timing the teacher and its students on the same rows, and saving a student."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.datasets.pairs import Pairs
from bertie.formats.tables.records import Record
from bertie.inference.predictor import Predictor, Scored, score_all
from bertie.inference.retrieval import Embedder, metric_of, score_pairs
from bertie.inference.runners import Runners
from bertie.notes import quiet
from bertie.settings import DistillSettings, FinetuneSettings, InferenceSettings
from bertie.tasks.base import Prediction, Task, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.embed import Embed
from bertie.tasks.scoring.agreement import agreement
from bertie.tasks.scoring.metrics import Metrics
from bertie.training.run import Run
from bertie.workflows.distill.fitting import Student
from bertie.workflows.distill.material import Material
from bertie.workflows.distill.teacher import Teacher, as_label
from bertie.workflows.finetune.calibration import HeldOut
from bertie.workflows.finetune.candidate import Candidate, Weights, save_model
from bertie.workflows.finetune.embedder.fitting import save_embedder
from bertie.workflows.finetune.job import Job

# In seconds. A first pass also starts the runtime, which matters unless the pass is long.
_SHORTEST_TIMING, _LONG_PASS = 0.2, 10.0


class Judge:
    """Without held-out labels, the teacher's answers stand in for them."""

    def __init__(self, teacher: Teacher, material: Material, options: DistillSettings) -> None:
        self._teacher, self._material, self._options = teacher, material, options
        task, self._held = teacher.task, material.held
        predictor = teacher.runners.predictor(task, teacher.settings)
        self._answers = list(predictor.predict(self._held))
        self.metric = "agreement" if material.held_pairs is None else metric_of(material.held_pairs)
        if isinstance(task, TrainableTask):
            self.metric = task.metric
            if not material.has_held_labels:
                pairs = zip(self._held, self._answers, strict=True)
                self._held = [replace(record, label=as_label(task, own)) for record, own in pairs]

    def measure_teacher(self) -> dict[str, Any]:
        teacher = self._teacher
        return {"model": "the teacher"} | self._measure(teacher.task, teacher.runners)

    def measure(self, student: Student) -> dict[str, Any]:
        task = student.task
        if isinstance(task, TrainableTask):
            task = self._calibrated(student)[1].task
        return self._measure(task, Runners(student.folder, student.tensors))

    def _measure(self, task: Task, runners: Runners) -> dict[str, Any]:
        """The score and the speed on a CPU, in fp32 and in int8."""
        found: dict[str, Any] = {}
        for prefix in ("", "int8_") if getattr(task, "head", None) != "bilstm" else ("",):
            predictor = runners.predictor(task, InferenceSettings(device="cpu", int8=bool(prefix)))
            with quiet(logging.ERROR):
                answers, speed = _timed(predictor, self._held)
                scores = self._scores(predictor, self._held, self._material.held_pairs, answers)
            scores["agreement"] = agreement(self._answers, answers)
            found[f"{prefix}score"] = scores[self.metric]
            found[f"{prefix}rows_per_second"] = speed
            found.setdefault("valid", scores)
        return found

    def _scores(
        self,
        predictor: Predictor,
        records: Sequence[Record],
        pairs: Pairs | None,
        answers: Sequence[Prediction],
    ) -> Metrics:
        task = predictor.task
        if isinstance(task, TrainableTask):
            return score_all(task, records, answers)
        assert isinstance(task, Embed)
        embedder = Embedder(task, predictor.tokenizer, predictor.runner)
        return {"examples": len(records)} if pairs is None else score_pairs(embedder, pairs)

    def test(self, task: Task, runners: Runners) -> tuple[Metrics, list[Prediction]]:
        material = self._material
        if isinstance(task, TrainableTask):
            task = task.for_scoring(material.tested)
        predictor = runners.predictor(task, self._teacher.settings)
        answers = list(predictor.predict(material.tested))
        return self._scores(predictor, material.tested, material.tested_pairs, answers), answers

    def _calibrated(self, student: Student) -> tuple[Job, HeldOut]:
        """The student as a fine-tuning job's outcome, with its own temperature and thresholds."""
        task, own, has_labels = (
            student.task,
            self._teacher.folder.own,
            self._material.has_held_labels,
        )
        assert isinstance(task, TrainableTask)
        if isinstance(task, Classify) and not has_labels:
            task = replace(task, min_precision=None)  # agreeing with the teacher is not being right
        items = task.encode(self._held, student.folder.tokenizer)
        job = Job(
            options=FinetuneSettings.shared_with(self._options, "layers", calibrate=has_labels),
            method="full",
            folder=student.folder,
            task=task,
            columns=own.get("columns", {}),
            conventions=own.get("conventions", {}),
            items=items,
            training=np.arange(0),
        )
        predictor = Runners(student.folder, student.tensors).predictor(task, self._teacher.settings)
        return job, HeldOut.of(job, items, predictor.run(items))

    def save(self, student: Student, run: Run) -> tuple[dict[str, Any], Scored | None]:
        """Returns the summary, and for a task with labels the validation rows."""
        if isinstance(student.task, Embed):
            save_embedder(student.folder, student.task, student.tensors, run)
            return {"method": "full", "metric": self.metric, **student.facts}, None
        job, held = self._calibrated(student)
        weights = Weights(
            student.folder.config,
            student.tensors,
            lambda items: [],
            job.training,
            student.folder.has_mean_layer,
        )
        _, summary = save_model(
            job, Candidate("full", held, weights, student.facts, steered=False), run
        )
        return summary, held.scored


def _timed(predictor: Predictor, records: Sequence[Record]) -> tuple[list[Prediction], float]:
    """The predictions, and how many are made in a second."""
    list(predictor.predict(records[:8]))
    started = time.perf_counter()
    answers = list(predictor.predict(records))
    if (seconds := time.perf_counter() - started) >= _LONG_PASS:
        return answers, len(records) / seconds
    started, rows = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SHORTEST_TIMING:
        rows += len(list(predictor.predict(records)))
    return answers, rows / seconds
