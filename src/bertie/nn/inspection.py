"""Looking inside an encoder: one sequence, layer by layer, with parts of it switched off."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bertie.nn.encoder import Encoder, Layer
from bertie.nn.kernels.grid import Grid
from bertie.nn.packed import Packed


class Trace(NamedTuple):
    states: list[Tensor]  # [T, H] after the embeddings and after each layer
    attention: list[Tensor]  # [heads, T, T] in each layer


class _AblatedLayer(Layer):
    """A layer without its skip connections, or without its feed-forward sublayer and that norm."""

    without: Collection[str] = ()

    def second_sublayer(self, x: Tensor) -> Tensor:
        return x if "feed-forward" in self.without else super().second_sublayer(x)

    def add_and_norm(self, x: Tensor, change: Tensor, norm: nn.Module, rate: float) -> Tensor:
        skipped = torch.zeros_like(x) if "skips" in self.without else x
        return super().add_and_norm(skipped, change, norm, rate)


@torch.no_grad()
def trace(encoder: Encoder, sequence: Packed, without: Collection[str] = ()) -> Trace:
    """Runs one sequence, and keeps every layer's states and attention probabilities."""
    config, found = encoder.config, Trace([encoder.embeddings(sequence)], [])
    heads = config.num_attention_heads

    def recording_attention(
        query: Tensor, key: Tensor, value: Tensor, grid: Grid, *_: object
    ) -> Tensor:
        """Written out, since no fast kernel gives its probabilities."""
        q, k, v = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in (query, key, value))
        scores = q @ k.mT * q.shape[-1] ** -0.5 + grid.keys.biases[0]
        found.attention.append(scores.softmax(-1))
        return (found.attention[-1] @ v).transpose(0, 1).flatten(1)

    layout = (sequence.offsets, heads, config.hidden_size, sequence.ids.device, config.causal)
    for depth in range(1, config.num_hidden_layers + 1):
        with torch.device("meta"):
            layer = _AblatedLayer(config, config.weights_at(depth)).eval()
        # The window goes into the grid as a mask, so that a local layer's map is whole.
        grid = Grid(*layout, recording_attention, encoder.bias_by_distance(), layer.window)
        layer.without, layer.window = without, None
        layer.load_state_dict(encoder.layer(depth).state_dict(), assign=True)
        x = layer(found.states[-1], grid)
        found.states.append(encoder.final_norm(x) if depth == config.num_hidden_layers else x)
    return found


def residual(states: Tensor) -> float:
    """How far tokens are from all being the same, from 0 for rank collapse (Dong et al. 2021)."""

    def norm(matrix: Tensor) -> Tensor:
        by_columns, by_rows = (torch.linalg.matrix_norm(matrix, order) for order in (1, torch.inf))
        return (by_columns * by_rows).sqrt()

    states = states.double()
    return float(norm(states - states.mean(0)) / norm(states))
