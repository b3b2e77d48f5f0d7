"""An architecture step under a budget: the task moves each candidate's merit, and a Lagrange multiplier its price."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer

from zoo.models.searchable import ROUNDED, Searchable

_LONGEST_STEP = 1e4  # Bounds the step of a task that has no gradient.
_POINTS, _ROUNDS = 32, 6
_LEAD = 2.0  # Of a settled candidate's logit over the next.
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


class BudgetController:
    """Charges each logit a price for its candidate's cost: `logit = merit - price * cost / budget`.

    The budget loss is far steeper than the task's, so its gradient would overshoot and drown what the task says. Its
    step is solved for instead: the one that the loss's slope asks for at the place where the step ends.
    """

    def __init__(self, model: Searchable) -> None:
        assert model.target_ms is not None
        # Far above every network, a budget would make all costs look like nothing, and steer nowhere.
        self._model, self._budget = model, min(model.target_ms, model.cost_range()[1] or math.inf)
        self._logits = [choice.logits for choice in model.choices().values()]
        shares = [torch.tensor(row, dtype=torch.float64) / self._budget for row in model.costs()]
        self._shares = pad_sequence(shares, batch_first=True).to(self._logits[0].device, non_blocking=True)
        frozen = torch.tensor([not logits.requires_grad for logits in self._logits])
        self._frozen = frozen[:, None].to(self._shares.device, non_blocking=True)
        self._charged = self._shares.masked_fill(self._frozen, 0)
        self._price = self._shares.new_zeros(())
        self._start = self._expected(self._table())
        self._scale, self._settled = 1.0, False

    def _table(self) -> Tensor:
        return pad_sequence([logits.detach() for logits in self._logits], True, -math.inf).double()

    def _expected(self, table: Tensor) -> Tensor:
        """As a share of the budget."""
        return (table.softmax(-1) * self._shares).sum((-2, -1)) + self._model.fixed_cost / self._budget

    @torch.no_grad()
    def step(self, rate: Tensor, progress: float) -> None:
        """Aims `progress` of the way from the first expected cost to the budget. `rate` is the optimizer's."""
        aim, table = 1 + (self._start - 1) * (1 - min(1, progress)), self._table()
        longest = (rate.double() * self._model.latency_weight).clamp(max=_LONGEST_STEP) * self._scale
        low, width = -longest, 2 * longest
        for _ in range(_ROUNDS):  # Many points at once, since the host may not wait for a bisection's answers.
            width = width / _POINTS
            steps = low + width * torch.arange(1, _POINTS, device=table.device)
            excess = self._expected(table - steps[:, None, None] * self._charged) - aim
            low = low + width * (steps < longest * (excess / ROUNDED).clamp(-1, 1)).sum()
        step = low + width / 2
        self._price += step
        for logits, shares in zip(self._logits, self._charged, strict=True):
            logits.sub_(step * shares[: len(logits)])

    def sharpened(self, factor: float, settle: bool) -> None:
        """The logits were multiplied by `factor`. A run that was lengthened after it had settled settles again."""
        self._price *= factor
        self._scale *= factor
        if settle and not self._settled:
            self.settle()
        self._settled = settle

    @torch.no_grad()
    def settle(self) -> None:
        """Makes the path of most merit within the budget the likeliest.

        A price alone ends with some choice split between two candidates. Taking the cheaper of them wastes budget.
        """
        if not self._model.latency_weight:
            return
        # A negative price stays in: without it, the path could cost far less than the budget.
        merits = self._table() + self._price.clamp(min=0) * self._charged
        rows = [row[: len(logits)] for row, logits in zip(merits.cpu(), self._logits, strict=True)]
        path = self._model.best_path(rows, self._budget)
        for logits, pick in zip(self._logits, path, strict=True):
            if logits.requires_grad:
                logits[pick] = logits.max() + _LEAD

    def price(self) -> float:
        """What each logit has been charged for a unit of cost."""
        return max(0.0, float(self._price)) / self._budget

    def state_dict(self) -> dict[str, Any]:
        return {"price": self._price, "start": self._start, "scale": self._scale, "settled": self._settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._price, self._start = (state[name].to(self._shares.device) for name in ("price", "start"))
        self._scale, self._settled = state["scale"], state["settled"]
