"""Keeping the best weights, and noticing when validation has stalled."""

from collections.abc import Mapping

import torch
from torch import Tensor


class BestWeights:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self.weights: dict[str, Tensor] = {}
        self.merit: float | None = None
        self.step = 0
        self.stalled = 0  # validations since the last gain

    def offer(self, step: int, merit: float) -> None:
        self.stalled = 0 if self.merit is None or merit > self.merit else self.stalled + 1
        # A small validation set ties often, and the longer-trained of two equals is the safer.
        if self.merit is None or merit >= self.merit:
            self.merit, self.step = merit, step
            self.weights.clear()
            for name, parameter in self._parameters.items():
                self.weights[name] = parameter.detach().to("cpu", copy=True)

    @torch.no_grad()
    def restore(self) -> None:
        for name, weight in self.weights.items():
            self._parameters[name].copy_(weight)
