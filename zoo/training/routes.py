"""`--routes`: which routes one optimizer step trains. Of several, the first teaches the others, and gradients add up.

A model says which they are by these methods. Their routes may leave gates out, which are then drawn. They must follow
from their arguments and `model.router.sample()` alone, so that ranks agree and a resumed run repeats an unbroken one.

    sandwich_routes()       By default `model.router.sandwich()`: the largest, two at random, and the smallest.
    shrinking_routes(done)  Progressive shrinking, when a share `done` of its steps has been taken.
    before_shrinking_step(previous_done, done, optimizer)  Optional, for what changes as a stage of it begins.
"""

from typing import Any

from torch import nn
from torch.optim import Optimizer

import router
from zoo.costs import Route
from zoo.errors import InputError


def has_sizes(model: nn.Module) -> bool:
    """Whether its routes are networks of several sizes. What a search has found keeps stochastic depth at most."""
    return any(isinstance(module, router.Choice | router.Value) for module in model.modules())


def check_rule(rule: str, model: nn.Module, name: str) -> None:
    if rule != "one" and not has_sizes(model):
        raise InputError(f"--routes {rule} needs a supernet or a slimmable network, and {name} is neither")
    if rule == "shrinking" and not hasattr(model, "shrinking_routes"):
        raise InputError(f"{name} has no progressive shrinking, as Once-for-All has. Give --routes sandwich.")


class RouteRule:
    """The routes of each of a phase's `steps`. A search's own steps come after the shrinking, and so give 0 steps."""

    def __init__(self, rule: str, model: Any, steps: int) -> None:
        self._rule, self._model, self._steps = rule if has_sizes(model) else "one", model, steps

    def _done(self, step: int) -> float:
        return max(0, step) / self._steps if self._steps else 1.0

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        if self._rule == "shrinking" and hasattr(self._model, "before_shrinking_step"):
            self._model.before_shrinking_step(self._done(step - 1), self._done(step), optimizer)

    def routes(self, step: int) -> list[Route]:
        """An empty route is one that the router draws."""
        model = self._model
        if self._rule == "shrinking":
            return list(model.shrinking_routes(self._done(step)))
        if self._rule == "sandwich":
            return list(model.sandwich_routes() if hasattr(model, "sandwich_routes") else model.router.sandwich())
        return [{}]
