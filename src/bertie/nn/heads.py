"""The layers that turn hidden states into one `Output`."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from bertie.batch import Array, Batch, Rivals
from bertie.model.config import MEAN_GAIN, EncoderConfig
from bertie.nn.device import needs_alignment
from bertie.nn.encoder import Encoder, take_rows
from bertie.nn.kernels.dropout import dropout
from bertie.nn.kernels.linear import Dense, linear
from bertie.nn.packed import to_device
from bertie.nn.parts import activation, initialise, layer_norm
from bertie.outputs import Output

_ALIGNMENT = 64  # columns
_LSTM_OUTPUT = 0.25  # about its root mean square, where the encoder's is 1


class Head(nn.Module):
    """Combines layers, mixes, drops out and projects, as far as its `Output` asks."""

    def __init__(self, output: Output, config: EncoderConfig) -> None:
        super().__init__()
        self.output = output
        width = config.hidden_size * (len(output.layers) if output.combine == "join" else 1)
        self.blend = LayerBlend(len(output.layers)) if output.combine == "weighted" else None
        self.mixer: Transform | BiLstm | None = None
        if config.has_transform(output):
            self.mixer, width = Transform(config), config.embedding_width
        elif output.has_bilstm:
            self.mixer = BiLstm(width, config)
            width = 2 * self.mixer.hidden_size
        self.dense = nn.ModuleList()
        for size, has_bias, _ in output.dense:
            self.dense.append(Dense(width, size, has_bias))
            width = size
        self.projection: nn.Linear | TiedProjection | None = None
        if output.size and output.mixer == "transform" and config.tie_word_embeddings:
            self.projection = TiedProjection(output.size)
        elif output.size:
            self.projection = Dense(width, output.size)
        place = "pooled" if output.mixer in ("pooler", "pooled-bilstm") else "tokens"
        self.rate = output.dropout * config.dropout_at(place)
        self.rate_before = 0.0
        if output.loss == "group" and place == "tokens":
            self.rate = config.dropout_at("span")
        elif output.loss != "group" and output.dropout:
            self.rate_before = config.dropout_at("before_pooler")
        initialise(self, config.initializer_range)
        if output.has_bilstm and isinstance(self.projection, Dense):
            # Under small weights, the LSTM would have to saturate to give even the commonest label.
            nn.init.normal_(self.projection.weight, std=width**-0.5 / _LSTM_OUTPUT)

    def forward(
        self, layers: list[Tensor], row_offsets: Array, encoder: Encoder, batch: Batch | None = None
    ) -> Tensor:
        """Each layer's [R, H] to [R, size], or to a column for each of the batch's rivals."""
        output, x = self.output, layers[0]
        if self.blend is not None:
            x = self.blend(torch.stack(layers))
        elif len(layers) > 1:
            x = torch.cat(layers, 1) if output.combine == "join" else torch.stack(layers).sum(0)

        if encoder.config.takes_mean(output) and encoder.config.adds_mean:
            x = take_rows(x, row_offsets[:-1]) + MEAN_GAIN * sequence_means(x, row_offsets)
            x = functional.layer_norm(x, x.shape[1:], eps=encoder.config.layer_norm_eps)
        elif output.mixer == "mean" or encoder.config.takes_mean(output):
            x = sequence_means(x, row_offsets)
        elif output.mixer == "max":
            x = torch.stack([rows.amax(0) for rows in x.split(np.diff(row_offsets).tolist())])
        if encoder.config.uses_pooler(output):
            is_learning = self.training and encoder.pooler.weight.requires_grad
            x = encoder.pool(dropout(x, self.rate_before * is_learning))
        elif isinstance(self.mixer, BiLstm):
            x = self.mixer.over_sequences(x, row_offsets)
            x = x if output.mixer == "bilstm" else self.mixer.final_states(x, row_offsets)
        elif self.mixer is not None:
            x = self.mixer(x)
        for layer, (_, _, name) in zip(self.dense, output.dense, strict=True):
            x = activation(name)(layer(x))

        x = dropout(x, self.rate * self.training)
        if isinstance(self.projection, TiedProjection):
            table = cast(Tensor, encoder.embeddings.words.weight)
            if batch and (rivals := batch.rivals.get(output.name)):
                return self.projection.among(x, table, batch.targets[output.name], rivals)
            x = self.projection(x, table)
        elif self.projection is not None:
            x = self.projection(x)
        if (output.scale, output.shift) == (1, 0):
            return x
        return x.float() * output.scale + output.shift  # half precision is too coarse for prices


def sequence_means(x: Tensor, offsets: Array) -> Tensor:
    counts = np.diff(offsets)
    owners = to_device(np.arange(len(counts)).repeat(counts), x.device)
    totals = torch.zeros(len(counts), x.shape[1], device=x.device).index_add(0, owners, x.float())
    return totals / to_device(counts, x.device)[:, None]


class LayerBlend(nn.Module):
    """A sum of layers under learned softmax weights."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count))

    def forward(self, layers: Tensor) -> Tensor:
        return torch.einsum("l,lrh->rh", self.weight.softmax(0), layers)


