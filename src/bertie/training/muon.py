"""Muon (Jordan et al. 2024): momentum whose every direction takes a step of the same size."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.95
_ITERATION = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_AS_ADAM = 0.2  # times the root of the longer side, a step is as large as Adam's (Liu et al. 2025)


def muon_update(
    weights: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    means: Mapping[str, Tensor],
    rate: float,
    decay: float,
) -> None:
    """Matrices of one shape are orthogonalised together."""
    alike: dict[torch.Size, list[str]] = defaultdict(list)
    for name, gradient in gradients.items():
        means[name].lerp_(gradient, 1 - _MOMENTUM)
        alike[gradient.shape].append(name)
    for shape, names in alike.items():
        ahead = torch.stack([gradients[name].lerp(means[name], _MOMENTUM) for name in names])
        for name, step in zip(names, orthogonalised(ahead), strict=True):
            weights[name].mul_(1 - rate * decay).sub_(
                step, alpha=rate * _AS_ADAM * max(shape) ** 0.5
            )


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values brought near to 1, by Newton and Schulz's iteration."""
    is_tall, (a, b, c) = matrices.shape[1] > matrices.shape[2], _ITERATION
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
