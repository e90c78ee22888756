"""What a task asks of the network, as plain data."""

from dataclasses import dataclass
from typing import Literal

Loss = Literal[
    "softmax", "softmaxes", "sigmoid", "squared", "group", "cosine", "contrastive", "cosent"
]
Mixer = Literal["pooler", "mean", "max", "transform", "bilstm", "pooled-bilstm"]
Combine = Literal["join", "sum", "weighted"]


@dataclass(frozen=True, kw_only=True)
class Output:
    """One named array: rows of some layers, combined, mixed, then projected.

    The rows are named by each sequence (`TokenSequence.rows`). Without a `size` there is no
    projection, and the hidden states are the output. The pooling mixers give one row for each
    sequence: the pooler from `[CLS]`, or as the config says; `mean` and `max` from the rows that it
    names; and the BiLSTM from its final state in each direction over the whole sequence.
    """

    name: str
    size: int | None = None
    layers: tuple[int, ...] = (-1,)
    combine: Combine = "join"
    mixer: Mixer | None = None
    dropout: bool = False
    loss: Loss | None = None
    # The projection learns (target - shift) / scale. Both are folded into it when it is saved.
    scale: float = 1.0
    shift: float = 0.0
    # Layers between the mixer and any projection: each one's width, bias and activation.
    dense: tuple[tuple[int, bool, str], ...] = ()
    share: float = 1.0  # what its loss is multiplied by
    temperature: float = 1.0  # what its logits are divided by, in the loss alone
    widths: tuple[int, ...] = ()  # shorter vectors that must work too, cut from its own
    parts: tuple[int, ...] = ()  # for `softmaxes`: the size of each, side by side
    is_averaged: bool = False  # over each sequence by its reader, so a runner may do that itself
    exported_name: str = "logits"  # another, where a program must not take it for the usual ones

    @property
    def compares_examples(self) -> bool:
        """Whether its loss needs all of a step's examples at once."""
        return self.loss in ("contrastive", "cosent")

    @property
    def has_bilstm(self) -> bool:
        return self.mixer in ("bilstm", "pooled-bilstm")