class Transform(nn.Module):
    """The dense layer, activation and norm before the vocabulary projection."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.dense = Dense(config.hidden_size, config.embedding_width)
        self.activation = activation(config.family.transform_act or config.hidden_act)
        self.norm = layer_norm(config, config.embedding_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(x)))


class TiedProjection(nn.Module):
    """Scores against the word table, with a bias of its own."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        if not (spare := -len(table) % _ALIGNMENT if needs_alignment(x.device) else 0):
            return linear(x, table, self.bias)
        padded = functional.pad(table, (0, 0, 0, spare)), functional.pad(self.bias, (0, spare))
        return linear(x, *padded)[:, : len(table)]

    def among(self, x: Tensor, table: Tensor, targets: Array, rivals: Rivals) -> Tensor:
        """The rivals' scores, with each row's own target in its place among `rivals.columns`."""
        device, count = x.device, len(rivals.classes) + 1
        # The spare column is no rival: it is any word, with a score that cannot win.
        ids = to_device(np.concatenate([rivals.classes, [0], targets]), device)
        boosts = to_device(np.append(-rivals.log_chances, np.float32(-np.inf)), device)
        # A sparse gradient saves filling a second table with zeros. MPS has none.
        vectors = functional.embedding(ids, table, sparse=x.is_cpu)
        vectors, target_vectors = vectors.split([count, len(targets)])
        biases, target_biases = self.bias.index_select(0, ids).split([count, len(targets)])
        scores = linear(x, vectors, biases + boosts)
        target_scores = (x * target_vectors).sum(1) + target_biases
        columns = to_device(rivals.columns(targets), device)
        return scores.scatter_(1, columns[:, None], target_scores[:, None].to(scores.dtype))


class BiLstm(nn.LSTM):
    """Two bidirectional layers, together as wide as the encoder: 768 for base, as in the paper."""

    def __init__(self, input_size: int, config: EncoderConfig) -> None:
        super().__init__(input_size, config.hidden_size // 2, num_layers=2, bidirectional=True)
        # From torch's own start, little of the input gets through both layers, and learning stalls.
        for name, weight in self.named_parameters():
            if name.startswith("weight_ih"):
                strength = 1.0 if name.startswith("weight_ih_l0") else _LSTM_OUTPUT
                nn.init.normal_(weight, std=weight.shape[1] ** -0.5 / strength)

    def over_sequences(self, x: Tensor, row_offsets: Array) -> Tensor:
        counts = [count for count in np.diff(row_offsets).tolist() if count]
        if not counts:
            return x.new_zeros(0, 2 * self.hidden_size)
        # Packing the row numbers gives the time-major order, and one gather applies it.
        order = rnn.pack_sequence(list(torch.arange(len(x)).split(counts)), enforce_sorted=False)
        rows = to_device(order.data, x.device)
        # Autocast would pick fp16 for cuDNN's kernel, whatever the run's own precision.
        with torch.autocast(x.device.type, enabled=False):
            mixed, _ = self(rnn.PackedSequence(x.index_select(0, rows).float(), order.batch_sizes))
        return torch.index_select(mixed.data, 0, rows.argsort())

    def final_states(self, mixed: Tensor, row_offsets: Array) -> Tensor:
        forward, backward = mixed.chunk(2, dim=1)
        ends = take_rows(forward, row_offsets[1:] - 1), take_rows(backward, row_offsets[:-1])
        return torch.cat(ends, 1)
