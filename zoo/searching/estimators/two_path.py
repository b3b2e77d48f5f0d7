"""The binary gates' gradient over a sampled pair of candidates (Cai, Zhu and Han, "ProxylessNAS", 2019)."""

import numpy as np

from zoo.searching.estimators.full import Full
from zoo.searching.space import Route, Rows
from zoo.searching.trial import Trial


class TwoPath(Full):
    """Runs two candidates of each choice, and moves probability only between those."""

    def _through_choices(self, trial: Trial, route: Route) -> tuple[float, Rows]:
        others = {name: pick for name, pick in route.items() if name not in self.space.choices}
        return trial.gradient(others, "two-path")  # The router draws the pairs.

    def _moves(self, trial: Trial, gradient: Rows) -> Rows:
        """Each pair is shifted so that its total probability stays."""
        moves = super()._moves(trial, gradient)
        for name in self.space.choices:
            if (pair := (gradient[name] != 0) & (trial.probabilities[name] > 0)).any():
                before = np.log(trial.probabilities[name][pair])
                moves[name][pair] += np.logaddexp.reduce(before) - np.logaddexp.reduce(before + moves[name][pair])
        return moves
