"""What is searched: a model's priced gates, the options that each may take, and the budget."""

import math
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from torch import nn

from router import Choice, Value
from router.gate_base import BaseGate
from zoo.costs import CostTable
from zoo.errors import InputError
from zoo.util.checks import short_repr

Route = dict[str, int]
Rows = dict[str, np.ndarray]  # For each gate, a number for each of its options.
Start = Mapping[str, int | Sequence[float]]
_MASKED = 1e4  # A logit this far below its choice's largest stands for -inf.
_FLOOR = 30.0  # No allowed option is written further below, so that a later search can tell it from a masked one.


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def as_lists(rows: Rows) -> dict[str, list[float]]:
    return {name: row.tolist() for name, row in rows.items()}


def as_rows(lists: Mapping[str, Sequence[float]]) -> Rows:
    return {name: np.array(row, float) for name, row in lists.items()}


def draw(probabilities: Rows, generator: Random) -> Route:
    return {name: generator.choices(range(len(row)), row.tolist())[0] for name, row in probabilities.items()}


def is_frozen(gate: BaseGate) -> bool:
    return isinstance(gate, Choice) and not gate.logits.requires_grad


def _own_merits(gate: BaseGate) -> np.ndarray:
    if not isinstance(gate, Choice):
        return np.where(np.array(gate.probabilities()) > 0, 0.0, -math.inf)
    logits = np.array(gate.logits.tolist())
    if not math.isfinite(logits.max()):
        raise InputError(f"the logits of {gate.path!r} are {logits.tolist()}, so it has no candidate to search")
    if is_frozen(gate):
        return np.where(np.arange(len(logits)) == logits.argmax(), 0.0, -math.inf)
    return np.where(logits > logits.max() - _MASKED, logits - logits.max(), -math.inf)


def starting_merits(gates: Mapping[str, BaseGate], start: Start) -> Rows:
    """The gates' own logits, softened so that a search can overturn an earlier one, or else those of `start`."""
    if any(map(is_frozen, gates.values())) and all(is_frozen(g) or g.num_branches == 1 for g in gates.values()):
        raise InputError("every choice is frozen, so there is nothing to search: call choice.logits.requires_grad_()")
    rows = {name: _own_merits(gate) for name, gate in gates.items()}
    widest = max(1.0, *(-row[row > -math.inf].min() for row in rows.values()))
    rows = {name: row / widest for name, row in rows.items()}
    for name, given in start.items():
        if name not in gates:
            raise InputError(f"start names {short_repr(name)}, which is no priced gate of this model")
        count = len(rows[name])
        row = np.array(np.arange(count) == given if np.ndim(given) == 0 else given, float)
        if row.shape != (count,) or not math.isfinite(row.max()) or (np.ndim(given) == 0 and not row.any()):
            raise InputError(f"start needs an index below {count} or {count} merits for {name!r}, not {given!r}")
        if not is_frozen(gates[name]):
            rows[name] = np.where(rows[name] > -math.inf, row, -math.inf)
    return rows


def _holders(gates: Mapping[str, BaseGate]) -> dict[str, list[tuple[str, list[int]]]]:
    holders: dict[str, list[tuple[str, list[int]]]] = {name: [] for name in gates}
    names: dict[nn.Module, str] = {gate: name for name, gate in gates.items()}
    for outer, gate in gates.items():
        inside: dict[str, list[int]] = {}
        for option, parts in enumerate(gate.branches()):
            for module in {each for part in parts if isinstance(part, nn.Module) for each in part.modules()}:
                if module in names and module is not gate:
                    inside.setdefault(names[module], []).append(option)
        for inner, options in inside.items():
            holders[inner].append((outer, options))
    return holders


class SearchSpace:
    """A model's priced `gates`, with their `costs` and the `budget`.

    `start` has the merits from which a search begins. An option whose merit is -inf there is never taken, and that is
    how a frozen choice keeps its likeliest candidate. `holders` lists the gates around each gate, each with the
    options that run it.
    """

    def __init__(self, gates: dict[str, BaseGate], costs: CostTable, budget: float, start: Rows) -> None:
        self.gates, self.costs, self.budget, self.start = gates, costs, budget, start
        self.marginals: Rows = costs.marginals()
        self.holders = _holders(gates)
        self.choices = {name: g for name, g in gates.items() if isinstance(g, Choice) and not is_frozen(g)}

    def zeros(self) -> Rows:
        return {name: np.zeros(len(row)) for name, row in self.start.items()}

    def allowed(self, name: str) -> list[int]:
        return np.flatnonzero(self.start[name] > -math.inf).tolist()

    def runs(self, name: str, route: Route) -> bool:
        """Whether the route reaches that gate."""
        return all(route[outer] in options for outer, options in self.holders[name])

    def best(self, merits: Mapping[str, Any], budget: float | None = None) -> Route:
        return self.costs.best(merits, self.budget if budget is None else budget)

    @torch.no_grad()
    def steer(self, logits: Rows) -> None:
        """Has the model draw its routes from these logits. A `Skip` keeps its survival, which also scales it."""
        for name, row in logits.items():
            floored = np.where(self.start[name] > -math.inf, np.maximum(row - row.max(), -_FLOOR), -math.inf)
            if name in self.choices:
                self.choices[name].logits.copy_(torch.from_numpy(floored), non_blocking=True)
            elif isinstance(gate := self.gates[name], Value):
                gate.odds = tuple(softmax(floored).tolist())
