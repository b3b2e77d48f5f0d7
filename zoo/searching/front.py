"""The Pareto front of a search: routes, as a list, as rows of data and as a plot."""

import os
from collections.abc import Iterable
from typing import Any

from zoo.costs import CostTable
from zoo.searching.space import Route

_UNITS = {"macs": "MACs", "parameters": "Parameters", "ms": "Latency (ms)"}


class Front(list[Route]):
    """The routes that no other beats in both cost and score, cheapest first, with their `costs` and `scores`.

    `score_name` says what a score is: the search's own "merit", or a "score" that the user measured.
    """

    def __init__(self, scored: Iterable[tuple[Route, float]], table: CostTable, score_name: str) -> None:
        super().__init__()
        self.unit, self.score_name = table.unit, score_name
        self.costs: list[float] = []
        self.scores: list[float] = []
        points = [(table(route), score, route) for route, score in scored if score == score]
        for cost, score, route in sorted(points, key=lambda point: (point[0], -point[1])):
            if not self or score > self.scores[-1]:
                self.append(route)
                self.costs.append(cost)
                self.scores.append(score)

    def rows(self) -> list[dict[str, Any]]:
        """One dict for each route, for `json.dump` or `pandas.DataFrame`."""
        points = zip(self.costs, self.scores, self, strict=True)
        return [{self.unit: cost, self.score_name: score, "route": route} for cost, score, route in points]

    def plot(self, path: str | os.PathLike[str] | None = None, ax: Any = None, **style: Any) -> Any:
        """Draws score against cost with matplotlib, on `ax` or on a new figure, and returns the axes.

        With a `path` it also saves the figure. `style` goes to `ax.step`, such as `label="compare"`.
        """
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        ax.step(self.costs, self.scores, **{"where": "post", "marker": "o"} | style)
        ax.set(xlabel=_UNITS[self.unit], ylabel=self.score_name.capitalize())
        if path is not None:
            ax.figure.savefig(path)
        return ax
