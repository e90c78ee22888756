"""The time that a run has left, and how much arithmetic fits into it."""

import math
import time

from bertie.group import Group
from bertie.model.config import EncoderConfig

# For saving the model and writing its report.
_CLOSING_SHARE, _CLOSING_SECONDS = 0.12, (3.0, 30.0)
_TRAINING_EFFICIENCY = 0.5  # of the speed at which the same machine reads


class Clock:
    """A run's time limit. All of its processes read the main one's time, and so decide alike."""

    def __init__(self, minutes: float | None, group: Group) -> None:
        self.is_limited, self._group = minutes is not None, group
        self.speed = math.inf  # operations a second, once that has been measured
        seconds, (least, most) = 60 * (minutes or math.inf), _CLOSING_SECONDS
        self._end = time.perf_counter() + seconds - min(max(_CLOSING_SHARE * seconds, least), most)

    def left(self) -> float:
        """The seconds that remain for work."""
        if not self.is_limited:
            return math.inf
        return self._group.on_main(lambda: max(self._end - time.perf_counter(), 0.0))

    def seconds(self, operations: float) -> float:
        return operations / self.speed


def reading_cost(config: EncoderConfig, tokens: float) -> float:
    """The operations of one pass through the encoder."""
    return 2 * config.dense_weights * tokens


def training_cost(config: EncoderConfig, tokens: float, frozen: int = 0) -> float:
    """Training the layers above the `frozen` ones, in the operations that take as long to read."""
    trained_share = 1 - frozen / config.num_hidden_layers
    return 3 * trained_share * reading_cost(config, tokens) / _TRAINING_EFFICIENCY
