"""Muon (Jordan et al., 2024) for convolutions that feed a BatchNorm, and AdamW for all other weights.

A weight whose gradient is exactly zero counts as idle, and keeps its value and its momentum. That leaves the unused
part of a sliced weight alone, and lets a step be skipped with no wait for the device.
"""

import math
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
            # Weights step together where they can: a GPU would otherwise wait for thousands of small launches.
            batches = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    batches[weight.dtype, weight.shape if group["muon"] else None].append(weight)
            for weights in batches.values():
                self._step(weights, group)
        return loss

    def _step(self, weights: Sequence[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["moments"] = weight.new_zeros(1 if group["muon"] else 3, weight.numel())
        kept, views = [self.state[weight]["moments"] for weight in weights], [*map(_channels_last, weights)]
        values, moments = torch.cat([view.flatten() for view in views]), torch.cat(kept, 1)
        gradients = torch.cat([_channels_last(weight.grad).flatten() for weight in weights])
        if (overflowed := vars(self).get("found_inf")) is not None:
            gradients.nan_to_num_().mul_(1 - overflowed)
        tensors = [values, gradients, gradients.sign().abs_(), *moments]
        if group["muon"]:
            _muon(group, *(tensor.view(len(weights), len(weights[0]), -1) for tensor in tensors))
        else:
            _adamw(group, *tensors)
        sizes = [weight.numel() for weight in weights]
        for view, new, old_moments, new_moments in zip(
            views, values.split(sizes), kept, moments.split(sizes, 1), strict=True
        ):
            view.copy_(new.view(view.shape))
            old_moments.copy_(new_moments)


def _channels_last(tensor: Tensor) -> Tensor:
    """The order in which the trainer keeps a filter in memory, so that flattening it copies nothing."""
    return tensor.movedim(1, -1) if tensor.ndim > 2 else tensor


def _muon(group: dict[str, Any], values: Tensor, gradients: Tensor, active: Tensor, momentum: Tensor) -> None:
    """In place, on stacks of matrices with a filter in each row. `active` is 1 or 0 for each weight."""
    momentum.addcmul_(momentum, active, value=group["momentum"] - 1).add_(gradients)
    direction = orthogonalise(gradients.addcmul_(momentum, active, value=group["momentum"]))
    # With unit norm, the learning rate is the angle by which a filter turns, and no weight decay is needed.
    used = values * active
    norm, idle = (torch.linalg.vector_norm(part, dim=2, keepdim=True) for part in (used, values - used))
    wanted = (1 - idle**2).clamp(min=_LEAST_ACTIVE).sqrt()
    values.addcmul_(used, wanted / norm.clamp(min=_EPS) - 1).addcmul_(direction, active, value=-group["lr"])


def _adamw(group: dict[str, Any], values: Tensor, gradients: Tensor, active: Tensor, *moments: Tensor) -> None:
    """In place. Each weight counts its own steps."""
    (first, second, steps), rate = moments, group["lr"] * ADAM_SHARE
    first.lerp_(gradients, active * (1 - _BETAS[0]))
    second.lerp_(gradients.square(), active * (1 - _BETAS[1]))
    taken = steps.add_(active).clamp(min=1)
    mean, square = (m / -(taken * math.log(beta)).expm1() for m, beta in zip((first, second), _BETAS, strict=True))
    direction = mean.div_(square.sqrt_().add_(_EPS)).add_(values, alpha=group["weight_decay"])
    values.addcmul_(direction, active, value=-rate)
