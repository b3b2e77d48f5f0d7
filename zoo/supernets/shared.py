"""The weight-sharing supernet: a layer's kernels and expansions are slices of one block's weights.

Every step then trains every candidate in part. With separate candidates, each gets a sixth of the steps, which a short
search never makes up for.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

import router
from zoo.models.architecture import Block
from zoo.models.mbconv import MBConv, build_block
from zoo.models.space import Slot, open_space
from zoo.supernets.mbconv_slicing import Part, narrowed_block, sliced_block, start_as
from zoo.supernets.proxyless import Proxyless
from zoo.supernets.slicing import lend
from zoo.util.schema import validate


class Slice(nn.Module):
    """A candidate that runs the first `mid` inner channels of a `shared` block, and the centre of its kernel.

    Only the block's `owner` lists it in a state dict.
    """

    def __init__(self, shared: MBConv, kernel: int, mid: int, owner: bool) -> None:
        super().__init__()
        self.shared: Any = shared
        self.kernel, self.mid = kernel, mid
        if not owner:
            lend(self)

    def forward(self, x: Tensor) -> Tensor:
        return sliced_block(self.shared, x, Part(self.kernel, self.mid))

    def extracted(self) -> MBConv:
        """A block of its own that computes the same."""
        return narrowed_block(self.shared, Part(self.kernel, self.mid))

    def extra_repr(self) -> str:
        return f"kernel={self.kernel}, mid={self.mid}"


class SharedProxyless(Proxyless):
    """A supernet whose candidates are `Slice`s. It has the size of its largest network."""

    @staticmethod
    def _candidates(slot: Slot) -> list[nn.Module]:
        blocks = [block for block in slot.candidates if block and not block.name]
        shared: dict[bool, MBConv] = {}  # A block of expansion 1 has no expanding layer, so it shares with its like.

        def candidate(block: Block) -> nn.Module:
            if block.name:
                return build_block(slot.in_width, block)
            if owner := (expands := block.expansion > 1) not in shared:
                widest = max((b for b in blocks if (b.expansion > 1) == expands), key=lambda b: b.expansion)
                shared[expands] = MBConv(slot.in_width, replace(widest, kernel=max(b.kernel for b in blocks)))
            return Slice(shared[expands], block.kernel, block.mid_width(slot.in_width), owner)

        return [candidate(block) if block else nn.Identity() for block in slot.candidates]

    def init_paths_equal(self) -> None:
        """Silences the residual branches, and zeroes what the smallest slice of each block does not use."""
        slices = [module for module in self.modules() if isinstance(module, Slice)]
        for block in dict.fromkeys(each.shared for each in slices):
            kernel, mid = (min(getattr(s, size) for s in slices if s.shared is block) for size in ("kernel", "mid"))
            start_as(block, Part(kernel, mid))

    def options(self) -> dict[str, Any]:
        return super().options() | {"share_weights": True}


def proxyless(
    num_classes: int = 1000,
    in_chans: int = 3,
    *,
    space: Any = "imagenet",
    image_size: int | None = None,
    share_weights: bool = False,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Proxyless:
    """Builds either form of the paper's supernet."""
    space, kind = open_space(space), SharedProxyless if validate(bool, share_weights, "share_weights") else Proxyless
    side = space.image_size if image_size is None else image_size
    return router.attach(kind(space, side, num_classes, in_chans, dropout), seed)
