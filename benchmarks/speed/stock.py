"""The contenders that stock PyTorch offers. They share the zoo's layers, and none of the router."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable import replicate as composable_replicate
from torch.nn.parallel import DistributedDataParallel

SKIPPED_MB = 0.25
HAS_BATCHED_COPY = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters  # Not torch 2.11.


class Pick(nn.Module):
    def __init__(self, candidates: nn.ModuleList, multiply: bool) -> None:
        super().__init__()
        self.candidates, self.multiply, self.way = candidates, multiply, 0

    def forward(self, x: Tensor) -> Tensor:
        if self.multiply:
            return sum(candidate(x) * float(way == self.way) for way, candidate in enumerate(self.candidates))
        return self.candidates[self.way](x)


class StockBlock(nn.Sequential):
    """An MBConv block's layers, with PyTorch's own backward pass for the depthwise one."""

    def __init__(self, block: Any) -> None:
        super().__init__(block.expand, block.depthwise, block.project)
        self.residual = block.residual

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) if self.residual else super().forward(x)


class PlainSupernet(nn.Module):
    """With `multiply` it computes every candidate, and multiplies the idle ones by zero."""

    def __init__(self, supernet: Any, multiply: bool = False, stock_kernels: bool = False) -> None:
        super().__init__()
        blocks = [
            Pick(copy.deepcopy(block.candidates), multiply) if hasattr(block, "candidates") else copy.deepcopy(block)
            for block in supernet.blocks
        ]
        stem, head, classifier = copy.deepcopy((supernet.stem, supernet.head, supernet.classifier))
        self.layers = nn.Sequential(stem, *blocks, head, nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier)
        self.picks = [block for block in blocks if isinstance(block, Pick)]
        for name, module in list(self.named_modules()) if stock_kernels else ():
            if hasattr(module, "depthwise"):
                self.set_submodule(name, StockBlock(module))

    def take(self, path: Sequence[int]) -> None:
        for pick, way in zip(self.picks, path, strict=True):
            pick.way = way

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class PlainBlock(nn.Module):
    def __init__(self, skip: Any) -> None:
        super().__init__()
        self.branch, self.shortcut = copy.deepcopy((skip.branch, skip.shortcut or nn.Identity()))
        self.kept, self.mask = True, nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.shortcut(x)
        return (y + self.mask(self.branch(x))).relu_() if self.kept else y


def plain_resnet(resnet: Any) -> tuple[nn.Module, list[PlainBlock]]:
    blocks = [PlainBlock(block.skip) for block in resnet.blocks]
    stem, classifier = copy.deepcopy((resnet.stem, resnet.classifier))
    return nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier), blocks


def ddp(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """With bucket views, and with no broadcast of buffers."""
    return DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False, **options)


def replicate(model: nn.Module, **options: Any) -> nn.Module:
    return composable_replicate(model, gradient_as_bucket_view=True, broadcast_buffers=False, **options)


def rivals(name: str, **options: Any) -> dict[str, Callable[[nn.Module], nn.Module]]:
    """DDP with these options, and the two variants that may be faster."""
    wraps = {name: partial(ddp, **options), f"{name}, replicate": partial(replicate, **options)}
    if HAS_BATCHED_COPY:
        wraps[f"{name}, batched_grad_copy"] = partial(ddp, batched_grad_copy=True, **options)
    return wraps


def skip_unused(model: nn.Module) -> DistributedDataParallel:
    """Leaves out the buckets that are wholly idle, which small ones often are. All ranks must take one route."""
    return ddp(model, find_unused_parameters=True, skip_all_reduce_unused_params=True, bucket_cap_mb=SKIPPED_MB)


def all_reduce_by_hand(parameters: list[Tensor]) -> None:
    # In memory order, so that channels-last gradients are not transposed.
    grads = [grad.as_strided((grad.numel(),), (1,)) for p in parameters if (grad := p.grad) is not None]
    flat = torch.cat(grads).div_(dist.get_world_size())
    dist.all_reduce(flat)
    torch._foreach_copy_(grads, flat.split([len(grad) for grad in grads]))
