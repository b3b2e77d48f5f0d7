"""`Searcher`: the architecture step of a search, for a training loop of any kind."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from router import Router
from router.engine import engines_of
from router.gate_base import ROUTER_NAMES, BaseGate, named_gates
from router.handshake import gather, several_ranks
from router.sync import collective_device
from zoo.costs import Budget, CostTable
from zoo.errors import InputError
from zoo.searching.controller import BudgetController
from zoo.searching.estimators import estimator_named
from zoo.searching.front import Front
from zoo.searching.merit import prior_merits
from zoo.searching.space import Route, Rows, SearchSpace, Start, as_lists, as_rows, is_frozen, softmax, starting_merits
from zoo.searching.trial import Closure, Trial, gradients_kept, statistics_kept
from zoo.util.checks import check_int, check_number, short_repr
from zoo.util.schema import check_version

VERSION = 1  # Of the state dict.


def _routed(model: nn.Module) -> tuple[nn.Module, Router]:
    """The outermost routed model, under whatever wrappers."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for name in ROUTER_NAMES:
            if isinstance(router := vars(module).get(name), Router):
                return module, router
    raise InputError(f"this {type(model).__name__} has no router: give it gates, and call router.attach(model) first")


def _priced_gates(model: nn.Module, costs: CostTable) -> dict[str, BaseGate]:
    if not isinstance(costs, CostTable):
        raise InputError(f"costs must be a CostTable, such as zoo.price(model, example), not {short_repr(costs)}")
    gates = named_gates(model)
    for name, count in costs.options.items():
        if name not in gates or gates[name].num_branches != count:
            raise InputError(f"the costs are another model's: this one has no gate {name!r} with {count} options")
    if not costs.options:
        raise InputError("the costs name no gate, so there is nothing to search")
    return {name: gate for name, gate in gates.items() if name in costs.options}


