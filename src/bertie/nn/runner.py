"""The torch runner: a batch in, named arrays out."""

import torch

from bertie.batch import Array, Batch
from bertie.nn.device import token_budget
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
        with torch.inference_mode():
            return {name: x.float().cpu().numpy() for name, x in self.network(batch).items()}
