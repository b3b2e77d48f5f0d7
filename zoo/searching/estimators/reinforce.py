"""REINFORCE (Williams, 1992): a gradient from the losses of drawn routes alone."""

import math
from typing import Any

from zoo.searching.estimators.descent import Descent
from zoo.searching.space import Rows
from zoo.searching.trial import Trial

SAMPLES = 10  # Routes in one step.
_BASELINE_MEMORY = 100  # Steps.


class Reinforce(Descent):
    """Raises the options of the routes that beat the batch's mean loss or, with `paper=True`, a moving baseline."""

    measures = "reward"
    _baseline: float | None = None

    def _gradient(self, trial: Trial) -> tuple[float, Rows]:
        routes = [trial.draw() for _ in range(SAMPLES)]
        losses = trial.losses(routes)
        if math.isnan(mean := float(losses.mean())):
            return mean, {}
        earlier = self._baseline if self.loss_has_cost and self._baseline is not None else mean
        self._baseline = earlier + (mean - earlier) / min(self._updates + 1, _BASELINE_MEMORY)
        return mean, self._from_losses(trial, routes, losses - self._baseline, self.space.gates)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"baseline": self._baseline}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._baseline = state["baseline"]
