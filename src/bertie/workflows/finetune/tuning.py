"""The fine-tuned candidate: a network that is trained for as long as it may beat the probe."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bertie.batch import Array
from bertie.datasets.splitting import Fold
from bertie.inference.model_tasks import trained_task
from bertie.inference.predictor import Scored
from bertie.model.names import POOLER
from bertie.notes import note
from bertie.runtimes.base import Runner
from bertie.tasks.base import LOGITS, SCOPE, Arrays, Results
from bertie.tasks.scoring.wording import title
from bertie.training.calibration import HeldOut, Supervised, with_centroids
from bertie.training.choice import NOISE, Lead, Margin, choose, cross_validate
from bertie.training.fit import fit
from bertie.training.loop import Validation
from bertie.training.monitor import Monitor
from bertie.training.stream import ShuffledEpochs
from bertie.workflows.finetune.job import Candidate, Job
from bertie.workflows.finetune.probing import Probing
from bertie.workflows.finetune.recipes import quicker_choices

# Further folds are tried only while all of them stay within this much arithmetic.
_TRIAL_OPERATIONS = 1.2e13
_FEW_A_LABEL, _FOLDS_TO_GET_AHEAD = 20, 2
_CLEAR_LEAD = 2  # standard errors


class Tuning:
    """Fine-tuning on one job, against the probe if there is one."""

    def __init__(self, job: Job, probing: Probing | None) -> None:
        self._job, self._probing = job, probing
        self._rival = None if probing is None else probing.candidate.held
        # With a few rows a label it seldom gains, so it has to show that at once.
        self._has_few_rows = len(job.training) < _FEW_A_LABEL * len(job.task.labels)

    def candidate(self) -> Candidate:
        """The network. One that loses to the probe has no model."""
        job, started = self._job, time.perf_counter()
        self._say_what_is_new()
        held = self._cross_validated() if len(job.folds) > 1 else None
        model, facts = None, dict[str, Any]()
        if self._is_chosen(held):
            model, facts = self._fitted(job.fine_tuned_rows, is_final=True)
            if len(job.steering_rows):
                results = self._results(model, job.steering_rows)
                held = job.held_out(job.task, job.steering_rows, results)
        if job.method == "auto" or len(job.folds) > 1:
            facts["seconds"] = time.perf_counter() - started
        model = model if self._is_chosen(held) else None
        return Candidate("full", model, held, job.fine_tuned_rows, facts)

    def _is_chosen(self, held: HeldOut | None) -> bool:
        """Whether it beats the probe. Where a probe is a poor start, a tie goes to fine-tuning."""
        if held is None or self._rival is None:
            return True
        if not self._job.starts_from_probe:
            return choose(held, self._rival) is held
        margin = Margin(_CLEAR_LEAD, float("inf")) if self._has_few_rows else NOISE
        return choose(self._rival, held, margin) is held

    def _is_not_gaining(self, lead: Lead) -> bool:
        if not self._job.starts_from_probe:
            return lead.in_score < -_CLEAR_LEAD
        if self._has_few_rows:
            return lead.in_score < _CLEAR_LEAD
        return lead.in_score <= 0 and lead.in_loss <= 0

    def _cross_validated(self) -> HeldOut:
        """Its answers on one fold after another, until the rest could not change the choice."""
        job, rival = self._job, self._rival
        operations: list[float] = []  # of each fold

        def answer(fold: Fold) -> Results:
            model, facts = self._fitted(fold.train, is_final=False)
            operations.append(6 * job.folder.config.dense_weights * facts["tokens"])
            return self._results(model, fold.held)

        def is_enough(rows: Array, results: list[Sequence[Arrays]]) -> bool:
            held, done = job.held_out(job.task, rows, results), len(operations)
            said = f"Fine-tuning, fold {done}: {title(job.task.metric)} {held.score:.3f} so far"
            if rival is None:
                note(f"{said}.")
                return False
            note(f"{said}, and the probe {rival.score_on_first(len(rows)):.3f} on the same rows.")
            if sum(operations) * (done + 1) / done > _TRIAL_OPERATIONS and not job.options.folds:
                return True
            lead, has_had_time = held.lead_over(rival), done >= _FOLDS_TO_GET_AHEAD
            is_still_level = job.starts_from_probe and has_had_time and lead.in_score <= 0
            return is_still_level or self._is_not_gaining(lead)

        return job.held_out(job.task, *cross_validate(job.folds, answer, is_enough))

    def _fitted(self, rows: Array, is_final: bool) -> tuple[Supervised, dict[str, Any]]:
        """A network that has learnt these rows. Only the final one is logged and can be resumed."""
        job, run, task = self._job, self._job.run, self._job.task
        # A model that is judged once would take longer to become an ONNX graph than to run.
        start = replace(job.start, settings=replace(job.start.settings, runtime="torch"))
        if self._probing and job.starts_from_probe:
            start = start.with_mean_pooling().with_heads({LOGITS: self._probing.head_for(rows)})
        items, plan = job.rows(rows), job.plan(rows)
        held = job.rows(job.steering_rows) if is_final else []
        examples = [example for item in items for example in task.examples(item)]
        if is_final:
            note(f"Fine-tuning {start.name} on {run.device} {plan.in_words(len(examples))}.")
        # Sentences that share a window are learnt together, and the batch still counts sentences.
        joined = task.joined(examples)
        batch_size = max(plan.batch_size * len(joined) / len(examples), 1)
        advice = quicker_choices(job.folder.config) if run.device.type == "cpu" else ""
        model, facts = fit(
            start,
            task.outputs(start.config),
            ShuffledEpochs(joined, batch_size, plan.seed),
            plan,
            run,
            Monitor(run.log() if is_final else None, task.metric, advice),
            dropout=job.options.dropout,
            freeze=job.options.freeze or 0,
            sequences=[sequence for item in (*items, *held) for sequence in item.sequences],
            validate=self._validation if held else None,
            resumable=is_final,
        )
        return with_centroids(model, items), facts

    def _validation(self, runner: Runner) -> Validation:
        job, task, items = self._job, self._job.task, self._job.rows(self._job.steering_rows)
        results = job.start.run(items, runner)
        metrics = Scored.of(task.with_thresholds(items, results), items, results).metrics
        is_behind = False
        if self._rival is not None and job.starts_from_probe:
            held = job.held_out(task, job.steering_rows, results)
            is_behind = self._is_not_gaining(held.lead_over(self._rival))
        has_learnt = not task.why_not_learnt(metrics)
        return Validation(metrics[task.metric], metrics, has_learnt, is_behind)

    def _results(self, model: Supervised, rows: Array) -> Results:
        if model.has_head(SCOPE):  # which the job's own sequences do not read
            return model.run(model.task.encode(self._job.records(rows), model.tokenizer))
        return model.run(self._job.rows(rows))

    def _say_what_is_new(self) -> None:
        job, folder = self._job, self._job.folder
        if job.keeps_head:
            note(f"{folder.name} has a head for these labels, which is trained further.")
        elif trained_task(folder) is not None:
            note(f"{folder.name} has a head for other labels, so a new one is trained.")
        pools = job.task.outputs(folder.config)[0].mixer == "pooler"
        if pools and not job.starts_from_probe and POOLER + "weight" not in job.start.tensors:
            note(f"{folder.name} has no pooler, so a new one is trained.")
