"""What `distribute` makes of the model and of the arguments of `DistributedDataParallel`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from ... import torch_internals as internals
from ...gate_base import BaseGate

T = TypeVar("T")
REDUCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DDP_CAP_MB, _CPU_CAP_MB = 25, 4  # A CPU packs a bucket faster if it fits the cache.
TWICE = "the model is wrapped twice, by distribute and by another DistributedDataParallel: keep distribute alone"
# These hooks keep no state, so they can serve buckets that change with each step.
PLAIN_HOOKS: dict[object, torch.dtype | None] = {
    default_hooks.allreduce_hook: None,
    default_hooks.bf16_compress_hook: torch.bfloat16,
    default_hooks.fp16_compress_hook: torch.float16,
}


def takes_ddps_arguments(distribute: Callable[..., T]) -> Callable[..., T]:
    """Lets `distribute` be called as DDP is: with options by position, or with the model as `module=`."""

    @functools.wraps(distribute)
    def call(*args: Any, **kwargs: Any) -> T:
        if len(args) > 1 and not isinstance(args[1], torch.dtype):  # DDP's second argument is `device_ids`.
            given = inspect.signature(DistributedDataParallel).bind(*args).arguments
            return distribute(given.pop("module"), **given, **kwargs)
        if not args and "module" in kwargs:
            args = (kwargs.pop("module"),)
        return distribute(*args, **kwargs)

    return call


def why_refused(model: nn.Module) -> str:
    """Why `distribute` cannot take this model; nothing if it can."""
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel):
            return TWICE
        if internals.is_sharded(module):
            return "FSDP has sharded this model and averages its gradients, so it needs no distribute"
        if isinstance(module, BaseGate) and module.engine is None:
            return f"gate {name!r} has no router: call router.attach(model) before distribute"
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            return f"{name} has no shape yet: run one forward before distribute"
        if internals.is_stepped_in_backward(parameter):
            return f"an optimizer steps {name} during the backward pass, before it is averaged: step it afterwards"
    return ""


def bucket_caps(cap_mb: float | None, caps_mb: list[float] | None, on_cpu: bool) -> list[int]:
    """The buckets' sizes in bytes, from the one that leaves last, as in DDP's `bucket_cap_mb_list`."""
    largest = cap_mb or (_CPU_CAP_MB if on_cpu else _DDP_CAP_MB)
    return [max(1, int(size * 2**20)) for size in caps_mb or (largest / 16, largest / 4, largest)]