class Searcher:
    """Searches a routed model for its best route within a budget. Call `step` now and then, as for an optimizer.

    You train the weights. The searcher steers which routes the model draws meanwhile, and never changes a weight or
    a BatchNorm statistic. In a distributed job every rank makes one, and calls `step` together with the others. The
    first rank's costs, budget and seed count.

    Args:
        model: a routed model, bare or under any wrapper. A `Choice` whose logits are frozen keeps its likeliest.
        costs: from `zoo.price`. The gates that it prices are searched.
        budget: the most that the result may cost, in the unit of `costs`.
        steps: how often `step` will be called.
        estimator: "compare", "full", "two-path", "reinforce", "gumbel", "evolution" or "random".
        seed: decides which routes are tried.
        prior: whether larger options win where the data does not decide. By default only under "compare", and
            without a `start`. In place of True, each option's size by gate, where the costs do not stand for that.
        start: a route that stays the result unless the data beats it. In place of a gate's index, a merit for each
            of its options: the index stands for a merit of 1, and -inf forbids an option.
        warmup: the share of the steps in which routes are still drawn as at the start. By default the estimator's.
        sharpen: the factor by which the merits are scaled up in all. With 1, routes stay as varied as they are.
        latency_weight: makes the budget a target, for the estimators that follow a gradient: they then minimise
            `loss + latency_weight * abs(expected cost / budget - 1)`. With 0, no estimator steers the cost.
        group: the ranks that search together. By default the wrapper's, or all.
        options: the estimator's own, such as `lr` or `population`.
    """

    def __init__(
        self,
        model: nn.Module,
        costs: CostTable,
        budget: float | Budget,
        steps: int,
        *,
        estimator: str = "compare",
        seed: int = 0,
        prior: bool | Mapping[str, Sequence[float]] | None = None,
        start: Start | None = None,
        warmup: float | None = None,
        sharpen: float = 100.0,
        latency_weight: float | None = None,
        group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        self._whole = model
        self._model, self._router = _routed(model)
        wrappers = [module.process_group for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self._group = group or next(iter(wrappers), None) or next((e.group for e in engines_of(self._model)), None)
        gates = _priced_gates(self._model, costs)
        merits = starting_merits(gates, start or {})
        if several_ranks(self._group):  # Each rank has timed its own table, and may have a seed of its own.
            device = collective_device(self._group, model.parameters())
            table, budget, seed, merits = gather((costs.to_dict(), budget, seed, merits), self._group, device)[0]
            costs = costs if table == costs.to_dict() else CostTable.from_dict(table)
        self.costs, self.budget = costs, costs.check(budget, merits).amount
        self.steps, self.steps_taken = check_int("steps", steps, 0, 10**12), 0
        self.estimator, self._seed, self._skipped = estimator, seed, 0
        self._space = SearchSpace(gates, costs, self.budget, merits)

        kind = estimator_named(estimator)
        for name in options.keys() - inspect.signature(kind).parameters.keys():
            raise InputError(f"neither Searcher nor the estimator {estimator!r} has an option {name!r}")
        prior = kind.uses_prior and not start if prior is None else prior
        sizes = self._space.marginals | dict(prior if isinstance(prior, Mapping) else {})
        self._prior = prior_merits({name: sizes[name] for name in gates}) if prior else self._space.zeros()
        self._estimator = kind(self._space, self._prior, self.steps, **options)
        self._warmup = kind.warmup if warmup is None else check_number("warmup", warmup, 0, 1)
        self._weight = None if latency_weight is None else check_number("latency_weight", latency_weight, 0, 1e6)
        self._controller = BudgetController(self._space, kind.schedule, check_number("sharpen", sharpen, 1, 1e6))
        self._logits = merits
        self._trial: Trial | None = None
        self._space.steer(self._logits)

    def _progress(self, steps: int) -> float:
        """From 0 at the end of the warm-up to 1 at the last step."""
        first = self._warmup * self.steps
        return 1.0 if steps >= self.steps else max(0.0, steps - first) / ((self.steps - first) or 1)

    def _limits(self) -> tuple[float, float]:
        """Of the controller's multiplier."""
        if self._weight == 0 or self._estimator.loss_has_cost:
            return 0.0, 0.0
        if self._weight is None or (slope := self._estimator.merit_per_loss()) is None:
            return 0.0, math.inf
        return -self._weight * slope, self._weight * slope

    def step(self, closure: Closure) -> float:
        """Takes one architecture step. Returns the mean loss that it saw, or NaN if it was skipped as not finite.

        `closure()` runs the model on one held-out batch and returns a scalar, lower being better. It may be called
        several times, and must use the same batch each time. For "full", "two-path" and "gumbel" the result must be
        differentiable, or the closure must call `backward` itself whenever `torch.is_grad_enabled()`.
        """
        if not callable(closure):
            raise InputError("step takes a function that computes the loss: step(lambda: loss(model(x), y))")
        device = next((tensor.device for tensor in self._model.parameters()), torch.device("cpu"))
        random, before = Random(f"{self._seed} {self.steps_taken}"), self._progress(self.steps_taken)
        warming_up = self.steps_taken < self._warmup * self.steps
        state = warming_up, before, self._controller.sharpness(before), self._probabilities()
        self._trial = Trial(self._space, self._router, closure, device, self._group, random, *state)
        try:
            with statistics_kept(self._whole), gradients_kept(self._whole, self._model):
                loss = self._estimator.step(self._trial)
            self.steps_taken, self._skipped = self.steps_taken + 1, self._skipped + math.isnan(loss)
            if progress := self._progress(self.steps_taken):
                self._logits = self._controller.logits(self._estimator.merits(), progress, self._limits())
        finally:
            self._trial = None
            self._space.steer(self._logits)
        return loss

    @property
    def route(self) -> Route:
        """Inside the closure, the route that it is being run on. Under "two-path" it lacks the choices."""
        if self._trial is None or self._trial.route is None:
            raise RuntimeError("searcher.route is the route that is being tried, so only the closure can read it")
        return dict(self._trial.route)

    def _probabilities(self) -> Rows:
        return {name: softmax(row) for name, row in self._logits.items()}

    def probabilities(self) -> dict[str, list[float]]:
        """How likely each option now is to be tried, by gate."""
        return as_lists(self._probabilities())

    def expected_cost(self) -> float:
        """The mean cost of the routes that are now tried."""
        return float(self._controller.expected(self._logits))

    def merits(self) -> dict[str, list[float]]:
        """What the search holds each option to be worth, apart from its cost. A route's merit is the sum."""
        if self._skipped == self.steps_taken > 0:
            raise FloatingPointError(f"the closure's loss or gradient was not finite in all {self._skipped} steps")
        return as_lists(self._controller.with_bonus(self._estimator.merits()))

    def best(self, budget: float | Budget | None = None) -> Route:
        """The route of most merit within the budget: the search's own, or any other."""
        return self.costs.best(self.merits(), self.budget if budget is None else budget)

    def decided_by(self) -> str:
        """Whether the "data" chose `best()`, or the "prior": if that and the start give it, and the data does not."""
        start, best, found = self._space.start, self.best(), self._estimator.evidence()
        if best != self._space.best({name: row + self._prior[name] for name, row in start.items()}):
            return "data"
        evidence = {name: np.where(start[name] > -math.inf, row, -math.inf) for name, row in found.items()}
        proves = any(row[best[name]] > row[row > -math.inf].min() for name, row in evidence.items())
        return "data" if proves and self._space.best(evidence) == best else "prior"

    def front(self, score: Callable[[Route], float] | None = None, most: int = 50) -> Front:
        """The routes of the Pareto front, cheapest first, and at most `most` of them.

        They are ranked by merit, which only estimates how good a route is. `score(route)`, higher being better,
        measures each instead, and those that a cheaper route beats are dropped.
        """
        merits = self.merits()
        routes = self.costs.front(merits, check_int("most", most, 2, 10**6))
        if score is not None:
            return Front([(route, float(score(route))) for route in routes], self.costs, "score")
        return Front([(r, math.fsum(merits[name][r[name]] for name in r)) for r in routes], self.costs, "merit")

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, lists and dicts. Save it beside the model's."""
        return {
            "version": VERSION,
            "estimator": self.estimator,
            "seed": self._seed,
            "steps_taken": self.steps_taken,
            "skipped": self._skipped,
            "start": as_lists(self._space.start),
            "logits": as_lists(self._logits),
            "bonus": self._controller.bonus,
            "learnt": copy.deepcopy(self._estimator.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on exactly as the searcher that it came from would have."""
        check_version(state.get("version"), VERSION)
        if state["estimator"] != self.estimator:
            raise InputError(f"the state is that of the estimator {state['estimator']!r}, not {self.estimator!r}")
        if {name: len(row) for name, row in state["start"].items()} != self.costs.options:
            raise InputError("the state is that of a search over other gates")
        self._seed, self.steps_taken, self._skipped = state["seed"], state["steps_taken"], state["skipped"]
        frozen = {name: row for name, row in self._space.start.items() if is_frozen(self._space.gates[name])}
        self._space.start, self._logits = as_rows(state["start"]) | frozen, as_rows(state["logits"]) | frozen
        self._controller.bonus = state["bonus"]
        self._estimator.load_state_dict(copy.deepcopy(state["learnt"]))
        self._space.steer(self._logits)
