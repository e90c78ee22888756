"""BERT's encoder (Devlin et al. 2018) on packed sequences.

T counts the tokens of a batch, R the rows that the caller reads, and H is the hidden size.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bertie.batch import Array
from bertie.errors import InputError
from bertie.model.config import EncoderConfig, relative_buckets
from bertie.nn import parts
from bertie.nn.kernels.dispatch import attend, grid_for
from bertie.nn.kernels.dropout import add_dropped, dropout
from bertie.nn.kernels.grid import Grid
from bertie.nn.packed import Packed, to_device


class Embeddings(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.words: nn.Module = parts.table(config.vocab_size, config)
        self.positions = parts.position_table(config)
        self.first_position = config.position_offset  # 0, in BERT
        self.segments = parts.segment_table(config)
        self.norm = parts.layer_norm(config, config.embedding_width)
        self.widen = parts.widening(config)  # nothing, in BERT
        self.rate = config.dropout_at("embeddings")

    def forward(self, batch: Packed) -> Tensor:
        x = self.words(batch.ids)
        if self.segments is not None:
            x = x + self.segments(batch.segments)
        if self.positions is not None:
            x = x + self.positions(batch.positions + self.first_position)
        return self.widen(dropout(self.norm(x), self.rate * self.training))  # [T, H]


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig, number: int = 0) -> None:
        super().__init__()
        width = config.hidden_size
        self.query = parts.dense(config, width, width)
        self.key = parts.dense(config, width, width)
        self.value = parts.dense(config, width, width)
        self.attention_out = parts.dense(config, width, width)
        self.attention_norm = parts.attention_norm(config, number)
        self.expand = parts.feed_forward_dense(config, width, config.intermediate_size)
        self.activation = parts.feed_forward_activation(config)
        self.contract = parts.feed_forward_dense(config, config.activation_width, width)
        self.output_norm = parts.layer_norm(config)
        self.attention_rate = config.attention_probs_dropout_prob
        self.attention_out_rate = config.dropout_at("attention_out")
        self.feed_forward_rate = config.dropout_at("feed_forward")
        # BERT has none of these.
        self.activation_rate = config.dropout_at("activation")
        self.pre_norm = config.pre_norm
        self.rotary_base = config.rotary_base_of(number)
        self.window = config.window_of(number)

    def forward(self, x: Tensor, grid: Grid, rows: Array | None = None) -> Tensor:
        """[T, H] to [T, H], or to [R, H]: every token is attended to, but only `rows` ask."""
        seen = self.attention_norm(x) if self.pre_norm else x
        query, key, value = self.query(take_rows(seen, rows)), self.key(seen), self.value(seen)
        if base := self.rotary_base:
            query = parts.rotated(query, take_rows(grid.positions, rows), grid.heads, base)
            key = parts.rotated(key, grid.positions, grid.heads, base)
        rate = self.attention_rate * self.training
        attended = attend(query, key, value, grid, rows, rate, self.window)  # [R, H]
        return self.after_attention(take_rows(x, rows), attended)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer, in which each row goes its own way."""
        change = self.attention_out(attended)
        x = self.add_and_norm(x, change, self.attention_norm, self.attention_out_rate)
        return self.second_sublayer(x)

    def second_sublayer(self, x: Tensor) -> Tensor:
        change = self.feed_forward(self.output_norm(x) if self.pre_norm else x)
        return self.add_and_norm(x, change, self.output_norm, self.feed_forward_rate)

    def feed_forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.expand(x))
        return self.contract(dropout(x, self.activation_rate if self.training else 0.0))

    def add_and_norm(self, x: Tensor, change: Tensor, norm: nn.Module, rate: float) -> Tensor:
        x = add_dropped(x, change, rate if self.training else 0.0)
        return x if self.pre_norm else norm(x)


class Encoder(nn.Module):
    """Embeddings, a stack of layers and the pooler, initialised as in the paper."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config, n) for n in range(config.distinct_layers))
        self.relative_bias = parts.relative_bias(config)  # none, in BERT
        self.final_norm = parts.final_norm(config)  # nothing, in BERT
        self.pooler = parts.Pooler(config)
        self.checkpoint_activations = False  # run each layer twice, to keep only its input
        parts.initialise(self, config.initializer_range)

    def forward(self, batch: Packed, rows: Array | Tensor | None = None) -> Tensor:
        """The last hidden states: [T, H], or [R, H] for `rows`, which is quicker."""
        return self.hidden_states(batch, [-1], rows)[0]

    def pool(self, first_states: Tensor) -> Tensor:
        """The pooled vectors, from the last hidden states of `[CLS]`."""
        return self.pooler.pool(first_states)

    def hidden_states(
        self,
        batch: Packed,
        layers: Sequence[int],
        rows: Array | Tensor | None = None,
        known: Mapping[int, Tensor] | None = None,
    ) -> list[Tensor]:
        """The `rows` of some layers: 0 is the embeddings, -1 the last. Nothing above them runs.

        `known` holds lower layers' states by depth, and the work starts from the highest.
        """
        depths = [self.config.depth(layer) for layer in layers]
        rows = _checked_rows(rows, len(batch.ids))
        known = known or {0: self.embeddings(batch)}
        x = known[max(known)]
        if rows is not None and not len(rows):
            return [x[:0] for _ in depths]
        grid = grid_for(batch.offsets, self.config, x, self.bias_by_distance())
        states = {depth: take_rows(known[depth], rows) for depth in depths if depth in known}
        for depth in range(max(known) + 1, max(depths) + 1):
            layer, is_top = self.layer(depth), depth == max(depths)
            if self.checkpoint_activations and torch.is_grad_enabled():
                x = checkpoint(layer, x, grid, rows if is_top else None, use_reentrant=False)
            else:
                x = layer(x, grid, rows if is_top else None)
            if depth == self.config.num_hidden_layers:
                x = self.final_norm(x)
            if depth in depths:
                states[depth] = x if is_top else take_rows(x, rows)
        return [states[depth] for depth in depths]

    def bias_by_distance(self) -> Tensor | None:
        """[distances, heads], from the farthest key before a query to the farthest after it."""
        if self.relative_bias is None:
            return None
        return self.relative_bias(to_device(relative_buckets(), self.relative_bias.weight.device))

    def layer(self, depth: int) -> Layer:
        """The layer at a depth from 1. Shared layers are one and the same."""
        layer = self.layers[self.config.weights_at(depth)]
        assert isinstance(layer, Layer)
        return layer


def take_rows(x: Tensor, rows: Array | None) -> Tensor:
    return x if rows is None else x.index_select(0, to_device(rows, x.device))


def _checked_rows(rows: Array | Tensor | None, tokens: int) -> Array | None:
    if rows is None:
        return None
    rows = np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows)
    if rows.dtype == bool and rows.shape == (tokens,):
        rows = np.flatnonzero(rows)
    rows = rows.astype(np.int64, copy=False)
    if rows.ndim != 1 or np.any(np.diff(rows, prepend=-1, append=tokens) <= 0):
        raise InputError(f"rows must be distinct indices below {tokens}, in ascending order.")
    return None if len(rows) == tokens else rows
