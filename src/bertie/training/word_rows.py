"""Training only the rows of the word table that the data can reach.

A row that is never looked up has no gradient, so Adam leaves it alone and only weight decay
touches it. Most rows are like that in fine-tuning, and the table is most of a small model.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertie.batch import TokenSequence
from bertie.nn.encoder import Encoder


class _NarrowTable(nn.Module):
    def __init__(self, table: Tensor, used: Tensor) -> None:
        super().__init__()
        # The last row, of ones, is never looked up: it records the decay of all the rest.
        self.weight = nn.Parameter(torch.cat([table[used], torch.ones_like(table[:1])]))
        # Any other id points outside the table, and so fails loudly.
        slots = torch.full((len(table),), len(self.weight), device=table.device)
        self.slots = nn.Buffer(slots, persistent=False)
        self.slots[used] = torch.arange(len(used), device=table.device)

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(self.slots[ids], self.weight)


@contextmanager
def narrowed_word_table(encoder: Encoder, sequences: Iterable[TokenSequence]) -> Iterator[None]:
    """Within the block the encoder knows only these words. After it, as if it had known all."""
    full = encoder.embeddings.words
    table = full.get_parameter("weight")
    if not table.requires_grad:
        yield
        return
    seen = np.zeros(len(table), dtype=bool)
    for sequence in sequences:
        seen[sequence.ids] = True
    used = torch.from_numpy(np.flatnonzero(seen)).to(table.device)
    narrow = encoder.embeddings.words = _NarrowTable(table.detach(), used)
    try:
        yield
    finally:
        with torch.no_grad():
            rows = narrow.weight.to(table.device)
            table.mul_(rows[-1])
            table[used] = rows[:-1]
        encoder.embeddings.words = full.to(narrow.weight.device)  # the network may have moved
