"""Choosing where to run, how many tokens to run at once, and with what randomness."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from bertie.errors import InputError
from bertie.model.config import EncoderConfig
from bertie.notes import note

# What training keeps for each token of each layer, in bytes per unit of hidden size.
_ACTIVATION_BYTES = 80
_CPU_ACTIVATIONS = 800 * 2**20


def pick_device(name: str = "auto") -> torch.device:
    """The device of a name. `auto` takes CUDA, then MPS, then the CPU."""
    present = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    available = [kind for kind, count in present.items() if count]
    if name == "auto":
        name = next(kind for kind in available if kind == "cpu" or _works(kind))
    device = torch.device(name)
    if (device.index or 0) >= present[device.type]:
        raise InputError(
            f"This machine, or this build of torch, has no device {name!r}. "
            f"Use --device={' or '.join(available)}."
        )
    return device


@cache
def _works(kind: str) -> bool:
    """Whether torch can use it. A card that is too old or too new shows that only when used."""
    try:
        square = torch.ones(2, 2, device=kind)
        float((square @ square).sum())
    except (RuntimeError, AssertionError) as error:
        cause = next(iter(str(error).splitlines()), "")
        note(f"This build of torch cannot use the {kind} device ({cause}), so the CPU is used.")
        return False
    return True


def needs_trial(device: torch.device) -> bool:
    """Whether a job must prove itself on the device, which may lack one of its operations."""
    return device.type != "cpu"


def needs_alignment(device: torch.device) -> bool:
    """Whether its quick products need round sizes, as tensor cores do."""
    return device.type == "cuda"


def product_speed(device: torch.device, dtype: torch.dtype, size: int = 4096) -> float:
    """The operations a second of one large matrix product, at the best of a few tries."""
    square, seconds = torch.full((size, size), 1 / size, device=device, dtype=dtype), []
    for _ in range(8):
        started = time.perf_counter()
        float((square @ square)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether the device ran out of memory. MPS has no error of its own for it."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def free_cached_memory(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.empty_cache()
    else:
        torch.cuda.empty_cache()


def token_budget(
    config: EncoderConfig,
    device: torch.device,
    checkpointing: bool = False,
    selected_share: float = 0,
    splits_cost: bool = False,
) -> int:
    """The most tokens in one pass. It bounds memory, and changes no gradient.

    `selected_share` of the tokens are scored against the whole vocabulary. If `splits_cost`, a step
    in several passes is run twice, so a pass may take more memory.
    """
    room, most = (3 * _CPU_ACTIVATIONS, 16384) if splits_cost else (_CPU_ACTIVATIONS, 4096)
    if device.type == "cuda":
        # Weights, gradients and Adam's two averages come first. Half of the rest is a margin.
        state = 16 * (config.dense_weights + config.vocab_size * config.embedding_width)
        room, most = (torch.cuda.get_device_properties(device).total_memory - state) // 2, 65536
    layers = config.num_hidden_layers
    # With checkpointing, one layer's activations are live, and the others keep only their input.
    kept = _ACTIVATION_BYTES + 4 * layers if checkpointing else _ACTIVATION_BYTES * layers
    per_token = config.hidden_size * kept
    # A selected token's logits, their softmax and its gradient, in float32.
    per_token += round(12 * selected_share * config.vocab_size)
    return max(512, min(room // per_token, most))


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Randomness that depends on `keys` alone, leaving the caller's generators as they were."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        # Not torch.manual_seed, which would also reseed devices that are not forked.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield
