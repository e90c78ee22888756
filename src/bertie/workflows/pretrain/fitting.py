"""The part of pre-training that needs torch: building the network, training it and saving it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bertie.datasets.corpus.shards import Corpus
from bertie.errors import counted
from bertie.inference.corpus_scoring import FixedExamples
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.names import POOLER, Tensors
from bertie.model.saving import write_folder
from bertie.nn.device import pick_device, seeded, token_budget
from bertie.nn.encoder import Encoder
from bertie.nn.neighbours import start_on_neighbours
from bertie.nn.network import Network
from bertie.nn.parts import initialise
from bertie.nn.precision import pick_precision
from bertie.nn.runner import TorchRunner
from bertie.notes import note, warn
from bertie.outputs import Output
from bertie.settings import MASKING, PretrainSettings
from bertie.tasks.objective import IS_NEXT, WORDS, Objective, achieved_masking
from bertie.tasks.scoring.metrics import Metrics
from bertie.training.loop import Validation, train
from bertie.training.monitor import Monitor
from bertie.training.run import Run, digest, snapshot_folder
from bertie.training.state import Checkpoints
from bertie.workflows.describing import describe_pretraining
from bertie.workflows.finetune.recipes import quicker_choices, with_dropout
from bertie.workflows.pretrain.budget import selected_share
from bertie.workflows.pretrain.migrations import migrated_identity
from bertie.workflows.pretrain.plan import (
    phase_shares,
    plan_pretraining,
    scoring_length,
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
    def __init__(
        self,
        shape: EncoderConfig,
        folder: ModelFolder | None,
        corpus: Corpus,
        options: PretrainSettings,
        run: Run,
    ) -> None:
        self._device = device = pick_device(run.group.device_name(options.device))
        options = replace(options, precision=pick_precision(options.precision, device))
        self._shape, self._folder, self._corpus = shape, folder, corpus
        self._options, self._run = options, run
        self._objective = Objective(options.sentence_loss or "none", shape.causal)
        self._shares = phase_shares(options, shape.max_position_embeddings)
        self._tensors = {} if folder is None else _starting_tensors(folder, self._objective)
        budget = token_budget(
            shape, device, options.checkpoint_activations, selected_share(options)
        )
        self._stream, self._plan = plan_pretraining(options, shape, corpus, device.type, budget)

    def train(self) -> dict[str, Any]:
        options, corpus, run, folder = self._options, self._corpus, self._run, self._folder
        config, metric = with_dropout(self._shape, options.dropout), self._objective.metric
        identity = migrated_identity(self._identity(config), run.earlier_identity())
        if (summary := run.begin(self._plan, **identity)) is not None:
            return summary
        held = corpus.held_out
        if not len(held):
            note("No documents are held out, so the scores are on training text, and optimistic.")
        fixed = FixedExamples(
            corpus,
            held if len(held) else corpus.training,
            scoring_length(self._shares),
            self._objective,
            str(options.input_format),
            options.max_examples,
        )
        network = self._network(config)
        runner = TorchRunner(network, options.token_budget)
        latest: Metrics = {}

        def validate() -> Validation:
            latest.update(fixed.score(runner, run.group))
            return Validation(-latest[metric], latest)

        def save_snapshots(before: float, after: float) -> None:
            for share in options.snapshots or ():
                if before < share <= after:
                    self._save(network, snapshot_folder(run.progress_folder, share))

        note(f"Pre-training {self._described()}.")
        before = fixed.score(runner, run.group)
        advice = quicker_choices(self._shape, folder is None) if self._device.type == "cpu" else ""
        outcome = train(
            network,
            self._stream,
            self._plan,
            Monitor(run.log(), metric, advice, before),
            validate,
            Checkpoints(run),
            run.group,
            save_snapshots,
        )
        after = (latest or fixed.score(runner, run.group)) | {"optimistic": not len(held)}
        summary = asdict(outcome) | {"valid_before": before, "valid": after}
        if not config.causal:
            sample = self._stream.sample(_MEASURED_EXAMPLES)
            summary["masking"] = achieved_masking(sample, corpus.tokenizer.mask_id)
        summary["warnings"] = _assess(before, after, metric)
        self._conclude(network, summary)
        return summary

    def _identity(self, config: EncoderConfig) -> dict[str, Any]:
        tensors, phases = self._tensors, zip(self._shares, self._stream.phases, strict=True)
        return {
            **{name: getattr(self._options, name) for name in (*_STREAM_SETTINGS, *MASKING)},
            **asdict(config),
            **{name: getattr(self._options, name) for name in ("init", "sampled_words")},
            "snapshots": self._options.snapshots,
            "data": self._corpus.manifest["digest"],
            "model": digest(tensors[name] for name in sorted(tensors)),
            "phases": [[length, phase.share, phase.batch_size] for length, phase in phases],
        }

    def _network(self, config: EncoderConfig) -> Network:
        options, outputs = self._options, self._objective.outputs(config)
        if self._folder is None:
            network = new_network(config, outputs, options.seed, options.init)
        else:
            with seeded(self._device, options.seed):
                network = Network.from_tensors(
                    config, outputs, self._tensors, self._folder.name, ("heads.", POOLER)
                )
        knows_frequencies = options.recipe == "default" or options.init == "neighbours"
        if knows_frequencies and _WORDS_BIAS not in self._tensors:
            # Learning them costs much of a small budget, and wipes out a start on the neighbours.
            bias, unigram = (
                network.get_parameter(_WORDS_BIAS).detach().numpy(),
                self._corpus.unigram,
            )
            bias[:] = np.pad(unigram, (0, len(bias) - len(unigram)), "minimum") - unigram.mean()
        network.encoder.checkpoint_activations = options.checkpoint_activations
        return network.to(self._device)

    def _conclude(self, network: Network, summary: dict[str, Any]) -> None:
        options, run = self._options, self._run
        shape, manifest = self._shape, self._corpus.manifest
        self._save(network, run.draft)
        run.group.on_main(
            lambda: describe_pretraining(run, options, self._folder, shape, manifest, summary)
        )
        run.end(options.recipe, summary)

    def _save(self, network: Network, out: Path) -> None:
        # A sentence head that was not trained is carried along, like its pooler.
        carried = {name: t for name, t in self._tensors.items() if name.startswith(_SENTENCE_HEAD)}
        tensors, tokenizer = carried | network.to_tensors(), self._corpus.tokenizer
        has_sentence_head = _SENTENCE_HEAD + "projection.bias" in tensors
        trained = {name: getattr(self._options, name) for name in ("sentence_loss", "input_format")}
        trained["sentence_head"] = self._objective.sentence_loss
        if self._folder and self._objective.sentence_loss == "none":
            trained["sentence_head"] = self._folder.sentence_head
        if not self._shape.sinusoidal_positions:
            earlier = self._folder.trained_length if self._folder else 0
            trained["trained_length"] = max(earlier, *self._shares)
        stored = {
            "architectures": ["BertForPreTraining" if has_sentence_head else "BertForMaskedLM"],
            "bertie": {"pretraining": trained | {"scoring_length": scoring_length(self._shares)}},
        }
        kept = self._folder.sentence_files if self._folder else {}
        self._run.group.on_main(
            lambda: write_folder(out, self._shape, stored, tokenizer, tensors, kept)
        )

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
            f"{self._folder.name if self._folder else new} on {self._device} in {plan.precision}, "
            f"on {options.input_format} with sentence loss {options.sentence_loss}: "
            f"{' or '.join(str(part) for part in budgets if part)}, batches of {plan.batch_size}, "
            f"peak rate {plan.lr:.2g}, length {lengths}"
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
