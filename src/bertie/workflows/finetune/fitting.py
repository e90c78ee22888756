"""The part of fine-tuning that needs torch: training a network, and trying it against the probe."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from bertie.batch import Array, Example
from bertie.errors import counted
from bertie.inference.predictor import Predictor, Scored
from bertie.model.mean_layer import with_mean_layer
from bertie.model.names import POOLER
from bertie.nn.device import pick_device, seeded
from bertie.nn.network import Network
from bertie.nn.runner import TorchRunner
from bertie.notes import note
from bertie.outputs import Output
from bertie.tasks.base import LOGITS, Arrays, Encoded, Results, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.pooled import mean_logits
from bertie.tasks.scoring.wording import title
from bertie.tasks.sequences.sharing import SharedWindows
from bertie.tasks.tag import Tag
from bertie.training.frozen import reused_states
from bertie.training.loop import Validation, train
from bertie.training.monitor import Monitor
from bertie.training.plan import Plan
from bertie.training.probes.linear import LinearHead
from bertie.training.run import Run
from bertie.training.state import Checkpoints
from bertie.training.stream import ShuffledEpochs
from bertie.training.word_rows import narrowed_word_table
from bertie.workflows.finetune.calibration import HeldOut, Lead
from bertie.workflows.finetune.candidate import Candidate, Weights, head_tensors
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.probing import Probing, applied, labelled_rows, scope_head
from bertie.workflows.finetune.recipes import quicker_choices, with_dropout
from bertie.workflows.finetune.start import planned, starting_tensors

# Further folds are tried only while all of them stay within this much arithmetic.
_TRIAL_OPERATIONS = 1.2e13
_FEW_A_LABEL, _FOLDS_TO_GET_AHEAD = 20, 2


def fine_tune(job: Job, run: Run, probing: Probing | None, rival: HeldOut | None) -> Candidate:
    """Trains a network. One that loses to the probe's answers, `rival`, has no weights."""
    started, held, facts = time.perf_counter(), None, {}
    start = probing if job.starts_from_probe else None
    if len(job.folds) > 1:
        held = _cross_validate(job, run, start, rival)
    weights = None
    if held is None or _wins(job, held, rival):
        fitting = _Fitting(job, run, job.fine_tuned_rows, start)
        steering = job.rows(job.folds[0].held) if len(job.folds) == 1 else []
        facts = fitting.train(steering, rival, is_final=True)
        if steering:
            held = HeldOut.of(job, steering, fitting.run(steering))
        weights = fitting.weights() if held is None or _wins(job, held, rival) else None
    if job.method == "auto" or len(job.folds) > 1:
        facts["seconds"] = time.perf_counter() - started
    return Candidate("full", held, weights, facts, steered=job.options.recipe != "paper")


def _wins(job: Job, held: HeldOut, rival: HeldOut | None) -> bool:
    """Where a probe is a poor start it is also the outsider, and a tie goes to fine-tuning."""
    if rival is None:
        return True
    lead = held.lead_over(rival)
    if job.starts_from_probe:
        return lead.is_real and not _is_not_gaining(job, lead)
    return not lead.reversed.is_real


def _cross_validate(job: Job, run: Run, start: Probing | None, rival: HeldOut | None) -> HeldOut:
    """Trains on one fold after another, until the rest could not change the choice."""
    items: list[Encoded] = []
    results: list[Sequence[Arrays]] = []
    operations = 0.0
    for number, (learnt, rest) in enumerate(job.folds, 1):
        fitting = _Fitting(job, run, learnt, start)
        operations += 6 * job.folder.config.dense_weights * fitting.train([], None, False)["tokens"]
        items += job.rows(rest)
        results += fitting.run(job.rows(rest))
        held = HeldOut.of(job, items, results)
        message = f"Fine-tuning, fold {number}: {title(job.task.metric)} {held.score:.3f} so far"
        if rival is None:
            note(f"{message}.")
            continue
        note(f"{message}, and the probe {rival.score_on_first(len(items)):.3f} on the same rows.")
        is_spent = operations * (number + 1) / number > _TRIAL_OPERATIONS and not job.options.folds
        lead = held.lead_over(rival)
        is_still_level = (
            job.starts_from_probe and number >= _FOLDS_TO_GET_AHEAD and lead.in_score <= 0
        )
        if is_spent or is_still_level or _is_not_gaining(job, lead):
            break
    return held


def _is_not_gaining(job: Job, lead: Lead) -> bool:
    if not job.starts_from_probe:
        return lead.in_score < -2
    # With a few rows a label it seldom gains, so it has to show that at once.
    if len(job.training) < _FEW_A_LABEL * len(job.task.labels):
        return lead.in_score < 2
    return lead.in_score <= 0 and lead.in_loss <= 0


