"""The fine-tuned candidate: a network that is trained for as long as it may beat the probe."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bertie.batch import Array
from bertie.datasets.splitting import Fold
from bertie.errors import counted
from bertie.inference.model_tasks import trained_task
from bertie.inference.runners import Outputs
from bertie.model.names import POOLER
from bertie.nn.frozen import FrozenStates
from bertie.nn.runner import TorchRunner
from bertie.notes import note
from bertie.runtimes.base import Runner
from bertie.tasks.base import LOGITS, SCOPE, TrainableTask, tokens_in
from bertie.tasks.columns import Arrays, Encoded, Results
from bertie.tasks.pooled import PooledTask
from bertie.tasks.scoring.wording import title
from bertie.tasks.tag import Tag
from bertie.training.calibration import HeldOut, Supervised, with_centroids
from bertie.training.choice import CLEAR, NOISE, Lead, cross_validate, lead
from bertie.training.clock import reading_cost
from bertie.training.fit import fit, network_of
from bertie.training.frozen import stored_states
from bertie.training.loop import Validation
from bertie.training.monitor import Monitor
from bertie.training.plan import Plan
from bertie.training.stream import ShuffledEpochs, TwoStages
from bertie.workflows.finetune.job import Candidate, Job
from bertie.workflows.finetune.probing import Probing
from bertie.workflows.finetune.recipes import quicker_choices
from bertie.workflows.finetune.strategy import FEW_A_LABEL
from bertie.workflows.finetune.text_probing import TextProbing

# Without a time limit, further folds are tried only while all stay within this much arithmetic.
_TRIAL_OPERATIONS = 8e12
_FIRST_STAGE = 1 / 3  # of the budget
_FOLD_SHARE = 0.4  # of the time that is left, so that the final model can have as much


class Tuning:
    """Fine-tuning on one job, against the probe if there is one."""

    def __init__(self, job: Job, probing: Probing | None) -> None:
        self._job, self._probing, self._clock = job, probing, job.run.clock
        self._rival = probing.candidate.held if probing and job.course.method == "auto" else None
        self._frozen = (
            job.training_budget.frozen if job.training_budget else job.options.freeze or 0
        )
        self._states: FrozenStates | None = None
        # With a few rows a label it seldom gains, so it has to show that at once.
        self._has_few_rows = len(job.training) < FEW_A_LABEL * len(job.task.labels)
        # A checkpoint is written only after the folds have been won.
        self._has_won = len(job.folds) > 1 and job.run.has_checkpoint

    def candidate(self) -> Candidate:
        """The network. One that loses to the probe has no model."""
        job, started = self._job, time.perf_counter()
        self._say_what_is_new()
        model, facts = None, dict[str, Any]()
        self._states = self._stored_states()
        storing = time.perf_counter() - started
        held = self._cross_validated() if len(job.folds) > 1 else None
        if self._is_chosen(held):
            model, facts = self._fitted(job.fine_tuned_rows, is_final=True)
            facts["seconds"] += storing
        if model and len(job.steering_rows):
            results = self._results(model, job.steering_rows)
            held = job.held_out(job.task, job.steering_rows, results)
        if job.course.method == "auto" or len(job.folds) > 1:
            facts["seconds"] = time.perf_counter() - started
        model = model if self._is_chosen(held) else None
        return Candidate("full", model, held, job.fine_tuned_rows, facts)

    def _stored_states(self) -> FrozenStates | None:
        """Each process fills a store of its own, which pays only if each sees the rows again."""
        job, plan = self._job, self._job.plan(self._job.fine_tuned_rows)
        sequences = [sequence for item in job.items for sequence in item.sequences]
        passes = (plan.steps or 0) * plan.batch_size / len(job.fine_tuned_rows)
        reads = passes * max(len(job.folds), 1) + bool(job.training_budget)
        if not self._frozen or reads <= job.run.group.size:
            return None
        network = network_of(job.start, job.task.outputs(job.start.config), job.run)
        return stored_states(network, self._frozen, sequences, plan.token_budget, job.run)

    def _is_chosen(self, held: HeldOut | None) -> bool:
        """Whether it beats the probe. It wins ties when it did not start from the probe."""
        if held is None or self._rival is None or self._has_won:
            return True
        ahead = lead(held, self._rival)
        if not self._job.task.reads_whole_texts:
            return ahead.exceeds(0)
        if not self._job.training_budget:
            return not lead(self._rival, held).exceeds(NOISE)
        if self._has_few_rows:
            return ahead.in_score > CLEAR
        if self._job.has_rare_class:  # whose few rows make its score too noisy to go by
            return ahead.in_loss > NOISE
        if len(self._job.steering_rows):  # which have steered it
            return ahead.exceeds(NOISE)
        return ahead.exceeds(0)

    def _is_losing(self, ahead: Lead) -> bool:
        """From a probe, it has to lead in the score, or in the loss, which shows a gain sooner."""
        if not self._job.training_budget:
            return ahead.in_score < -CLEAR
        if self._has_few_rows:
            return ahead.in_score < CLEAR
        return max(ahead) <= 0 or ahead.in_score < -CLEAR

    def _cross_validated(self) -> HeldOut:
        """Its answers on one fold after another, until it is losing or has had its share."""
        job, rival, started = self._job, self._rival, time.perf_counter()
        config, operations = job.folder.config, list[float]()
        trained_weights = config.dense_weights * (1 - self._frozen / config.num_hidden_layers)

        def answer(fold: Fold) -> Results:
            model, facts = self._fitted(fold.train, is_final=False)
            operations.append(6 * trained_weights * facts["tokens"])
            return self._results(model, fold.held)

        def is_enough(rows: Array, results: list[Sequence[Arrays]]) -> bool:
            held, done = job.held_out(job.task, rows, results), len(operations)
            said = f"Fine-tuning, fold {done}: {title(job.task.metric)} {held.score:.3f} so far"
            if rival is not None:
                said += f", and the probe {rival.score_on_first(len(rows)):.3f} on the same rows"
            note(f"{said}.")
            if self._clock.is_limited:
                seconds = job.run.group.on_main(lambda: (time.perf_counter() - started) / done)
                is_spent = seconds > _FOLD_SHARE * self._clock.left()
            else:
                is_costly = sum(operations) * (done + 1) / done > _TRIAL_OPERATIONS
                is_spent = is_costly and rival is not None and not job.options.folds
            if is_spent or rival is None:
                return is_spent
            return self._is_losing(lead(held, rival))

        return job.held_out(job.task, *cross_validate(job.folds, answer, is_enough))

    def _fitted(self, rows: Array, is_final: bool) -> tuple[Supervised, dict[str, Any]]:
        """A network that has learnt these rows. Only the final one is logged and can be resumed."""
        job, run, task = self._job, self._job.run, self._job.task
        # A model that is judged once would take longer to become an ONNX graph than to run.
        start = replace(job.start, settings=replace(job.start.settings, runtime="torch"))
        dropout = job.options.dropout
        if isinstance(self._probing, TextProbing) and isinstance(task, PooledTask):
            # Any side block stays as the probe fitted it, and the network learns what that leaves.
            head, side = self._probing.start_for(rows)
            start = replace(start, task=(task := replace(task, side=side)))
            if job.training_budget:
                start = start.with_mean_pooling().with_heads({LOGITS: head})
                dropout = job.training_budget.dropout if dropout is None else dropout
        items, plan = job.rows(rows), job.plan(rows)
        held = job.rows(job.steering_rows) if is_final else []
        if is_final:
            examples = sum(len(task.examples(item)) for item in items)
            trained = job.folder.config.num_hidden_layers - self._frozen
            part = (
                f"the top {counted(trained, 'layer')} of "
                if job.training_budget and self._frozen
                else ""
            )
            note(f"Fine-tuning {part}{start.name} on {run.device} {plan.in_words(examples)}.")
        stream: ShuffledEpochs | TwoStages
        stream = epochs = _epochs(task, items, plan)
        if isinstance(task, Tag) and (easier := task.first_stage) and not self._frozen:
            first = _epochs(easier, easier.encode(job.records(rows), start.tokenizer), plan)
            stream = TwoStages(first, epochs, _FIRST_STAGE)
            plan = replace(plan, unvalidated_share=_FIRST_STAGE)
        is_slow = run.device.type == "cpu" and job.listed is None
        advice = quicker_choices(job.folder.config) if is_slow else "--max-minutes sets a limit."
        plan = plan.within(self._seconds_to_train() * (1 if is_final else _FOLD_SHARE))
        model, facts = fit(
            start,
            task.outputs(start.config),
            stream,
            plan,
            run,
            Monitor(run.log() if is_final else None, task.metric, advice),
            dropout=dropout,
            freeze=self._frozen,
            frozen_states=self._states,
            sequences=[sequence for item in (*items, *held) for sequence in item.sequences],
            validate=partial(self._validation, start) if held else None,
            resumable=is_final,
        )
        if plan.max_seconds and facts["seconds"] >= plan.max_seconds:
            facts["cut_short"] = f"all {plan.steps:,} steps, so training took {facts['steps']:,}"
        return with_centroids(model, items, self._runner), facts

    def _seconds_to_train(self) -> float:
        """What is left, but for the passes that validate the trained model and place its labels."""
        job, config = self._job, self._job.folder.config
        if not self._clock.is_limited:
            return self._clock.left()
        rows = [*job.rows(job.steering_rows) * 2, *(job.items if job.training_budget else ())]
        unstored = 1 - self._frozen / config.num_hidden_layers if self._states else 1
        reading = self._clock.seconds(2 * unstored * reading_cost(config, tokens_in(rows)))
        scoring = reading_cost(config, (len(job.tested) + len(job.out_of_scope)) * job.tokens_a_row)
        return self._clock.left() - reading - self._clock.seconds(scoring)

    def _runner(self, model: Supervised, outputs: Outputs = ()) -> Runner:
        """A runner for the job's own rows, which skips any layers that are stored."""
        runner = model.runner(outputs)
        assert isinstance(runner, TorchRunner)
        runner.network.frozen_states = self._states
        return runner

    def _validation(self, model: Supervised, runner: Runner) -> Validation:
        job, task, items = self._job, self._job.task, self._job.rows(self._job.steering_rows)
        results = model.run(items, runner)
        metrics = HeldOut.of(task, items, results, calibrates=False).metrics
        is_behind = False
        if self._rival is not None and job.training_budget:
            held = job.held_out(task, job.steering_rows, results)
            is_behind = self._is_losing(lead(held, self._rival))
        has_learnt = not task.why_not_learnt(metrics)
        return Validation(metrics[task.metric], metrics, has_learnt, is_behind)

    def _results(self, model: Supervised, rows: Array) -> Results:
        items: Sequence[Encoded] = self._job.rows(rows)
        if model.has_head(SCOPE):  # which the job's own sequences do not read
            items = model.task.encode(self._job.records(rows), model.tokenizer)
        return model.run(items, self._runner(model))

    def _say_what_is_new(self) -> None:
        job, folder = self._job, self._job.folder
        if job.keeps_head:
            note(f"{folder.name} has a head for these labels, which is trained further.")
        elif trained_task(folder) is not None and job.listed is None:
            note(
                f"{folder.name} has a head for other labels or of another kind, so a new one is "
                "trained."
            )
        pools = job.task.outputs(folder.config)[0].mixer == "pooler"
        if pools and not job.training_budget and POOLER + "weight" not in job.start.tensors:
            note(f"{folder.name} has no pooler, so a new one is trained.")


def _epochs(task: TrainableTask, items: Sequence[Encoded], plan: Plan) -> ShuffledEpochs:
    """Sentences that share a window are learnt together, and the batch still counts sentences."""
    examples = [example for item in items for example in task.examples(item)]
    joined = task.joined(examples) if isinstance(task, Tag) else examples
    return ShuffledEpochs(joined, max(plan.batch_size * len(joined) / len(examples), 1), plan.seed)
