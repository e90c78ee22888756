"""Fast paths prove themselves against a plain form before they are trusted."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bertie.nn.device import seeded
from bertie.notes import warn


class MismatchError(Exception):
    pass


def fault(check: Callable[[], None], device: torch.device) -> str | None:
    """What `check` raises, if anything. The caller's randomness is not disturbed."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), seeded(device, 0):
            check()
    except Exception as error:  # an untried kernel can fail in any way
        return next(iter(str(error).strip().splitlines()), type(error).__name__)
    return None


def passes(name: str, fallback: str, check: Callable[[], None], device: torch.device) -> bool:
    if cause := fault(check, device):
        warn(f"{name} failed its self-check on {device} ({cause}). Using {fallback} instead.")
    return cause is None


def require_close(fast: Sequence[Tensor], plain: Sequence[Tensor], tolerance: float) -> None:
    """Each error is relative to the size of the whole plain tensor."""
    for ours, expected in zip(fast, plain, strict=True):
        ours, expected = (x.detach().cpu().double() for x in (ours, expected))
        error = float((ours - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise MismatchError(f"it is off by {error:.1%}")


def with_gradients(result: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A result, and the gradients of one fixed projection of it."""
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return [result, *torch.autograd.grad(result, inputs, upstream.to(result))]
