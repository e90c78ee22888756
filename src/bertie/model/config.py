"""The shape of an encoder, under the names that `config.json` uses."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np

from bertie.batch import Array, Batch
from bertie.errors import ModelError, listed, suggestion
from bertie.model.families import BERT, FAMILIES, Family
from bertie.outputs import Output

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
    "tanh": "tanh",
    "linear": "linear",
}
# The `model_type` of models that transformers would compute differently, so that it refuses them.
OWN_MODEL_TYPE = "bertie"
# A config without one of these is not given another model's value.
SHAPE_FIELDS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("intermediate_size", "max_position_embeddings", "embedding_size"),
)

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
_ALL_VARIATIONS = (*VARIATIONS, "pooling", "pooler_act", "pooler_norm")
_MAY_BE_ZERO = (
    *("type_vocab_size", "position_offset", "relative_buckets"),
    *("local_attention", "layer_groups"),
)
MEAN_GAIN = 64  # by which, in a probe, the mean of the tokens outweighs `[CLS]`
POSITION_DIMENSIONS = 16  # those that starting on the neighbours keeps for the position
RELATIVE_REACH = 128  # all greater distances share a bucket


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """An encoder's shape and arithmetic. The defaults are BERT-base with the uncased vocabulary."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512  # the most tokens, without any `position_offset`
    type_vocab_size: int = 2  # 0 for no table of segments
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
    # What BERT's relatives add. `families.py` says which has what.
    model_type: str = "bert"
    marker_ids: tuple[tuple[str, int], ...] = ()  # such as pad_token_id, carried for transformers
    position_offset: int = 0  # the first token's row in the table of positions
    relative_buckets: int = 0  # the rows of a table that biases attention by distance
    rotary_bases: tuple[float, ...] = ()  # for global layers and for local ones
    local_layers: tuple[int, ...] = ()  # from 0; they see `local_attention` / 2 tokens each way
    local_attention: int = 0
    layer_groups: int = 0  # sets of `group_size` layers, each of which runs at several depths
    group_size: int = 1
    feed_forward_biases: bool | None = None  # by default, as `linear_biases`
    norm_biases: bool = True
    pooling: str = "cls"  # or mean
    probe_pooler: bool = False  # see `probe_pooler.py`
    pooler_act: str = "tanh"
    pooler_bias: bool = True
    pooler_norm: bool = False
    embedding_dropout: float | None = None
    span_dropout: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), int(field.name not in _MAY_BE_ZERO)
            if field.type is int and not (isinstance(value, int) and value >= least):
                raise ModelError(f"{field.name} must be a whole number above 0, not {value!r}.")
            if field.type is float and not (isinstance(value, int | float) and 0 <= value < 1):
                raise ModelError(f"{field.name} must be from 0 to below 1, not {value!r}.")
        for kind, value, known in (
            ("model_type", self.model_type, FAMILIES),
            ("activation", self.hidden_act, ACTIVATIONS),
            ("activation", self.pooler_act, ACTIVATIONS),
            ("pooling", self.pooling, ("cls", "mean")),
        ):
            if value not in known:
                hint = suggestion(str(value), known)
                raise ModelError(f"The {kind} {value!r} is not supported. {hint}")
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
        """Reads a config.json. Variations count only under our key: others use them loosely."""
        settings, model_type = stored.get("bertie", {}), model_type_of(stored)
        family, variations = FAMILIES[model_type], settings.get("variations", {})
        if unknown := variations.keys() - set(_ALL_VARIATIONS):
            raise ModelError(
                f"The model varies {listed(sorted(unknown))}. Upgrade bertie to run it."
            )
        stated = {name: stored[key] for name, key in family.keys.items() if key in stored}
        values = {**family.defaults, **family.fixed, **stated, **family.read(stored)}
        if offset := values.get("position_offset"):
            values["max_position_embeddings"] -= offset
        if family is not BERT:
            markers = sorted(key for key in stored if key.endswith("_token_id"))
            values["marker_ids"] = tuple((key, stored[key]) for key in markers)
        return cls(model_type=model_type, **(values | variations))

    def to_json(self) -> dict[str, Any]:
        """The part that transformers knows, under the family's own keys."""
        values = asdict(self)
        values["max_position_embeddings"] += self.position_offset
        stored = {key: values[name] for name, key in self.family.keys.items()}
        return {**stored, **self.family.write(values), **dict(self.marker_ids)}

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def variations(self) -> dict[str, Any]:
        """Where this is not a model of its family."""
        family = self.family
        return {
            name: getattr(self, name)
            for name in _ALL_VARIATIONS
            if name not in family.keys
            and getattr(self, name) != family.fixed.get(name, getattr(EncoderConfig, name))
        }

    def dropout_at(self, place: str) -> float:
        """The rate at one of the places that `Family.dropouts` may name."""
        if place not in self.family.dropouts:
            return 0.0
        rate = getattr(self, self.family.dropouts[place])
        return self.hidden_dropout_prob if rate is None else rate

    def uses_pooler(self, output: Output) -> bool:
        is_plain = output.size and output.layers == (-1,) and not output.has_bilstm
        return output.mixer == "pooler" or bool(self.family.shared_head and is_plain)

    def has_transform(self, output: Output) -> bool:
        return output.mixer == "transform" and self.mlm_transform and not self.uses_pooler(output)

    @property
    def adds_mean(self) -> bool:
        """Whether the pooler reads `[CLS]` with the tokens' mean added to it, and normalised."""
        return self.probe_pooler and self.pooling == "cls"

    def takes_mean(self, output: Output) -> bool:
        return output.mixer == "pooler" and (self.pooling == "mean" or self.adds_mean)

    def rows_read(self, output: Output, batch: Batch) -> tuple[Array, Array]:
        """The rows that go into a head, and where each sequence's start."""
        if output.mixer == "pooled-bilstm" or self.takes_mean(output):
            return np.arange(len(batch.ids)), batch.offsets
        if output.mixer == "pooler" and self.causal:
            return batch.offsets[1:] - 1, batch.row_offsets[output.name]
        return batch.rows[output.name], batch.row_offsets[output.name]

    def weights_at(self, depth: int) -> int:
        """Which of the distinct layers runs at a depth from 1."""
        if not self.layer_groups:
            return 0 if self.shared_layers else depth - 1
        turn, inner = divmod(depth - 1, self.group_size)
        turns = self.num_hidden_layers // self.group_size
        return int(turn / (turns / self.layer_groups)) * self.group_size + inner

    def window_of(self, layer: int) -> int | None:
        """How far the layer with this number sees each way, if it is local."""
        return self.local_attention // 2 if layer in self.local_layers else None

    def rotary_base_of(self, layer: int) -> float | None:
        return self.rotary_bases[layer in self.local_layers] if self.rotary_bases else None

    @property
    def usual_length(self) -> int:
        """The most tokens that a whole text keeps, unless the user says otherwise."""
        return min(self.max_position_embeddings, 8192 if self.local_layers else 512)

    @property
    def can_start_on_neighbours(self) -> bool:
        """Whether it has room, and a learned table of positions that the layers read as it is."""
        head_size = self.hidden_size // self.num_attention_heads
        has_room = head_size >= POSITION_DIMENSIONS and self.hidden_size >= 2 * POSITION_DIMENSIONS
        is_plain = not (self.sinusoidal_positions or self.embedding_size) and self.family is BERT
        return has_room and is_plain

    @property
    def has_feed_forward_biases(self) -> bool:
        return self.linear_biases if self.feed_forward_biases is None else self.feed_forward_biases

    def depth(self, layer: int) -> int:
        """A layer's depth: 0 for the embeddings. A negative `layer` counts from the last."""
        return range(self.num_hidden_layers + 1)[layer]

    @property
    def distinct_layers(self) -> int:
        if self.layer_groups:
            return self.layer_groups * self.group_size
        return 1 if self.shared_layers else self.num_hidden_layers

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def activation_width(self) -> int:
        """The feed-forward layer's width after its activation. A gate takes half."""
        return self.intermediate_size // (2 if self.gated_feed_forward else 1)

    @property
    def dense_weights(self) -> int:
        """Weights that every token is multiplied by: what the time of a step follows."""
        width, inner = self.hidden_size, self.intermediate_size + self.activation_width
        return self.num_hidden_layers * width * (4 * width + inner)


def model_type_of(stored: Mapping[str, Any]) -> str:
    """The family that a config.json is of. The oldest name only their class, or nothing."""
    architecture = (stored.get("architectures") or ["Bert"])[0]
    named = stored.get("model_type", "bert" if architecture.startswith("Bert") else architecture)
    return stored.get("bertie", {}).get("family", "bert") if named == OWN_MODEL_TYPE else named


def relative_buckets() -> Array:
    """MPNet's bucket for each distance from a query to a key, from -`RELATIVE_REACH` up."""
    distances = np.arange(-RELATIVE_REACH, RELATIVE_REACH + 1)
    size = np.abs(distances)
    far = 8 + (2 * np.log2(size.clip(min=8) / 8)).astype(np.int64)
    return np.where(size < 8, size, far.clip(max=15)) + 16 * (distances > 0)
