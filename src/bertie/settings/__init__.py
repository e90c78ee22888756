"""Every setting, once. A field is a Python argument and a TOML key; the common ones are flags."""

from bertie.settings.base import PathLike, Settings, flag
from bertie.settings.running import (
    CheckSettings,
    Column,
    ConvertSettings,
    CorpusEvaluateSettings,
    CorpusSettings,
    EmbedSettings,
    EvaluateSettings,
    ExportSettings,
    InferenceSettings,
    LongText,
    Pooling,
    PredictSettings,
    ReadSettings,
    RunSettings,
    ServeSettings,
)
from bertie.settings.training import (
    FinetuneSettings,
    PrepareSettings,
    PretrainSettings,
    TrainSettings,
    VocabSettings,
)

__all__ = [
    "CheckSettings",
    "Column",
    "ConvertSettings",
    "CorpusEvaluateSettings",
    "CorpusSettings",
    "EmbedSettings",
    "EvaluateSettings",
    "ExportSettings",
    "FinetuneSettings",
    "InferenceSettings",
    "LongText",
    "PathLike",
    "Pooling",
    "PredictSettings",
    "PrepareSettings",
    "PretrainSettings",
    "ReadSettings",
    "RunSettings",
    "ServeSettings",
    "Settings",
    "TrainSettings",
    "VocabSettings",
    "flag",
]
