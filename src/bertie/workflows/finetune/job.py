"""One fine-tuning run's rows, task and starting model, and the candidates that it tries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bertie.batch import Array, spread
from bertie.datasets.splitting import Fold, hold_out, stratified_sample
from bertie.formats.tables.records import Record
from bertie.inference.model_tasks import trained_task
from bertie.inference.predictor import encode_all
from bertie.inference.trained import TrainedModel
from bertie.model.folder import ModelFolder
from bertie.model.mean_layer import with_mean_layer
from bertie.settings import FinetuneSettings
from bertie.tasks.base import TrainableTask, tokens_in
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Encoded, Results
from bertie.tasks.pooled import PooledTask
from bertie.tasks.tag import Tag
from bertie.training.calibration import HeldOut, Supervised
from bertie.training.plan import Plan, with_dropout
from bertie.training.run import Run, digest, digest_of_records, digest_of_tensors, digest_of_text
from bertie.workflows.describing import public_name
from bertie.workflows.finetune.base_models import BaseModel
from bertie.workflows.finetune.recipes import TrainingBudget, plan_finetuning
from bertie.workflows.finetune.strategy import Course, Strategy

_MEASURED_ROWS = 200


@dataclass(frozen=True, kw_only=True)
class Job:
    """All of a run's input for one starting model. A strategy splits it, and sets its method."""

    run: Run
    options: FinetuneSettings
    folder: ModelFolder
    task: TrainableTask
    remembered: Mapping[str, Any]  # how the file was read, for the model to keep
    labelled: Sequence[Record] = ()  # the training file's rows, then those of any validation file
    training: Array = field(default_factory=lambda: np.arange(0))  # the indices of the former
    groups: Array | None = None  # of all of them, by which copies stay together
    folds: Sequence[Fold] = ()
    tested: Sequence[Record] = ()
    unlabelled: Sequence[Record] = ()
    descriptions: Sequence[Record] = ()
    out_of_scope: Sequence[Record] = ()
    names: Mapping[str, Sequence[str]] | None = None  # that the user knows, by type
    files: Mapping[str, Any] = field(default_factory=dict)  # for the summary, if there are several
    # The columns that it leaves out: the kind of each, and its value on some lines.
    spare: Mapping[str, tuple[str, Mapping[int, Any]]] = field(default_factory=dict)
    listed: BaseModel | None = None  # the model's line in the table, unless the user named it
    strategy: Strategy | None = None  # once this job has won

    def following(self, strategy: Strategy) -> Self:
        """The job that goes on as the strategy's winner, with its model cut to those layers."""
        assert strategy.winner is not None
        layers = self.layers_to_try and strategy.winner.layers
        folder = self.folder.first_layers(layers) if layers else self.folder
        return replace(self, folder=folder, strategy=strategy)

    @property
    def course(self) -> Course:
        assert self.strategy is not None
        assert self.strategy.winner is not None
        return self.strategy.winner

    @property
    def training_budget(self) -> TrainingBudget | None:
        """Where fine-tuning starts from the probe."""
        return self.course.training_budget if self.suits_probe else None

    @property
    def name(self) -> str:
        """Of its model, as a strategy stores it: without a path, and apart from its rivals."""
        if self.listed is not None:
            return self.listed.model
        return f"{public_name(self.folder)} {digest_of_text([self.folder.name])[:8]}"

    @cached_property
    def items(self) -> Sequence[Encoded]:
        return encode_all(self.task, self.labelled, self.folder.tokenizer)

    @property
    def texts(self) -> Sequence[Record]:
        """Its labelled rows, or whatever it has in their place."""
        return self.labelled or self.unlabelled or self.descriptions

    @cached_property
    def tokens_a_row(self) -> float:
        records = spread(self.texts, _MEASURED_ROWS)
        return tokens_in(self.task.encode(records, self.folder.tokenizer)) / len(records)

    @property
    def layers_to_try(self) -> tuple[int, ...]:
        """Those after which a probe may cut the model. One that the user named stays whole."""
        return self.listed.layers if self.listed else ()

    def rows(self, indices: Array) -> list[Encoded]:
        return [self.items[index] for index in indices]

    @cached_property
    def start(self) -> Supervised:
        """The starting model, read once, since the run may write over its folder."""
        heads = [self.task.outputs(self.folder.config)[0].name] if self.keeps_head else []
        model = TrainedModel.of(self.folder, self.task, self.options, self.run.group, heads)
        return replace(model, remembered=self.remembered)

    @property
    def digest(self) -> str:
        """Of the starting model's weights."""
        return digest_of_tensors(with_mean_layer(self.start.config, self.start.tensors)[1])

    def records(self, indices: Array) -> list[Record]:
        return [self.labelled[index] for index in indices]

    def sample(self, indices: Array, share: float) -> Array:
        """A share of these rows, with each label in its proportion and none left out."""
        if share >= 1:
            return indices
        strata, seed = self.task.strata(self.records(indices)), self.options.seed
        if self.groups is None:  # before the split, when there may be very many
            return indices[stratified_sample(strata, share, seed)]
        return indices[hold_out(self.groups[indices], strata, 1 - share, seed).train]

    def folds_of(self, held_rows: int) -> Sequence[Fold]:
        """The first folds, which hold out so many rows: cross-validation may have stopped early."""
        totals = np.cumsum([len(fold.held) for fold in self.folds])
        return self.folds[: int(np.searchsorted(totals, held_rows)) + 1]

    @property
    def fine_tuned_rows(self) -> Array:
        """The rows that a saved network learns from: all, unless one part steers its training."""
        return self.folds[0].train if len(self.folds) == 1 else self.training

    @property
    def steering_rows(self) -> Array:
        return self.folds[0].held if len(self.folds) == 1 else np.arange(0)

    @property
    def has_features(self) -> bool:
        return "features" in self.remembered["conventions"]

    @property
    def has_rare_class(self) -> bool:
        return isinstance(self.task, Classify) and bool(self.task.rare_labels)

    @property
    def can_probe(self) -> bool:
        is_plain = self.task.reads_whole_texts and not self.folder.without_probe().config.variations
        return is_plain or isinstance(self.task, Tag)

    @property
    def suits_probe(self) -> bool:
        """A probe is a poor start, unless the model was trained on such texts or such pairs."""
        if not (isinstance(self.task, PooledTask) and self.can_probe):
            return False
        if self.listed is not None:
            return bool(self.layers_to_try)
        return self.folder.is_embedder and not (self.keeps_head or self.task.paired)

    @cached_property
    def keeps_head(self) -> bool:
        """Whether the starting model has a head for these very labels."""
        return bool(self.task.continuing(trained_task(self.folder), self.folder.config))

    def held_out(self, task: TrainableTask, indices: Array, results: Results) -> HeldOut:
        wanted = self.options.calibrate
        calibrates = self.options.recipe == "default" if wanted is None else wanted
        return HeldOut.of(task, self.rows(indices), results, calibrates)

    def plan(self, indices: Array) -> Plan:
        """The plan by which a network learns these rows."""
        options = replace(self.options, precision=self.run.precision)
        config, _ = with_mean_layer(self.folder.config, {})  # a run goes by its start as stored
        examples = sum(len(self.task.examples(item)) for item in self.rows(indices))
        tokens, training_budget = self.run.token_budget(config), self.training_budget
        if training_budget is not None:  # a fold gets as many passes as the whole
            share = len(indices) / len(self.fine_tuned_rows)
            training_budget = training_budget._replace(
                steps=math.ceil(share * training_budget.steps)
            )
        return plan_finetuning(options, self.task, config, examples, tokens, training_budget)

    def begin(self) -> dict[str, Any] | None:
        """Records what defines the run. Returns its summary if it has already ended."""
        assert self.strategy is not None
        options, items = self.options, self.rows(self.fine_tuned_rows)
        held = self.rows(self.steering_rows)
        examples = [example for item in items for example in self.task.examples(item)]
        return self.run.begin(
            None if self.course.method == "probe" else self.plan(self.fine_tuned_rows),
            data=digest(sequence.ids for item in (*items, *held) for sequence in item.sequences),
            labels=digest(a for e in examples for a in (*e.targets.values(), *e.weights.values())),
            validation=digest_of_records(item.record for item in held),
            test=digest_of_records(self.tested),
            extras=digest_of_records([*self.unlabelled, *self.descriptions, *self.out_of_scope]),
            features=self.has_features and digest_of_text(r.features for r in self.labelled),
            names=self.names and digest_of_text(self.names.items()),
            model=self.digest,
            task=self.task.to_config(),
            strategy=self.strategy.to_json(),
            separation=self.run.separation.name,
            keep_overlap=options.keeps_splits,
            asked={name: getattr(options, name) for name in ("method", "folds", "valid_share")},
            **{name: getattr(options, name) for name in ("seed", "label_names", "freeze")},
            **asdict(with_dropout(with_mean_layer(self.folder.config, {})[0], options.dropout)),
        )


@dataclass(frozen=True)
class Candidate:
    """A model that the run has tried."""

    method: str  # probe or full
    model: Supervised | None  # before calibration; None if it lost before it was finished
    held: HeldOut | None  # None without validation
    rows: Array  # those that it learnt from
    facts: dict[str, Any]  # steps, seconds and the like, for the run's summary
