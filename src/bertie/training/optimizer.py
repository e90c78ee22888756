"""Adam with decoupled decay and clipping: the original's form, or with bias correction."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from bertie.training.plan import Plan


class Adam:
    """Runs torch's fused AdamW kernel over the trainable parameters of a module."""

    def __init__(self, module: nn.Module, plan: Plan) -> None:
        self._plan = plan
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.means = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.squares = {name: torch.zeros_like(p) for name, p in self.parameters.items()}

    @torch.no_grad()
    def update(self, step: int, rate: float) -> float:
        """Applies and clears the gradients. Returns their norm; if not finite, nothing changed."""
        plan = self._plan
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        norm = _norm(list(gradients.values()))
        if math.isfinite(norm):
            excess = max(norm / plan.clip_norm, 1.0) if plan.clip_norm else 1.0
            # Biases and LayerNorm, which do not decay, are exactly the vectors.
            matrices = {name: g for name, g in gradients.items() if g.ndim > 1}
            vectors = {name: g for name, g in gradients.items() if g.ndim <= 1}
            self._apply(matrices, step, rate, plan.weight_decay, excess)
            self._apply(vectors, step, rate, 0.0, excess)
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def _apply(
        self, gradients: dict[str, Tensor], step: int, rate: float, decay: float, excess: float
    ) -> None:
        if not gradients:
            return
        plan, epsilon = self._plan, self._plan.epsilon
        if not plan.bias_correction:
            # The kernel always corrects. These changes cancel that, and keep rate * decay.
            root = math.sqrt(1 - plan.beta2 ** (step + 1))
            factor = (1 - plan.beta1 ** (step + 1)) / root
            rate, decay, epsilon = rate * factor, decay / factor, epsilon / root
        device = next(iter(gradients.values())).device
        fused = device.type in ("cpu", "cuda")
        if not fused:
            for gradient in gradients.values():
                gradient.div_(excess)
        counters = torch.full((len(gradients),), float(step), device=device if fused else "cpu")
        adamw(
            [self.parameters[name] for name in gradients],
            list(gradients.values()),
            [self.means[name] for name in gradients],
            [self.squares[name] for name in gradients],
            [],
            list(counters.unbind()),
            fused=fused,
            # Clipping inside the kernel saves a pass over every gradient.
            grad_scale=torch.tensor(excess, device=device) if fused and excess > 1 else None,
            amsgrad=False,
            beta1=plan.beta1,
            beta2=plan.beta2,
            lr=rate,
            weight_decay=decay,
            eps=epsilon,
            maximize=False,
        )


def _norm(gradients: list[Tensor]) -> float:
    if not gradients:
        return 0.0
    if not gradients[0].is_cpu:
        return float(nn.utils.get_total_norm(gradients))
    # On a CPU the dot product is several times quicker than torch's norm.
    flat = [gradient.reshape(-1) for gradient in gradients]
    return math.sqrt(sum(float(values @ values) for values in flat))
