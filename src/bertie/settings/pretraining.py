"""The settings for vocabularies, corpora and pre-training."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bertie.errors import InputError
from bertie.settings.base import flag, number
from bertie.settings.running import PAIRED_FORMATS, CorpusSettings, InputFormat
from bertie.settings.training import TrainSettings

Recipe = Literal["default", "paper", "roberta", "wettig", "cramming", "albert"]
SHAPE = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "initializer_range",
)
MASKING = ("mask_rate", "mask_mix", "whole_word_masking", "masks")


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
    recipe: Recipe = "default"
    architecture: Recipe | None = None  # take it from this recipe instead

    num_hidden_layers: int | None = number(least=1)
    hidden_size: int | None = number(least=1)
    num_attention_heads: int | None = number(least=1)
    intermediate_size: int | None = number(least=1)
    initializer_range: float | None = number(above=0, below=1)
    pre_norm: bool | None = None
    gated_feed_forward: bool | None = None
    linear_biases: bool | None = None
    sinusoidal_positions: bool | None = None
    shared_layers: bool | None = None
    embedding_size: int | None = number(least=0)  # 0 for no factorising
    mlm_transform: bool | None = None

    max_tokens: int | None = number(least=1)
    max_minutes: float | None = number(above=0)
    batch_tokens: int | None = number(least=1)
    batch_ramp: float | None = number(least=0, most=1)
    lengths: list[int] | None = None
    length_shares: list[float] | None = None
    snapshots: list[float] | None = None

    objective: Literal["masked", "left-to-right"] | None = None
    sentence_loss: Literal["nsp", "sop", "none"] | None = None
    input_format: InputFormat | None = None
    short_share: float | None = number(least=0, most=1)
    mask_rate: float | None = number(above=0, below=1)
    mask_mix: list[float] | None = None
    whole_word_masking: bool | None = None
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
        if self.mask_mix and (len(self.mask_mix) != 3 or not _are_shares(self.mask_mix)):
            raise InputError("mask_mix takes three shares that sum to 1: [MASK], random, same.")
        if lengths and self.max_length:
            raise InputError("--max-length sets one length for the whole run. Leave out lengths.")
        if min(lengths, default=8) < 8 or len(set(lengths)) < len(lengths):
            raise InputError("lengths takes distinct lengths of at least 8.")
        if shares and (len(shares) != len(lengths) or not _are_shares(shares) or 0 in shares):
            raise InputError(
                "length_shares takes a share above 0 for each of lengths, summing to 1."
            )
        if self.batch_size and self.batch_tokens:
            raise InputError("--batch-size and batch_tokens both set the batch. Leave one out.")
        if not all(0 < share <= 1 for share in self.snapshots or ()):
            raise InputError("snapshots takes shares of the budget, above 0 and at most 1.")
        self._refuse_impossible_objectives()

    def _refuse_impossible_objectives(self) -> None:
        loss, layout = self.sentence_loss, self.input_format
        if loss in ("nsp", "sop") and layout not in (None, *PAIRED_FORMATS):
            raise InputError(
                f"--sentence-loss {loss} needs two segments, and {layout} has one. Use "
                "--input-format segment-pairs or sentence-pairs, or --sentence-loss none."
            )
        if self.short_share and layout not in (None, "segment-pairs", "document-sentences"):
            raise InputError(f"short_share does not apply to {layout}. Leave it out.")
        for name in MASKING if self.objective == "left-to-right" else ():
            if getattr(self, name) is not None:
                raise InputError(f"A left-to-right model masks nothing. Leave out {flag(name)}.")


def _are_shares(values: list[float]) -> bool:
    return min(values) >= 0 and math.isclose(sum(values), 1)
