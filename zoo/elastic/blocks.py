"""A block as a choice among slices of its own weights, and the physically smaller block that a slice stands for."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import router
from zoo.elastic.axes import Axis, axes_of, owner, rounded_width, sliced
from zoo.elastic.rules import shortcut_of

# The channels kept on each of a block's axes, or None for a dropped block.
Widths = tuple[int, ...] | None


def candidate_widths(block: nn.Module, shares: Sequence[float]) -> list[Widths]:
    """From the dropped block, if it has a shortcut, to the whole one. Shares that round alike give one candidate."""
    axes = axes_of(block)
    kept = dict.fromkeys(tuple(rounded_width(axis, share) for axis in axes) for share in sorted({*shares, 1}))
    return [*([] if shortcut_of(block) is None else [None]), *kept]


@torch.no_grad()
def cut(block: nn.Module, widths: Widths) -> nn.Module:
    """A smaller copy of the block, of the same class. For a dropped block, a sequence of its shortcut's layers."""
    if widths is None:
        layers = OrderedDict((name, copy.deepcopy(getattr(block, name))) for name in shortcut_of(block) or ())
        for layer in layers.values():
            if hasattr(layer, "inplace"):  # Its input is now the block's, which the layer before needs for backward.
                layer.inplace = False
        return nn.Sequential(layers).train(block.training)
    block = copy.deepcopy(block)
    tensors, attributes = sliced(block, axes_of(block), widths)
    for path, tensor in tensors.items():
        old, new = getattr(*owner(block, path)), tensor.clone(memory_format=torch.contiguous_format)
        setattr(*owner(block, path), nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
    for path, value in attributes.items():
        setattr(*owner(block, path), value)
    return block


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
    if widths is None:
        for index, name in enumerate(shared.shortcut):
            layer = getattr(block, name)
            copies = {key: buffer.clone() for key, buffer in layer.named_buffers()} if keep_statistics else {}
            x = _call(layer, copies, x.clone() if index == 0 and getattr(layer, "inplace", False) else x)
        return x
    tensors, attributes = sliced(block, shared.axes, widths)
    if keep_statistics:
        tensors |= {path: tensors.get(path, buffer).clone() for path, buffer in block.named_buffers()}
    before = {path: getattr(*owner(block, path)) for path in attributes}
    try:
        for path, value in attributes.items():
            setattr(*owner(block, path), value)
        return _call(block, tensors, x)
    finally:
        for path, value in before.items():
            setattr(*owner(block, path), value)


def _call(module: nn.Module, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
    return torch.func.functional_call(module, tensors, (x,), tie_weights=False) if tensors else module(x)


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
