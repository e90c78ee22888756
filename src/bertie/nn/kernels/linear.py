"""Dense layers. torch's default library, MKL, leaves AVX-512 unused on AMD CPUs; oneDNN does not.

The choice depends on the CPU and the shapes, never on a timing, so that runs repeat exactly.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertie.nn.kernels.selfcheck import passes, require_close, with_gradients

# oneDNN compiles a kernel for each new shape, which a smaller product does not repay.
_FEWEST_MULTIPLICATIONS = 2**25
# It also keeps each kernel. Rounding the rows up makes them few.
_ROW_MULTIPLE = 16


class Dense(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, by the quicker library."""
    suits = (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.ndim == 2
        and len(x) * weight.numel() >= _FEWEST_MULTIPLICATIONS
        and x.dtype == weight.dtype == torch.float32
        and weight.is_contiguous()
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.enabled
        and prefers_onednn()
    )
    return (OneDnnLinear.apply if suits else functional.linear)(x, weight, bias)


@cache
def prefers_onednn() -> bool:
    is_held_back = torch.backends.mkl.is_available() and _is_amd_with_avx512()
    return is_held_back and passes("oneDNN", "torch's own product", _check, torch.device("cpu"))


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(_rounded(x), weight, bias).resize_(len(x), len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), upstream = ctx.saved_tensors, _rounded(upstream)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        d_x = _product(upstream, weight.T)[: len(x)] if wants_x else None
        d_weight = d_bias = None
        if wants_weight or wants_bias:
            d_weight, d_bias = torch.mkldnn_linear_backward_weights(
                upstream.to_mkldnn(), _rounded(x).to_mkldnn(), weight, wants_bias
            )
        return d_x, d_weight if wants_weight else None, d_bias if wants_bias else None


def _rounded(x: Tensor) -> Tensor:
    extra = -len(x) % _ROW_MULTIPLE
    return torch.cat([x, x.new_zeros(extra, x.shape[1])]) if extra else x.contiguous()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Private: the public route would copy the weights into oneDNN's layout on every call.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _is_amd_with_avx512() -> bool:
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in cpu.get("cpu_name", "") and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _check() -> None:
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((70, 48), (90, 48), (90,))]
    fast, plain = OneDnnLinear.apply(*inputs), functional.linear(*inputs)
    require_close(with_gradients(fast, inputs), with_gradients(plain, inputs), 1e-5)
