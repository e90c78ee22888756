"""The settings for all training, and for fine-tuning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bertie.settings.base import number
from bertie.settings.running import ReadSettings, RunSettings

Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings):
    """What all training shares. The recipe fills in whatever is None."""

    epochs: float | None = number(above=0)
    max_steps: int | None = number(least=1)
    lr: float | None = number(above=0, most=1)
    batch_size: int | None = number(least=1)
    seed: int = number(0, least=0)
    warmup: float | None = number(least=0, most=1)
    schedule: Literal["linear", "triangle", "cosine"] | None = None
    weight_decay: float | None = number(least=0)
    clip_norm: float | None = number(least=0)
    beta1: float | None = number(least=0, below=1)
    beta2: float | None = number(least=0, below=1)
    epsilon: float | None = number(above=0)
    bias_correction: bool | None = None
    dropout: float | None = number(least=0, below=1)
    validate_every: int | None = number(least=1)
    precision: Precision = "auto"
    compile: bool = False
    checkpoint_activations: bool = False
    save_every: int | None = number(least=1)
    tensorboard: bool = False
    report: bool = True
    resume: bool = False
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(ReadSettings, TrainSettings):
    model: str | Path | None = None
    recipe: Literal["default", "paper"] = "default"
    valid_share: float | None = number(least=0, most=0.5)
    patience: int | None = number(least=0)
    freeze: int | None = number(least=0)
    class_weights: bool = False
    min_precision: float | None = number(above=0, below=1)
    calibrate: bool | None = None
    baseline: bool = True
    head: Literal["linear", "bilstm"] | None = None
    layers: list[int] | None = None
    combine: Literal["join", "sum", "weighted"] | None = None
    document_context: bool | None = None
    max_answer_length: int | None = number(least=1)
