"""Once-for-All's block: an MBConv whose kernel size and expansion ratio are gates, and which a short stage omits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from router import Value
from router import torch_internals as internals
from router.compiling import call_branch
from zoo.models.architecture import Block
from zoo.models.mbconv import MBConv
from zoo.supernets.mbconv_slicing import Part, narrowed_block, sliced_block
from zoo.supernets.slicing import centre


class Depth(Value[int]):
    """How many of a stage's blocks run. Its branches are their gates, so a search ignores those of an idle block."""

    def __init__(self, values: Sequence[int]) -> None:
        super().__init__(values)
        self.inner: list[list[Value[Any]]] = []  # Each block's gates. In a plain list, since they are its children.

    def branches(self) -> list[list[Any]]:
        return [[gate for gates in self.inner[self.values[0] : depth] for gate in gates] for depth in self.values]


class ElasticMBConv(nn.Module):
    """Runs part of its `largest` block, or nothing if its `place` in the stage is beyond the stage's `depth`.

    A smaller kernel is the centre of the next larger one, passed through a learnt linear map that all channels share.
    All options are in rising order.
    """

    def __init__(
        self,
        in_width: int,
        block: Block,
        kernels: Sequence[int],
        expansions: Sequence[float],
        depth: Depth | None,
        place: int,
    ) -> None:
        super().__init__()
        self.in_width, self.block, self.place = in_width, block, place
        self.depth, self.kernel, self.expansion = depth, Value(kernels), Value(expansions)
        self.largest: Any = MBConv(in_width, block)
        self.transforms = nn.ParameterDict(
            [(f"{large}to{small}", nn.Parameter(torch.eye(small**2))) for small, large in pairwise(kernels)]
        )
        # Checking a `Block` is too slow for every forward.
        self.sized = {(k, e): replace(block, kernel=k, expansion=e) for k in kernels for e in expansions}
        if depth is not None:
            depth.inner.append([self.kernel, self.expansion])

    @property
    def optional(self) -> bool:
        """Whether some depth leaves it out."""
        return self.depth is not None and self.place >= self.depth.values[0]

    def part(self, kernel: int, expansion: float) -> Part:
        block, taps = self.sized[kernel, expansion], self.largest.depthwise.conv.weight
        mid = block.mid_width(self.in_width)
        for large, small in pairwise(size for size in reversed(self.kernel.values) if size >= kernel):
            flat = centre(taps[:mid], small).reshape(mid, small**2)
            taps = F.linear(flat, self.transforms[f"{large}to{small}"]).view(mid, 1, small, small)
        return Part(kernel, mid, block.se_width(self.in_width), taps)

    def _run(self, x: Tensor, kernel: int, expansion: float) -> Tensor:
        return sliced_block(self.largest, x, self.part(kernel, expansion))

    @internals.eager_frame
    def forward(self, x: Tensor) -> Tensor:
        if self.depth is not None and self.optional and self.place >= self.depth():
            return x
        size = self.kernel(), self.expansion()
        # As a `Choice` calls a candidate: `torch.compile` would otherwise stop at 8 graphs for all blocks together.
        return call_branch(self.kernel, size, self._run, (x, *size), {})

    @torch.no_grad()
    def narrowed(self, block: Block) -> MBConv:
        """One of `sized`, as a block of its own, with its kernel transformed at full precision."""
        with torch.autocast(self.largest.depthwise.conv.weight.device.type, enabled=False):
            return narrowed_block(self.largest, self.part(block.kernel, block.expansion))
