"""The torch runner: a batch in, named arrays out."""

import torch

from bertie.batch import Array, Batch
from bertie.errors import BatchTooLargeError
from bertie.nn.device import free_cached_memory, is_out_of_memory, token_budget
from bertie.nn.network import Network


class TorchRunner:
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
