"""A ConvNet from a short text, such as "c16p c48p c64p c64r max": what the default search builds and finds."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from timm.layers import SelectAdaptivePool2d
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.models.base import BlockNetwork
from zoo.util.checks import MAX_IMAGE_SIZE, channel_count, check_int, parameter_count, short_repr

FAMILIES = {"c": "plain", "d": "separable", "f": "fused", "m": "MBConv"}
HEADS = ("max", "avg", "flat")
MAX_BLOCKS = 200
_EXPANSION = {"f": 2, "m": 3}
_LARGEST_FLAT = 5  # A flatten head pools a larger map down to this side, or the classifier would dwarf the rest.
_WORD = re.compile(r"(h*)([cdfm])([1-9]\d{0,3})(?:k([1357]))?([psr]?)")


class Conv(NamedTuple):
    """One convolution of a block. A `bare` one has no BatchNorm, and so maps zeros to zeros."""

    inputs: int
    outputs: int
    kernel: int
    depthwise: bool = False
    bare: bool = False


@dataclass(frozen=True)
class Block:
    """A word of a layout. `mode` is "p" (max pooling), "s" (stride 2), "r" (residual) or "". The input is first
    halved `halvings` times by average pooling.
    """

    family: str
    width: int
    kernel: int = 3
    mode: str = ""
    halvings: int = 0

    def __str__(self) -> str:
        return f"{'h' * self.halvings}{self.family}{self.width}{f'k{self.kernel}' * (self.kernel != 3)}{self.mode}"

    @property
    def stride(self) -> int:
        return 2 ** (self.halvings + (self.mode in ("p", "s")))

    def convs(self, inputs: int) -> list[Conv]:
        width, kernel, mid = self.width, self.kernel, self.width * _EXPANSION.get(self.family, 1)
        return {
            "c": [Conv(inputs, width, kernel)],
            "d": [Conv(inputs, inputs, kernel, depthwise=True, bare=True), Conv(inputs, width, 1)],
            "f": [Conv(inputs, mid, kernel), Conv(mid, width, 1)],
            "m": [Conv(inputs, mid, 1), Conv(mid, mid, kernel, depthwise=True), Conv(mid, width, 1)],
        }[self.family]

    @property
    def spatial(self) -> int:
        """Which of `convs` has the kernel, and so the stride."""
        return int(self.family == "m")

    def macs(self, inputs: int, side: int) -> int:
        side, total = -(-side // 2**self.halvings), 0
        for at, conv in enumerate(self.convs(inputs)):
            side = -(-side // 2) if at == self.spatial and self.mode == "s" else side
            total += side**2 * conv.outputs * conv.kernel**2 * (1 if conv.depthwise else conv.inputs)
            side = -(-side // 2) if at == self.spatial and self.mode == "p" else side
        return total

    def weights(self, inputs: int) -> int:
        return sum(c.outputs * c.kernel**2 * (1 if c.depthwise else c.inputs) for c in self.convs(inputs))


@dataclass(frozen=True)
class Layout:
    """A chain of blocks, and the head that reads the last one's feature map."""

    blocks: tuple[Block, ...]
    head: str

    def __str__(self) -> str:
        return " ".join([*map(str, self.blocks), self.head])

    @classmethod
    def parse(cls, text: Any) -> "Layout":
        *words, head = (text.split() if isinstance(text, str) else None) or [""]
        if head not in HEADS or not 0 < len(words) <= MAX_BLOCKS:
            raise InputError(
                f"a layout is 1 to {MAX_BLOCKS} blocks and then max, avg or flat, such as 'c16p c32p c32r max'; "
                f"not {short_repr(text)}"
            )
        blocks: list[Block] = []
        for word in words:
            if not (match := _WORD.fullmatch(word)) or len(match[1]) > 8:
                raise InputError(f"{short_repr(word)} is no block of a layout: write one like c32, d64k5p or m48r")
            blocks.append(Block(match[2], int(match[3]), int(match[4] or 3), match[5], len(match[1])))
            if match[5] == "r" and (match[1] or len(blocks) == 1 or blocks[-2].width != blocks[-1].width):
                raise InputError(f"the residual block {word} must keep the width and the size of the block before it")
        return cls(tuple(blocks), head)

    def with_inputs(self, channels: int, side: int) -> Iterator[tuple[Block, int, int]]:
        """Each block, with the channels and the side of its input."""
        for block in self.blocks:
            yield block, channels, side
            channels, side = block.width, -(-side // block.stride)

    def last_side(self, side: int) -> int:
        for block in self.blocks:
            side = -(-side // block.stride)
        return side

    def head_halvings(self, side: int) -> int:
        return (-(-self.last_side(side) // _LARGEST_FLAT) - 1).bit_length() if self.head == "flat" else 0

    def features(self, side: int) -> int:
        """The classifier's inputs."""
        cells = (-(-self.last_side(side) // 2 ** self.head_halvings(side))) ** 2 if self.head == "flat" else 1
        return self.blocks[-1].width * cells

    def macs(self, channels: int, side: int, classes: int) -> int:
        body = sum(block.macs(*given) for block, *given in self.with_inputs(channels, side))
        return body + self.features(side) * classes

    def weights(self, channels: int) -> int:
        """Those of the convolutions."""
        return sum(block.weights(inputs) for block, inputs, _ in self.with_inputs(channels, 1))


class ConvBlock(nn.Module):
    """A `Block` as layers. Pooling comes before BatchNorm and ReLU, which then have a quarter of the work."""

    def __init__(self, block: Block, inputs: int) -> None:
        super().__init__()
        layers: dict[str, nn.Module] = {f"halve{at}": nn.AvgPool2d(2, ceil_mode=True) for at in range(block.halvings)}
        for at, conv in enumerate(convs := block.convs(inputs)):
            mode, groups = block.mode if at == block.spatial else "", conv.inputs if conv.depthwise else 1
            layers[f"conv{at}"] = nn.Conv2d(
                conv.inputs, conv.outputs, conv.kernel, 1 + (mode == "s"), conv.kernel // 2, groups=groups, bias=False
            )
            if mode == "p":
                layers["pool"] = nn.MaxPool2d(2, ceil_mode=True)
            if not conv.bare:
                layers[f"bn{at}"] = nn.BatchNorm2d(conv.outputs)
            if not conv.bare and at < len(convs) - 1:
                layers[f"act{at}"] = nn.ReLU(inplace=True)
        self.layers, self.residual = nn.Sequential(OrderedDict(layers)), block.mode == "r"
        # A block that narrows its own expansion ends without ReLU (Sandler et al., 2018).
        self.act = nn.Identity() if block.family in _EXPANSION else nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.layers(x)
        return self.act(x + y if self.residual else y)


class HeadedNetwork(BlockNetwork):
    """The head and classifier of `layout` after these modules, whose outputs have these (width, stride)."""

    def __init__(
        self,
        layout: Layout,
        modules: list[nn.Module],
        shapes: list[tuple[int, int]],
        input_size: tuple[int, int, int],
        num_classes: int,
        dropout: float,
    ) -> None:
        channels, side, _ = input_size
        head = nn.Sequential(*(nn.MaxPool2d(2, ceil_mode=True) for _ in range(layout.head_halvings(side))))
        super().__init__(
            modules[0],
            modules[1:],
            head,
            shapes=shapes[1:],
            stem_stride=shapes[0][1],
            width=layout.features(side),
            num_classes=num_classes,
            in_chans=channels,
            dropout=dropout,
        )
        self.own_pool = "" if layout.head == "flat" else layout.head
        self.global_pool = SelectAdaptivePool2d(pool_type=self.own_pool, flatten=True)
        self.num_features, self.image_size = layout.blocks[-1].width, side
        self.pretrained_cfg |= {"input_size": input_size, "first_conv": "stem.layers.conv0"}
        if layout.head == "flat":
            self.pretrained_cfg["fixed_input_size"] = True


def checked_layout(layout: Layout | str, in_chans: int, image_size: int) -> tuple[Layout, tuple[int, int, int]]:
    """The layout and the input's shape. Raises before anything too large is built."""
    layout = layout if isinstance(layout, Layout) else Layout.parse(layout)
    side = check_int("image_size", image_size, 1, MAX_IMAGE_SIZE)
    parameter_count("this layout", layout.weights(channels := channel_count(in_chans)))
    return layout, (channels, side, side)


class ConvNet(HeadedNetwork):
    """A plain network with no router, from its layout. One with a flatten head takes only `image_size`."""

    registered_as = "convnet"

    def __init__(
        self,
        num_classes: int = 1000,
        in_chans: int = 3,
        *,
        layout: Layout | str = "c16p c48p c64p c64r max",
        image_size: int = 32,
        dropout: float = 0.0,
    ) -> None:
        layout, size = checked_layout(layout, in_chans, image_size)
        blocks: list[nn.Module] = [ConvBlock(block, inputs) for block, inputs, _ in layout.with_inputs(*size[:2])]
        super().__init__(layout, blocks, [(b.width, b.stride) for b in layout.blocks], size, num_classes, dropout)
        self.architecture = layout

    def forward(self, x: Tensor) -> Tensor:  # With its type, for TorchScript.
        return self.forward_head(self.forward_features(x))

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this network again."""
        return {"layout": str(self.architecture), "image_size": self.image_size, "dropout": self.dropout.p}
