"""Adam with decoupled decay and clipping: the original's form, or with bias correction."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from bertie.nn.kernels.selfcheck import passes, require_close
from bertie.training.plan import Plan


class Adam:
    """Runs torch's AdamW kernel, fused where it can be, over a module's trainable parameters."""

    def __init__(self, module: nn.Module, plan: Plan, fused: bool | None = None) -> None:
        self._plan = plan
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.means = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.squares = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self._device = next(module.parameters()).device
        self._fused = _can_fuse(self._device) if fused is None else fused

    @torch.no_grad()
    def update(self, step: int, rate: float, loss_scale: float = 1.0) -> Tensor:
        """Applies and clears the gradients. Returns their norm; if not finite, nothing changed.

        On CUDA the norm stays on the device, so that the host need not wait.
        """
        plan = self._plan
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        norm = _norm(list(gradients.values()), self._device) / loss_scale
        excess = (norm / plan.clip_norm).clamp(min=1) if plan.clip_norm else torch.ones_like(norm)
        # Biases and LayerNorm, which do not decay, are exactly the vectors.
        matrices = {name: g for name, g in gradients.items() if g.ndim > 1}
        vectors = {name: g for name, g in gradients.items() if g.ndim <= 1}
        for part, decay in ((matrices, plan.weight_decay), (vectors, 0.0)):
            self._apply(part, step, rate, decay, excess * loss_scale, ~norm.isfinite())
        self.clear()
        return norm

    def clear(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def _apply(
        self,
        gradients: dict[str, Tensor],
        step: int,
        rate: float,
        decay: float,
        divisor: Tensor,
        overflowed: Tensor,
    ) -> None:
        fused = self._fused
        if not gradients or (not fused and overflowed):
            return
        plan, epsilon = self._plan, self._plan.epsilon
        if not plan.bias_correction:
            # The kernel always corrects. These changes cancel that, and keep rate * decay.
            root = math.sqrt(1 - plan.beta2 ** (step + 1))
            factor = (1 - plan.beta1 ** (step + 1)) / root
            rate, decay, epsilon = rate * factor, decay / factor, epsilon / root
        if not fused:
            for gradient in gradients.values():
                gradient.div_(divisor)
        steps = torch.full((len(gradients),), float(step), device=self._device if fused else "cpu")
        adamw(
            [self.parameters[name] for name in gradients],
            list(gradients.values()),
            [self.means[name] for name in gradients],
            [self.squares[name] for name in gradients],
            [],
            list(steps.unbind()),
            fused=fused,
            # Dividing inside the kernel saves a pass over every gradient.
            grad_scale=divisor if fused and not (divisor.is_cpu and divisor == 1) else None,
            found_inf=overflowed.float() if fused else None,
            amsgrad=False,
            beta1=plan.beta1,
            beta2=plan.beta2,
            lr=rate,
            weight_decay=decay,
            eps=epsilon,
            maximize=False,
        )


def _norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    if device.type != "cpu":
        return nn.utils.get_total_norm(gradients).to(device)
    # On a CPU the dot product is several times quicker than torch's norm.
    flat = [gradient.reshape(-1) for gradient in gradients]
    return torch.tensor(math.sqrt(sum(float(values @ values) for values in flat)))


@cache
def _can_fuse(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type == "cpu"
    return passes("Fused Adam", "the unfused form", lambda: check_fused(device), device)


def check_fused(device: torch.device) -> None:
    """Steps that are clipped, scaled and skipped, with and without the fused kernel."""
    plan = Plan(steps=4, lr=0.1, batch_size=1, seed=0, token_budget=1)
    gradients, results = torch.randn(4, 8, 8, device=device), []
    for fused in (True, False):
        module = nn.Linear(8, 8, bias=False, device=device)
        nn.init.ones_(module.weight)
        optimizer = Adam(module, plan, fused)
        for step, size in enumerate((100.0, 0.01, math.inf, 1.0)):
            module.weight.grad = size * gradients[step]
            optimizer.update(step, plan.lr, loss_scale=4.0)
        results.append([module.weight - 1, optimizer.squares["weight"]])
    require_close(results[0], results[1], 1e-3)
