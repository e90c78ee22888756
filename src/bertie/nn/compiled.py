"""`torch.compile` for the part of a layer that treats each row alone.

A packed batch has any number of rows, and each new shape would be compiled afresh. So the rows are
padded to one of a few counts. Attention stays outside, where its lengths may vary freely.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bertie.nn.encoder import Encoder, Layer
from bertie.nn.kernels.selfcheck import MismatchError, passes, require_close, with_gradients
from bertie.nn.precision import autocast

_Compiled = Callable[[Layer, Tensor, Tensor], Tensor]

SMALLEST_BUCKET = 256
_MOST_SHAPES = 128


def bucket(rows: int) -> int:
    """The next of four counts to each doubling, which adds less than a quarter."""
    step = 1 << max(rows.bit_length() - 3, 0)
    return max(-(-rows // step) * step, SMALLEST_BUCKET)


@contextmanager
def compiled_layers(
    encoder: Encoder, precision: str = "fp32", backend: str = "inductor"
) -> Iterator[bool]:
    """Compiles training passes within the block. Gives whether the self-check passed."""
    function = torch.compile(Layer.after_attention, dynamic=False, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES):
        check, device = partial(_check, function, encoder, precision), encoder.pooler.weight.device
        is_sound = passes("torch.compile", "uncompiled layers", check, device)
        layers = [layer for layer in encoder.layers if isinstance(layer, Layer)]
        if is_sound:
            for layer in layers:
                vars(layer)["after_attention"] = partial(_after_attention, function, layer)
        try:
            yield is_sound
        finally:
            for layer in layers:
                vars(layer).pop("after_attention", None)


def _after_attention(function: _Compiled, layer: Layer, x: Tensor, attended: Tensor) -> Tensor:
    if not layer.training or len(x) < SMALLEST_BUCKET:
        return Layer.after_attention(layer, x, attended)
    return _padded(function, layer, x, attended)


def _padded(function: _Compiled, layer: Layer, x: Tensor, attended: Tensor) -> Tensor:
    padding = (0, 0, 0, bucket(len(x)) - len(x))
    return function(layer, functional.pad(x, padding), functional.pad(attended, padding))[: len(x)]


def _check(function: _Compiled, encoder: Encoder, precision: str) -> None:
    config, device = encoder.config, encoder.pooler.weight.device
    layer = Layer(config).to(device).eval()
    shape = (SMALLEST_BUCKET + 9, config.hidden_size)
    x, attended = (torch.randn(shape, device=device, requires_grad=True) for _ in range(2))
    inputs = [x, attended, layer.expand.weight]
    with autocast(device, precision):
        plain, fast = layer.after_attention(x, attended), _padded(function, layer, x, attended)
        # Dropout makes another graph, which has no equal to compare with, but must compile.
        dropped = _padded(function, layer.train(), x, attended)
    tolerance = 1e-2 if precision == "fp32" else 5e-2
    require_close(with_gradients(fast, inputs), with_gradients(plain, inputs), tolerance)
    if not all(tensor.isfinite().all() for tensor in with_gradients(dropped, inputs)):
        raise MismatchError("with dropout it is not finite")
