"""What the estimators that follow a gradient share: the step on the merits, and a gradient from losses alone."""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from zoo.searching.estimators.base import Estimator
from zoo.searching.space import Route, Rows, SearchSpace, as_lists, as_rows
from zoo.searching.trial import Trial
from zoo.util.checks import check_number

_RARE = 1e-3  # A rarer candidate's weights are stale, so what its gradient says is damped.
_MEMORY = 1000  # Steps that the gradient's scale remembers.


def default_lr(steps: int) -> float:
    """A merit moves by about the learning rate in each step, so noise alone moves it by about 1 in the whole search."""
    return float(f"{min(0.3, max(1, steps) ** -0.5):.2g}")


def score_gradient(probabilities: np.ndarray, drawn: Sequence[int], excess: np.ndarray) -> np.ndarray:
    """REINFORCE: the gradient by the logits of the mean of `excess` loss times log-probability."""
    return (excess[:, None] * (np.eye(len(probabilities))[list(drawn)] - probabilities)).mean(0)


class Descent(Estimator):
    """Follows the natural gradient: a merit moves by its option's effect on the loss, on one scale for all gates.

    Adam gives each logit a scale of its own. An option that helps a lot and one that helps a little then rise equally
    fast, and nothing can weigh their help against their cost. `paper=True` uses Adam all the same, as ProxylessNAS
    does, and leaves the cost to a penalty in the closure's loss.
    """

    uses_adam = False

    def __init__(
        self, space: SearchSpace, prior: Rows, steps: int, lr: float | None = None, paper: bool = False
    ) -> None:
        super().__init__(space, prior, steps)
        self._lr = default_lr(steps) if lr is None else check_number("lr", lr, 1e-12, 1e12)
        self.loss_has_cost, self.uses_adam = paper, paper or self.uses_adam
        self._learnt, self._squares = space.zeros(), space.zeros()
        self._updates, self._variance, self._slope = 0, 0.0, 0.0

    @abstractmethod
    def _gradient(self, trial: Trial) -> tuple[float, Rows]:
        """A loss, and its gradient by the logits."""

    def _from_losses(self, trial: Trial, routes: list[Route], excess: np.ndarray, names: Collection[str]) -> Rows:
        """Under the natural gradient, an option too rare to be in every batch of routes is damped."""
        rows = {}
        for name in names:
            p = trial.probabilities[name]
            rows[name] = score_gradient(p, [route[name] for route in routes], excess)
            rows[name] *= 1 if self.uses_adam else np.minimum(1, p * len(routes))
        return rows

    def _moves(self, trial: Trial, gradient: Rows) -> Rows:
        """How far each logit moves."""
        if self.uses_adam:  # With the paper's betas of 0 and 0.999.
            for name, row in gradient.items():
                self._squares[name] += (row**2 - self._squares[name]) / _MEMORY
            warmed = 1 - (1 - 1 / _MEMORY) ** self._updates
            return {n: -self._lr * row / (np.sqrt(self._squares[n] / warmed) + 1e-8) for n, row in gradient.items()}
        effects = {name: row / np.maximum(trial.probabilities[name], _RARE) for name, row in gradient.items()}
        spread = float(np.mean([trial.probabilities[name] @ row**2 for name, row in effects.items()]))
        self._variance += (spread - self._variance) / min(self._updates, _MEMORY)
        rate = self._lr / max(math.sqrt(self._variance), 1e-12)
        self._slope += rate / trial.sharpness
        return {name: -rate * row for name, row in effects.items()}

    def step(self, trial: Trial) -> float:
        loss, gradient = self._gradient(trial)
        if not math.isfinite(loss) or not all(np.isfinite(row).all() for row in gradient.values()):
            return math.nan
        if trial.warming_up:  # What untrained weights say would stay in the merits for good.
            return loss
        self._updates += 1
        for name, move in self._moves(trial, gradient).items():
            self._learnt[name] += move / trial.sharpness
        return loss

    def evidence(self) -> Rows:
        return self._learnt

    def merit_per_loss(self) -> float | None:
        return None if self.uses_adam else self._slope

    def state_dict(self) -> dict[str, Any]:
        numbers = {"updates": self._updates, "variance": self._variance, "slope": self._slope}
        return numbers | {"merits": as_lists(self._learnt), "squares": as_lists(self._squares)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates, self._variance, self._slope = state["updates"], state["variance"], state["slope"]
        self._learnt, self._squares = as_rows(state["merits"]), as_rows(state["squares"])
