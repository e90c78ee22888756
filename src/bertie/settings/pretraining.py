"""The settings for vocabularies, corpora and pre-training."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bertie.errors import InputError
from bertie.settings.base import flag, option, setting
from bertie.settings.running import PAIRED_FORMATS, CorpusSettings, InputFormat, OutputSettings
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
class VocabSettings(OutputSettings, CorpusSettings):
    vocab_size: int = option("The most pieces.", 30522, ge=64)
    cased: bool = option("Keep capitals and accents.", False)
    extend: str | Path | None = option(
        "Write this model, with the corpus's own words.", shown="MODEL"
    )
    add: int | None = option("How many words --extend adds. By default, 1,000.", ge=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.add and not self.extend:
            raise InputError("--add gives words to a model. Name it with --extend.")
        if self.extend and (self.cased or self.vocab_size != VocabSettings.vocab_size):
            raise InputError("--extend keeps the model's own pieces and case. Use --add alone.")


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(OutputSettings, CorpusSettings):
    vocab: str | Path | None = option("A model, or a folder from vocab. By default, base's.")
    valid_share: float | None = setting("The share of documents to hold out.", ge=0, le=0.5)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainSettings, PrepareSettings):
    heading = "Pre-training"
    size: str | None = option(
        "tiny, mini, small, medium, base or large. By default, what suits the budget."
    )
    recipe: Recipe = option("An architecture and a way to train.", "default")
    architecture: Recipe | None = option("Take the architecture from another recipe.")
    init: Literal["neighbours", "paper"] | None = option("A new model's first weights.")
    sampled_words: int | None = setting("How many rivals a word has in training; 0 for all.", ge=0)

    num_hidden_layers: int | None = setting("Changes the size's depth.", ge=1)
    hidden_size: int | None = setting("Changes the size's width.", ge=1)
    num_attention_heads: int | None = setting("Changes the size's heads.", ge=1)
    intermediate_size: int | None = setting("Changes the feed-forward width.", ge=1)
    initializer_range: float | None = setting("The deviation of the first weights.", gt=0, lt=1)
    pre_norm: bool | None = setting("A norm before each sublayer, and one at the end.")
    gated_feed_forward: bool | None = setting("Half of the feed-forward width gates the rest.")
    linear_biases: bool | None = setting("Whether the dense layers have biases.")
    sinusoidal_positions: bool | None = setting("Fixed waves in place of a learned table.")
    shared_layers: bool | None = setting("One layer's weights at every depth.")
    embedding_size: int | None = setting("Narrower embeddings; 0 for the hidden size.", ge=0)
    mlm_transform: bool | None = setting("Whether a dense layer precedes the vocabulary.")

    max_tokens: int | None = option("Stop after so many tokens.", ge=1)
    max_minutes: float | None = option("Fit the schedule into this time.", gt=0)
    operations_a_second: float | None = setting("The speed that minutes are planned by.", gt=0)
    batch_tokens: int | None = setting("The batch in tokens.", ge=1)
    batch_ramp: float | None = setting("The share of the run in which the batch grows.", ge=0, le=1)
    lengths: list[int] | None = setting("The sequence length of each phase.")
    length_shares: list[float] | None = setting("Each phase's share of the budget.")
    snapshots: list[float] | None = setting("Shares of the budget at which to save a model.")

    objective: Literal["masked", "left-to-right"] | None = option("What is predicted.")
    sentence_loss: Literal["nsp", "sop", "none"] | None = option("Next sentence, or their order.")
    input_format: InputFormat | None = option("What an example is.")
    short_share: float | None = setting("How often a document gets a shorter length.", ge=0, le=1)
    mask_rate: float | None = option("The share of tokens to predict.", gt=0, lt=1)
    mask_mix: list[float] | None = setting("Shares of [MASK], a random token and the same token.")
    whole_word_masking: bool | None = option("Select whole words.")
    masks: Literal["fresh", "static"] | None = setting("Whether masks repeat.")
    dupe_factor: int = setting("Copies of the static masks.", 10, ge=1)
    max_examples: int | None = setting("How many held-out examples to score.", ge=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths, shares = self.lengths or [], self.length_shares
        if self.model is not None and (self.size or self.vocab):
            raise InputError(
                "--model has its own size and vocabulary. Leave out --size and --vocab."
            )
        if self.model is not None and self.init:
            raise InputError("--model has its own weights. Leave out --init.")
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
                f"--sentence-loss={loss} needs two segments, and {layout} has one. Use "
                "--input-format=segment-pairs or sentence-pairs, or --sentence-loss=none."
            )
        if self.short_share and layout not in (None, "segment-pairs", "document-sentences"):
            raise InputError(f"short_share does not apply to {layout}. Leave it out.")
        for name in MASKING:
            if self.objective == "left-to-right" and getattr(self, name) is not None:
                raise InputError(f"A left-to-right model masks nothing. Leave out {flag(name)}.")


def _are_shares(values: list[float]) -> bool:
    return min(values) >= 0 and math.isclose(sum(values), 1)
