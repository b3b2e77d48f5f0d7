"""The binary gates' gradient over all candidates (Cai, Zhu and Han, "ProxylessNAS", 2019)."""

from zoo.searching.estimators.descent import Descent
from zoo.searching.space import Route, Rows
from zoo.searching.trial import Trial

_ROUTES = 4  # Tried in each step, for the gates that have no logits.


class Full(Descent):
    """Runs one drawn route forward, and every idle candidate in backward."""

    measures = "gradient"

    def _through_choices(self, trial: Trial, route: Route) -> tuple[float, Rows]:
        """The loss, and its gradient by the logits of the space's choices."""
        return trial.gradient(route)

    def _gradient(self, trial: Trial) -> tuple[float, Rows]:
        """A `Value` or a `Skip` has no logits to reach by backpropagation, so its options' losses are measured."""
        space, route = self.space, trial.draw()
        loss, rows = self._through_choices(trial, route) if space.choices else (0.0, {})
        if others := [name for name in route if name not in rows and (len(space.allowed(name)) > 1 or not rows)]:
            drawn = [trial.draw() for _ in range(_ROUTES)]
            routes = [route | {name: each[name] for name in others} for each in drawn]
            losses = trial.losses(routes)
            loss = loss if rows else float(losses.mean())
            rows |= self._from_losses(trial, routes, (losses - losses.mean()) * _ROUTES / (_ROUTES - 1), others)
        return loss, rows
