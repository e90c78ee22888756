"""The part of fine-tuning that needs torch: building the network, training it and saving it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bertie.errors import counted
from bertie.folder import ModelFolder, write_folder
from bertie.formats.records import Record
from bertie.nn.device import pick_device, seeded, token_budget
from bertie.nn.network import Network
from bertie.nn.precision import pick_precision
from bertie.nn.runner import TorchRunner
from bertie.notes import note
from bertie.predictor import Predictor, decode_all, report_truncation, score_all
from bertie.settings import FinetuneSettings
from bertie.tasks.base import Arrays, Encoded, TrainableTask
from bertie.training.frozen import reused_states
from bertie.training.loop import Validation, train
from bertie.training.monitor import Monitor
from bertie.training.stream import ShuffledEpochs
from bertie.training.word_rows import narrowed_word_table
from bertie.weights import POOLER, Tensors
from bertie.workflows.heads import trained_task
from bertie.workflows.recipes import plan_finetuning, quicker_choices, with_dropout
from bertie.workflows.run import Run, digest
from bertie.workflows.verdict import Judged


class Fitting:
    def __init__(
        self, folder: ModelFolder, task: TrainableTask, options: FinetuneSettings, run: Run
    ) -> None:
        device = pick_device(run.group.device_name(options.device))
        options = replace(options, precision=pick_precision(options.precision, device))
        self._folder, self._options, self._run = folder, options, run
        self.task, tensors = _starting_point(folder, task)
        self.validation: Judged | None = None
        self._starting_digest = digest(tensors[name] for name in sorted(tensors))
        config = with_dropout(folder.config, options.dropout)
        outputs = self.task.outputs(config)
        with seeded(device, options.seed):
            network = Network.from_tensors(
                config, outputs, tensors, folder.name, ("heads.", POOLER)
            )
        if network.uses_pooler and POOLER + "weight" not in tensors:
            note(f"{folder.name} has no pooler, so a new one is trained.")
        if options.freeze is not None:
            network.freeze_below(options.freeze)
        network.encoder.checkpoint_activations = options.checkpoint_activations
        self.network = network.to(device)
        self._runner = TorchRunner(self.network, options.token_budget)

    def prepare(
        self, records: Sequence[Record], held: Sequence[Record], tested: Sequence[Record]
    ) -> dict[str, Any] | None:
        """Encodes the data and plans the run. Returns its summary if it has already ended."""
        options, config = self._options, self.network.encoder.config
        items = self.task.encode(records, self._folder.tokenizer)
        self._held = self.task.encode(held, self._folder.tokenizer)
        every = [*items, *self._held]
        report_truncation(sum(item.truncated for item in every), len(every), self.task)
        self._sequences = [sequence for item in every for sequence in item.sequences]
        self._examples = [example for item in items for example in self.task.examples(item)]
        budget = token_budget(config, self.network.device, options.checkpoint_activations)
        self._plan = plan_finetuning(options, self.task, config, len(self._examples), budget)
        return self._run.begin(
            self._plan,
            data=digest(sequence.ids for sequence in self._sequences),
            labels=digest(
                a for e in self._examples for a in (*e.targets.values(), *e.weights.values())
            ),
            validation=_digest_of(held),
            test=_digest_of(tested),
            model=self._starting_digest,
            task=self.task.to_config(),
            freeze=options.freeze,
            **asdict(config),
        )

    def train(self) -> dict[str, Any]:
        network, plan, run = self.network, self._plan, self._run
        assert plan.steps is not None
        epochs = plan.steps * plan.batch_size / len(self._examples)
        note(
            f"Fine-tuning {self._folder.name} on {network.device} in {plan.precision}: "
            f"{counted(plan.steps, 'step')} of {plan.batch_size} ({epochs:.3g} epochs), peak "
            f"rate {plan.lr:.2g}."
        )

        def validate() -> Validation:
            results = self._results(self._held)
            metrics = _judged(self.task.tuned(self._held, results), self._held, results).metrics
            return Validation(metrics[self.task.metric], metrics, not self.task.doubt(metrics))

        stream = ShuffledEpochs(self._examples, plan.batch_size, plan.seed)
        advice = quicker_choices(self._folder.config) if network.device.type == "cpu" else ""
        monitor = Monitor(run.log(), self.task.metric, advice)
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
            outcome = train(
                network,
                stream,
                plan,
                monitor,
                validate if self._held else None,
                run.checkpoints(),
                run.group,
            )
        summary = asdict(outcome) | {"seconds": outcome.seconds + storing}
        if self._held:
            summary |= self._settle()
        return summary

    def judge(self, records: Sequence[Record]) -> Judged:
        items = self.task.encode(records, self._folder.tokenizer)
        report_truncation(sum(item.truncated for item in items), len(items), self.task)
        return _judged(self.task, items, self._results(items))

    def _settle(self) -> dict[str, Any]:
        """Calibrates the kept weights and tunes their thresholds, on the validation rows."""
        options, untuned, results = self._options, self.task, self._results(self._held)
        calibrates = options.recipe == "default" if options.calibrate is None else options.calibrate
        temperature = self.task.temperature(self._held, results) if calibrates else 1.0
        if temperature != 1:
            self.network.divide_logits(temperature)
            results = [[{n: x / temperature for n, x in r.items()} for r in own] for own in results]
        self.task = self.task.tuned(self._held, results)
        self.validation = _judged(self.task, self._held, results)
        steered = self._plan.keep_best or self.task != untuned or temperature != 1
        self.validation.metrics["optimistic"] = steered
        return {"valid": self.validation.metrics} | (
            {"temperature": temperature} if temperature != 1 else {}
        )

    def save(self, columns: Mapping[str, Any]) -> None:
        stored = self.task.to_config()
        stored["bertie"]["columns"] = dict(columns)
        folder, tensors = self._folder, self.network.to_tensors()
        write_folder(self._run.out, folder.config, stored, folder.tokenizer, tensors)

    def _results(self, items: Sequence[Encoded]) -> list[list[Arrays]]:
        predictor = Predictor(self.task, self._folder.tokenizer, self._runner)
        return self._run.group.map(predictor.run, items)


def _digest_of(records: Sequence[Record]) -> str:
    return digest(np.frombuffer(ascii((r.content, r.label)).encode(), np.uint8) for r in records)


def _judged(
    task: TrainableTask, items: Sequence[Encoded], results: Sequence[Sequence[Arrays]]
) -> Judged:
    records, predictions = [item.record for item in items], list(decode_all(task, items, results))
    return Judged(records, predictions, score_all(task, records, predictions))


def _starting_point(folder: ModelFolder, task: TrainableTask) -> tuple[TrainableTask, Tensors]:
    """Keeps a fine-tuned model's head, and its order of labels, if the labels are the same."""
    tensors, earlier = folder.tensors(), trained_task(folder)
    if earlier is not None and any(name.startswith("heads.") for name in tensors):
        if (continued := task.continuing(earlier, folder.config)) is not None:
            note(f"{folder.name} has a head for these labels, which is trained further.")
            return continued, tensors
        note(f"{folder.name} has a head for other labels, so a new one is trained.")
    return task, {name: t for name, t in tensors.items() if not name.startswith("heads.")}
