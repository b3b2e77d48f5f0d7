"""Muon (Jordan et al., 2024) for convolutions that feed a BatchNorm, and AdamW for all other weights.

A weight whose gradient is exactly zero counts as idle, and keeps its value and its momentum. That leaves the unused
part of a sliced weight alone, and lets a step be skipped with no wait for the device.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

ADAM_SHARE = 0.05  # AdamW's learning rate, as a share of Muon's.
_QUINTIC = 3.4445, -4.775, 2.0315  # Jordan's coefficients for the Newton-Schulz iteration.
_ITERATIONS = 3
_BETAS, _EPS = (0.9, 0.999), 1e-8
_LEAST_ACTIVE = 0.1  # Of a filter's squared norm, kept for its active part however large the idle part is.
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def normalised_filters(model: nn.Module) -> set[nn.Parameter]:
    """The weights of the convolutions whose next layer with weights is a BatchNorm, so that their scale is free."""
    layers = [module for module in model.modules() if next(module.parameters(recurse=False), None) is not None]
    return {
        layer.weight
        for layer, after in pairwise(layers)
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and isinstance(layer.weight, nn.Parameter)
        and isinstance(after, _NORMS)
    }


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each matrix in a stack near 1. A row or column of zeros stays so."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _QUINTIC
    x = nn.functional.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class ConvMuon(Optimizer):
    """Takes orthogonalised steps on unit-norm filters in the groups marked `"muon": True`, and AdamW's in the rest."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, momentum: float, weight_decay: float) -> None:
        # "fused" tells the trainer that, like PyTorch's fused optimizers, this one skips a step by `found_inf`.
        super().__init__(groups, dict(lr=lr, momentum=momentum, weight_decay=weight_decay, muon=False, fused=True))  # noqa: C408

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            # Weights of one shape step as one stack: a GPU would otherwise wait for thousands of small launches.
            stacks = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    stacks[weight.shape].append(weight)
            for weights in stacks.values():
                self._step(weights, group)
        return loss

    def _step(self, weights: Sequence[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["moments"] = weight.new_zeros(1 if group["muon"] else 3, *weight.shape)
        kept = [self.state[weight]["moments"] for weight in weights]
        values, gradients, moments = map(torch.stack, (tuple(weights), [weight.grad for weight in weights], kept))
        active = gradients != 0
        if (overflowed := vars(self).get("found_inf")) is not None:
            active &= overflowed == 0
        rule = _muon if group["muon"] else _adamw
        new_values, new_moments = rule(values, gradients, moments, active, group)
        new_values, new_moments = new_values.where(active, values), new_moments.where(active[:, None], moments)
        torch._foreach_copy_([*weights, *kept], [*new_values.unbind(), *new_moments.unbind()])


def _muon(
    values: Tensor, gradients: Tensor, moments: Tensor, active: Tensor, group: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    momentum = gradients.add(moments[:, 0], alpha=group["momentum"])
    direction = orthogonalise(gradients.add(momentum, alpha=group["momentum"]).where(active, 0).flatten(2))
    # With unit norm, the learning rate is the angle by which a filter turns, and no weight decay is needed.
    used, idle = values.where(active, 0).flatten(2), values.where(~active, 0).flatten(2)
    norm = (1 - idle.square().sum(2, keepdim=True)).clamp(min=_LEAST_ACTIVE).sqrt()
    filters = nn.functional.normalize(used, dim=2) * norm
    return filters.sub(direction, alpha=group["lr"]).view(values.shape), momentum[:, None]


def _adamw(
    values: Tensor, gradients: Tensor, moments: Tensor, _active: Tensor, group: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    (first, second, steps), rate = moments.unbind(1), group["lr"] * ADAM_SHARE
    first, second, steps = first.lerp(gradients, 1 - _BETAS[0]), second.lerp(gradients**2, 1 - _BETAS[1]), steps + 1
    direction = first / (1 - _BETAS[0] ** steps) / ((second / (1 - _BETAS[1] ** steps)).sqrt() + _EPS)
    new = (values * (1 - rate * group["weight_decay"])).sub(direction, alpha=rate)
    return new, torch.stack([first, second, steps], 1)
