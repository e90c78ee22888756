"""Choosing where to run, and how many tokens to run at once."""

import torch

from bertie.config import EncoderConfig
from bertie.errors import InputError

# What training keeps for each token of each layer, in bytes per unit of hidden size.
_ACTIVATION_BYTES = 80
_CPU_ACTIVATIONS = 800 * 2**20


def pick_device(name: str = "auto", precision: str = "fp32") -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU."""
    present = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    available = [kind for kind, count in present.items() if count]
    device = torch.device(available[0] if name == "auto" else name)
    if (device.index or 0) >= present[device.type]:
        raise InputError(
            f"This machine, or this build of torch, has no device {name!r}. "
            f"Use --device {' or '.join(available)}."
        )
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise InputError("This GPU has no bf16. Use --precision fp32.")
    return device


def token_budget(config: EncoderConfig, device: torch.device, checkpointing: bool = False) -> int:
    """The most tokens in one pass. It bounds memory, and changes no gradient."""
    room, most = _CPU_ACTIVATIONS, 4096
    if device.type == "cuda":
        room, most = torch.cuda.get_device_properties(device).total_memory // 4, 32768
    layers = config.num_hidden_layers
    # With checkpointing, one layer's activations are live, and the others keep only their input.
    per_token = config.hidden_size * (
        _ACTIVATION_BYTES + 4 * layers if checkpointing else _ACTIVATION_BYTES * layers
    )
    return max(512, min(room // per_token, most))
