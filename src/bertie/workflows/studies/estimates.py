"""Roughly what a study's runs will cost, from their arithmetic and this machine's speed."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bertie.model.config import EncoderConfig
from bertie.nn.device import pick_device
from bertie.nn.encoder import Encoder
from bertie.nn.precision import autocast, pick_precision
from bertie.settings import FinetuneSettings, PretrainSettings
from bertie.workflows.finetune.recipes import plan_finetuning
from bertie.workflows.finetune.task import with_freezing
from bertie.workflows.pretrain.budget import operations_a_token
from bertie.workflows.pretrain.plan import phase_shares
from bertie.workflows.pretrain.workflow import resolve_recipe
from bertie.workflows.studies.data import Downstream
from bertie.workflows.studies.definition import Table
from bertie.workflows.studies.runs import Trial, read_result

_OVERHEAD_SECONDS = 3  # reading, scoring and saving, for each run


def estimates(
    trials: Sequence[Trial],
    downstream: Sequence[Downstream],
    vocab_size: int,
    device: str,
    out: Path,
) -> list[Table]:
    """A row for each trial. Work that is done, or shared with an earlier row, costs nothing."""
    speed, rows = _product_speed(pick_device(device)), []
    counted: set[str] = set()

    def is_new(key: str) -> bool:
        new = key not in counted and not read_result(out, key)
        counted.add(key)
        return new

    for trial in trials:
        arm, config = trial.arm, replace(trial.arm.config, vocab_size=vocab_size)
        # Narrow layers spend more of their time outside the products.
        rate = speed * 0.85 * config.hidden_size / (config.hidden_size + 100)
        tokens = seconds = size = 0.0
        if arm.pretrain is not None and is_new(trial.key):
            options, _ = resolve_recipe(PretrainSettings.of(arm.pretrain))
            tokens, seconds = _pretraining_cost(options, config, rate)
            size = 4 * _parameters(config) * len(trial.checkpoints)
        for share in trial.checkpoints:
            for data in downstream:
                if is_new(trial.finetuning_key(share, data)):
                    operations = _finetuning_operations(arm.finetuning(data.settings), data, config)
                    seconds += operations / rate + _OVERHEAD_SECONDS
        costs = {"tokens": round(tokens), "seconds": seconds, "bytes": round(size)}
        scratch = 24 * _parameters(config)  # two checkpoints, for a moment
        rows.append({"arm": arm.name, "seed": trial.seed, **costs, "scratch_bytes": scratch})
    return rows


def _pretraining_cost(
    options: PretrainSettings, config: EncoderConfig, rate: float
) -> tuple[float, float]:
    speed = rate / operations_a_token(options, config)
    shares = phase_shares(options, config.max_position_embeddings)
    length = sum(n * share for n, share in shares.items())
    step = options.batch_tokens or (options.batch_size or 0) * length
    by_time = options.max_minutes and 60 * options.max_minutes * speed
    tokens = min(n for n in (options.max_tokens, (options.max_steps or 0) * step, by_time) if n)
    return tokens, tokens / speed + _OVERHEAD_SECONDS


def _finetuning_operations(settings: Table, data: Downstream, config: EncoderConfig) -> float:
    """The operations that one fine-tuning takes. A frozen layer runs forward once."""
    options = with_freezing(FinetuneSettings.of(settings), config)
    plan = plan_finetuning(options, data.task, config, data.rows, 1)
    frozen = (options.freeze or 0) / config.num_hidden_layers
    weights = config.dense_weights * (1 - frozen)
    if options.head == "bilstm":
        joined = len(options.layers or [-1]) if options.combine in (None, "join") else 1
        weights += 2 * (8 + 4 * joined) * config.hidden_size**2  # twice: its products are small
    training = 6 * weights * (plan.steps or 0) * plan.batch_size
    return (training + 2 * frozen * config.dense_weights * data.rows) * data.tokens_a_row


def _parameters(config: EncoderConfig) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Encoder(config).parameters())


def _product_speed(device: torch.device) -> float:
    side, times = 1024 if device.type == "cpu" else 4096, []
    matrix = torch.ones(side, side, device=device)
    with autocast(device, pick_precision("auto", device)):
        for _ in range(5):
            started = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)
