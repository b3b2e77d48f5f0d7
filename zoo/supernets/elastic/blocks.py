"""A block as a choice among slices of its own weights, and the physically smaller block that a slice stands for."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import router
from zoo.extraction.copying import copy_of
from zoo.supernets.elastic.axes import Axis, axes_of, rounded_width, sliced
from zoo.supernets.elastic.rules import shortcut_of
from zoo.supernets.slicing import changed, copy_with

# The channels kept on each of a block's axes, or None for a dropped block.
Widths = tuple[int, ...] | None


def candidate_widths(block: nn.Module, shares: Sequence[float]) -> list[Widths]:
    """From the dropped block, if it has a shortcut, to the whole one. Shares that round alike give one candidate."""
    axes = axes_of(block)
    kept = dict.fromkeys(tuple(rounded_width(axis, share) for axis in axes) for share in sorted({*shares, 1}))
    return [*([] if shortcut_of(block) is None else [None]), *kept]


@torch.no_grad()
def pruned(block: nn.Module, widths: Widths) -> nn.Module:
    """A smaller copy of the block, of the same class. For a dropped block, a sequence of its shortcut's layers."""
    if widths is None:
        layers = OrderedDict((name, copy_of(getattr(block, name))) for name in shortcut_of(block) or ())
        for layer in layers.values():
            if hasattr(layer, "inplace"):  # Its input is now the block's, which the layer before needs for backward.
                layer.inplace = False
        return nn.Sequential(layers).train(block.training)
    return copy_with(block, sliced(block, axes_of(block), widths))


@dataclass(eq=False)
class _Shared:
    """What a choice's candidates have in common. No module, so that the block is registered once, in the choice.

    `drawn` is true while the choice runs the candidate that it drew, and false when an estimator tries the others.
    """

    block: nn.Module
    axes: list[Axis]
    shortcut: list[str]
    drawn: bool = False
    checkpointing: str | None = None


class _Run(nn.Module):
    """One run of a slice, as the module that `router.checkpoint` needs."""

    def __init__(self, shared: _Shared, widths: Widths) -> None:
        super().__init__()
        self.block, self.shared, self.widths = shared.block, shared, widths

    def forward(self, x: Tensor) -> Tensor:
        return _run(self.shared, self.widths, x)


def _run(shared: _Shared, widths: Widths, x: Tensor, keep_statistics: bool = False) -> Tensor:
    block = shared.block
    changes = {} if widths is None else sliced(block, shared.axes, widths)
    if keep_statistics:
        changes |= {path: changes.get(path, buffer).clone() for path, buffer in block.named_buffers()}
    with changed(block, changes):
        if widths is not None:
            return block(x)
        for index, layer in enumerate(getattr(block, name) for name in shared.shortcut):
            x = layer(x.clone() if index == 0 and getattr(layer, "inplace", False) else x)
        return x


class Slice(nn.Module):
    """A candidate: the block with the first `widths` channels of its axes. It has no weights of its own."""

    def __init__(self, shared: _Shared, widths: Widths) -> None:
        super().__init__()
        self.shared, self.widths = shared, widths

    def forward(self, x: Tensor) -> Tensor:
        shared = self.shared
        if shared.checkpointing and shared.drawn and self.training and self.widths is not None:
            return router.checkpoint(_Run(shared, self.widths), x, reentrant=shared.checkpointing == "reentrant")
        return _run(shared, self.widths, x, keep_statistics=not shared.drawn)

    def extracted(self) -> nn.Module:
        return pruned(self.shared.block, self.widths)

    def extra_repr(self) -> str:
        """Such as "64", or "3h/512" for 3 heads and 512 hidden channels."""
        if self.widths is None:
            return "drop"
        pairs = zip(self.shared.axes, self.widths, strict=True)
        parts = [f"{width // axis.unit}h" if axis.producer.endswith("qkv") else str(width) for axis, width in pairs]
        return "/".join(parts) or "keep"


class ElasticBlock(router.Choice):
    """A choice among slices of one block. BatchNorm's running statistics are shared as the weights are."""

    def __init__(self, block: nn.Module, candidates: Sequence[Widths]) -> None:
        shared = _Shared(block, axes_of(block), shortcut_of(block) or [])
        super().__init__(Slice(shared, widths) for widths in candidates)
        self.block, self.shared, self.widths = block, shared, list(candidates)
        self.to(next(block.parameters()).device)
        for module in (self, self.candidates, *self.candidates):
            module.training = block.training
        self.reset_parameters()

    @property
    def num_branches(self) -> int:
        return len(self.candidates)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """All candidates are as likely, but for a tilt that makes the whole block the one that eval mode runs."""
        self.logits.copy_(torch.linspace(-1e-3, 0, len(self.widths)))

    def branches(self) -> list[list[Any]]:
        shortcut = [getattr(self.block, name) for name in self.shared.shortcut]
        return [shortcut if widths is None else [self.block] for widths in self.widths]

    def forward(self, x: Tensor) -> Tensor:
        self.shared.drawn = True
        try:
            return super().forward(x)
        finally:
            self.shared.drawn = False
