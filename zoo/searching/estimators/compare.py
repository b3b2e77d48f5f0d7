"""The default estimator: it runs drawn routes on the same batch, and learns from their losses.

A gate's gradient only extrapolates from the drawn candidate to the others. Where they compute unrelated features, as at
a change of resolution, that says almost nothing, and the cheapest then wins. A measured loss has no such gap.
"""

import math
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from zoo.searching.controller import Schedule
from zoo.searching.estimators.base import Estimator
from zoo.searching.merit import Comparison, Fit, fit, newest
from zoo.searching.space import Route, Rows, SearchSpace
from zoo.searching.trial import Trial
from zoo.util.checks import check_int

# Where options interact strongly, what the fit cannot explain is no noise, and must not lend the prior its size.
_MOST_PRIOR = 0.1  # As a share of the loss.


class Compare(Estimator):
    """Compares `routes` routes in each step, and fits a merit for each option to the newest losses."""

    schedule = Schedule(ramp=0.25, sharpening=0.0, commit=0.5)
    uses_prior = True

    def __init__(self, space: SearchSpace, prior: Rows, steps: int, routes: int = 4) -> None:
        super().__init__(space, prior, steps)
        self._routes = check_int("routes", routes, 2, 256)
        self._comparisons: list[Comparison] = []

    def _least_tried(self, route: Route, others: list[Route]) -> Route:
        """The route with the option that has been compared least, and with whatever it takes to reach that."""
        space, earlier = self.space, [*others, *(each for comparison in self._comparisons for each, _ in comparison)]
        seen = Counter(pair for each in earlier for pair in each.items() if space.runs(pair[0], each))
        ways = {
            name: {outer: sorted({*options} & {*space.allowed(outer)}) for outer, options in holders}
            for name, holders in space.holders.items()
        }
        pairs = [(name, pick) for name in route if all(ways[name].values()) for pick in space.allowed(name)]
        name, pick = min(pairs, key=seen.__getitem__)
        return route | {outer: way[0] for outer, way in ways[name].items() if route[outer] not in way} | {name: pick}

    def step(self, trial: Trial) -> float:
        routes: list[Route] = []
        for _ in range(1 if trial.warming_up else self._routes):  # What untrained weights say would only be noise.
            if (route := trial.draw()) in routes and trial.progress < self.schedule.commit:
                route = self._least_tried(route, routes)
            routes += [route] * (route not in routes)
        losses = trial.losses(routes)
        if len(routes) > 1 and not math.isnan(losses[0]):
            self._keep([*self._comparisons, list(zip(routes, losses.tolist(), strict=True))])
        return float(losses.mean())

    def _keep(self, comparisons: list[Comparison]) -> None:
        self._comparisons = newest(comparisons)
        vars(self).pop("_fit", None)

    @cached_property
    def _fit(self) -> Fit:
        return fit(self._comparisons, self.space)

    def evidence(self) -> Rows:
        return self._fit.proved

    def merits(self) -> Rows:
        start, (estimate, proved, unit) = self.space.start, self._fit
        if not any(np.ptp((row + self.prior[name])[row > -math.inf]) for name, row in start.items()):
            return {name: row + estimate[name] for name, row in start.items()}  # There is no default to disprove.
        losses = [abs(loss) for comparison in self._comparisons for _, loss in comparison]
        weight = min(1.0, _MOST_PRIOR * float(np.median(losses)) / unit) if unit else 1.0
        return {name: row + weight * self.prior[name] + proved[name] for name, row in start.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"comparisons": self._comparisons}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._keep(state["comparisons"])
