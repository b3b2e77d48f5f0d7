"""Builds models without memory or initialisation, for the scripts that count them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_IN_PLACE = {"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "erfinv_", "clamp_", "mul_", "add_", "div_"}


class _NoInitialisation(TorchFunctionMode):
    """Skips in-place arithmetic on meta tensors, which PyTorch runs in Python and which is most of a build's time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _IN_PLACE and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return function(*args, **kwargs)


@contextmanager
def meta_device() -> Iterator[None]:
    with torch.device("meta"), _NoInitialisation():
        yield
