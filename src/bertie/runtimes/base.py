"""What every runtime offers. The table of them is in `inference/runners.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from bertie.batch import Array, Batch
from bertie.cpu import core_count
from bertie.model.config import EncoderConfig
from bertie.model.names import Tensors
from bertie.model.tokenizer import Tokenizer
from bertie.outputs import Output
from bertie.settings import InferenceSettings

Work = Callable[[], dict[str, Array]]

# Hidden values in a batch. Beyond this the products gain nothing, and the rest leaves the cache.
_BATCH_VALUES = 2**19
_MOST_ALWAYS_COPIED = 2**24  # weights; a copy of so few is not worth saving
_MOST_STREAMS = 16  # with more cores, a chunk of texts has too few batches to keep all busy


class Described(Protocol):
    """All of a model but its tensors, whether it is in a folder or in memory."""

    @property
    def name(self) -> str: ...
    @property
    def config(self) -> EncoderConfig: ...
    @property
    def tokenizer(self) -> Tokenizer: ...


class Runner(Protocol):
    """A model in one runtime: a batch in, named arrays out."""

    token_budget: int
    streams: int = 1  # how many batches it can run side by side
    is_apart: bool = False  # whether it works on a device, and so leaves the host free
    pads: bool = True  # whether a batch's short sequences cost as much as its longest

    def __call__(self, batch: Batch) -> dict[str, Array]: ...

    def on_one_core(self, batch: Batch) -> Work:
        """The batch's work, ready for a thread of its own."""
        return partial(self, batch)

    def settle(self) -> None:
        """Loads the model now and for good, so that its files and arrays are not needed again."""
        return

    def shrink(self) -> None:
        """After its next batch, it gives back any memory that it has kept for larger ones."""
        return


class Runtime(Protocol):
    """A module that builds runners."""

    def refusal(
        self, config: EncoderConfig, outputs: Sequence[Output], options: InferenceSettings
    ) -> str | None:
        """Why it cannot compute these outputs under these settings, if it cannot."""

    def build(
        self,
        model: Described,
        tensors: Tensors,
        outputs: Sequence[Output],
        options: InferenceSettings,
        is_intact: Callable[[], bool],
    ) -> Runner:
        """A runner. `is_intact` says whether the tensors, which may be mapped, are unchanged."""


def copies_weights(config: EncoderConfig, options: InferenceSettings) -> bool:
    """Whether to lay the weights out anew, which a few texts do not repay."""
    return options.prepack or config.dense_weights < _MOST_ALWAYS_COPIED


def cpu_token_budget(config: EncoderConfig) -> int:
    return min(_BATCH_VALUES // config.hidden_size, 4096)


def stream_count(threads: int | None) -> int:
    cores = core_count(threads)
    return cores if cores <= _MOST_STREAMS else 1
