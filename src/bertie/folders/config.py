"""The shape of an encoder, under the names that `config.json` uses."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from bertie.errors import ModelError, listed, suggestion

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

VARIATIONS = (
    "causal",
    "pre_norm",
    "gated_feed_forward",
    "linear_biases",
    "sinusoidal_positions",
    "shared_layers",
    "embedding_size",
    "mlm_transform",
)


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
    # Departures from BERT. Any of them makes a model that transformers cannot compute.
    causal: bool = False
    pre_norm: bool = False
    gated_feed_forward: bool = False
    linear_biases: bool = True
    sinusoidal_positions: bool = False
    shared_layers: bool = False
    embedding_size: int | None = None
    mlm_transform: bool = True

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
        if self.gated_feed_forward and self.intermediate_size % 2:
            raise ModelError("A gated feed-forward layer needs an even intermediate_size.")
        if self.embedding_width != self.hidden_size and not self.mlm_transform:
            raise ModelError(
                "Factorised embeddings need the masked-LM transform, which narrows the hidden "
                "states to their width. Leave out embedding_size, or set mlm_transform."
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
            "intermediate_size": 4 * changes.get("hidden_size", width),
        }
        return cls(**{**shape, **changes})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Variations count only under our own key: others' configs use such names loosely."""
        variations = stored.get("bertie", {}).get("variations", {})
        if unknown := variations.keys() - set(VARIATIONS):
            raise ModelError(
                f"The model varies {listed(sorted(unknown))}. Upgrade bertie to run it."
            )
        return cls(
            **{name: stored[name] for name in cls().to_json() if name in stored}, **variations
        )

    def to_json(self) -> dict[str, Any]:
        """The part that transformers knows."""
        return {name: value for name, value in asdict(self).items() if name not in VARIATIONS}

    @property
    def variations(self) -> dict[str, Any]:
        """Where this is not BERT."""
        values = {name: getattr(self, name) for name in VARIATIONS}
        return {name: v for name, v in values.items() if v != getattr(EncoderConfig, name)}

    def depth(self, layer: int) -> int:
        """0 for the embeddings. A negative `layer` counts from the last."""
        return range(self.num_hidden_layers + 1)[layer]

    @property
    def distinct_layers(self) -> int:
        return 1 if self.shared_layers else self.num_hidden_layers

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def activation_width(self) -> int:
        """A gate takes half of the feed-forward layer's width."""
        return self.intermediate_size // (2 if self.gated_feed_forward else 1)

    @property
    def dense_weights(self) -> int:
        """Weights that every token is multiplied by: what the time of a step follows."""
        width, inner = self.hidden_size, self.intermediate_size + self.activation_width
        return self.num_hidden_layers * width * (4 * width + inner)
