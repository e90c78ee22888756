"""The part of fine-tuning that needs torch: building the network, training it and saving it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertie.config import EncoderConfig
from bertie.errors import counted
from bertie.folder import ModelFolder, write_folder
from bertie.formats.records import Record
from bertie.nn.device import pick_device, token_budget
from bertie.nn.network import POOLER, Network
from bertie.nn.runner import TorchRunner
from bertie.notes import note
from bertie.predictor import Predictor, decode_all, report_truncation, score_all
from bertie.settings import FinetuneSettings
from bertie.tasks.base import Encoded, Metrics, TrainableTask
from bertie.training.loop import seeded, train
from bertie.training.monitor import Monitor
from bertie.training.stream import ShuffledEpochs
from bertie.training.word_rows import narrowed_word_table
from bertie.weights import Tensors
from bertie.workflows.heads import trained_task
from bertie.workflows.recipes import plan_finetuning

_QUICKER_MODELS = {
    "minilm": EncoderConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "tiny": EncoderConfig.of_size("tiny"),
}


class Fitting:
    def __init__(self, folder: ModelFolder, task: TrainableTask, options: FinetuneSettings) -> None:
        self._folder, self._options = folder, options
        device = pick_device(options.device)
        self.task, tensors = _starting_point(folder, task)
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
        self.network = network.to(device)
        self._runner = TorchRunner(self.network, options.token_budget)

    def train(self, records: Sequence[Record], held: Sequence[Record], out: Path) -> dict[str, Any]:
        network, config = self.network, self._folder.config
        items = self.task.encode(records, self._folder.tokenizer)
        held_items = self.task.encode(held, self._folder.tokenizer)
        every = [*items, *held_items]
        report_truncation(sum(item.truncated for item in every), len(every), self.task)
        examples = [example for item in items for example in self.task.examples(item)]
        budget = token_budget(config, network.device)
        plan = self.plan = plan_finetuning(self._options, self.task, config, len(examples), budget)
        note(
            f"Fine-tuning {self._folder.name} on {network.device}: {counted(plan.steps, 'step')} "
            f"of {plan.batch_size} ({plan.steps * plan.batch_size / len(examples):.3g} epochs), "
            f"peak rate {plan.lr:.2g}."
        )

        def validate() -> tuple[float, Metrics]:
            metrics = self._validate(held_items)[1]
            return metrics[self.task.metric], metrics

        stream = ShuffledEpochs(examples, plan.batch_size, plan.seed)
        monitor = Monitor(out / "metrics.jsonl", self.task.metric, self._quicker_models)
        with narrowed_word_table(network.encoder, (s for item in every for s in item.sequences)):
            outcome = train(network, stream, plan, monitor, validate if held else None)
        summary: dict[str, Any] = {
            "steps": outcome.steps,
            "kept_step": outcome.kept_step,
            "seconds": outcome.seconds,
            "tokens_per_second": outcome.tokens_per_second,
        }
        if held:
            untuned = self.task
            self.task, metrics = self._validate(held_items)
            summary["valid"] = metrics | {"optimistic": plan.keep_best or self.task != untuned}
        return summary

    def score(self, records: Sequence[Record]) -> Metrics:
        return score_all(self.task, records, self._predictor().predict(records))

    def save(self, out: Path, columns: Mapping[str, Any]) -> None:
        stored = self.task.to_config()
        stored["bertie"]["columns"] = dict(columns)
        folder = self._folder
        write_folder(out, folder.config, stored, folder.tokenizer, self.network.to_tensors())

    def _predictor(self) -> Predictor:
        return Predictor(self.task, self._folder.tokenizer, self._runner)

    def _validate(self, items: Sequence[Encoded]) -> tuple[TrainableTask, Metrics]:
        results = self._predictor().run(items)
        task = self.task.tuned(items, results)
        records = [item.record for item in items]
        return task, score_all(task, records, decode_all(task, items, results))

    def _quicker_models(self, seconds: float) -> str:
        if self.network.device.type != "cpu":
            return ""
        size = self._folder.config.dense_weights
        quicker = [
            f"--model {name} ({size / config.dense_weights:.0f} times less arithmetic a step)"
            for name, config in _QUICKER_MODELS.items()
            if 2 * config.dense_weights <= size
        ]
        return f"Quicker on a CPU, for English: {' or '.join(quicker)}." if quicker else ""


def with_dropout(config: EncoderConfig, rate: float | None) -> EncoderConfig:
    if rate is None:
        return config
    return replace(
        config, hidden_dropout_prob=rate, attention_probs_dropout_prob=rate, classifier_dropout=None
    )


def _starting_point(folder: ModelFolder, task: TrainableTask) -> tuple[TrainableTask, Tensors]:
    """Keeps a fine-tuned model's head, and its order of labels, if the labels are the same."""
    tensors, earlier = folder.tensors(), trained_task(folder)
    if earlier is not None and any(name.startswith("heads.") for name in tensors):
        if (continued := task.continuing(earlier, folder.config)) is not None:
            note(f"{folder.name} has a head for these labels, which is trained further.")
            return continued, tensors
        note(f"{folder.name} has a head for other labels, so a new one is trained.")
    return task, {name: t for name, t in tensors.items() if not name.startswith("heads.")}
