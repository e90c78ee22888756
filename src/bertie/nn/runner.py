"""The torch runner: a batch in, named arrays out."""

from collections.abc import Callable, Sequence

import torch

from bertie.batch import Array, Batch
from bertie.errors import BatchTooLargeError
from bertie.model.config import EncoderConfig
from bertie.model.names import Tensors
from bertie.nn.device import free_cached_memory, is_out_of_memory, pick_device, token_budget
from bertie.nn.network import Network
from bertie.nn.precision import checked_precision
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
    if device.type != "cpu":
        checked_precision("fp32", device)
    copies = {name: tensor.copy() for name, tensor in tensors.items()}
    network = Network.from_tensors(model.config, outputs, copies, model.name)
    return TorchRunner(network.to(device).eval())


class TorchRunner(Runner):
    def __init__(self, network: Network, budget: int | None = None) -> None:
        self.network = network
        config = network.encoder.config
        predicts_all = config.causal and any(o.mixer == "transform" for o in network.outputs)
        self.token_budget = budget or token_budget(config, network.device, False, predicts_all)

    def __call__(self, batch: Batch) -> dict[str, Array]:
        if self.network.training:
            self.network.eval()
        try:
            with torch.inference_mode():
                return {name: x.float().cpu().numpy() for name, x in self.network(batch).items()}
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        free_cached_memory(self.network.device)
        raise BatchTooLargeError(
            f"The device ran out of memory on {len(batch.ids):,} tokens. Use a lower --max-length, "
            "a smaller model or --device cpu."
        )
