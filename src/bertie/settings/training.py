"""The settings for all training, and for fine-tuning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bertie.errors import InputError
from bertie.settings.base import option, setting
from bertie.settings.running import (
    LAYERS_HELP,
    MODEL_HELP,
    ClassSettings,
    DecodingSettings,
    OutputSettings,
    Precision,
    PromptSettings,
    ReadSettings,
    RunSettings,
)

Method = Literal["auto", "probe", "full"]


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings, OutputSettings):
    heading = "Training (the recipe sets the rest)"
    model: str | Path | None = option(MODEL_HELP, shown="MODEL")
    epochs: float | None = option("Passes over the data.", gt=0)
    max_steps: int | None = option("Optimiser steps.", ge=1)
    lr: float | None = option("The peak learning rate.", shown="RATE", gt=0, le=1)
    batch_size: int | None = option("Examples in an optimiser step.", ge=1)
    seed: int = option("Decides every random choice.", 0, ge=0)
    warmup: float | None = setting("The share of the run in which the rate rises.", ge=0, le=1)
    schedule: Literal["linear", "triangle", "cosine"] | None = setting("How the rate falls.")
    weight_decay: float | None = setting("Adam's decoupled decay.", ge=0)
    clip_norm: float | None = setting("The largest norm of a gradient; 0 for any.", ge=0)
    beta1: float | None = setting("Adam's memory of gradients.", ge=0, lt=1)
    beta2: float | None = setting("Adam's memory of their squares.", ge=0, lt=1)
    epsilon: float | None = setting("Adam's guard against dividing by 0.", gt=0)
    bias_correction: bool | None = setting("Whether Adam corrects its first steps.")
    dropout: float | None = setting("Replaces the model's own rates.", ge=0, lt=1)
    validate_every: int | None = setting("Steps between validations.", ge=1)
    precision: Precision = option("The arithmetic of training.", "auto")
    compile: bool = option("Use torch.compile. It starts slowly.", False)
    checkpoint_activations: bool = option("Use less memory and more time.", False)
    save_every: int | None = option("Steps between checkpoints. By default, ten minutes.", ge=1)
    tensorboard: bool = option("Also log for TensorBoard.", False)
    report: bool = setting("Whether to write report.html.", True)
    resume: bool = option("Go on from the checkpoint in --out.", False)


@dataclass(frozen=True, kw_only=True)
class PairSettings(PromptSettings):
    hard_negatives: int | None = option("Mine so many wrong documents for each query.", ge=0, le=16)
    matryoshka: list[int] | None = option("Shorter widths at which the vectors must work too.")
    most_pairs: int | None = setting("The most pairs to make from texts without labels.", ge=8)


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(ClassSettings, PairSettings, DecodingSettings, TrainSettings, ReadSettings):
    heading = "Fine-tuning"
    model: str | Path | list[str | Path] | None = option(  # type: ignore[assignment]
        "By default auto, with which your rows choose among a few small encoders. Otherwise: "
        f"{MODEL_HELP} Repeat it to let the rows choose among your own.",
        shown="MODEL",
    )
    max_minutes: float | None = option(
        "End within this time. More time buys larger encoders and longer training.", gt=0
    )
    recipe: Literal["default", "paper"] = option("How the settings are chosen.", "default")
    method: Method | None = option(
        "A probe is a linear head on the frozen model. auto tries it, and then fine-tuning."
    )
    folds: int | None = option("Judge by cross-validation, with so many folds.", ge=2, le=100)
    label_names: bool = setting("Whether a probe may learn from the labels' own names.", True)
    text_features: bool | None = option(
        "Let a model read a pair's overlap or a long text's words, which transformers cannot."
    )
    in_scope_share: float | None = setting("The share of known texts not to flag.", gt=0, le=1)
    valid_share: float | None = setting("The share of rows to hold out.", ge=0, le=0.5)
    patience: int | None = setting("Validations without a gain before stopping.", ge=0)
    keep_overlap: bool = setting("Whether to score rows that are also trained on.", False)
    forget_labels: bool = option("Let --model lose the labels that the file lacks.", False)
    freeze: int | None = option("Freeze the embeddings and the lowest N layers.", ge=0)
    class_weights: bool = option("Make every class count the same.", False)
    min_precision: float | None = option(
        "Flag rows or entities for review, so that this share of the rest is right.", gt=0, lt=1
    )
    calibrate: bool | None = setting("Whether to fit a temperature to the validation rows.")
    baseline: bool = setting("Whether to score a model that counts words (TF-IDF) too.", True)
    head: Literal["linear", "bilstm"] | None = option("A BiLSTM freezes the encoder by default.")
    layers: list[int] | None = option(LAYERS_HELP)
    combine: Literal["join", "sum", "weighted"] | None = option("How to combine layers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.model, list) and len(self.model) == 1:
            object.__setattr__(self, "model", self.model[0])

    @property
    def keeps_splits(self) -> bool:
        """Whether rows that are in two of its files stay there, as in a published split."""
        return self.keep_overlap or self.recipe == "paper"

    @property
    def models(self) -> list[str | Path]:
        return self.model if isinstance(self.model, list) else [self.model] if self.model else []


@dataclass(frozen=True, kw_only=True)
class DistillSettings(TrainSettings, ReadSettings):
    heading = "The student"
    student: str | Path | None = option(MODEL_HELP, shown="MODEL")
    layers: int | None = option("Make the student from the teacher's first N layers.", ge=1)
    max_loss: float = option(
        "How much of the teacher's score a student may lose.", 0.01, ge=0, le=1
    )
    variations: int | None = setting("How many changed copies of the texts to add.", ge=0)
    valid_share: float | None = setting("The share of rows to hold out.", gt=0, le=0.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.student and self.layers:
            raise InputError("--student and --layers each name a student. Leave one out.")
        if self.model:
            raise InputError("The model that learns is the --student. Leave out model.")


@dataclass(frozen=True, kw_only=True)
class ReviewSettings(ClassSettings, RunSettings, ReadSettings):
    heading = "Options"
    model: str | Path | None = option(
        f"By default minilm, or roberta for tags. {MODEL_HELP}", shown="MODEL"
    )
    top_k: int | None = option("The most rows to list for each reason.", ge=1)
    groups: int | None = option("Sort the texts into so many groups.", ge=2, le=1000)
    overwrite: bool = option("Replace the sheet in --out.", False)
    folds: int = setting("Each row is judged by a head that learnt from the other folds.", 10, ge=2)
    seed: int = setting("Decides the folds.", 0, ge=0)
