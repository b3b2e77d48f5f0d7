"""The cost table: what each route of a model costs, and its one file format."""

import json
import math
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor

from zoo.costs.allocator import Stage, Term, pareto_routes, plan
from zoo.costs.budget import SHOWN, Budget, Unit, check_unit, shown
from zoo.costs.setups import Setup
from zoo.errors import InputError
from zoo.migrations.tables import upgrade_table
from zoo.util.checks import short_repr
from zoo.util.files import atomic_write
from zoo.util.schema import Amount, Count, Float, Int, Schema, check_version, validate, within

FORMAT = "dynamic-zoo cost table"
VERSION = 2
Route = Mapping[str, int]
Merits = Mapping[str, Any]
Cost = Annotated[Float, within(-1e18, 1e18)]


@dataclass(eq=False)
class CostTable:
    """What a model's routes cost: `fixed`, plus terms that each depend on a few gates. `zoo.price` makes one.

    Args:
        unit: "macs" (counted singly), "parameters" or "ms".
        options: the number of options of each gate.
        terms: pairs of some gates' names and their costs, with one axis for each gate: `(("width", "depth"), rows)`.
        power: the sum is raised to it. Above 1, a large network is slower than its parts, as it outgrows the caches.
        layers: the times of layers by name, from which a space's terms are made. A table from `zoo profile` or a
            spreadsheet has these and no terms, and so serves any space whose layers it holds.
        labels, input_size: the names of the options, and the image shape, that the costs are for.
        origin: where the numbers came from. "csv" and "authors" tables were timed by other people's tools.
        setup, hardware: how and on what the times were measured.
        error: the mean relative error on whole networks, each of which was left out of the calibration in turn.
        spread: how much the repeats of a typical measurement varied, as a share of it.
        note: what the user should know of these costs, if any is an estimate. It is not stored.
        count: counts one route on the model itself, and then overrules the terms. It is not stored.
    """

    unit: Unit
    options: dict[str, int] = field(default_factory=dict)
    terms: Sequence[Any] = field(default=(), repr=False)
    fixed: float = 0.0
    power: float = 1.0
    layers: dict[str, float] = field(default_factory=dict, repr=False)
    labels: dict[str, list[str]] = field(default_factory=dict, repr=False)
    input_size: tuple[int, ...] | None = None
    origin: str = ""
    setup: Setup | None = None
    hardware: dict[str, str] = field(default_factory=dict)
    error: float | None = None
    spread: float | None = None
    note: str = ""
    count: Callable[[Route], float] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_unit(self.unit)
        self.options, self.terms = dict(self.options), [self._term(*term) for term in self.terms]
        self._on_device: dict[tuple[torch.device, torch.dtype], list[tuple[list[Term], Tensor]]] = {}

    def _term(self, gates: str | Iterable[str], costs: Any) -> Term:
        gates = (gates,) if isinstance(gates, str) else tuple(gates)
        if len(set(gates) & self.options.keys()) < len(gates):
            raise InputError(f"a term is over {short_repr(gates)}, which are not distinct gates of the table")
        shape, costs = tuple(self.options[gate] for gate in gates), np.array(costs, float)
        if costs.size != math.prod(shape) or (costs.ndim > 1 and costs.shape != shape) or not np.isfinite(costs).all():
            raise InputError(f"the term over {short_repr(gates)} needs finite costs of shape {shape}")
        return Term(gates, costs.reshape(shape))

    @classmethod
    def additive(cls, unit: Unit, rows: Mapping[str, Sequence[float]], fixed: float = 0.0, **about: Any) -> "CostTable":
        """The table in which each gate's option has a cost of its own."""
        return cls(unit, {gate: len(row) for gate, row in rows.items()}, list(rows.items()), fixed, **about)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CostTable) and self.to_dict() == other.to_dict()

    def __deepcopy__(self, _: object) -> "CostTable":
        return self  # It never changes.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"count": None, "_on_device": {}}

    def __call__(self, route: Route) -> float:
        """The whole network's cost on that route."""
        for gate, count in self.options.items():
            if not hasattr(pick := route.get(gate), "__index__") or not 0 <= route[gate] < count:
                raise InputError(f"the route must give gate {gate!r} an index from 0 to {count - 1}, not {pick!r}")
        return self.count(route) if self.count else self._sum(route)

    def _sum(self, route: Route) -> float:
        parts = [term.costs[tuple(route[gate] for gate in term.gates)] for term in self.terms]
        return self._raised(math.fsum([self.fixed, *parts]))

    def _raised(self, total: Any) -> Any:
        return total if self.power == 1 else abs(total) ** self.power

    def expected(self, probabilities: Mapping[str, Tensor]) -> Tensor:
        """The mean cost when each gate draws by its probabilities. Differentiable, and never waits for the device.

        Dimensions before the last are batch dimensions. The `power` is applied to the mean of the sum.
        """
        like = next(iter(probabilities.values()), torch.zeros(()))
        dtype = torch.promote_types(like.dtype, torch.float32)
        total = torch.full((), self.fixed, dtype=dtype, device=like.device)
        for terms, costs in self._stacked(like.device, dtype):
            joint = None
            for gates in zip(*(term.gates for term in terms), strict=True):
                rows = torch.stack(torch.broadcast_tensors(*(probabilities[gate] for gate in gates)), -2).to(dtype)
                joint = rows if joint is None else (joint[..., None] * rows[..., None, :]).flatten(-2)
            total = total + (costs if joint is None else joint * costs).sum((-2, -1))
        return self._raised(total)

    def mean(self, probabilities: Mapping[str, Sequence[float]]) -> float:
        """`expected`, for probabilities that are on the host."""
        means = (
            reduce(np.dot, [probabilities[gate] for gate in reversed(gates)], costs) for gates, costs in self.terms
        )
        return self._raised(self.fixed + float(sum(means)))

    def _stacked(self, device: torch.device, dtype: torch.dtype) -> list[tuple[list[Term], Tensor]]:
        """The terms of each shape together, so that the number of kernels does not grow with the model."""
        if (device, dtype) not in self._on_device:
            alike = defaultdict(list)
            for term in self.terms:
                alike[term.costs.shape].append(term)
            with torch.inference_mode(False):
                stacks = [torch.from_numpy(np.stack([t.costs.ravel() for t in terms])) for terms in alike.values()]
                stacks = [stack.to(dtype).to(device, non_blocking=True) for stack in stacks]
            self._on_device[device, dtype] = list(zip(alike.values(), stacks, strict=True))
        return self._on_device[device, dtype]

    def marginals(self) -> dict[str, np.ndarray]:
        """What each option adds to the sum, on average over the other gates' options."""
        rows = {gate: np.zeros(count) for gate, count in self.options.items()}
        for gates, costs in self.terms:
            for axis, gate in enumerate(gates):
                rows[gate] += np.moveaxis(costs, axis, 0).reshape(len(rows[gate]), -1).mean(1)
        return rows

    @cached_property
    def _stages(self) -> list[Stage]:
        return plan(self.options, self.terms)

    def _merits(self, merits: Merits) -> dict[str, np.ndarray]:
        rows = {gate: np.zeros(count) for gate, count in self.options.items()}
        for gate, given in merits.items():
            rows[gate] = row = np.array(given.tolist() if isinstance(given, Tensor) else given, float)
            if row.shape != (self.options.get(gate, row.size),):
                raise InputError(f"gate {gate!r} needs a merit for each option, not {short_repr(row.tolist())}")
            if not math.isfinite(row.max()):
                raise FloatingPointError(f"no route is the best: the merits of {gate!r} are {row.tolist()}")
        return rows

    def _route(self, picks: np.ndarray, merits: Mapping[str, np.ndarray]) -> dict[str, int]:
        chosen = {stage.gate: pick for stage, pick in zip(self._stages, picks, strict=True)}
        return {gate: int(chosen[gate] if gate in chosen else row.argmax()) for gate, row in merits.items()}

    def _extreme(self, sign: int, merits: Mapping[str, np.ndarray]) -> dict[str, int]:
        """The cheapest route that the merits allow, or for a `sign` of -1 the costliest."""
        allowed = {gate: np.where(row > -math.inf, 0.0, -math.inf) for gate, row in merits.items()}
        terms = [Term(gates, sign * costs) for gates, costs in self.terms]
        return self._route(pareto_routes(self._stages, terms, allowed)[0], merits)

    @cached_property
    def _range(self) -> tuple[float, float]:
        return self(self._extreme(1, self._merits({}))), self(self._extreme(-1, self._merits({})))

    def range(self) -> tuple[float, float]:
        """The cost of the cheapest route, and of the costliest."""
        return self._range

    def check(self, budget: Budget | float, merits: Merits | None = None) -> Budget:
        """The budget with its unit. Raises unless it is in this table's, and some allowed route fits it."""
        budget = budget if isinstance(budget, Budget) else Budget(budget, self.unit)
        if budget.unit != self.unit:
            raise InputError(f"the budget is {budget}, but these costs are in {SHOWN[self.unit][0]}")
        rows = self._merits(merits or {})
        least, most = (self(self._extreme(sign, rows)) for sign in (1, -1)) if merits else self.range()
        if budget.amount < least:
            least, most = math.ceil(shown(least, self.unit) * 1e4) / 1e4, shown(most, self.unit)
            raise InputError(
                f"a budget of {budget} is below the cheapest network: this space's networks cost "
                f"{least:.10g} to {most:.5g} {SHOWN[self.unit][0]}"
            )
        return budget

    def best(self, merits: Merits, budget: Budget | float) -> dict[str, int]:
        """The route with the highest sum of merits among those within the budget; the cheapest of equals.

        A merit of -inf forbids an option. A gate with no merits gets what is cheapest, and one that the table does
        not price gets its best option.
        """
        rows, limit = self._merits(merits), self.check(budget).amount
        front = pareto_routes(self._stages, self.terms, rows, limit ** (1 / self.power) * (1 + 1e-9) - self.fixed)
        if len(front) and self(route := self._route(front[-1], rows)) == self._sum(route) <= limit:
            return route
        if self.count:  # The terms only approximate this model, so its own counts say where the budget ends.
            front = pareto_routes(self._stages, self.terms, rows)
        if fitting := bisect_right(front, limit, key=lambda picks: self(self._route(picks, rows))):
            return self._improved(self._route(front[fitting - 1], rows), rows, limit)
        self.check(budget, merits)
        return self._improved(self._extreme(1, rows), rows, limit)

    def _improved(self, route: dict[str, int], merits: Mapping[str, np.ndarray], limit: float) -> dict[str, int]:
        """Spends what is left of the budget, one gate at a time."""
        for gate, row in merits.items():
            better = (route | {gate: int(pick)} for pick in np.argsort(-row) if row[pick] > row[route[gate]])
            route = next((other for other in better if self(other) <= limit), route)
        return route

    def front(self, merits: Merits, most: int = 1000) -> list[dict[str, int]]:
        """The routes of the Pareto front of cost and merit, cheapest first. Of a longer one, `most` along it."""
        rows = self._merits(merits)
        front = pareto_routes(self._stages, self.terms, rows)
        return [
            self._route(front[at], rows) for at in np.unique(np.linspace(0, len(front) - 1, most).round().astype(int))
        ]

    def to_dict(self) -> dict[str, Any]:
        values = {"format": FORMAT, "version": VERSION} | {
            name: getattr(self, name) for name in _File.model_fields if name not in ("format", "version")
        }
        return values | {
            "terms": [{"gates": list(gates), "costs": costs.ravel().tolist()} for gates, costs in self.terms],
            "input_size": self.input_size and list(self.input_size),
            "setup": self.setup and asdict(self.setup),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "CostTable":
        """The table of which `values` are the `to_dict()`, in this release or an earlier one."""
        if (values := upgrade_table(dict(values))).get("format") != FORMAT:
            raise InputError(f'it is not a cost table: one that `zoo profile` wrote has "format": "{FORMAT}"')
        check_version(values.get("version"), VERSION)
        stored = {name: value for name, value in validate(_File, values) if name not in ("format", "version")}
        stored["terms"] = [(term.gates, term.costs) for term in stored["terms"]]
        return cls(**stored)

    def save(self, path: str | os.PathLike[str]) -> Path:
        return atomic_write(path, json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n")


class _Term(Schema, extra="forbid"):
    gates: list[str]
    costs: list[Cost]


class _File(Schema, extra="forbid"):
    format: str
    version: int
    unit: Literal["macs", "parameters", "ms"]
    origin: str = ""
    setup: Setup | None = None
    hardware: dict[str, str] = {}  # noqa: RUF012
    error: Amount | None = None
    spread: Amount | None = None
    input_size: tuple[Count, ...] | None = None
    fixed: Cost = 0.0
    power: Annotated[Float, within(0.25, 4)] = 1.0
    layers: dict[str, Amount] = {}  # noqa: RUF012
    options: dict[str, Annotated[Int, within(1, 65536)]] = {}  # noqa: RUF012
    labels: dict[str, list[str]] = {}  # noqa: RUF012
    terms: list[_Term] = []  # noqa: RUF012
