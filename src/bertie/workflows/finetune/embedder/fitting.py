"""The part of training an embedding model that needs torch, and saving one."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from bertie.batch import Example
from bertie.errors import counted
from bertie.group import Group
from bertie.inference.retrieval import Embedder
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.model.names import Tensors
from bertie.model.saving import write_folder
from bertie.model.sentence import DenseModule, sentence_files
from bertie.nn.device import pick_device
from bertie.nn.network import Network
from bertie.notes import note
from bertie.outputs import Loss, Mixer, Output
from bertie.settings import InferenceSettings, RunSettings, TrainSettings
from bertie.tasks.embed import STATES, Embed
from bertie.training.loop import train
from bertie.training.monitor import Monitor
from bertie.training.plan import Plan
from bertie.training.run import Run
from bertie.training.state import Checkpoints
from bertie.training.stream import ShuffledEpochs
from bertie.training.word_rows import narrowed_word_table
from bertie.workflows.finetune.recipes import with_dropout

_HEAD = f"heads.{STATES}.dense."


def vector_output(task: Embed, loss: Loss, widths: Sequence[int] = ()) -> Output:
    """The task's vector as the network computes it. Its length is left to the loss."""
    mixers: dict[str, Mixer] = {"mean": "mean", "max": "max"}
    return Output(
        name=STATES,
        mixer=mixers.get(task.pooling),
        dense=tuple((len(m.weight), m.bias is not None, m.activation) for m in task.dense),
        loss=loss,
        widths=tuple(widths),
    )


class EmbeddingNetwork:
    """An encoder with the pooling and the dense modules of an embedding task."""

    def __init__(
        self, folder: ModelFolder, task: Embed, output: Output, options: TrainSettings, group: Group
    ) -> None:
        self._task = task
        tensors = {n: x for n, x in folder.tensors().items() if not n.startswith("heads.")}
        for number, module in enumerate(task.dense):
            own = {"weight": module.weight, "bias": module.bias}
            tensors |= {f"{_HEAD}{number}.{k}": x.copy() for k, x in own.items() if x is not None}
        config = with_dropout(folder.config, options.dropout)
        network = Network.from_tensors(config, [output], tensors, folder.name)
        self.network = network.to(pick_device(group.device_name(options.device)))

    def weights(self) -> tuple[Embed, Tensors]:
        """The task with its dense modules as they are now, and the encoder's tensors."""
        tensors = self.network.to_tensors()
        dense = tuple(
            DenseModule(
                tensors[f"{_HEAD}{n}.weight"], tensors.get(f"{_HEAD}{n}.bias"), m.activation
            )
            for n, m in enumerate(self._task.dense)
        )
        encoder = {name: x for name, x in tensors.items() if name.startswith("encoder.")}
        return replace(self._task, dense=dense), encoder


def fit(
    network: Network,
    examples: Sequence[Example],
    plan: Plan,
    name: str,
    options: TrainSettings,
    run: Run,
) -> dict[str, Any]:
    """Trains to the end of the plan. Returns the steps, tokens and time."""
    steps, run.plan = plan.steps or 0, asdict(plan)
    note(
        f"Training {name} on {network.device} in {plan.precision}: {counted(steps, 'step')} of "
        f"{plan.batch_size} ({steps * plan.batch_size / len(examples):.3g} epochs), "
        f"peak rate {plan.lr:.2g}."
    )
    network.encoder.checkpoint_activations = options.checkpoint_activations
    stream, monitor = ShuffledEpochs(examples, plan.batch_size, plan.seed), Monitor(run.log())
    with narrowed_word_table(network.encoder, (s for e in examples for s in e.sequences)):
        return asdict(train(network, stream, plan, monitor, None, Checkpoints(run), run.group))


def embedder_of(
    folder: ModelFolder, task: Embed, tensors: Tensors, options: RunSettings, group: Group
) -> Embedder:
    """Runs weights that are not in a folder yet."""
    settings = InferenceSettings(
        device=group.device_name(options.device), token_budget=options.token_budget
    )
    runner = Runners(folder, tensors).get(task.outputs(folder.config), settings)
    # As a search reads them, although training sees only the start of a long text.
    task = replace(task, long_text=options.long_text or "windows")
    return Embedder(task, folder.tokenizer, runner, group)


def save_embedder(folder: ModelFolder, task: Embed, tensors: Tensors, run: Run) -> None:
    own = {"task": task.name, "embedder": True, "max_length": task.max_length, "long_text": "cut"}
    stored = {"architectures": ["BertModel"], "bertie": own}
    files = sentence_files(vars(task), folder.config.hidden_size)
    run.group.on_main(
        lambda: write_folder(run.draft, folder.config, stored, folder.tokenizer, tensors, files)
    )
