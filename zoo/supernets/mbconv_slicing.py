"""Part of an MBConv block: its first inner channels, and a smaller kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.extraction.copying import copy_of
from zoo.models.depthwise import with_fast_depthwise
from zoo.models.mbconv import MBConv
from zoo.supernets.slicing import narrowed, sliced_conv, sliced_norm


class Part(NamedTuple):
    """A block's first `mid` inner channels, and the first `squeezed` of its squeeze-and-excitation, if it has one.

    The depthwise weights are `taps`, or else the centre of the block's own.
    """

    kernel: int
    mid: int
    squeezed: int = 0
    taps: Tensor | None = None


def sliced_block(block: Any, x: Tensor, part: Part) -> Tensor:
    """Runs that part of the block, and computes nothing for the rest."""
    expand, depthwise, y = block.expand, block.depthwise, x
    if not isinstance(expand, nn.Identity):
        y = expand.act(sliced_norm(expand.bn, sliced_conv(expand.conv, x, part.mid)))
    y = with_fast_depthwise(lambda y: sliced_conv(depthwise.conv, y, kernel=part.kernel, weight=part.taps), y)
    y = depthwise.act(sliced_norm(depthwise.bn, y))
    if part.squeezed:
        se = depthwise.se
        squeezed = se.activation(sliced_conv(se.fc1, se.avgpool(y), part.squeezed))
        y = se.scale_activation(sliced_conv(se.fc2, squeezed, part.mid)) * y
    y = block.project.bn(sliced_conv(block.project.conv, y))
    return x + y if block.residual else y


def narrowed_block(block: Any, part: Part) -> MBConv:
    """A block of its own that computes what `sliced_block` does."""
    block, mid = copy_of(block), part.mid
    expand, depthwise = block.expand, block.depthwise
    if not isinstance(expand, nn.Identity):
        expand.conv, expand.bn = narrowed(expand.conv, expand.conv.in_channels, mid), narrowed(expand.bn, mid)
    depthwise.conv = narrowed(depthwise.conv, mid, kernel=part.kernel, weight=part.taps)
    depthwise.bn, block.project.conv = narrowed(depthwise.bn, mid), narrowed(block.project.conv, mid)
    if part.squeezed:
        se = depthwise.se
        se.fc1, se.fc2 = narrowed(se.fc1, mid, part.squeezed), narrowed(se.fc2, part.squeezed, mid)
    return block


@torch.no_grad()
def start_as(block: Any, part: Part) -> None:
    """Initialises a fresh block as that part: other channels and taps start at zero, as does a residual branch."""
    if block.residual:
        block.project.bn.weight.zero_()
    block.project.conv.weight[:, part.mid :] = 0
    weight = block.depthwise.conv.weight
    margin = (weight.shape[-1] - part.kernel) // 2
    weight.copy_(F.pad(F.pad(weight, [-margin] * 4), [margin] * 4) * weight.shape[-1] / part.kernel)


@torch.no_grad()
def sort_channels(block: Any, part: Part, optimizer: torch.optim.Optimizer) -> None:
    """Puts the most important channels of that part first. It computes what it did, and so does any larger part.

    A channel's importance is the L1 norm of the weights that read it.
    """
    expand, depthwise, project = block.expand, block.depthwise, block.project.conv.weight
    along = [(project, 1), *_rows(expand.conv, expand.bn, depthwise.conv, depthwise.bn)]
    if part.squeezed:
        fc1, fc2 = depthwise.se.fc1, depthwise.se.fc2
        _reorder(_by_importance(fc2.weight, part.squeezed), [(fc2.weight, 1), *_rows(fc1)], optimizer)
        along += [(fc1.weight, 1), *_rows(fc2)]
    _reorder(_by_importance(project, part.mid), along, optimizer)


def _rows(*layers: nn.Module) -> list[tuple[Tensor, int]]:
    return [(tensor, 0) for layer in layers for tensor in (*layer.parameters(), *layer.buffers()) if tensor.ndim]


def _by_importance(reader: Tensor, count: int) -> Tensor:
    # In float64, so that ranks on different processors find the same order.
    return reader[:, :count].cpu().double().abs().sum((0, 2, 3)).argsort(descending=True, stable=True)


def _reorder(order: Tensor, along: list[tuple[Tensor, int]], optimizer: torch.optim.Optimizer) -> None:
    """Moves each tensor's first entries on its dimension, and their momentum with them."""
    for tensor, dim in along:
        moments = [x for x in optimizer.state.get(tensor, {}).values() if isinstance(x, Tensor) and x.ndim]
        if any(moment.shape != tensor.shape for moment in moments):  # Flattened or factored: it starts afresh.
            del optimizer.state[tensor]
            moments = []
        for each in (tensor, *moments):
            each.narrow(dim, 0, len(order)).copy_(each.index_select(dim, order.to(each.device)))
