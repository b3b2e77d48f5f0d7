"""Stock DDP wants one gradient for each parameter, but the latency loss and a reentrant recompute would bring two."""

from typing import Any

import torch
from torch import Tensor

from . import private


def make_stand_ins(choices: list[Any]) -> tuple[dict[int, Tensor], Tensor]:
    """Leaves for the recomputes to use as logits, by gate, and a token to tie to the output."""
    stand_ins = {choice.index: choice.logits.detach().requires_grad_() for choice in choices}
    token = _Collect.apply(list(stand_ins.values()), *(choice.logits for choice in choices))
    private.run_last(token.grad_fn)
    return stand_ins, token


class _Collect(torch.autograd.Function):
    """Hands the logits what their stand-ins got."""

    @staticmethod
    def forward(ctx: Any, stand_ins: list[Tensor], *logits: Tensor) -> Tensor:
        ctx.stand_ins = stand_ins
        return logits[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads = [stand_in.grad for stand_in in ctx.stand_ins]
        for stand_in in ctx.stand_ins:
            stand_in.grad = None

        def check() -> None:
            if any(stand_in.grad is not None for stand_in in ctx.stand_ins):
                raise RuntimeError("reentrant checkpoints on several devices lose gate gradients: use the other kind")

        private.after_backward(check)
        return None, *grads
