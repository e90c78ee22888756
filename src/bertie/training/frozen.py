"""Running frozen layers once for a whole run, rather than once an epoch or once a fold."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bertie.batch import TokenSequence
from bertie.files import unwritable
from bertie.nn.frozen import FrozenStates
from bertie.nn.network import Network
from bertie.notes import note
from bertie.training.run import Run


@contextmanager
def stored_states(
    network: Network, frozen: int, sequences: Sequence[TokenSequence], budget: int, run: Run
) -> Iterator[FrozenStates | None]:
    """What the lowest `frozen` layers make of the sequences, if the disk has room for it.

    It serves any network with those layers, until the block ends. Each process has its own store.
    """
    network.freeze_below(frozen)
    depths = sorted({min(depth, frozen) for depth in network.depths_read})
    values = network.encoder.config.hidden_size * len(depths) * sum(map(len, sequences))
    if (size := 4 * values * run.group.size) > shutil.disk_usage(run.out).free / 2:
        note(
            f"The frozen layers run in every epoch: {run.out} has no room for {size / 1e9:.1f} GB."
        )
        yield None
        return
    # Beside the model, since the system's own temporary folder may be held in memory.
    with tempfile.TemporaryFile(dir=run.out) as file:
        try:
            states = FrozenStates(network.to(run.device).encoder, depths, sequences, budget, file)
        except OSError as error:
            raise unwritable(run.out, error) from error
        yield states
