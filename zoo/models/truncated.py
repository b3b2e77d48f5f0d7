"""Truncates a timm model in place: it keeps its class and its first stages, under a head that pools their features."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import InputError
from zoo.util.checks import one_line

Kind = Literal["avg", "max", "token", "2x2", "4x4"]
POOLINGS: dict[Kind, str] = {
    "avg": "average pooling",
    "max": "max pooling",
    "token": "class token",
    "2x2": "2x2 average pooling",
    "4x4": "4x4 average pooling",
}
GRIDS = {"2x2": 2, "4x4": 4}
_STEM_REDUCTION = 2  # A level that is no smaller than this is only the stem.


class Truncation(NamedTuple):
    """`last` is the last level of timm's `feature_info` that is kept."""

    last: int
    pooling: Kind = "avg"


class Pooling(nn.Module):
    """From a stage's output to one vector. That output is a map, or tokens of which the first `prefix` are no patch."""

    def __init__(self, kind: Kind, prefix: int = 0, channels_last: bool = False) -> None:
        super().__init__()
        self.kind: str = kind
        self.grid, self.prefix, self.channels_last = GRIDS.get(kind, 1), prefix, channels_last

    def as_map(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return x.permute(0, 3, 1, 2) if self.channels_last else x
        if x.ndim != 3:
            raise ValueError("timm still pools this model's features once its head is removed")
        patches = x[:, self.prefix :].transpose(1, 2)
        side = int(math.sqrt(int(patches.shape[2])))
        return patches.unflatten(2, (side, side))

    def suits(self, x: Tensor) -> bool:
        """Whether it says anything of this output that plain average pooling does not."""
        if self.kind == "token":
            return x.ndim == 3 and self.prefix > 0
        return self.kind == "avg" or min(self.as_map(x).shape[2:]) >= max(2, self.grid)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "token":
            return x[:, 0]
        if x.ndim == 3 and self.grid == 1:  # These need not know the shape of the patches' grid.
            patches = x[:, self.prefix :]
            return patches.amax(1) if self.kind == "max" else patches.mean(1)
        x = self.as_map(x)
        if self.grid == 1:
            return x.amax((2, 3)) if self.kind == "max" else x.mean((2, 3))
        sides = [int(x.shape[2]), int(x.shape[3])]
        if min(sides) < self.grid:
            return F.adaptive_avg_pool2d(x, self.grid).flatten(1)
        # Windows of one size, which overlap where the grid does not divide the map: ONNX has no adaptive pooling.
        strides = [side // self.grid for side in sides]
        windows = [side - (self.grid - 1) * (side // self.grid) for side in sides]
        return F.avg_pool2d(x, windows, strides).flatten(1)

    def extra_repr(self) -> str:
        return self.kind


class PooledLinear(nn.Linear):
    """A classifier that pools its input first."""

    def __init__(self, pool: Pooling, width: int, num_classes: int, **placement: Any) -> None:
        super().__init__(width * pool.grid**2, num_classes, **placement)
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.pool(x), self.weight, self.bias)


def truncation_of(model: nn.Module) -> Truncation | None:
    return vars(model).get("zoo_truncation")


def is_truncated(model: nn.Module) -> bool:
    """Whether the model is, or wraps one that is."""
    return any(map(truncation_of, model.modules()))


def levels_of(model: Any) -> list[int]:
    """The levels after which the model can be truncated, short of the last that it has."""
    if not hasattr(model, "prune_intermediate_layers") or not isinstance(model.pretrained_cfg.get("classifier"), str):
        return []
    levels, own = getattr(model, "feature_info", []), truncation_of(model)
    return [at for at in range(own.last if own else len(levels) - 1) if levels[at]["reduction"] > _STEM_REDUCTION]


def pooling_for(model: Any, kind: Kind) -> Pooling:
    return Pooling(kind, getattr(model, "num_prefix_tokens", 0), getattr(model, "output_fmt", None) == "NHWC")


@torch.no_grad()
def _reset_classifier(model: Any, num_classes: int, global_pool: str | None = None) -> None:
    """A truncated model's. The new classifier starts at zero, and with no classes the model gives pooled features."""
    if global_pool is not None:
        raise InputError("a truncated model pools in its classifier, so it takes no global_pool")
    (last, kind), like = model.zoo_truncation, next(model.parameters())
    head: nn.Module = (pool := pooling_for(model, kind))
    width = model.feature_info[last]["num_chs"]
    if num_classes:
        head = PooledLinear(pool, width, num_classes, device=like.device, dtype=like.dtype)
        head.weight.zero_(), head.bias.zero_()
    model.set_submodule(model.pretrained_cfg["classifier"], head.train(model.training))
    model.num_classes, model.head_hidden_size = num_classes, width * pool.grid**2


def truncate(model: Any, truncation: Truncation) -> None:
    """In place. The new classifier starts at zero."""
    if truncation.last not in (levels := levels_of(model)):
        allowed = f"it can end at {', '.join(map(str, levels))}" if levels else "it cannot be truncated"
        raise InputError(f"this {type(model).__name__} has no level {truncation.last} to end at: {allowed}")
    classes = model.num_classes
    vars(model).pop("reset_classifier", None)  # Pruning calls timm's own.
    try:
        # With its head pruned, a model hands the last level's whole output to whatever replaces its classifier.
        model.prune_intermediate_layers([truncation.last], prune_head=True)
        model.zoo_truncation = truncation
        _reset_classifier(model, classes)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"timm cannot truncate this {type(model).__name__}: {one_line(error)}") from error
    model.reset_classifier = partial(_reset_classifier, model)  # timm's would drop the pooling.
    if widths := vars(model).get("zoo_widths"):
        kept = dict(model.named_modules())
        model.zoo_widths = {name: each for name, each in widths.items() if name in kept}