def _stream(task: TrainableTask, examples: list[Example], plan: Plan) -> ShuffledEpochs:
    """Sentences that share a window are learnt together, and the batch still counts sentences."""
    if not (isinstance(task, Tag) and task.shared_windows):
        return ShuffledEpochs(examples, plan.batch_size, plan.seed)
    windows = SharedWindows([example.sequences[0] for example in examples], LOGITS).joined(examples)
    batch_size = max(plan.batch_size * len(windows) / len(examples), 1)
    return ShuffledEpochs(windows, batch_size, plan.seed)


class _Fitting:
    """One network that learns some of a job's rows, from the starting model or from a probe."""

    def __init__(self, job: Job, run: Run, rows: Array, start: Probing | None) -> None:
        self._job, self._run, self._rows = job, run, rows
        options, folder = job.options, job.folder
        self._config, tensors = folder.config, starting_tensors(job)
        if start is not None:
            self._config, tensors = with_mean_layer(folder.config, tensors)
            tensors |= head_tensors(LOGITS, start.head_for(rows))
        device = pick_device(run.group.device_name(options.device))
        config = with_dropout(self._config, options.dropout)
        with seeded(device, options.seed):
            network = Network.from_tensors(
                config, job.task.outputs(config), tensors, folder.name, ("heads.", POOLER)
            )
        network.freeze_below(options.freeze or 0)
        self._has_mean_layer = start is not None or folder.has_mean_layer
        if self._has_mean_layer:
            network.freeze_mean_layer()
        network.encoder.checkpoint_activations = options.checkpoint_activations
        self._network = network.to(device)
        self._heads: dict[str, LinearHead] = {}  # beside the network's own

    def train(
        self, held: Sequence[Encoded], rival: HeldOut | None, is_final: bool
    ) -> dict[str, Any]:
        """Returns the steps, tokens and time. Only the final run is logged and can be resumed."""
        job, run, network = self._job, self._run, self._network
        items, plan = job.rows(self._rows), planned(job, run, self._rows)
        examples = [example for item in items for example in job.task.examples(item)]
        sequences = [sequence for item in (*items, *held) for sequence in item.sequences]
        assert plan.steps is not None
        epochs = plan.steps * plan.batch_size / len(examples)
        if is_final:
            note(
                f"Fine-tuning {job.folder.name} on {network.device} in {plan.precision}: "
                f"{counted(plan.steps, 'step')} of {plan.batch_size} ({epochs:.3g} epochs), peak "
                f"rate {plan.lr:.2g}."
            )
        stream = _stream(job.task, examples, plan)
        advice = quicker_choices(job.folder.config) if network.device.type == "cpu" else ""
        monitor = Monitor(run.log() if is_final else None, job.task.metric, advice)
        validate = partial(self._validate, held, rival) if held else None
        checkpoints = Checkpoints(run) if is_final else None
        # Each process would fill its own store, so it pays only if each sees the rows again.
        frozen = (job.options.freeze or 0) if epochs > run.group.size else 0
        started = time.perf_counter()
        with (
            narrowed_word_table(network.encoder, sequences),
            reused_states(network, frozen, sequences, plan.token_budget, run.out, run.group.size),
        ):
            storing = time.perf_counter() - started
            outcome = train(network, stream, plan, monitor, validate, checkpoints, run.group)
        if self._has_mean_layer and isinstance(job.task, Classify):
            self._heads = scope_head(job.task, labelled_rows(job.task, items, self._pooled(items)))
        return asdict(outcome) | {"seconds": outcome.seconds + storing}

    def run(self, items: Sequence[Encoded]) -> Results:
        results = self._outputs(self._network, items)
        if not self._heads:
            return results
        more = applied(self._heads, self._pooled(items))
        return [[{**r, **extra} for r in own] for own, (extra,) in zip(results, more, strict=True)]

    def weights(self) -> Weights:
        tensors = self._network.to_tensors()
        for name, head in self._heads.items():
            tensors |= head_tensors(name, head)
        return Weights(self._config, tensors, self.run, self._rows, self._has_mean_layer)

    def _pooled(self, items: Sequence[Encoded]) -> Array:
        headless = Network(self._network.encoder, [Output(name=LOGITS, mixer="pooler")])
        return np.stack([mean_logits(result) for result in self._outputs(headless, items)])

    def _outputs(self, network: Network, items: Sequence[Encoded]) -> Results:
        runner = TorchRunner(network, self._job.options.token_budget)
        predictor = Predictor(self._job.task, self._job.folder.tokenizer, runner)
        return self._run.group.map(predictor.run, items)

    def _validate(self, items: Sequence[Encoded], rival: HeldOut | None) -> Validation:
        task, results = self._job.task, self.run(items)
        metrics = Scored.of(task.with_thresholds(items, results), items, results).metrics
        is_behind = False
        if rival is not None and self._job.starts_from_probe:
            is_behind = _is_not_gaining(
                self._job, HeldOut.of(self._job, items, results).lead_over(rival)
            )
        return Validation(
            metrics[task.metric], metrics, not task.why_not_learnt(metrics), is_behind
        )
