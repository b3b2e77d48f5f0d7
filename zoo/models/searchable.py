"""What a search needs of a model: priced choices, a budget with its loss, and a way to fix one path."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from router import Choice, Router
from zoo.errors import InputError
from zoo.models.knapsack import best_within, total
from zoo.util.checks import check_number, short_repr

# Each loss's default weight. The last two are the paper's; for "log" the weight is the exponent.
LATENCY_LOSSES = {"budget": 2.0, "linear": 0.1, "log": 0.3}
ROUNDED = 0.05  # Within this share of the budget the loss is quadratic, so that the search does not chatter.


class Output(NamedTuple):
    """What a supernet returns: `latency` is the expected cost, in its `cost_unit`."""

    logits: Tensor
    latency: Tensor
    latency_loss: Tensor


class Searchable(nn.Module):
    """A supernet. A path lists one candidate's index for each of `choices()`. Costs are in `cost_unit`."""

    router: Router
    cost_unit = "MMACs"
    fixed_cost = 0.0
    target_ms: float | None = None
    cost_price = 0.0  # What a search charged each logit for a unit of its cost, to meet its own budget.
    latency_loss = "budget"
    latency_weight = LATENCY_LOSSES["budget"]

    def choices(self) -> dict[str, Choice]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Choice)}

    def labels(self) -> dict[str, list[str]]:
        """For people: each choice's name, and its candidates'."""
        raise TypeError(f"{type(self).__name__} does not name its candidates")

    def subnet(self, path: Sequence[int]) -> nn.Module:
        """A plain network with a copy of that path's weights."""
        raise TypeError(f"{type(self).__name__} cannot fix a path")

    def probabilities(self) -> Tensor:
        """Every choice's, end to end."""
        return torch.cat([choice.logits.detach().softmax(0) for choice in self.choices().values()])

    def costs(self) -> list[tuple[float, ...]]:
        return [choice.costs or () for choice in self.choices().values()]

    def sizes(self) -> list[tuple[float, ...]]:
        """How much each candidate computes: its MACs where those are known, and otherwise its cost."""
        return self.costs()

    def cost_of(self, path: Sequence[int]) -> float:
        return total(self.fixed_cost, (row[pick] for row, pick in zip(self.costs(), path, strict=True)))

    def cost_range(self) -> tuple[float, float]:
        """The cheapest network's cost, and the costliest's."""
        return total(self.fixed_cost, map(min, self.costs())), total(self.fixed_cost, map(max, self.costs()))

    def check_budget(self, target: Any) -> float:
        cheapest, costliest = self.cost_range()
        if isinstance(target, Tensor):
            target = target.item()
        if isinstance(target, bool) or not isinstance(target, int | float) or not 0 < target < math.inf:
            raise InputError(f"a budget must be a positive number, not {short_repr(target)}")
        if target < cheapest:
            raise InputError(
                f"a budget of {target:g} {self.cost_unit} is below the cheapest network: this space's networks cost "
                f"{math.ceil(cheapest * 1e4) / 1e4:.10g} to {costliest:.5g} {self.cost_unit}"
            )
        return float(target)

    def steer(self, target_ms: float | None, latency_loss: str = "budget", latency_weight: float | None = None) -> None:
        """Sets the budget, in `cost_unit`, and the loss that pulls the expected cost towards it."""
        if not isinstance(latency_loss, str) or latency_loss not in LATENCY_LOSSES:
            raise InputError(f"latency_loss must be one of {', '.join(LATENCY_LOSSES)}; not {short_repr(latency_loss)}")
        weight = LATENCY_LOSSES[latency_loss] if latency_weight is None else latency_weight
        weight, target = check_number("latency_weight", weight, 0, 1e6), target_ms
        if target is not None:
            target = self.check_budget(target)
            if latency_loss == "log" and (cheapest := self.cost_range()[0]) <= 1:
                raise InputError(
                    f"the log latency loss needs every network to cost more than 1 {self.cost_unit}, and the cheapest "
                    f"costs {cheapest:.3g}. Use the budget or the linear loss."
                )
        self.target_ms, self.latency_loss, self.latency_weight = target, latency_loss, weight

    def priced(self, logits: Tensor) -> Output:
        """To be called inside `forward`, where DDP sees every use of the architecture parameters."""
        latency = self.router.expected_cost() + self.fixed_cost
        target, weight = self.target_ms, self.latency_weight
        if target is None:
            return Output(logits, latency, latency * 0)
        if self.latency_loss == "log":
            return Output(logits, latency, 0.2 * (latency.log() / math.log(target)) ** weight)
        excess = latency / target - 1
        if self.latency_loss == "budget":
            excess = nn.functional.smooth_l1_loss(excess, torch.zeros_like(excess), beta=ROUNDED)
        return Output(logits, latency, weight * excess)

    def total_loss(self, task_loss: Tensor, output: Output) -> Tensor:
        """The sum of the two losses, or for the paper's "log" loss their product."""
        multiplies = self.latency_loss == "log" and self.target_ms is not None
        return task_loss * output.latency_loss if multiplies else task_loss + output.latency_loss

    def _merits(self, price: float) -> list[Tensor]:
        """The logits, with `price` given back for each unit of cost."""
        rows = [choice.logits.detach().cpu().double() for choice in self.choices().values()]
        if any(row.softmax(0).isnan().any() for row in rows):
            raise FloatingPointError("the architecture's logits are not numbers, so no path is the likeliest")
        return (
            [row + price * row.new_tensor(costs) for row, costs in zip(rows, self.costs(), strict=True)]
            if price
            else rows
        )

    @torch.no_grad()
    def flatten_logits(self) -> None:
        """Lets a new search overturn an earlier one's sharp choices. The paths keep their order of merit."""
        rows, self.cost_price = self._merits(self.cost_price), 0.0
        gap = max(float((row.max() - row).nan_to_num(posinf=0).max()) for row in rows)
        for choice, row in zip(self.choices().values(), rows, strict=True):
            choice.logits.copy_((row - row.max()) / gap if gap > 1 else row)

    def likeliest_path(self, target_ms: float | None = None) -> list[int]:
        """The likeliest of all paths, or the one of most merit among those that cost at most `target_ms`.

        Merit is the logits without a search's charge for cost, so a budget above the searched one is spent too.
        """
        if target_ms is None:
            return [int(row.argmax()) for row in self._merits(0)]
        return self.best_path(self._merits(self.cost_price), self.check_budget(target_ms))

    def best_path(self, merits: Sequence[Tensor], budget: float) -> list[int]:
        """The path of most merit within the budget. A choice that is frozen while others train keeps its likeliest."""
        logits = [choice.logits for choice in self.choices().values()]
        rows = [(row - row.max()).clamp(min=-1e12).tolist() for row in merits]
        for at, own in enumerate(logits if any(each.requires_grad for each in logits) else ()):
            if not own.requires_grad:
                rows[at] = ((own < own.max()) * -1e9).tolist()
        path = best_within(rows, self.costs(), self.fixed_cost, budget)
        assert path is not None
        return path

    def export(self, target_ms: float | None = None) -> Any:
        """A plain network with inherited weights: the likeliest path, or the best within the budget."""
        return self.subnet(self.likeliest_path(target_ms))
