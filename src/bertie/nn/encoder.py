"""BERT's encoder (Devlin et al. 2018) on packed sequences.

T counts the tokens of a batch, R the rows that the caller reads, and H is the hidden size.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bertie.batch import Array
from bertie.config import ACTIVATIONS, EncoderConfig
from bertie.errors import InputError
from bertie.nn.attention import attention
from bertie.nn.dropout import add_dropped, dropout
from bertie.nn.grid import Grid
from bertie.nn.packed import Packed

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class Embeddings(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.words: nn.Module = _table(config.vocab_size, config)
        self.positions = _table(config.max_position_embeddings, config)
        self.segments = _table(config.type_vocab_size, config)
        self.norm = layer_norm(config)
        self.rate = config.hidden_dropout_prob

    def forward(self, batch: Packed) -> Tensor:
        x = self.words(batch.ids) + self.segments(batch.segments) + self.positions(batch.positions)
        return dropout(self.norm(x), self.rate * self.training)  # [T, H]


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.attention_out = nn.Linear(width, width)
        self.attention_norm = layer_norm(config)
        self.expand = nn.Linear(width, config.intermediate_size)
        self.activation = activation(config)
        self.contract = nn.Linear(config.intermediate_size, width)
        self.output_norm = layer_norm(config)
        self.rate = config.hidden_dropout_prob
        self.attention_rate = config.attention_probs_dropout_prob

    def forward(self, x: Tensor, grid: Grid, rows: Array | None = None) -> Tensor:
        """[T, H] to [T, H], or to [R, H]: every token is attended to, but only `rows` ask."""
        rate, attention_rate = self.rate * self.training, self.attention_rate * self.training
        key, value = self.key(x), self.value(x)  # [T, H]
        asking = grid.keys if rows is None else grid.queries(rows)
        x = take_rows(x, rows)  # [R, H] from here on

        attended = attention(self.query(x), key, value, grid, asking, attention_rate)
        x = self.attention_norm(add_dropped(x, self.attention_out(attended), rate))

        fed_forward = self.contract(self.activation(self.expand(x)))
        return self.output_norm(add_dropped(x, fed_forward, rate))


class Encoder(nn.Module):
    """Embeddings, a stack of layers and the pooler, initialised as in the paper."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size)
        self.checkpoint_activations = False  # run each layer twice, to keep only its input
        initialise(self, config.initializer_range)

    def forward(self, batch: Packed, rows: Array | Tensor | None = None) -> Tensor:
        """The last hidden states: [T, H], or [R, H] for `rows`, which is quicker."""
        return self.hidden_states(batch, [-1], rows)[0]

    def pool(self, first_states: Tensor) -> Tensor:
        """The pooled vectors, from the last hidden states of `[CLS]`."""
        return torch.tanh(self.pooler(first_states))

    def hidden_states(
        self, batch: Packed, layers: Sequence[int], rows: Array | Tensor | None = None
    ) -> list[Tensor]:
        """The `rows` of some layers: 0 is the embeddings, -1 the last. Nothing above them runs."""
        config = self.config
        depths = [range(len(self.layers) + 1)[layer] for layer in layers]
        rows = _checked_rows(rows, len(batch.ids))
        x = self.embeddings(batch)
        grid = Grid(batch.offsets, config.num_attention_heads, config.hidden_size, x.device)
        if rows is not None and not len(rows):
            return [x[:0] for _ in depths]
        states = {0: take_rows(x, rows)} if 0 in depths else {}
        for depth in range(1, max(depths) + 1):
            layer, is_top = self.layers[depth - 1], depth == max(depths)
            if self.checkpoint_activations and torch.is_grad_enabled():
                x = checkpoint(layer, x, grid, rows if is_top else None, use_reentrant=False)
            else:
                x = layer(x, grid, rows if is_top else None)
            if depth in depths:
                states[depth] = x if is_top else take_rows(x, rows)
        return [states[depth] for depth in depths]


def activation(config: EncoderConfig) -> Callable[[Tensor], Tensor]:
    return _FUNCTIONS[ACTIVATIONS[config.hidden_act]]


def layer_norm(config: EncoderConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)


def take_rows(x: Tensor, rows: Array | None) -> Tensor:
    return x if rows is None else x.index_select(0, torch.from_numpy(rows).to(x.device))


def initialise(root: nn.Module, sigma: float) -> None:
    """Normal weights cut off at two deviations, and zero biases."""
    for module in root.modules():
        if isinstance(module, nn.Linear | nn.Embedding) and not module.weight.is_meta:
            nn.init.trunc_normal_(module.weight, std=sigma, a=-2 * sigma, b=2 * sigma)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)


def _table(rows: int, config: EncoderConfig) -> nn.Embedding:
    # From a given tensor, to skip a default initialisation that `initialise` would replace.
    return nn.Embedding.from_pretrained(torch.empty(rows, config.hidden_size), freeze=False)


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
