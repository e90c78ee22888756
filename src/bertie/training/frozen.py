"""Running frozen layers once for a whole run, rather than once an epoch."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bertie.batch import TokenSequence
from bertie.files import unwritable
from bertie.nn.frozen import FrozenStates
from bertie.nn.network import Network
from bertie.notes import note


@contextmanager
def reused_states(
    network: Network,
    frozen: int,
    sequences: Sequence[TokenSequence],
    budget: int,
    folder: Path,
    copies: int,
) -> Iterator[None]:
    """Within the block the network knows only these sequences, and skips `frozen` layers.

    `copies` processes each keep a store of their own.
    """
    read = network.depths_read
    depths = sorted({min(depth, frozen) for depth in read})
    size = 4 * copies * network.encoder.config.hidden_size * len(depths) * sum(map(len, sequences))
    if frozen and size > shutil.disk_usage(folder).free / 2:
        note(f"The frozen layers run in every epoch: {folder} has no room for {size / 1e9:.1f} GB.")
        frozen = 0
    if not frozen:
        yield
        return
    # Beside the model, since the system's own temporary folder may be held in memory.
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            network.frozen_states = FrozenStates(network.encoder, depths, sequences, budget, file)
        except OSError as error:
            raise unwritable(folder, error) from error
        try:
            yield
        finally:
            network.frozen_states = None
