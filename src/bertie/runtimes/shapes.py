"""The tensors that a config and some outputs need, worked out without torch."""

from collections.abc import Sequence

from bertie.model.config import EncoderConfig
from bertie.model.names import POOLER, Tensors
from bertie.model.weights import check_tensors
from bertie.outputs import Output
from bertie.runtimes.base import Described

Shapes = dict[str, tuple[int, ...]]


def check_shapes(model: Described, tensors: Tensors, outputs: Sequence[Output]) -> None:
    config = model.config
    optional = () if any(map(config.uses_pooler, outputs)) else (POOLER,)
    check_tensors(expected_shapes(config, outputs), tensors, optional, model.name, config)


def expected_shapes(config: EncoderConfig, outputs: Sequence[Output]) -> Shapes:
    width, narrow = config.hidden_size, config.embedding_width
    shapes: Shapes = {}

    def add(name: str, *shape: int, bias: bool = False) -> None:
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    def add_norm(name: str, size: int = width) -> None:
        add(name, size, bias=config.norm_biases)

    add("encoder.embeddings.words", config.vocab_size, narrow)
    if config.type_vocab_size:
        add("encoder.embeddings.segments", config.type_vocab_size, narrow)
    if config.sinusoidal_positions:
        shapes["encoder.embeddings.positions.scale"] = (1,)
    elif not config.rotary_bases:
        rows = config.position_offset + config.max_position_embeddings
        add("encoder.embeddings.positions", rows, narrow)
    add_norm("encoder.embeddings.norm", narrow)
    if config.embedding_size:
        add("encoder.embeddings.widen", width, narrow, bias=config.linear_biases)
    if config.relative_buckets:
        add("encoder.relative_bias", config.relative_buckets, config.num_attention_heads)
    for number in range(config.distinct_layers):
        layer, has_bias = f"encoder.layers.{number}.", config.has_feed_forward_biases
        for name in ("query", "key", "value", "attention_out"):
            add(layer + name, width, width, bias=config.linear_biases)
        if number or config.family.first_norm:
            add_norm(layer + "attention_norm")
        add(layer + "expand", config.intermediate_size, width, bias=has_bias)
        add(layer + "contract", width, config.activation_width, bias=has_bias)
        add_norm(layer + "output_norm")
    if config.pre_norm:
        add_norm("encoder.final_norm")
    add(POOLER[:-1], width, width, bias=config.pooler_bias)
    if config.pooler_norm:
        add_norm(POOLER + "norm")

    for output in outputs:
        head = f"heads.{output.name}."
        read = width * (len(output.layers) if output.combine == "join" else 1)
        if output.combine == "weighted":
            add(head + "blend", len(output.layers))
        if config.has_transform(output):
            add(head + "mixer.dense", narrow, width, bias=True)
            add_norm(head + "mixer.norm", narrow)
            read = narrow
        if output.size:
            add(head + "projection", output.size, read, bias=True)
        if is_tied(output, config):
            del shapes[head + "projection.weight"]
    return shapes


def is_tied(output: Output, config: EncoderConfig) -> bool:
    return output.mixer == "transform" and config.tie_word_embeddings
