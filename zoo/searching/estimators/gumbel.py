"""Straight-through Gumbel-softmax, as in GDAS (Dong and Yang, 2019): one route runs, and a softened one learns."""

import numpy as np

from zoo.searching.estimators.full import Full
from zoo.searching.space import Route, Rows
from zoo.searching.trial import Trial

_FIRST, _LAST = 5.0, 0.5  # The temperature.


class Gumbel(Full):
    """Runs the argmax of logits plus Gumbel noise, and has Adam follow the gradient of their annealed softmax."""

    uses_adam = True

    def _through_choices(self, trial: Trial, route: Route) -> tuple[float, Rows]:
        temperature, soft = _FIRST * (_LAST / _FIRST) ** trial.progress, {}
        noise = np.random.default_rng(trial.random.getrandbits(64))
        for name in self.space.choices:
            with np.errstate(divide="ignore"):
                logits = np.log(trial.probabilities[name])
            soft[name] = (logits + noise.gumbel(size=len(logits))) / temperature
        self.space.steer(soft)  # The gates' gradient is that of the softmax of whatever logits they hold.
        loss, gradient = trial.gradient(route | {name: int(row.argmax()) for name, row in soft.items()})
        return loss, {name: row / temperature for name, row in gradient.items()}
