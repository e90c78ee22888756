"""The one `fit`: from a starting model, outputs, a stream and a plan to a trained model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from bertie.batch import Example, TokenSequence
from bertie.inference.trained import AnyTask, TrainedModel
from bertie.model.names import POOLER
from bertie.nn.device import seeded
from bertie.nn.frozen import FrozenStates
from bertie.nn.network import Network
from bertie.nn.runner import TorchRunner
from bertie.notes import note
from bertie.outputs import Output
from bertie.runtimes.base import Runner
from bertie.tasks.embed import Embed
from bertie.training.loop import Validation, train
from bertie.training.monitor import Monitor
from bertie.training.plan import Plan, with_dropout
from bertie.training.run import Run, snapshot_folder
from bertie.training.state import Checkpoints
from bertie.training.stream import ShuffledEpochs, Stream
from bertie.training.word_rows import narrowed_word_table


def fit(
    start: TrainedModel[AnyTask],
    outputs: Sequence[Output],
    stream: Stream,
    plan: Plan,
    run: Run,
    monitor: Monitor,
    *,
    dropout: float | None = None,
    freeze: int = 0,
    frozen_states: FrozenStates | None = None,
    sequences: Sequence[TokenSequence] = (),
    validate: Callable[[Runner], Validation] | None = None,
    snapshots: Sequence[float] = (),
    resumable: bool = True,
) -> tuple[TrainedModel[AnyTask], dict[str, Any]]:
    """Trains a copy of `start`. Returns the model that the plan keeps, and its steps and time.

    `sequences` are all that training and validation will read, where that is known. Then only their
    words are optimised. `frozen_states` stand in for the lowest `freeze` layers. `snapshots` are
    shares of the budget at which the model is saved.
    """
    network = network_of(start, outputs, run, dropout)
    network.freeze_below(freeze)
    network.frozen_states = frozen_states
    if start.config.probe_pooler:
        network.encoder.pooler.requires_grad_(False)
    network.encoder.checkpoint_activations = run.options.checkpoint_activations
    network.to(run.device)

    def current() -> TrainedModel[AnyTask]:
        tensors = start.tensors | network.to_tensors()  # with any head that is not trained
        task: Any = start.task
        if isinstance(task, Embed):
            task = task.with_head_tensors(tensors)
            tensors = {name: x for name, x in tensors.items() if name not in task.head_tensors()}
        device = "cpu" if network.device.type == "cpu" else start.settings.device
        settings = replace(start.settings, device=device)
        return replace(start, task=task, tensors=tensors, settings=settings)

    def after_step(before: float, after: float) -> None:
        for share in snapshots:
            if before < share <= after:
                current().save(snapshot_folder(run.progress_folder, share))

    runner = TorchRunner(network, run.options.token_budget, start.settings.precision)
    scoring = validate and partial(validate, runner)
    checkpoints = Checkpoints(run) if resumable else None
    with narrowed_word_table(network.encoder, sequences) if sequences else nullcontext():
        outcome = train(network, stream, plan, monitor, scoring, checkpoints, run.group, after_step)
    return current(), asdict(outcome)


def fit_examples(
    start: TrainedModel[AnyTask],
    outputs: Sequence[Output],
    examples: Sequence[Example],
    plan: Plan,
    run: Run,
    dropout: float | None,
) -> tuple[TrainedModel[AnyTask], dict[str, Any]]:
    """`fit` on shuffled examples, to the end of the plan."""
    note(f"Training {start.name} on {run.device} {plan.in_words(len(examples))}.")
    run.plan = asdict(plan)
    stream, monitor = ShuffledEpochs(examples, plan.batch_size, plan.seed), Monitor(run.log())
    sequences = [sequence for example in examples for sequence in example.sequences]
    return fit(start, outputs, stream, plan, run, monitor, dropout=dropout, sequences=sequences)


def network_of(
    model: TrainedModel[AnyTask], outputs: Sequence[Output], run: Run, dropout: float | None = None
) -> Network:
    """The model as a network to train. The seed decides any head or pooler that it lacks."""
    dense = model.task.head_tensors() if isinstance(model.task, Embed) else {}
    tensors = {name: x.copy() for name, x in (model.tensors | dense).items()}
    config = with_dropout(model.config, dropout)
    with seeded(run.device, run.options.seed):
        return Network.from_tensors(config, outputs, tensors, model.name, ("heads.", POOLER))
