"""What `distribute` makes of the arguments of `DistributedDataParallel`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")
REDUCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DDP_CAP_MB, _CPU_CAP_MB = 25, 4  # A CPU packs a bucket faster if it fits the cache.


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


def bucket_caps(cap_mb: float | None, caps_mb: list[float] | None, on_cpu: bool) -> list[int]:
    """The buckets' sizes in bytes, from the one that leaves last, as in DDP's `bucket_cap_mb_list`."""
    largest = cap_mb or (_CPU_CAP_MB if on_cpu else _DDP_CAP_MB)
    return [max(1, int(size * 2**20)) for size in caps_mb or (largest / 16, largest / 4, largest)]
