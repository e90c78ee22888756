"""What int8 means, in every runtime.

Each token has its own scale, so a row never depends on its neighbours. The few channels that are
huge in every BERT would set that scale and leave the rest no precision, so they stay in fp32.
"""

import numpy as np

from bertie.batch import Array, Batch
from bertie.model.config import ACTIVATIONS, EncoderConfig
from bertie.model.tokenizer import Tokenizer

_OUTLIERS = 8
# GELU and ReLU are never far below zero, so most of a byte can go to their positive side.
_ONE_SIDED_ZERO, _LEAST_ACTIVATION = 32, -0.171
# Which channels are huge depends on the weights, and hardly on the text.
_SAMPLE = (
    ("Could you tell me why my card was declined at the station yesterday?", None),
    ("thanks, that's all", None),
    (
        "In 1912 the Lisbon Observatory reported 3.5 million stars (most of them faint).",
        "Who counted them, and how long did it take? Nobody knows; the records were lost.",
    ),
)
_MOST_PIECES = 60  # of each text, so that all of them can run together


def sample_batch(config: EncoderConfig, tokenizer: Tokenizer) -> Batch:
    """A few texts on which to find the huge channels. Its output `states` reads every row."""
    sequences, room = [], min(config.max_position_embeddings // 2 - 2, _MOST_PIECES)
    for first, second in _SAMPLE:
        ids = [pieces[:room] for pieces in tokenizer.ids([first, second or ""])]
        paired = second is not None and config.type_vocab_size > 1
        sequence = tokenizer.sequence(ids[0], ids[1] if paired else None, {})
        sequence.rows = {"states": np.arange(len(sequence))}
        sequences.append(sequence)
    return Batch.of_sequences(sequences)


def outliers_of(sizes: Array) -> Array:
    """The channels that stay in fp32, given how large each gets."""
    return np.sort(np.argsort(-sizes)[: min(_OUTLIERS, len(sizes) // 8)])


def is_exact_layer(config: EncoderConfig, number: int) -> bool:
    return number < round(config.family.exact_share * config.num_hidden_layers)


def has_one_sided_activation(config: EncoderConfig) -> bool:
    return "elu" in ACTIVATIONS[config.hidden_act] and not config.gated_feed_forward


def byte_range(one_sided: bool) -> tuple[int, float]:
    """The byte that stands for 0, and the least scale that a token may have."""
    return (_ONE_SIDED_ZERO, -_LEAST_ACTIVATION / _ONE_SIDED_ZERO) if one_sided else (128, 1e-12)


def quantised(weight: Array, outliers: Array, largest: int) -> tuple[Array, Array]:
    """Whole numbers [out, in], with 0 for the outliers, and the scale of each output channel."""
    usual = weight.copy()
    usual[:, outliers] = 0
    scales = np.maximum(np.maximum(usual.max(1), -usual.min(1)) / largest, np.float32(1e-12))
    with np.errstate(invalid="ignore"):  # a weight that is not finite shows in its scale
        usual /= scales[:, None]
        return np.rint(usual, out=usual).astype(np.int8), scales
