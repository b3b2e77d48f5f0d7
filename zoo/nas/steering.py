"""The budget loss's part of an architecture step, and the last decision."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zoo.models.searchable import ROUNDED, Searchable

_LONGEST_STEP = 1e4  # Bounds the step of a task that has no gradient.
_POINTS, _ROUNDS = 32, 6
_LEAD = 2.0  # Of a settled candidate's logit over the next.
_CELLS = 16384


def most_merit(merits: Tensor, costs: Sequence[Sequence[float]], spare: float) -> list[Tensor]:
    """The path that costs at most `spare` more than the cheapest, as one-element tensors.

    Unlike `best_within` it never makes the host wait, and for that it rounds each cost up to a cell of a grid.
    """
    cell = 2.0 ** math.ceil(math.log2(max(spare, 1e-30) / _CELLS))  # A power of two, so that whole costs stay exact.
    room = torch.arange(int(spare / cell) + 1, device=merits.device)
    best, stages = merits.new_zeros(len(room)), []  # For each room, the most merit that fits it.
    for row_merits, row in zip(merits, costs, strict=True):
        cells = [math.ceil(min((cost - min(row)) / cell, _CELLS + 1)) for cost in row]
        sizes = torch.tensor(cells).to(merits.device, non_blocking=True)
        rest = room - sizes[:, None]
        best, ways = torch.where(rest >= 0, best[rest.clamp(min=0)] + row_merits[: len(row), None], -math.inf).max(0)
        stages.append((ways, sizes))
    path, left = [], room[-1:]
    for ways, sizes in reversed(stages):
        path.append(ways[left])
        left = (left - sizes[path[-1]]).clamp(min=0)
    return path[::-1]


class Steering:
    """Charges each logit a price for its candidate's cost: `logit = merit - price * cost / budget`.

    The budget loss is far steeper than the task's, so its gradient would overshoot and drown what the task says. Its
    step is solved for instead: the one that the loss's slope asks for at the place where the step ends.
    """

    def __init__(self, model: Searchable) -> None:
        assert model.target_ms is not None
        self._model, self._budget = model, model.target_ms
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
    def pull(self, rate: Tensor, progress: float) -> None:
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
        merits.masked_fill_(self._frozen & (merits < merits.amax(1, keepdim=True)), -math.inf)
        path = most_merit(merits, self._model.costs(), self._budget - self._model.cost_range()[0])
        for logits, way in zip(self._logits, path, strict=True):
            if logits.requires_grad:
                logits.index_copy_(0, way, logits.amax(0, keepdim=True) + _LEAD)

    def state_dict(self) -> dict[str, Any]:
        return {"price": self._price, "start": self._start, "scale": self._scale, "settled": self._settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._price, self._start = (state[name].to(self._shares.device) for name in ("price", "start"))
        self._scale, self._settled = state["scale"], state["settled"]
