"""Tells from the call stack whether a gate is called by a method of its model, or by the loop around the model."""

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType

from torch import nn

from . import torch_internals as internals


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def callers() -> list[CodeType]:
    """The code that this thread is running. Frames would keep their tensors alive."""
    return [frame.f_code for frame in _stack()]


def _receiver(frame: FrameType) -> nn.Module | None:
    """The module whose method the frame runs. A function that takes a model as its first argument is no method."""
    code = frame.f_code
    if not code.co_argcount or frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __package__):
        return None
    if not isinstance(module := frame.f_locals.get(name := code.co_varnames[0]), nn.Module):
        return None
    classes = (kind for kind in type(module).__mro__ if kind is not nn.Module)
    return module if name == "self" or any(code.co_name in vars(kind) for kind in classes) else None


def in_method_around(part: nn.Module, but: list[CodeType]) -> bool:
    """Whether a method of a module that holds `part` is running, other than those in `but`."""
    known = set(map(id, but))
    modules = (_receiver(frame) for frame in _stack() if id(frame.f_code) not in known)
    return part in internals.modules_of(module for module in modules if module is not None and module is not part)
