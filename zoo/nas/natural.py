"""The optimizer of a budgeted search."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_RARE = 1e-3  # A rarer candidate's weights are stale, so what its gradient says is damped.
_MEMORY = 1000  # Updates that the scale remembers.


class NaturalGradient(Optimizer):
    """Moves each logit by its candidate's effect on the loss, `gradient / probability`, on one scale for all choices.

    Adam gives each logit a scale of its own. A candidate that helps a lot and one that helps a little then rise equally
    fast, and nothing can weigh their help against their cost.
    """

    def __init__(self, logits: Sequence[Tensor], lr: float) -> None:
        super().__init__(logits, {"lr": lr, "fused": True})  # As a fused one does, it skips by `found_inf`.
        zero = torch.zeros((), device=logits[0].device)
        self.state[logits[0]] = {"updates": zero, "variance": zero.clone()}

    @property
    def _shared(self) -> dict[str, Tensor]:
        return self.state[self.param_groups[0]["params"][0]]

    def rate(self) -> Tensor:
        """How far a logit moves for an effect of 1."""
        return self.param_groups[0]["lr"] / self._shared["variance"].sqrt().clamp(min=1e-12)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        trained = [logits for logits in self.param_groups[0]["params"] if logits.grad is not None]
        if not trained:
            return
        updates, variance = self._shared["updates"], self._shared["variance"]
        taken = vars(self).get("found_inf", torch.zeros_like(updates)) == 0
        chances = [logits.softmax(0) for logits in trained]
        effects = [torch.where(taken, t.grad, 0) / p.clamp(min=_RARE) for t, p in zip(trained, chances, strict=True)]
        spread = (torch.cat(chances) * torch.cat(effects).square()).sum() / len(trained)
        updates += taken
        variance.lerp_(spread.to(variance), taken / updates.clamp(1, _MEMORY))
        rate = self.rate()
        for logits, effect in zip(trained, effects, strict=True):
            logits -= rate * effect
