"""Every setting, once. A field is a Python argument and a TOML key; the common ones are flags."""

from bertie.settings.base import PathLike, Settings, flag, read_toml
from bertie.settings.pretraining import (
    MASKING,
    SHAPE,
    PrepareSettings,
    PretrainSettings,
    VocabSettings,
)
from bertie.settings.running import (
    MODEL_HELP,
    PAIRED_FORMATS,
    CheckSettings,
    ColumnName,
    ComparisonSettings,
    ConvertSettings,
    CorpusEvaluateSettings,
    CorpusSettings,
    DecodingSettings,
    EmbeddingEvaluateSettings,
    EmbedSettings,
    EvaluateSettings,
    ExportSettings,
    InferenceSettings,
    InspectSettings,
    LongText,
    Pooling,
    Precision,
    PredictSettings,
    ReadSettings,
    RunSettings,
    SearchSettings,
    ServeSettings,
)
from bertie.settings.training import (
    DistillSettings,
    FinetuneSettings,
    Method,
    PairSettings,
    ReviewSettings,
    TrainSettings,
)
