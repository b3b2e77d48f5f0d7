"""Catches the two ways in which an optimizer would let the ranks drift apart although every reduction was right."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

_LOCAL = (
    "this optimizer would use gradients that are not averaged, so the ranks would train apart: they come from a "
    "backward pass in eval mode that did not go through the wrapper. Call the wrapper in place of its .module, or "
    "call model.train(). If each rank is meant to train by itself, use no_sync()."
)
_LEFT_OUT = (
    "a parameter of shape {} is frozen on this rank and trains on another, and this rank's optimizer does not hold it, "
    "so the ranks' copies have begun to differ. Give every rank's optimizer all the parameters that any rank trains, "
    "or keep this one to its rank by naming it in _ddp_params_and_buffers_to_ignore."
)


class OptimizerWatch:
    """Follows the steps of all optimizers, from the first time that there is something to look for."""

    def __init__(self) -> None:
        self.local: set[int] = set()  # Parameters, by id, whose gradients are this rank's alone.
        self._foreign: dict[int, Tensor] = {}  # Frozen here, with a gradient from others, and in no optimizer so far.
        self._held: set[int] = set()
        self._unhook: object = None

    def _start(self) -> None:
        if self._unhook is None:
            handle = register_optimizer_step_pre_hook(partial(_before_step, weakref.ref(self)))
            self._unhook = weakref.finalize(self, handle.remove)

    def forbid(self, parameters: Iterable[Tensor]) -> None:
        """No optimizer may use these parameters' gradients until `local` is cleared."""
        self.local.update(map(id, parameters))
        self._start()

    def expect(self, parameters: Iterable[Tensor]) -> None:
        """These frozen parameters have got a gradient from other ranks, so an optimizer must step them."""
        if unknown := {id(parameter): parameter for parameter in parameters if id(parameter) not in self._held}:
            self._foreign |= unknown
            self._start()

    def before_step(self, optimizer: Any) -> None:
        if self.local or self._foreign:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            if any(id(parameter) in self.local and parameter.grad is not None for parameter in parameters):
                raise RuntimeError(_LOCAL)
            self._held.update(map(id, parameters))

    def check(self, shared: Iterable[int]) -> None:
        """Called before a forward. `shared` has the ids of the model's parameters."""
        if self._foreign and not self._held.isdisjoint(shared):  # Its optimizers have stepped.
            foreign, self._foreign = self._foreign, {}
            for key, parameter in foreign.items():
                if key not in self._held and not parameter.requires_grad:
                    raise RuntimeError(_LEFT_OUT.format(tuple(parameter.shape)))


def _before_step(reference: weakref.ref[OptimizerWatch], optimizer: Any, *_: object) -> None:
    if (watch := reference()) is not None:
        watch.before_step(optimizer)
