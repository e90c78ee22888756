"""The part of pre-training that needs torch: its starting model, and the run from there."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from bertie.datasets.corpus.shards import Corpus
from bertie.errors import counted
from bertie.inference.corpus_scoring import FixedExamples
from bertie.inference.runners import settings_in_run
from bertie.inference.trained import TrainedModel
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.names import Tensors
from bertie.nn.device import seeded
from bertie.nn.encoder import Encoder
from bertie.nn.neighbours import start_on_neighbours
from bertie.nn.network import Network
from bertie.nn.parts import initialise
from bertie.notes import note, warn
from bertie.outputs import Output
from bertie.runtimes.base import Runner
from bertie.settings import MASKING, PretrainSettings
from bertie.tasks.base import Task
from bertie.tasks.objective import IS_NEXT, WORDS, Objective, achieved_masking
from bertie.tasks.pretrained import FillMask, NextSentence
from bertie.tasks.scoring.metrics import Metrics
from bertie.training.fit import fit, network_of
from bertie.training.loop import Validation
from bertie.training.monitor import Monitor
from bertie.training.plan import with_dropout
from bertie.training.run import Run, digest_of_tensors
from bertie.workflows.describing import describe_pretraining
from bertie.workflows.finetune.recipes import quicker_choices
from bertie.workflows.pretrain.budget import selected_share
from bertie.workflows.pretrain.migrations import migrated_identity
from bertie.workflows.pretrain.plan import (
    phase_shares,
    plan_pretraining,
    scoring_length,
    usual_dropout,
)

_STREAM_SETTINGS = ("sentence_loss", "input_format", "short_share", "dupe_factor", "batch_ramp")
_WORDS_BIAS, _SENTENCE_HEAD = f"heads.{WORDS}.projection.bias", f"heads.{IS_NEXT}."
_MEASURED_EXAMPLES = 1000


def new_network(
    config: EncoderConfig, outputs: tuple[Output, ...], seed: int, init: str | None = None
) -> Network:
    """For one seed, networks start alike in every weight that they have in common."""
    with seeded(torch.device("cpu"), seed):
        network = Network(Encoder(config), outputs)
    initialise(network, config.initializer_range, seed)
    if init == "neighbours":
        start_on_neighbours(network.encoder)
    return network


class Pretraining:
    """One run on a corpus, from a new model or a folder's."""

    def __init__(
        self,
        shape: EncoderConfig,
        folder: ModelFolder | None,
        corpus: Corpus,
        options: PretrainSettings,
        run: Run,
    ) -> None:
        options = replace(options, precision=run.precision)
        self._shape, self._folder, self._corpus = shape, folder, corpus
        self._options, self._run = options, run
        self._objective = Objective(options.sentence_loss or "none", shape.causal)
        self._shares = phase_shares(options, shape.max_position_embeddings)
        self._tensors = {} if folder is None else _starting_tensors(folder, self._objective)
        budget = run.token_budget(shape, selected_share=selected_share(options))
        self._stream, self._plan = plan_pretraining(options, shape, corpus, run.device.type, budget)
        if options.dropout is None and options.recipe == "default" and folder is None:
            rate = usual_dropout(options, shape, run.device.type, self._stream, self._plan)
            self._options = replace(options, dropout=rate)

    def train(self) -> dict[str, Any]:
        options, corpus, run, folder = self._options, self._corpus, self._run, self._folder
        config, metric = with_dropout(self._shape, options.dropout), self._objective.metric
        identity = migrated_identity(self._identity(config), run.earlier_identity)
        if (summary := run.begin(self._plan, **identity)) is not None:
            return summary
        held = corpus.held_out
        if not len(held):
            note("No documents are held out, so the scores are on training text, and optimistic.")
        scored, length = held if len(held) else corpus.training, scoring_length(self._shares)
        layout, most = str(options.input_format), options.max_examples
        fixed = FixedExamples(corpus, scored, length, self._objective, layout, most)
        outputs, latest = self._objective.outputs(config), Metrics()
        start = self._start(outputs)

        def validate(runner: Runner) -> Validation:
            latest.update(fixed.score(runner, run.group))
            return Validation(-latest[metric], latest)

        note(f"Pre-training {self._described()}.")
        before = fixed.score(start.runner(outputs), run.group)
        advice = quicker_choices(self._shape, folder is None) if run.device.type == "cpu" else ""
        model, summary = fit(
            start,
            outputs,
            self._stream,
            self._plan,
            run,
            Monitor(run.log(), metric, advice, before),
            dropout=options.dropout,
            validate=validate,
            snapshots=options.snapshots or (),
        )
        after = latest or fixed.score(model.runner(outputs), run.group)
        summary |= {"valid_before": before, "valid": after | {"optimistic": not len(held)}}
        if not config.causal:
            sample = self._stream.sample(_MEASURED_EXAMPLES)
            summary["masking"] = achieved_masking(sample, corpus.tokenizer.mask_id)
        summary["warnings"] = _assess(before, after, metric)
        model.save(run.draft)
        describe_pretraining(run, options, folder, self._shape, corpus.manifest, summary)
        run.end(summary)
        return summary

    def _identity(self, config: EncoderConfig) -> dict[str, Any]:
        options, phases = self._options, zip(self._shares, self._stream.phases, strict=True)
        return {
            **{name: getattr(options, name) for name in (*_STREAM_SETTINGS, *MASKING)},
            **asdict(config),
            **{name: getattr(options, name) for name in ("init", "sampled_words", "snapshots")},
            "operations_a_second": options.operations_a_second,
            "data": self._corpus.manifest["digest"],
            "model": digest_of_tensors(self._tensors),
            "phases": [[length, phase.share, phase.batch_size] for length, phase in phases],
        }

    def _start(self, outputs: tuple[Output, ...]) -> TrainedModel[Task]:
        """The model before its first step, with all its heads."""
        options, run, folder = self._options, self._run, self._folder
        # A sentence head that is not trained is carried along, like its pooler.
        kept = ("encoder.", f"heads.{WORDS}.", _SENTENCE_HEAD)
        tensors = {name: x for name, x in self._tensors.items() if name.startswith(kept)}
        judges_pairs = len(outputs) > 1 or _SENTENCE_HEAD + "projection.bias" in tensors
        model = TrainedModel[Task](
            name=folder.name if folder else "the new model",
            config=self._shape,
            tokenizer=self._corpus.tokenizer,
            task=NextSentence() if judges_pairs else FillMask(),
            tensors=tensors,
            remembered={"pretraining": self._remembered()},
            sentence_files=folder.sentence_files if folder else {},
            settings=replace(settings_in_run(run.group, run.options), runtime="torch"),
            group=run.group,
        )
        if folder is None:
            tensors = new_network(self._shape, outputs, options.seed, options.init).to_tensors()
        else:
            tensors = tensors | network_of(model, outputs, run).to_tensors()
        knows_frequencies = options.recipe == "default" or options.init == "neighbours"
        if knows_frequencies and _WORDS_BIAS not in self._tensors:
            # Learning them costs much of a small budget, and wipes out a start on the neighbours.
            bias, unigram = tensors[_WORDS_BIAS], self._corpus.unigram
            bias[:] = np.pad(unigram, (0, len(bias) - len(unigram)), "minimum") - unigram.mean()
        return replace(model, tensors=tensors)

    def _remembered(self) -> dict[str, Any]:
        """What the folder says of its pre-training."""
        trained = {name: getattr(self._options, name) for name in ("sentence_loss", "input_format")}
        trained["sentence_head"] = self._objective.sentence_loss
        if self._folder and self._objective.sentence_loss == "none":
            trained["sentence_head"] = self._folder.sentence_head
        if not self._shape.sinusoidal_positions:
            earlier = self._folder.trained_length if self._folder else 0
            trained["trained_length"] = max(earlier, *self._shares)
        return trained | {"scoring_length": scoring_length(self._shares)}

    def _described(self) -> str:
        plan, shape, options = self._plan, self._shape, self._options
        new = f"a new model of {counted(shape.num_hidden_layers, 'layer')} by {shape.hidden_size}"
        budgets = [
            plan.steps and counted(plan.steps, "step"),
            plan.max_tokens and counted(plan.max_tokens, "token"),
            plan.max_seconds and f"{plan.max_seconds / 60:g} min",
        ]
        lengths = ", then ".join(f"{n} for {share:.0%}" for n, share in self._shares.items())
        return (
            f"{self._folder.name if self._folder else new} on {self._run.device} in "
            f"{plan.precision}, on {options.input_format} with sentence loss "
            f"{options.sentence_loss}: {' or '.join(str(part) for part in budgets if part)}, "
            f"batches of {plan.batch_size}, peak rate {plan.lr:.2g}, length {lengths}"
        )


def _starting_tensors(folder: ModelFolder, objective: Objective) -> Tensors:
    tensors = folder.tensors()
    if _WORDS_BIAS not in tensors:
        note(f"{folder.name} has no masked-LM head, so a new one is trained.")
    if objective.sentence_loss != "none" and _SENTENCE_HEAD + "projection.bias" not in tensors:
        note(f"{folder.name} has no next-sentence head, so a new one is trained.")
    return tensors


def _assess(before: Metrics, after: Metrics, metric: str) -> list[str]:
    """Warns of a run that has learnt nothing, and returns the warning."""
    if after[metric] >= before[metric]:
        rival = "it was before"
    elif after.get("mask_loss", after[metric]) >= after.get("unigram_loss", np.inf):
        rival = "word frequencies"
    else:
        return []
    warning = f"The model is no better than {rival}. Try a larger budget or a lower --lr."
    warn(warning)
    return [warning]
