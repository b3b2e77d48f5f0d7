"""The pieces of an MBConv network that a latency table prices."""

from dataclasses import dataclass, field
from typing import Literal

from zoo.models.architecture import Architecture, Block


@dataclass(frozen=True)
class Layer:
    """A layer with the shape of its square input. Equal layers cost the same; `place` only says where one stands."""

    kind: Literal["stem", "block", "head", "classifier"]
    in_size: int
    in_width: int
    width: int
    kernel: int = 1
    stride: int = 1
    block: Block | None = None
    place: str = field(default="", compare=False)

    @classmethod
    def of_block(cls, block: Block, in_size: int, in_width: int, place: str) -> "Layer":
        return cls("block", in_size, in_width, block.width, block.kernel, block.stride, block, place)

    @property
    def in_shape(self) -> tuple[int, int, int]:
        return self.in_width, self.in_size, self.in_size

    @property
    def size(self) -> int:
        """The side of its output. The classifier includes the pooling."""
        return 1 if self.kind == "classifier" else -(-self.in_size // self.stride)

    @property
    def macs(self) -> int:
        """Of our own layers. Those of a registered candidate must be counted on the module."""
        if self.block is None:
            return self.size**2 * self.kernel**2 * self.in_width * self.width
        mid = self.block.mid_width(self.in_width)
        expand = self.in_size**2 * self.in_width * mid if self.block.expansion > 1 else 0
        return (
            expand + self.size**2 * mid * (self.kernel**2 + self.width) + 2 * mid * self.block.se_width(self.in_width)
        )

    def __str__(self) -> str:
        shapes = f"{self.in_size}x{self.in_size}x{self.in_width} -> {self.size}x{self.size}x{self.width}"
        return f"{self.place or self.kind} ({shapes})"


def label(block: Block | None) -> str:
    """A candidate's name, such as k5e3."""
    return "zero" if block is None else block.name or f"k{block.kernel}e{block.expansion}"


def layers_of(architecture: Architecture, image_size: int, in_chans: int, num_classes: int) -> list[Layer]:
    """In the order in which they run. With 0 classes there is no classifier."""
    net = architecture
    layers = [Layer("stem", image_size, in_chans, net.stem, net.stem_kernel, net.stem_stride)]
    for index, block in enumerate(net.blocks):
        layers.append(Layer.of_block(block, layers[-1].size, layers[-1].width, f"block {index}, {label(block)}"))
    if net.head:
        layers.append(Layer("head", layers[-1].size, layers[-1].width, net.head))
    if net.mix:
        layers.append(Layer("head", 1, net.features, net.mix))
    return layers + [Layer("classifier", layers[-1].size, layers[-1].width, num_classes)] * (num_classes > 0)
