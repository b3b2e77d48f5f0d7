"""Stands in for a module's method, to open a scope around it. Hooks would miss `forward_features`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from . import private
from .compiling import own_copy
from .engine import Engine
from .scope import Scope


class Entry:
    """An object rather than a closure, so that it is copied and pickled with its module."""

    def __init__(self, engine: Engine, module: nn.Module, name: str, path: str, whole: bool) -> None:
        self.engine, self.module, self.name, self.path, self.whole = engine, module, name, path, whole
        self.inner: Callable[..., Any] | None = vars(module).get(name)  # Someone else's stand-in.
        self.__name__ = name

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner or getattr(type(self.module), self.name).__get__(self.module))

    @private.eager_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with Scope(self.engine, self.module, self.name if self.whole else "") as scope:
            args, kwargs = scope.admit((args, kwargs))
            if self.inner is not None:
                return scope.finish(self.inner(*args, **kwargs))
            method = own_copy(self.module, self.name, getattr(type(self.module), self.name), self.path)
            return scope.finish(method(self.module, *args, **kwargs))


def intercept(engine: Engine, module: nn.Module, path: str, whole: bool) -> None:
    """Wraps `forward` and, for a whole routed model, every `forward_*` method."""
    names = [name for name in dir(module) if name.startswith("forward_")] if whole else []
    for name in ["forward", *names]:
        current = vars(module).get(name)
        if isinstance(current, Entry):
            current.engine, current.path, current.whole = engine, path, whole
        elif inspect.isroutine(current) or _is_method(module, name) or (name == "forward" and callable(current)):
            vars(module)[name] = Entry(engine, module, name, path, whole)
    # Someone may have wrapped an earlier entry, which must follow the gates to their new engine.
    entries = vars(module).setdefault("_router_entries", [])
    for entry in entries:
        entry.engine = engine
    entries += [value for value in vars(module).values() if isinstance(value, Entry) and value not in entries]


def _is_method(module: nn.Module, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(type(module), name, None))
