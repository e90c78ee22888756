"""The torch runner: a batch in, named arrays out."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from bertie.batch import Array, Batch
from bertie.errors import BatchTooLargeError
from bertie.model.config import EncoderConfig
from bertie.model.names import Tensors
from bertie.nn.device import free_cached_memory, is_out_of_memory, pick_device, token_budget
from bertie.nn.heads import sequence_means
from bertie.nn.network import Network
from bertie.nn.precision import autocast, pick_precision
from bertie.outputs import Output
from bertie.runtimes.base import Described, Runner
from bertie.settings import InferenceSettings


def refusal(
    config: EncoderConfig, outputs: Sequence[Output], options: InferenceSettings
) -> str | None:
    return "--int8 does not run on torch. Leave it out." if options.int8 else None


def build(
    model: Described,
    tensors: Tensors,
    outputs: Sequence[Output],
    options: InferenceSettings,
    is_intact: Callable[[], bool],
) -> Runner:
    device = pick_device(options.device)
    precision = options.precision if options.is_half else "fp32"
    if device.type != "cpu" or options.is_half:
        precision = pick_precision(precision, device)
    copies = {name: tensor.copy() for name, tensor in tensors.items()}
    network = Network.from_tensors(model.config, outputs, copies, model.name)
    return TorchRunner(network.to(device).eval(), precision=precision)


class TorchRunner(Runner):
    def __init__(
        self, network: Network, budget: int | None = None, precision: str = "fp32"
    ) -> None:
        self.network, self._precision = network, precision
        self.is_apart = network.device.type != "cpu"
        config = network.encoder.config
        predicts_all = config.causal and any(o.mixer == "transform" for o in network.outputs)
        self.token_budget = budget or token_budget(config, network.device, False, predicts_all)

    def __call__(self, batch: Batch) -> dict[str, Array]:
        if self.network.training:
            self.network.eval()
        try:
            outputs = self._outputs(batch, self._precision)
            is_half = self._precision in ("bf16", "fp16")
            has_overflowed = is_half and not all(np.isfinite(x).all() for x in outputs.values())
            return self._outputs(batch, "fp32") if has_overflowed else outputs
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        free_cached_memory(self.network.device)
        raise BatchTooLargeError(
            f"The device ran out of memory on {len(batch.ids):,} tokens. Use a lower --max-length, "
            "a smaller model or --device=cpu."
        )

    def _outputs(self, batch: Batch, precision: str) -> dict[str, Array]:
        with torch.inference_mode(), autocast(self.network.device, precision):
            values = self.network(batch)
            # Copying every token's state from a device would take longer than computing it.
            for output in self.network.outputs:
                if output.is_averaged and self.is_apart:
                    values[output.name] = sequence_means(
                        values[output.name], batch.row_offsets[output.name]
                    )
            return {name: x.float().cpu().numpy() for name, x in values.items()}
