"""What a search needs of a model: priced gates, a budget with its loss, and any route as a plain network."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from router import Choice, Router, Value
from router.gate_base import BaseGate, named_gates
from router.tensors import map_tensors, tensors_in
from zoo.costs import Budget, CostTable, Route, Setup
from zoo.costs.budget import SHOWN, shown
from zoo.costs.measuring import as_trained, placed, private_randomness, random_batch
from zoo.costs.pricing import PRICING_SECONDS, count_costs, time_costs
from zoo.costs.setups import usable_device
from zoo.costs.sources import open_table, title_of
from zoo.errors import InputError, naming
from zoo.extraction.copying import copy_of
from zoo.extraction.fixing import checked_route
from zoo.supernets.expectation import expected_cost
from zoo.util.checks import check_number, short_repr
from zoo.util.schema import Amount, Float, validate

# Each loss's default weight. The last two are the paper's; for "log" the weight is the exponent.
LATENCY_LOSSES = {"budget": 2.0, "linear": 0.1, "log": 0.3}
ROUNDED = 0.05  # Within this share of the budget the loss is quadratic, so that the search does not chatter.

SEARCH_OPTIONS = ("latency_table", "target_ms", "latency_loss", "latency_weight", "merit_offsets", "cost_price")


class Output(NamedTuple):
    """What a supernet returns: `latency` is the expected cost, in its `cost_unit`."""

    logits: Any
    latency: Tensor
    latency_loss: Tensor


class Supernet(nn.Module):
    """A routed classifier whose routes are the networks that a search picks from.

    A new kind sets `input_size`, has a `subnet`, ends its `forward` with `self.priced(logits)`, and calls
    `self.price(None)` and `router.attach` once it is built. Every other method has a default that serves any model.
    """

    router: Router
    input_size: tuple[int, ...]  # (channels, height, width), which the costs are for.
    cost_table: CostTable
    budget: Budget | None = None
    latency_loss = "budget"
    latency_weight = LATENCY_LOSSES["budget"]
    # By gate: its merits less its logits. So a search's charge for cost is given back, and later training counts.
    merit_offsets: Mapping[str, list[float]] = {}
    pricing_seconds = PRICING_SECONDS
    search_defaults: Mapping[str, Any] = {}  # The trainer's settings that this kind prefers.

    def gates(self) -> dict[str, BaseGate]:
        """The gates that a search decides. Any `Skip` or `Gate` is stochastic depth, and stays in the network."""
        return {name: gate for name, gate in named_gates(self).items() if isinstance(gate, Choice | Value)}

    def labels(self) -> dict[str, list[str]]:
        """For people: a name for each of `gates()`, in their order, and for each of its options."""
        return {name.removeprefix("model."): _labels(gate) for name, gate in self.gates().items()}

    def sizes(self) -> dict[str, list[float]]:
        """The MACs of each gate's options, for a search's prior."""
        table = self.cost_table if self.cost_table.unit == "macs" else self.count_costs()
        return {gate: row.tolist() for gate, row in table.marginals().items()}

    def subnet(self, route: Route) -> Any:
        """A plain network with a copy of that route's weights. It returns the logits alone."""
        raise TypeError(f"{type(self).__name__} cannot fix a route")

    def shortlist(self) -> list[dict[str, int]]:
        """Routes that are known to be good. A search keeps its own only if that does better on held-out data."""
        return []

    def checked(self, route: Route | Sequence[int]) -> dict[str, int]:
        """Raises unless the route decides all of `gates()`. It may also be a list in their order, as a run's `path`."""
        if isinstance(route, list | tuple):
            if len(route) != len(self.gates()):
                raise InputError(f"a path of this supernet has {len(self.gates())} entries, not {len(route)}")
            route = dict(zip(self.gates(), route, strict=True))
        others = {
            name: gate for name, gate in named_gates(self).items() if isinstance(route, Mapping) and name in route
        }
        return checked_route(route, self.gates() | others)

    def example(self, batch_size: int = 1) -> Any:
        """An input of the size that the costs are for."""
        return random_batch(batch_size, self.input_size)

    def count_costs(self) -> CostTable:
        """Its costs in MACs."""
        dtype = next(self.parameters(), torch.empty(0)).dtype
        example = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, self.example())
        return count_costs(self, example, "macs", self.gates())

    def time_costs(self, setup: Setup, seconds: float) -> CostTable:
        """Its costs in ms, timed here in float32 for at least `seconds`."""
        twin: Any = as_trained(copy_of(self).float(), setup)
        device = usable_device(setup)
        example = map_tensors(
            lambda x: placed(x.float() if x.is_floating_point() else x, device), self.example(setup.batch_size)
        )
        return time_costs(twin, example, setup, seconds, self.gates(), twin.subnet)

    def adopt_costs(self, table: CostTable) -> CostTable:
        """Its costs from a table that was made elsewhere. Raises if that is for another model."""
        if table.input_size not in (None, tuple(self.input_size)):
            raise InputError(f"the costs are for images of {table.input_size}, not {self.input_size}; measure again")
        if table.layers:
            raise InputError(
                "it prices proxyless; this model takes macs, or the latency.json of a run that searched it"
            )
        labels = dict(zip(self.gates(), self.labels().values(), strict=True))
        for gate in labels | table.options:
            own = labels.get(gate, [])
            if table.options.get(gate) != len(own) or table.labels.get(gate, own) != own:
                raise InputError(f"the costs are for other candidates of {gate.removeprefix('model.')}; measure again")
        return table

    def price(self, source: Any = None, *, seconds: float | None = None) -> None:
        """Sets `cost_table`: MACs for None, ms timed here for a `Setup`, or a table as `open_table` takes it.

        A budget in another unit is dropped.
        """
        labels = dict(zip(self.gates(), self.labels().values(), strict=True))
        if isinstance(source, Setup):
            with private_randomness(usable_device(source)):
                table = self.time_costs(source, self.pricing_seconds if seconds is None else seconds)
        elif source is None or (table := open_table(source)).unit == "macs":
            table = self.count_costs()
        else:
            with naming(title_of(source)):
                table = self.adopt_costs(table)
        self._keep(replace(table, labels=labels, input_size=tuple(self.input_size)))

    def _keep(self, table: CostTable) -> None:
        if hasattr(self, "cost_table") and table.unit != self.cost_table.unit:
            self.budget = None
        self.cost_table = table
        for name, row in table.marginals().items() if table.origin != "given" else ():  # For `router.sandwich`.
            if isinstance(gate := self.get_submodule(name), Choice):
                gate.costs = shown(row, table.unit)

    def steer(self, budget: Budget | None, latency_loss: str = "budget", latency_weight: float | None = None) -> None:
        """Sets the budget, and the loss that pulls the expected cost towards it."""
        if not isinstance(latency_loss, str) or latency_loss not in LATENCY_LOSSES:
            raise InputError(f"latency_loss must be one of {', '.join(LATENCY_LOSSES)}; not {short_repr(latency_loss)}")
        weight = LATENCY_LOSSES[latency_loss] if latency_weight is None else latency_weight
        weight = check_number("latency_weight", weight, 0, 1e6)
        if budget is not None:
            budget = self._budget(budget)
            if latency_loss == "log" and (cheapest := self.cost_range()[0]) <= 1:
                raise InputError(
                    f"the log latency loss needs every network to cost more than 1 {self.cost_unit}, and the cheapest "
                    f"costs {cheapest:.3g}. Use the budget or the linear loss."
                )
        self.budget, self.latency_loss, self.latency_weight = budget, latency_loss, weight

    def _budget(self, given: Any) -> Budget:
        """A bare number is in `cost_unit`."""
        table = self.cost_table
        return table.check(given if isinstance(given, Budget) else Budget.from_shown(given, table.unit))

    @property
    def cost_unit(self) -> str:
        """The unit of `Output.latency`, `cost_range` and `export`: "MMACs" or "ms"."""
        return SHOWN[self.cost_table.unit][0]

    def cost_range(self) -> tuple[float, float]:
        """The cheapest network's cost and the costliest's, in `cost_unit`."""
        least, most = self.cost_table.range()
        return shown(least, self.cost_table.unit), shown(most, self.cost_table.unit)

    def priced(self, logits: Any) -> Output:
        """To be called inside `forward`, where DDP sees every use of the architecture parameters."""
        latency = expected_cost(self, next(iter(tensors_in(logits)), torch.empty(0)))
        if self.budget is None:
            return Output(logits, latency, latency * 0)
        target, weight = self.budget.shown, self.latency_weight
        if self.latency_loss == "log":
            return Output(logits, latency, 0.2 * (latency.log() / math.log(target)) ** weight)
        excess = latency / target - 1
        if self.latency_loss == "budget":
            excess = nn.functional.smooth_l1_loss(excess, torch.zeros_like(excess), beta=ROUNDED)
        return Output(logits, latency, weight * excess)

    def total_loss(self, task_loss: Tensor, output: Output) -> Tensor:
        """The sum of the two losses, or for the paper's "log" loss their product."""
        multiplies = self.latency_loss == "log" and self.budget is not None
        return task_loss * output.latency_loss if multiplies else task_loss + output.latency_loss

    def _logits(self) -> dict[str, np.ndarray]:
        rows = {}
        for name, gate in self.gates().items():  # Before any search, the larger of two values is the better.
            rows[name] = (
                np.array(gate.logits.tolist()) if isinstance(gate, Choice) else 1e-3 * np.argsort(gate.by_size())
            )
            if not math.isfinite(rows[name].max()):
                raise FloatingPointError("the architecture's logits are not numbers, so no route is the likeliest")
        return rows

    @property
    def merits(self) -> dict[str, list[float]]:
        """How good a search found each option, whatever it costs. Assign them after the logits have their values."""
        return {name: (row + self.merit_offsets.get(name, 0)).tolist() for name, row in self._logits().items()}

    @merits.setter
    def merits(self, rows: Mapping[str, Any]) -> None:
        logits = self._logits()
        with np.errstate(invalid="ignore"):  # An option may be forbidden in both, and a file holds no infinity.
            offsets = {name: np.array([*map(float, rows[name])]) - logits[name] for name in logits if name in rows}
        self.merit_offsets = {
            name: np.nan_to_num(row, posinf=0, neginf=-1e12).tolist() for name, row in offsets.items()
        }

    def best_route(self, budget: Budget | float | None = None) -> dict[str, int]:
        """The likeliest route, or the one of most merit within a budget, which may be above the searched one.

        A choice that is frozen while others train keeps its likeliest candidate.
        """
        gates, logits = self.gates(), self._logits()
        rows = {name: (np.array(row) - max(row)).clip(min=-1e12) for name, row in self.merits.items()}
        trains = {name: gate.logits.requires_grad for name, gate in gates.items() if isinstance(gate, Choice)}
        if budget is None:
            return {name: int((logits if name in trains else rows)[name].argmax()) for name in gates}
        for name in trains:
            if not trains[name] and any(trains.values()):
                rows[name] = np.where(logits[name] == logits[name].max(), 0, -math.inf)
        return self.cost_table.best(rows, self._budget(budget))

    def export(self, target_ms: Budget | float | None = None) -> Any:
        """A plain network with inherited weights: the likeliest route, or the best within a budget in `cost_unit`."""
        return self.subnet(self.best_route(target_ms))

    def start_search(self, trained: bool) -> None:
        """Readies it for a search. Trained weights come with sharp choices, which are softened but keep their order."""
        if not trained:
            return
        rows = {name: np.array(row) - max(row) for name, row in self.merits.items()}
        gap = max(1.0, *(-row[row > -1e11].min() for row in rows.values()))
        for name, gate in self.gates().items():
            if isinstance(gate, Choice) and gate.logits.requires_grad:
                gate.logits.detach().copy_(torch.from_numpy(rows[name] / gap))
        self.merit_offsets = {}

    def whole(self) -> nn.Module | None:
        """The network to fine-tune before the search, and then to `inherit` from. None if there is no such step."""
        return None

    def inherit(self, whole: nn.Module) -> None:
        """Takes the weights of `whole()`, which was trained apart."""
        raise TypeError(f"{type(self).__name__} has no whole network")

    def search_options(self) -> dict[str, Any]:
        """Its costs, its budget and what a search learnt beside the logits, as a saved model's config has them."""
        options = {
            "latency_table": self.cost_table.to_dict() if self.cost_table.unit != "macs" else None,
            "target_ms": self.budget and self.budget.shown,
            "latency_loss": self.latency_loss,
            "latency_weight": self.latency_weight,
            "merit_offsets": dict(self.merit_offsets) or None,
        }
        return {key: value for key, value in options.items() if value is not None}

    def configure(
        self,
        latency_table: Any = None,
        target_ms: Any = None,
        latency_loss: str = "budget",
        latency_weight: float | None = None,
        merit_offsets: Any = None,
        cost_price: float = 0.0,
    ) -> None:
        """Takes `search_options()`, which are also options of `create_model` for every kind of supernet.

        `cost_price` states the offsets as so much for each `cost_unit` that an option costs.
        """
        if latency_table is not None:
            self.price(latency_table)
        self.steer(target_ms, latency_loss, latency_weight)
        if price := shown(validate(Amount, cost_price, "cost_price"), self.cost_table.unit):
            merit_offsets = {name: (price * row).tolist() for name, row in self.cost_table.marginals().items()}
        self.merit_offsets = validate(dict[str, list[Float]], merit_offsets or {}, "merit_offsets")
        for name, row in self.merit_offsets.items():
            if len(row) != self.cost_table.options.get(name):
                raise InputError(f"merit_offsets has {len(row)} entries for {name!r}, which has no such options")


def _labels(gate: Any) -> list[str]:
    if isinstance(gate, Value):
        return [short_repr(value) for value in gate.values]
    return [f"{pick} {type(candidate).__name__}" for pick, candidate in enumerate(gate.candidates)]
