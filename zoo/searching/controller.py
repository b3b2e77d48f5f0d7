"""The budget controller: it turns merits into the logits from which routes are drawn."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from zoo.searching.space import Rows, SearchSpace, softmax

_POINTS, _ROUNDS = 32, 4  # Of the search for the multiplier.
_LARGEST = 1e12
_TIE_BREAK = 1.1  # Options that a negative multiplier leaves tied go to the costlier.
_COMMITTED = 0.9  # The best route's share of the draws at the end.


@dataclass(frozen=True)
class Schedule:
    """When things happen, as shares of a search's steps after its warm-up."""

    ramp: float = 0.5  # The expected cost reaches the budget.
    sharpening: float = 0.5  # The merits begin to be scaled up.
    commit: float = 0.75  # The best route within the budget begins to gain on the others.


def _share(progress: float, begin: float, end: float = 1.0) -> float:
    return min(1.0, max(0.0, (progress - begin) / (end - begin)))


class BudgetController:
    """Sets `logit = sharpness * merit - multiplier * cost`, with the Lagrange multiplier that meets the budget.

    The multiplier is solved for: a penalty in the loss is far steeper than the task, and its gradient would drown
    what the task says. The expected cost comes to the budget by degrees, since there a costly option is seldom drawn
    and could not show what it is worth. Soft choices meet a budget only on average, so they are sharpened, and the
    last steps mostly train the route that will be kept.
    """

    def __init__(self, space: SearchSpace, schedule: Schedule, sharpen: float) -> None:
        self._space, self._schedule, self._sharpen = space, schedule, sharpen
        # Far above every network, a budget would make all costs look like nothing.
        self._budget = min(space.budget, space.costs.range()[1]) or 1.0
        self._shares = {name: (row - row.min()) / self._budget for name, row in space.marginals.items()}
        self.bonus = 0.0  # A negative multiplier, as merit for each share of the budget that is spent.

    def sharpness(self, progress: float) -> float:
        return self._sharpen ** _share(progress, self._schedule.sharpening)

    def expected(self, logits: Rows) -> np.ndarray:
        """The expected cost. Dimensions before the last are batch dimensions."""
        return self._space.costs.expected({name: torch.from_numpy(softmax(r)) for name, r in logits.items()}).numpy()

    def _charged(self, merits: Rows, multiplier: np.ndarray) -> Rows:
        return {name: row - multiplier[..., None] * self._shares[name] for name, row in merits.items()}

    def _multiplier(self, merits: Rows, aim: float, limits: tuple[float, float]) -> float:
        """The least one within the limits at which the expected cost is at most `aim`."""
        low, high = (math.asinh(min(_LARGEST, max(-_LARGEST, limit))) for limit in limits)
        for _ in range(_ROUNDS):
            points = np.linspace(low, high, _POINTS)
            fits = self.expected(self._charged(merits, np.sinh(points))) <= aim
            if fits[0] or not fits.any():
                return math.sinh(low if fits[0] else high)
            low, high = points[fits.argmax() - 1], points[fits.argmax()]
        return math.sinh(high)

    def with_bonus(self, merits: Rows) -> Rows:
        """What the final route is chosen by. Where the cost had to be pushed up to the budget, that push stays in."""
        return self._charged(merits, np.array(-self.bonus))

    def logits(self, merits: Rows, progress: float, limits: tuple[float, float]) -> Rows:
        """`limits` bound the multiplier, in merit for a cost of one budget: (0, inf) makes the budget a ceiling."""
        sharpness, first = self.sharpness(progress), float(self.expected(self._space.start))
        aim = first + (self._budget - first) * _share(progress, 0, self._schedule.ramp)
        sharp = {name: sharpness * row for name, row in merits.items()}
        aim, bounds = aim if limits[0] else max(aim, self._budget), (sharpness * limits[0], sharpness * limits[1])
        multiplier = self._multiplier(sharp, aim, bounds)
        self.bonus = max(0.0, -_TIE_BREAK * multiplier / sharpness)
        if not (self._sharpen > 1 and limits[1] and (share := _COMMITTED * _share(progress, self._schedule.commit))):
            return self._charged(sharp, np.array(multiplier))
        # A multiplier alone leaves some choice split between two options, and near ties never part by sharpening.
        best = self._space.best(self.with_bonus(merits))
        left = (aim - share * self._space.costs(best)) / (1 - share)  # For the other draws.
        logits = self._charged(sharp, np.array(self._multiplier(sharp, left, bounds)))
        with np.errstate(divide="ignore"):
            return {
                name: np.log((1 - share) * softmax(row) + share * (np.arange(len(row)) == best[name]))
                for name, row in logits.items()
            }
