"""The arithmetic of a training pass. Weights, gradients and Adam stay in float32 in every case."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from bertie.errors import InputError, TrainingError
from bertie.model.config import EncoderConfig
from bertie.nn.encoder import Encoder
from bertie.nn.kernels.selfcheck import fault, passes, require_close, with_gradients
from bertie.nn.packed import pack
from bertie.notes import warn
from bertie.settings import Precision

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES = {"fp32": torch.float32, **_HALVES}
_SAMPLE = EncoderConfig.of_size("tiny", vocab_size=64, initializer_range=0.05)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    half = _HALVES.get(precision)
    return nullcontext() if half is None else torch.autocast(device.type, half)


def pick_precision(wanted: Precision, device: torch.device) -> Precision:
    """`auto` is bf16 on a CUDA card that has it, fp16 on an older one, and otherwise fp32."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if wanted == "auto":
        wanted = "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    if wanted == "bf16" and device.type == "cuda" and capability < (8, 0):
        raise InputError("This GPU has no bf16. Use --precision=fp16 or fp32.")
    if device.type != "cpu":
        return checked_precision(wanted, device)
    if wanted != "fp32" and not (wanted == "bf16" and _cpu_has_bf16()):
        warn(f"This CPU has no fast {wanted}, so --precision=fp32 would be much quicker.")
    return wanted


@cache
def checked_precision(wanted: Precision, device: torch.device) -> Precision:
    """`wanted`, if a small encoder on `device` agrees in it with float32 on the CPU."""
    if wanted != "fp32" and passes(wanted, "fp32", partial(_check, wanted, device), device):
        return wanted
    if cause := fault(partial(_check, "fp32", device), device):
        raise TrainingError(
            f"{device} failed its self-check ({cause}). Update torch, or use --device=cpu."
        )
    return "fp32"


def _check(precision: str, device: torch.device) -> None:
    plain = Encoder(_SAMPLE).eval()
    fast = copy.deepcopy(plain).to(device)
    batch = pack(torch.randint(64, (3, 40)), torch.arange(40) < torch.tensor([[40], [3], [17]]))
    with autocast(device, precision):
        states = fast(batch.to(device)).float()
    found = with_gradients(states, [fast.layer(1).query.weight])
    expected = with_gradients(plain(batch), [plain.layer(1).query.weight])
    require_close(found, expected, 1e-2 if precision == "fp32" else 0.08)


def _cpu_has_bf16() -> bool:
    # Private, and absent from builds without oneDNN.
    is_supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    return bool(is_supported())
