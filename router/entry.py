"""Replaces a module's methods with ones that open a scope. Forward hooks would miss `forward_features`."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn

from . import torch_internals as internals
from .compiling import own_copy
from .engine import Engine
from .gate_base import router_name
from .references import ModuleAttribute
from .scope import Scope


class Entry(ModuleAttribute):
    """One replaced method. It is an object, not a closure, so that it is copied and pickled with its module."""

    def __init__(self, engine: Engine, module: nn.Module, name: str, path: str) -> None:
        super().__init__(module)
        self.engine, self.name, self.path = engine, name, path
        self.inner: Callable[..., Any] | None = vars(module).get(name)  # If another library replaced it first.
        self.__name__ = name

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner or getattr(type(self.module), self.name).__get__(self.module))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` asks a `forward` for it, to name the source."""
        return getattr(type(self.module), self.name).__code__

    @internals.eager
    def _scope(self) -> Scope:
        module = self.module
        return Scope(module, self.engine, self.name if router_name(module) else "")

    @internals.eager_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._scope() as scope:
            args, kwargs = scope.anchor_inputs((args, kwargs))
            if self.inner is not None:
                return scope.finish(self.inner(*args, **kwargs))
            method = getattr(type(scope.module), self.name)
            if internals.compiler():
                method = own_copy(scope.module, self.name, method, self.path)
            return scope.finish(method(scope.module, *args, **kwargs))


def intercept(engine: Engine, module: nn.Module, path: str) -> None:
    """Wraps `forward` and, for the root of a routed model, every `forward_*` method."""
    names = [name for name in dir(module) if name.startswith("forward_")] if router_name(module) else []
    for name in ["forward", *names]:
        current = vars(module).get(name)
        if isinstance(current, Entry):
            current.engine, current.path = engine, path
        elif inspect.isroutine(current) or _is_method(module, name) or (name == "forward" and callable(current)):
            vars(module)[name] = Entry(engine, module, name, path)
    # Someone may have wrapped an earlier entry, which must follow the gates to their new engine.
    entries = vars(module).setdefault("_router_entries", [])
    for entry in entries:
        entry.engine = engine
    entries += [value for value in vars(module).values() if isinstance(value, Entry) and value not in entries]


def _is_method(module: nn.Module, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(type(module), name, None))
