"""The part of fine-tuning that needs torch: building the network, training it and saving it."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bertie.errors import counted
from bertie.folders.folder import ModelFolder
from bertie.folders.weights import POOLER, Tensors
from bertie.inference.model_tasks import trained_task
from bertie.inference.predictor import Predictor, Scored
from bertie.nn.device import pick_device, seeded, token_budget
from bertie.nn.network import Network
from bertie.nn.precision import pick_precision
from bertie.nn.runner import TorchRunner
from bertie.notes import note
from bertie.settings import FinetuneSettings
from bertie.tables.records import Record
from bertie.tasks.base import Encoded, Results, TrainableTask
from bertie.training.frozen import reused_states
from bertie.training.loop import Validation, train
from bertie.training.monitor import Monitor
from bertie.training.run import Run, digest
from bertie.training.state import Checkpoints
from bertie.training.stream import ShuffledEpochs
from bertie.training.word_rows import narrowed_word_table
from bertie.workflows.finetune.recipes import plan_finetuning, quicker_choices, with_dropout


class Fitting:
    """A network, and the plan by which it learns some encoded rows."""

    def __init__(
        self,
        folder: ModelFolder,
        task: TrainableTask,
        options: FinetuneSettings,
        run: Run,
        items: Sequence[Encoded],
        held: Sequence[Encoded],
    ) -> None:
        device = pick_device(run.group.device_name(options.device))
        options = replace(options, precision=pick_precision(options.precision, device))
        self._folder, self._task, self._options, self._run = folder, task, options, run
        tensors = _starting_tensors(folder, task)
        self._starting_digest = digest(tensors[name] for name in sorted(tensors))
        config = with_dropout(folder.config, options.dropout)
        with seeded(device, options.seed):
            network = Network.from_tensors(
                config, task.outputs(config), tensors, folder.name, ("heads.", POOLER)
            )
        if network.uses_pooler and POOLER + "weight" not in tensors:
            note(f"{folder.name} has no pooler, so a new one is trained.")
        network.freeze_below(options.freeze or 0)
        network.encoder.checkpoint_activations = options.checkpoint_activations
        self.network, self._held = network.to(device), held
        self._sequences = [sequence for item in (*items, *held) for sequence in item.sequences]
        self._examples = [example for item in items for example in task.examples(item)]
        budget = token_budget(config, device, options.checkpoint_activations)
        self.plan = plan_finetuning(options, task, config, len(self._examples), budget)

    def identity(self, tested: Sequence[Record]) -> dict[str, Any]:
        """Whatever must be the same for a resumed run to be the same run."""
        targets = (a for e in self._examples for a in (*e.targets.values(), *e.weights.values()))
        return {
            "data": digest(sequence.ids for sequence in self._sequences),
            "labels": digest(targets),
            "validation": _digest_of([item.record for item in self._held]),
            "test": _digest_of(tested),
            "model": self._starting_digest,
            "task": self._task.to_config(),
            "freeze": self._options.freeze,
            **asdict(self.network.encoder.config),
        }

    def train(self) -> dict[str, Any]:
        """Trains the network, and returns the steps, tokens and time that it took."""
        network, plan, run = self.network, self.plan, self._run
        assert plan.steps is not None
        epochs = plan.steps * plan.batch_size / len(self._examples)
        note(
            f"Fine-tuning {self._folder.name} on {network.device} in {plan.precision}: "
            f"{counted(plan.steps, 'step')} of {plan.batch_size} ({epochs:.3g} epochs), peak "
            f"rate {plan.lr:.2g}."
        )
        stream = ShuffledEpochs(self._examples, plan.batch_size, plan.seed)
        advice = quicker_choices(self._folder.config) if network.device.type == "cpu" else ""
        monitor = Monitor(run.log(), self._task.metric, advice)
        validate = self._validate if self._held else None
        # Each process would fill its own store, so it pays only if each sees the rows again.
        frozen = (self._options.freeze or 0) if epochs > run.group.size else 0
        started = time.perf_counter()
        with (
            narrowed_word_table(network.encoder, self._sequences),
            reused_states(
                network, frozen, self._sequences, plan.token_budget, run.out, run.group.size
            ),
        ):
            storing = time.perf_counter() - started
            outcome = train(network, stream, plan, monitor, validate, Checkpoints(run), run.group)
        return asdict(outcome) | {"seconds": outcome.seconds + storing}

    def run(self, items: Sequence[Encoded]) -> Results:
        runner = TorchRunner(self.network, self._options.token_budget)
        return self._run.group.map(Predictor(self._task, self._folder.tokenizer, runner).run, items)

    def _validate(self) -> Validation:
        task, results = self._task, self.run(self._held)
        metrics = Scored.of(task.with_thresholds(self._held, results), self._held, results).metrics
        return Validation(metrics[task.metric], metrics, not task.why_not_learnt(metrics))


def _starting_tensors(folder: ModelFolder, task: TrainableTask) -> Tensors:
    """The model's weights, with its head only if that is for the same labels."""
    tensors, earlier = folder.tensors(), trained_task(folder)
    if earlier is not None and any(name.startswith("heads.") for name in tensors):
        if task.continuing(earlier, folder.config):
            note(f"{folder.name} has a head for these labels, which is trained further.")
            return tensors
        note(f"{folder.name} has a head for other labels, so a new one is trained.")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("heads.")}


def _digest_of(records: Sequence[Record]) -> str:
    return digest(np.frombuffer(ascii((r.content, r.label)).encode(), np.uint8) for r in records)
