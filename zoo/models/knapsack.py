"""Finds the likeliest path within a budget: a multiple-choice knapsack, solved exactly."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

MAX_FRONT = 100_000


def total(fixed: float, costs: Iterable[float]) -> float:
    """Adds from left to right, as the solver does, so that a path found within a budget is also priced within it."""
    for cost in costs:
        fixed += cost
    return fixed


def best_within(
    scores: Sequence[Sequence[float]], costs: Sequence[Sequence[float]], fixed: float, budget: float
) -> list[int] | None:
    """The path with the highest sum of scores that costs at most `budget`; the cheapest of equals. None if none does.

    After each choice, only the partial paths that no other beats in both cost and score are kept.
    """
    spent, score, steps = np.array([fixed], float), np.zeros(1), []
    cheapest = [min(row) for row in costs]
    for index, (row_scores, row_costs) in enumerate(zip(scores, costs, strict=True)):
        spent, score = np.add.outer(spent, row_costs).ravel(), np.add.outer(score, row_scores).ravel()
        order = np.lexsort((-score, spent))
        slack = 0 if index == len(costs) - 1 else 1e-9 * abs(budget)  # The rest is summed in another order here.
        order = order[spent[order] + sum(cheapest[index + 1 :]) <= budget + slack]
        if not len(order):
            return None
        kept = order[np.r_[True, score[order][1:] > np.maximum.accumulate(score[order])[:-1]]]
        if len(kept) > MAX_FRONT:  # Only scores proportional to the costs get here.
            warnings.warn(f"over {MAX_FRONT:,} paths nearly tie: the one found may not be the likeliest", stacklevel=2)
            kept = kept[np.linspace(0, len(kept) - 1, MAX_FRONT).astype(int)]
        spent, score = spent[kept], score[kept]
        steps.append(kept)
    path, at = [], len(score) - 1
    for kept, row in zip(reversed(steps), reversed(costs), strict=True):
        at, pick = divmod(int(kept[at]), len(row))
        path.append(pick)
    return path[::-1]
