"""Lets one call of a model see, replace or stop at the outputs of some of its layers, through its own forward."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from router import torch_internals as internals
from zoo.errors import InputError

Visit = Callable[[Tensor], Tensor | None]  # Gets a layer's output, and may return another.
# The visits that the running call still awaits. Each thread has its own, so a server's threads can share a model.
_WAITING: ContextVar[dict[nn.Module, Visit] | None] = ContextVar("waiting", default=None)


class Stop(BaseException):
    """Raised by a visit to end the forward. It is no `Exception`, so that no model's own code catches it."""


@internals.eager
def _tap(module: nn.Module, _: Any, output: Tensor) -> Tensor | None:
    visit = waiting.pop(module, None) if (waiting := _WAITING.get()) else None
    return visit(output) if visit else None


@internals.eager
def _tapped(model: nn.Module, name: str) -> nn.Module:
    """Found by name on each call, since SyncBatchNorm and adapters replace layers."""
    module = model.get_submodule(name)
    if "zoo_tapped" not in vars(module):
        vars(module)["zoo_tapped"] = True
        module.register_forward_hook(_tap)
    return module


@internals.eager_frame
def run_visiting(model: nn.Module, images: Tensor, visits: Mapping[str, Visit]) -> Any:
    """`model(images)`, with a visit after each named module. None if a visit stopped it."""
    waiting = {}
    for name in visits:
        waiting[_tapped(model, name)] = visits[name]
    token = _WAITING.set(waiting)
    try:
        output = model(images)
    except Stop:
        return None
    finally:
        _WAITING.reset(token)
    if waiting:
        missed = next(name for name in visits if model.get_submodule(name) in waiting)
        raise InputError(f"there is an exit after {missed}, but this forward did not call that module")
    return output
