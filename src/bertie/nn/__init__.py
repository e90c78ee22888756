"""BERT as plain `torch.nn.Module`s, for people who write their own loop."""

from bertie.nn.encoder import Encoder
from bertie.nn.packed import Packed, pack

__all__ = ["Encoder", "Packed", "pack"]
