"""Running frozen layers once for a whole run, or for several, rather than once an epoch."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from bertie.batch import TokenSequence
from bertie.files import unwritable
from bertie.nn.frozen import FrozenStates
from bertie.nn.network import Network
from bertie.notes import note
from bertie.training.run import Run, digest, digest_of_text

# For each set of sequences: a digest of the last encoder that read it, and all that one's states.
_shared: ContextVar[dict[str, tuple[str, FrozenStates]] | None] = ContextVar("shared", default=None)


@contextmanager
def shared_states() -> Iterator[None]:
    """Within it, runs with the same wholly frozen encoder and texts compute their features once."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def stored_states(
    network: Network, frozen: int, sequences: Sequence[TokenSequence], budget: int, run: Run
) -> FrozenStates | None:
    """What the lowest `frozen` layers make of the sequences, if the disk has room for it.

    It serves any network with those layers. Each process has its own store.
    """
    network.freeze_below(frozen)
    encoder, shared = network.encoder, _shared.get()
    depths = sorted({min(depth, frozen) for depth in network.depths_read})
    a_depth = 4 * encoder.config.hidden_size * sum(map(len, sequences)) * run.group.size
    room = shutil.disk_usage(run.out).free / 2

    def stored(depths: Sequence[int]) -> FrozenStates:
        # Beside the model, since the system's own temporary folder may be held in memory. The
        # file lasts for as long as it is mapped.
        with tempfile.TemporaryFile(dir=run.out) as file:
            try:
                return FrozenStates(encoder.to(run.device), depths, sequences, budget, file)
            except OSError as error:
                raise unwritable(run.out, error) from error

    if shared is not None and frozen == encoder.config.num_hidden_layers:
        texts = digest_of_text(sorted((s.ids.tobytes(), s.second_start) for s in sequences))
        layers = [x for name, x in encoder.state_dict().items() if not name.startswith("pooler")]
        model = digest_of_text([encoder.config, digest(x.numpy() for x in layers)])
        if texts in shared and shared[texts][0] == model:
            return shared[texts][1].only(depths)
        if (frozen + 1) * a_depth <= room:
            shared[texts] = model, stored(range(frozen + 1))
            return shared[texts][1].only(depths)
    if (size := len(depths) * a_depth) > room:
        note(
            f"The frozen layers run in every epoch: {run.out} has no room for {size / 1e9:.1f} GB."
        )
        return None
    return stored(depths)
