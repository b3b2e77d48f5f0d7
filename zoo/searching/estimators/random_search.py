"""Random search with shared weights (Li and Talwalkar, 2019): the best of many random routes within the budget."""

import math
from dataclasses import asdict, dataclass
from random import Random
from typing import Any

import numpy as np

from zoo.searching.estimators.base import Estimator
from zoo.searching.merit import Comparison, fit, newest
from zoo.searching.space import Route, Rows, SearchSpace
from zoo.searching.trial import Trial
from zoo.util.checks import check_int

_TRIES = 20  # For each new route, before concluding that the budget holds no more.
_MEMORY = 8  # Steps that a loss, and the fact that a route was tried, are remembered: the weights may be training.
_LEADS = [0.0, *(2.0**power for power in range(-8, 40, 2))]


@dataclass
class Contender:
    """A route with its mean `loss` over `count` batches, each taken relative to the others on that batch."""

    route: Route
    loss: float = 0.0
    count: int = 0


class RandomSearch(Estimator):
    """Tries `population` new routes in each step, on one batch with the best so far. Weights train on all routes alike.

    A route is ranked by its mean loss plus the standard error of that, so one lucky batch does not win.
    """

    warmup = 1.0
    measures = "score"

    def __init__(self, space: SearchSpace, prior: Rows, steps: int, population: int = 4) -> None:
        super().__init__(space, prior, steps)
        self._population = check_int("population", population, 1, 10**4)
        self.leaders: list[Contender] = []  # The best first.
        self._comparisons: list[Comparison] = []
        self._variance = 0.0  # Of a route's loss from batch to batch, relative to the others'.

    def _propose(self, random: Random) -> Route:
        return {name: random.choice(self.space.allowed(name)) for name in self.space.gates}

    def _within_budget(self, route: Route, random: Random) -> Route:
        """Swaps random options for cheaper ones until the route fits."""
        space = self.space
        while space.costs(route) > space.budget:
            rows = space.marginals.items()
            cheaper = [(name, at) for name, row in rows for at in space.allowed(name) if row[at] < row[route[name]]]
            if not cheaper:  # Costs need not add up.
                return space.best(space.start)
            route = route | dict([random.choice(cheaper)])
        return route

    def _newcomers(self, random: Random) -> list[Route]:
        """The first is what the start and the prior would choose."""
        routes = [] if self.leaders else [self.space.best(super().merits())]
        known = [leader.route for leader in self.leaders]
        tried = [route for comparison in self._comparisons[-_MEMORY:] for route, _ in comparison]
        for attempt in range(tries := _TRIES * self._population):
            if len(routes) < self._population:
                route = self._within_budget(self._propose(random), random)
                routes += [route] * (route not in known + routes and (route not in tried or attempt > tries // 2))
        return routes

    def step(self, trial: Trial) -> float:
        known, contenders = len(self.leaders), [*self.leaders, *map(Contender, self._newcomers(trial.random))]
        losses = trial.losses([each.route for each in contenders])
        if math.isnan(losses[0]):
            return math.nan
        surprises = losses - [each.loss for each in contenders]
        surprises -= surprises[:known].mean() if known else 0
        if known > 1:
            self._variance += (surprises[:known].var(ddof=1) - self._variance) / min(len(self._comparisons), _MEMORY)
        for each, surprise in zip(contenders, surprises.tolist(), strict=True):
            each.count = min(each.count + 1, _MEMORY)
            each.loss += surprise / each.count
        comparison = [(each.route, loss) for each, loss in zip(contenders, losses.tolist(), strict=True)]
        self._comparisons = newest([*self._comparisons, comparison])
        contenders.sort(key=lambda each: each.loss + 2 * math.sqrt(self._variance / each.count))
        self.leaders = contenders[: max(4, self._population // 4)]
        return float(losses.mean())

    def evidence(self) -> Rows:
        return fit(self._comparisons, self.space, least_freedom=-math.inf).estimate

    def merits(self) -> Rows:
        """A fit to the losses, which serves other budgets, with just the lead that makes the best route win its own."""
        fitted = merits = super().merits()
        for lead in _LEADS if self.leaders else ():
            best = self.leaders[0].route
            merits = {name: row + lead * (np.arange(len(row)) == best[name]) for name, row in fitted.items()}
            if self.space.best(merits) == best:
                break
        return merits

    def state_dict(self) -> dict[str, Any]:
        leaders = [asdict(leader) for leader in self.leaders]
        return {"leaders": leaders, "comparisons": self._comparisons, "variance": float(self._variance)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.leaders = [Contender(**leader) for leader in state["leaders"]]
        self._comparisons, self._variance = state["comparisons"], state["variance"]
