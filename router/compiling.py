"""Lets `torch.compile` compile each branch once.

The compiler keeps 8 graphs for one code object, and past that runs eagerly. Candidates share their `forward`,
so each is called through a code object of its own.
"""

import re
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from torch import nn

from . import torch_internals as internals
from .gate_base import BaseGate

_copies: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Callable[..., Any]]] = weakref.WeakKeyDictionary()


@internals.eager
def own_copy(owner: nn.Module, label: object, function: Callable[..., Any], path: str) -> Callable[..., Any]:
    """`function` with a code object that only `owner` uses, under `label`."""
    if not isinstance(function, FunctionType) or vars(function):  # A decorator's marks would be lost.
        return function
    copies = _copies.setdefault(owner, {})
    if (label, function) not in copies:
        # By name the compiler remembers which shapes vary: a shared one would make them all dynamic.
        name = re.sub(r"\W", "_", f"{label}_{path}".strip("_"))
        code = function.__code__.replace(co_name=name if name.isidentifier() else f"branch_{name}")
        copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        copies[label, function] = copy
    return copies[label, function]


def call_module(module: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


@internals.eager_frame
def call_branch(gate: BaseGate, label: object, module: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    if not internals.compiler():
        return module(*args, **kwargs)
    return own_copy(gate, label, call_module, gate.path)(module, args, kwargs)
