"""Training, scoring and timing students, on the same rows as their teacher."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bertie.formats.tables.records import Record
from bertie.inference.predictor import Predictor
from bertie.inference.retrieval import Embedder, metric_of, score_pairs
from bertie.inference.scored import Scored, for_scoring, score_all
from bertie.inference.trained import TrainedModel
from bertie.model.folder import ModelFolder
from bertie.notes import quiet
from bertie.settings import InferenceSettings
from bertie.tasks.base import SCOPE, TrainableTask
from bertie.tasks.columns import Arrays, Prediction
from bertie.tasks.embed import Embed
from bertie.tasks.scoring.agreement import agreement
from bertie.tasks.scoring.metrics import Metrics
from bertie.training.calibration import HeldOut, calibrated
from bertie.training.run import Run
from bertie.workflows.distill.students import student_task
from bertie.workflows.distill.teacher import Teacher
from bertie.workflows.distill.teaching import teach_answers, teach_vectors
from bertie.workflows.distill.texts import Texts

Student = TrainedModel[Any]
# A finished student, the start of its summary, and any held-out rows with labels.
Taught = tuple[Student, dict[str, Any], Scored | None]

# In seconds. A first pass also starts the runtime, which matters unless the pass is long.
_SHORTEST_TIMING, _LONG_PASS = 0.2, 10.0


class Judge(ABC):
    """Teaches and scores one kind of student."""

    metric: str

    def __init__(self, teacher: Teacher, texts: Texts, run: Run) -> None:
        self._teacher, self._texts, self._run, self._held = teacher, texts, run, texts.held
        self._answers = list(teacher.predictor().predict(texts.held))

    @abstractmethod
    def taught(self, start: ModelFolder, targets: Sequence[Arrays]) -> Taught: ...

    @abstractmethod
    def test(self, model: Teacher | Student) -> tuple[Metrics, Scored | None]:
        """The scores on the test file, and its rows if they have labels."""

    @abstractmethod
    def _held_scores(self, predictor: Predictor, answers: Sequence[Prediction]) -> Metrics: ...

    def measure(self, model: Teacher | Student) -> dict[str, Any]:
        """The held-out score and the speed on a CPU, in fp32 and in int8."""
        return self._run.group.on_main(lambda: self._measure(model))

    def _measure(self, model: Teacher | Student) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for prefix in ("", "int8_") if getattr(model.task, "head", None) != "bilstm" else ("",):
            predictor = model.predictor(InferenceSettings(device="cpu", int8=bool(prefix)))
            with quiet(logging.ERROR):
                answers, speed = _timed(predictor, self._held)
                scores = self._held_scores(predictor, answers)
            scores["agreement"] = agreement(self._answers, answers, model.task.answer_key)
            found[f"{prefix}score"] = scores[self.metric]
            found[f"{prefix}rows_per_second"] = speed
            found.setdefault("valid", scores)
        return found


class _AnswerJudge(Judge):
    """For a task with labels. Where no held-out row has one, the teacher's answers stand in."""

    def __init__(self, task: TrainableTask, teacher: Teacher, texts: Texts, run: Run) -> None:
        super().__init__(teacher, texts, run)
        self._task, self.metric = task, task.metric
        if not texts.has_held_labels:
            pairs = zip(texts.held, self._answers, strict=True)
            self._held = [replace(record, label=task.as_label(answer)) for record, answer in pairs]

    def taught(self, start: ModelFolder, targets: Sequence[Arrays]) -> Taught:
        has_labels, stored = self._texts.has_held_labels, self._teacher.folder.own
        longest = min(self._task.max_length, start.trained_length)
        task = replace(student_task(self._task, has_labels), max_length=longest)
        student, facts = teach_answers(task, start, self._texts.training, targets, self._run)
        items = student.task.encode(self._held, student.tokenizer)
        held = HeldOut.of(student.task, items, student.run(items), calibrates=has_labels)
        student, calibration = calibrated(student, held, flags_scope=student.has_head(SCOPE))
        remembered = {name: stored.get(name, {}) for name in ("columns", "conventions")}
        scored = replace(held, task=student.task)
        return replace(student, remembered=remembered), facts | calibration, scored

    def test(self, model: Teacher | Student) -> tuple[Metrics, Scored | None]:
        task: Any = model.task
        records = self._texts.tested
        predictor = replace(model.predictor(), task=for_scoring(task, records))
        scored = Scored(task, records, list(predictor.predict(records)))
        return scored.with_intervals(), scored

    def _held_scores(self, predictor: Any, answers: Sequence[Prediction]) -> Metrics:
        return score_all(predictor.task, self._held, answers)


class _VectorJudge(Judge):
    """For an embedding model. It is judged on pairs, or without any by its agreement."""

    def __init__(self, task: Embed, teacher: Teacher, texts: Texts, run: Run) -> None:
        super().__init__(teacher, texts, run)
        self._task = task
        self.metric = "agreement" if texts.held_pairs is None else metric_of(texts.held_pairs)

    def taught(self, start: ModelFolder, targets: Sequence[Arrays]) -> Taught:
        task = replace(self._task, max_length=min(self._task.max_length, start.trained_length))
        return *teach_vectors(task, start, self._texts.training, targets, self._run), None

    def test(self, model: Teacher | Student) -> tuple[Metrics, Scored | None]:
        assert self._texts.tested_pairs is not None
        return score_pairs(Embedder(**vars(model.predictor())), self._texts.tested_pairs), None

    def _held_scores(self, predictor: Predictor, answers: Sequence[Prediction]) -> Metrics:
        if self._texts.held_pairs is None:
            return {"examples": len(answers)}
        return score_pairs(Embedder(**vars(predictor)), self._texts.held_pairs)


def judge_for(teacher: Teacher, texts: Texts, run: Run) -> Judge:
    if isinstance(teacher.task, Embed):
        return _VectorJudge(teacher.task, teacher, texts, run)
    return _AnswerJudge(teacher.task, teacher, texts, run)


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
