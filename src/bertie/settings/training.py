"""The settings for fine-tuning and pre-training."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bertie.errors import InputError
from bertie.settings.base import number
from bertie.settings.running import CorpusSettings, ReadSettings, RunSettings


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings):
    """What all training shares. The recipe fills in whatever is None."""

    epochs: float | None = number(above=0)
    max_steps: int | None = number(least=1)
    lr: float | None = number(above=0, most=1)
    batch_size: int | None = number(least=1)
    seed: int = number(0, least=0)
    warmup: float | None = number(least=0, most=1)
    weight_decay: float | None = number(least=0)
    clip_norm: float | None = number(least=0)
    beta1: float | None = number(least=0, below=1)
    beta2: float | None = number(least=0, below=1)
    epsilon: float | None = number(above=0)
    bias_correction: bool | None = None
    dropout: float | None = number(least=0, below=1)
    validate_every: int | None = number(least=1)
    precision: Literal["fp32", "bf16"] = "fp32"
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


@dataclass(frozen=True, kw_only=True)
class VocabSettings(CorpusSettings):
    vocab_size: int = number(30522, least=64)
    cased: bool = False
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(CorpusSettings):
    vocab: str | Path | None = None
    valid_share: float | None = number(least=0, most=0.5)
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(PrepareSettings, TrainSettings):
    model: str | Path | None = None
    size: str | None = None
    recipe: Literal["default", "paper"] = "default"
    max_tokens: int | None = number(least=1)
    max_minutes: float | None = number(above=0)
    lengths: list[int] | None = None
    length_shares: list[float] | None = None
    sentence_loss: Literal["nsp", "none"] = "nsp"
    short_share: float | None = number(least=0, most=1)
    mask_rate: float = number(0.15, above=0, below=1)
    mask_mix: list[float] = field(default_factory=lambda: [0.8, 0.1, 0.1])
    whole_word_masking: bool = False
    masks: Literal["fresh", "static"] | None = None
    dupe_factor: int = number(10, least=1)
    max_examples: int | None = number(least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths, shares = self.lengths or [], self.length_shares
        if self.model is not None and (self.size or self.vocab):
            raise InputError(
                "--model has its own size and vocabulary. Leave out --size and --vocab."
            )
        if len(self.mask_mix) != 3 or not _are_shares(self.mask_mix):
            raise InputError("mask_mix takes three shares that sum to 1: [MASK], random, same.")
        if lengths and self.max_length:
            raise InputError("--max-length sets one length for the whole run. Leave out lengths.")
        if min(lengths, default=8) < 8 or len(set(lengths)) < len(lengths):
            raise InputError("lengths takes distinct lengths of at least 8.")
        if shares and (len(shares) != len(lengths) or not _are_shares(shares) or 0 in shares):
            raise InputError(
                "length_shares takes a share above 0 for each of lengths, summing to 1."
            )


def _are_shares(values: list[float]) -> bool:
    return min(values) >= 0 and math.isclose(sum(values), 1)
