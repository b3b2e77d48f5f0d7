"""The zero-scaled skip: an autograd node that makes tensors part of an output without changing it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tensors import replace

Grads = Sequence[Tensor | None]


class _Tie(torch.autograd.Function):
    """Returns its first `count` tensors unchanged, and gives the others an undefined gradient."""

    @staticmethod
    def forward(ctx: Any, count: int, on_backward: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.idle, ctx.on_backward = len(tensors) - count, on_backward
        # Returned as they are, they would count as views, which later layers could not change in place.
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        result = (ctx.on_backward(grads) if ctx.on_backward else None) or grads
        return None, None, *result, *[None] * (ctx.idle + len(grads) - len(result))


def tie(
    output: Any,
    tensors: Sequence[Tensor],
    idle: Sequence[Tensor],
    on_backward: Callable[[Grads], Grads | None] | None = None,
) -> Any:
    """Passes `tensors`, which are part of `output`, through one node. A backward reaches `idle` with no gradient.

    `on_backward` sees the gradients. It may return others, followed by some for the first of `idle`.
    """
    if not idle and not tensors[0].requires_grad:
        idle = [torch.empty(0, requires_grad=True)]
    return replace(output, tensors, _Tie.apply(len(tensors), on_backward, *tensors, *idle))


def anchor(tensor: Tensor, on_backward: Callable[[Grads], Grads | None] | None = None) -> Tensor:
    """The same values, in the graph whether or not anything trains."""
    return tie(tensor, [tensor], [], on_backward)
