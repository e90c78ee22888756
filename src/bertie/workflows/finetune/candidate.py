"""A model that fine-tuning has tried, and saving the one that it keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Record
from bertie.inference.predictor import Scored, decode_all, encode_all
from bertie.model.config import EncoderConfig
from bertie.model.names import Tensors
from bertie.model.saving import write_folder
from bertie.notes import note
from bertie.tasks.base import Encoded, Results, TrainableTask
from bertie.tasks.classify import SCOPE, Classify
from bertie.tasks.scoring.scope import scope_scores
from bertie.training.probes.linear import LinearHead
from bertie.training.run import Run
from bertie.workflows.finetune.calibration import HeldOut, with_scope, with_temperature
from bertie.workflows.finetune.job import Job


class Weights(NamedTuple):
    """A finished model, before its temperature is folded in."""

    config: EncoderConfig
    tensors: Tensors
    run: Callable[[Sequence[Encoded]], Results]
    rows: Array  # those that it learnt from
    has_mean_layer: bool


@dataclass
class Candidate:
    method: str  # probe or full
    held: HeldOut | None  # None without validation
    weights: Weights | None  # None if it lost before it was finished
    facts: dict[str, Any]  # steps, seconds and the like, for the run's summary
    steered: bool  # whether the held-out rows chose anything

    def summary(self, probe: HeldOut | None) -> dict[str, Any]:
        found = {"method": self.method, "seconds": self.facts["seconds"], "valid": None}
        if self.held is not None:
            found["valid"] = {k: v for k, v in self.held.scored.metrics.items() if "/" not in k}
        if self.method == "full" and self.held is not None and probe is not None:
            found["probe_score"] = probe.score_on_first(len(self.held.items))
        return found

    def score(self, job: Job, task: TrainableTask, records: Sequence[Record]) -> Scored:
        items = encode_all(job.task, records, job.folder.tokenizer)
        return Scored.of(task, items, self.run(items))

    def run(self, items: Sequence[Encoded]) -> Results:
        assert self.weights is not None
        return with_temperature(self.weights.run(items), self.temperature)

    @property
    def temperature(self) -> float:
        return 1.0 if self.held is None else self.held.temperature


def head_tensors(name: str, head: LinearHead) -> Tensors:
    prefix = f"heads.{name}.projection."
    return {prefix + "weight": head.weight, prefix + "bias": head.bias}


def save_model(job: Job, candidate: Candidate, run: Run) -> tuple[TrainableTask, dict[str, Any]]:
    """Writes the model with its temperature and thresholds. Returns its task and its summary."""
    weights, held, task = candidate.weights, candidate.held, job.task
    assert weights is not None
    summary = {"method": candidate.method, "metric": task.metric, **candidate.facts}
    has_centroids = f"heads.{SCOPE}.projection.weight" in weights.tensors
    if held is not None:
        strangers = job.task.encode(job.out_of_scope, job.folder.tokenizer)
        results = candidate.run(strangers) if strangers else []
        task = with_scope(job, held, list(decode_all(held.task, strangers, results)), has_centroids)
        is_tuned = held.task != job.task or held.temperature != 1
        summary["valid"] = held.scored.metrics | {"optimistic": candidate.steered or is_tuned}
        if strangers:
            inside = list(decode_all(task, held.items, held.results))
            summary["valid"] |= scope_scores(inside, list(decode_all(task, strangers, results)))
        if len(job.folds) > 1:
            summary["folds"] = len(job.folds)

    tensors = dict(weights.tensors)
    if candidate.temperature != 1:
        summary["temperature"] = candidate.temperature
        # In the head's own weights, so that any program that loads them agrees.
        for name in ("heads.logits.projection.weight", "heads.logits.projection.bias"):
            tensors[name] = tensors[name] / np.float32(candidate.temperature)
    if isinstance(task, Classify):
        task = replace(task, centroids=has_centroids)
    stored = task.to_config()
    stored["bertie"] |= {"columns": dict(job.columns), "conventions": dict(job.conventions)}
    if weights.has_mean_layer:
        stored["bertie"] |= {"mean_layer": True, "embedder": job.folder.is_embedder}
    if weights.has_mean_layer and weights.config.variations:
        note(
            f"transformers has no {weights.config.model_type} classifier that reads the mean of "
            "the tokens, so this folder is for bertie and its exports. For one that transformers "
            "loads, use --method full."
        )
    parts = (weights.config, stored, job.folder.tokenizer, tensors, job.folder.sentence_files)
    run.group.on_main(lambda: write_folder(run.draft, *parts))
    return task, summary
