"""The shape of an encoder, under the names that `config.json` uses."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from bertie.errors import ModelError, suggestion

# Layers, width and attention heads.
SIZES = {
    "tiny": (2, 128, 2),
    "mini": (4, 256, 4),
    "small": (4, 512, 8),
    "medium": (8, 512, 8),
    "base": (12, 768, 12),
    "large": (24, 1024, 16),
}

# Every spelling of `hidden_act` that we compute, and the function it stands for.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The defaults are BERT-base with the uncased vocabulary."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (isinstance(value, int) and value > 0):
                raise ModelError(f"{field.name} must be a whole number above 0, not {value!r}.")
            if field.type is float and not (isinstance(value, int | float) and 0 <= value < 1):
                raise ModelError(f"{field.name} must be from 0 to below 1, not {value!r}.")
        if self.hidden_act not in ACTIVATIONS:
            hint = suggestion(str(self.hidden_act), ACTIVATIONS)
            raise ModelError(f"The activation {self.hidden_act!r} is not supported. {hint}")
        if self.hidden_size % self.num_attention_heads:
            raise ModelError(
                f"hidden_size {self.hidden_size} must be a multiple of "
                f"num_attention_heads {self.num_attention_heads}."
            )

    @classmethod
    def of_size(cls, size: str, **changes: Any) -> Self:
        """One of the published sizes, from `tiny` to `large`."""
        if size not in SIZES:
            raise ModelError(f"There is no size {size!r}. {suggestion(size, SIZES)}")
        layers, width, heads = SIZES[size]
        shape: dict[str, Any] = {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "num_attention_heads": heads,
            "intermediate_size": 4 * width,
        }
        return cls(**{**shape, **changes})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def dense_weights(self) -> int:
        """Weights that every token is multiplied by: what the time of a step follows."""
        width = self.hidden_size
        return self.num_hidden_layers * width * (4 * width + 2 * self.intermediate_size)
