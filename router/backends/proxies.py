"""Sums the logits' gradients from the cost and from reentrant recomputes: stock DDP takes one for each parameter."""

from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..engine import Forward
from ..gate_base import BaseChoice


def use_proxies(forward: Forward, choices: list[BaseChoice]) -> Tensor:
    """Has the forward's recomputes use leaves in place of the logits. Returns a token to tie to the output."""
    forward.proxies = {choice.index: choice.logits.detach().requires_grad_() for choice in choices}
    token = _CollectProxies.apply(list(forward.proxies.values()), *(choice.logits for choice in choices))
    internals.run_last(token.grad_fn)
    return token


class _CollectProxies(torch.autograd.Function):
    """Gives the logits their proxies' gradients."""

    @staticmethod
    def forward(ctx: Any, proxies: list[Tensor], *logits: Tensor) -> Tensor:
        ctx.proxies = proxies
        return logits[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads = [proxy.grad for proxy in ctx.proxies]
        for proxy in ctx.proxies:
            proxy.grad = None

        def check() -> None:
            if any(proxy.grad is not None for proxy in ctx.proxies):
                raise RuntimeError("reentrant checkpoints on several devices lose gate gradients: use the other kind")

        internals.after_backward(check)
        return None, *grads
