"""An encoder with the heads that a task declares, built from stored tensors."""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from bertie.batch import Array, Batch
from bertie.model.config import EncoderConfig
from bertie.model.names import POOLER, Tensors
from bertie.model.weights import check_tensors
from bertie.nn.encoder import Encoder, take_rows
from bertie.nn.frozen import FrozenStates
from bertie.nn.heads import Head
from bertie.nn.packed import Packed
from bertie.nn.parts import Pooler, initialise
from bertie.outputs import Output


class Network(nn.Module):
    """A batch in, one tensor for each output out."""

    def __init__(self, encoder: Encoder, outputs: Sequence[Output]) -> None:
        super().__init__()
        self.encoder = encoder
        self.outputs = tuple(outputs)
        self.heads = nn.ModuleDict({o.name: Head(o, encoder.config) for o in outputs})
        self.uses_pooler = any(map(encoder.config.uses_pooler, outputs))
        self.frozen_states: FrozenStates | None = None
        self._stores_pooler = True

    @classmethod
    def from_tensors(
        cls,
        config: EncoderConfig,
        outputs: Sequence[Output],
        tensors: Mapping[str, Array],
        model_name: str,
        may_be_new: Collection[str] = (),
    ) -> Self:
        """Adopts `tensors` without copying. Only names under `may_be_new` may be absent."""
        with torch.device("meta"):
            encoder = Encoder(config)
        encoder.pooler = Pooler(config)
        initialise(encoder.pooler, config.initializer_range)
        network = cls(encoder, outputs)
        network._stores_pooler = network.uses_pooler or POOLER + "weight" in tensors

        optional = (*may_be_new, *(() if network.uses_pooler else (POOLER,)))
        shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
        check_tensors(shapes, tensors, optional, model_name, config)
        found = {name: tensors[name] for name in shapes if name in tensors}
        for output in outputs:
            _rescale(found, output.name, 1 / output.scale, -output.shift / output.scale)
        adopted = {name: torch.from_numpy(array) for name, array in found.items()}
        network.load_state_dict(adopted, strict=False, assign=True)
        return network

    def to_tensors(self) -> Tensors:
        """What a folder stores. A pooler that was neither loaded nor trained is left out."""
        tensors = {
            name: tensor.cpu().numpy()
            for name, tensor in self.state_dict().items()
            if self._stores_pooler or not name.startswith(POOLER)
        }
        for output in self.outputs:
            _rescale(tensors, output.name, output.scale, output.shift)
        return tensors

    @property
    def device(self) -> torch.device:
        return self.encoder.pooler.weight.device

    @property
    def depths_read(self) -> set[int]:
        depth = self.encoder.config.depth
        return {depth(layer) for output in self.outputs for layer in output.layers}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        packed = Packed.of_batch(batch).to(self.device)
        reads = [self.encoder.config.rows_read(output, batch) for output in self.outputs]
        rows = np.unique(np.concatenate([output_rows for output_rows, _ in reads]))
        layers = sorted({layer for output in self.outputs for layer in output.layers})
        known = self.frozen_states.of(batch, self.device) if self.frozen_states else None
        hidden = self.encoder.hidden_states(packed, layers, rows, known)
        states, results = dict(zip(layers, hidden, strict=True)), {}
        for output, (output_rows, offsets) in zip(self.outputs, reads, strict=True):
            among = None if len(output_rows) == len(rows) else np.searchsorted(rows, output_rows)
            read = [take_rows(states[layer], among) for layer in output.layers]
            results[output.name] = self.heads[output.name](read, offsets, self.encoder, batch)
        return results

    def freeze_unused(self) -> None:
        """Weights that no output depends on are carried along unchanged."""
        top = max(self.depths_read)
        used = {self.encoder.layer(depth) for depth in range(1, top + 1)}
        for layer in set(self.encoder.layers) - used:
            layer.requires_grad_(False)
        if top < self.encoder.config.num_hidden_layers:
            self.encoder.final_norm.requires_grad_(False)
        if not self.uses_pooler:
            self.encoder.pooler.requires_grad_(False)

    def freeze_below(self, layers: int) -> None:
        """Freezes the embeddings and the lowest `layers` layers. 0 freezes nothing."""
        for module in [self.encoder.embeddings, *self.encoder.layers][: layers and layers + 1]:
            module.requires_grad_(False)
        if layers and self.encoder.relative_bias is not None:  # the frozen layers read it too
            self.encoder.relative_bias.requires_grad_(False)
        if layers == self.encoder.config.num_hidden_layers:
            self.encoder.final_norm.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # A frozen part is a fixed feature extractor, so it does not drop out.
        for module in (self.encoder.embeddings, *self.encoder.layers):
            if not any(parameter.requires_grad for parameter in module.parameters()):
                module.eval()
        return self


def _rescale(tensors: Tensors, head: str, scale: float, shift: float) -> None:
    weight, bias = f"heads.{head}.projection.weight", f"heads.{head}.projection.bias"
    if (scale, shift) != (1, 0) and weight in tensors:
        tensors[weight] = tensors[weight] * np.float32(scale)
        tensors[bias] = tensors[bias] * np.float32(scale) + np.float32(shift)
