"""Finds and replaces the tensors in whatever a module takes or returns."""

import copy
import ctypes
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from operator import is_
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from . import torch_internals as internals

_PLAIN = frozenset({type(None), bool, int, float, str})  # Most of a call's other arguments.


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return vars(value) if isinstance(value, SimpleNamespace | Mapping) and hasattr(value, "__dict__") else {}


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with each tensor mapped. Containers keep their types, and are copied only if they change."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple):
        mapped = [map_tensors(function, item) for item in value]
        if all(map(is_, mapped, value)):
            return value
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)

    def changes(entries: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in entries.items() if (new := map_tensors(function, old)) is not old}

    # A dict subclass may hold each tensor twice, as an item and as an attribute.
    items = changes(value) if isinstance(value, MutableMapping) else {}
    fields = {} if type(value) is dict else changes(_fields(value))
    if not items and not fields:
        return value
    value = _shallow_copy(value)
    for key, item in items.items():
        value[key] = item
    for key, item in fields.items():
        object.__setattr__(value, key, item)  # Frozen dataclasses too.
    return value


def _shallow_copy(value: Any) -> Any:
    try:
        return copy.copy(value)
    except (KeyError, TypeError):  # Dict subclasses with `__getattr__ = dict.__getitem__`, or their own `__init__`.
        return type(value)(**value)


def tensors_in(value: Any) -> list[Tensor]:
    """Each distinct tensor once, in order."""
    found: dict[int, Tensor] = {}
    map_tensors(lambda tensor: found.setdefault(id(tensor), tensor), value)
    return list(found.values())


def replace(value: Any, old: Iterable[Tensor], new: Iterable[Any]) -> Any:
    swaps = {id(before): after for before, after in zip(old, new, strict=True)}
    return map_tensors(lambda tensor: swaps.get(id(tensor), tensor), value)


def grad_outputs(output: Any) -> list[Tensor]:
    """The tensors through which a backward pass can enter: those with gradients or, failing that, any that could."""
    tensors = [] if output is None else tensors_in(output)
    return [t for t in tensors if t.requires_grad] or [t for t in tensors if t.is_floating_point()]


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, as FSDP's parameters are between forwards. Importing that class takes long."""
    return hasattr(tensor, "placements")


def gathered(tensor: Any) -> Tensor:
    """All of the tensor. For a `DTensor` this is a collective."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def raw_bytes(tensor: Tensor) -> bytes:
    """The tensor's values as bytes, for every dtype and without NumPy."""
    tensor = tensor.detach().cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def digest(value: object) -> int:
    """A hash that fits an int64 and, unlike `hash`, is the same in every process."""
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


@contextmanager
def scratch_buffers(module: nn.Module) -> Iterator[None]:
    """Has the module work on copies of its buffers, so that its running statistics stay as they are."""
    saved = [
        (buffers, name, buffer)
        for buffers in map(internals.own_buffers, internals.modules_of([module]))
        for name, buffer in buffers.items()
        if buffer is not None
    ]
    for buffers, name, buffer in saved:
        buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for buffers, name, buffer in saved:
            buffers[name] = buffer
