"""One exit: a small neck and a classifier on a layer's features. A linear layer alone is too weak on early ones."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from zoo.costs.cuts import Cut
from zoo.util.schema import Int, Schema, entries, within

_WIDTHS = range(256, 0, -16)
_SMALL_MAP = 4  # A map with a side of at most this is not made smaller.


class Design(Schema, extra="forbid"):
    """An exit as data: the module that it comes `after`, that module's output, and its neck."""

    after: str
    layout: Literal["NCHW", "NHWC", "NLC"]
    channels: Annotated[Int, within(1, 65_536)]
    width: Annotated[Int, within(1, 1024)]
    strides: Annotated[tuple[Annotated[Int, within(1, 2)], ...], entries(0, 2)] = ()  # Of a map's convolutions.


def _is_channels_last(shape: Sequence[int], input_size: Sequence[int], in_doubt: bool) -> bool:
    """A feature map's two sides are in the image's proportion."""
    aspect = input_size[1] / input_size[2]
    first, last = (abs(math.log(height / width / aspect)) for height, width in (shape[1:], shape[:2]))
    return in_doubt if first == last else last < first


def design_for(cut: Cut, input_size: Sequence[int], macs: float, usually_channels_last: bool) -> Design:
    """The widest neck that costs at most `macs`, or else the narrowest."""
    if len(cut.shape) == 2:
        width = next((width for width in _WIDTHS if math.prod(cut.shape) * width <= macs), _WIDTHS[-1])
        return Design(after=cut.name, layout="NLC", channels=cut.shape[1], width=width)
    last = _is_channels_last(cut.shape, input_size, usually_channels_last)
    channels, *sides = (cut.shape[2], *cut.shape[:2]) if last else cut.shape
    strides, areas = [], []
    for _ in range(2):
        strides.append(2 if min(sides) > _SMALL_MAP else 1)
        sides = [-(-side // strides[-1]) for side in sides]
        areas.append(math.prod(sides))
    width = next((w for w in _WIDTHS if 9 * w * (channels * areas[0] + w * areas[1]) <= macs), _WIDTHS[-1])
    layout: Literal["NCHW", "NHWC"] = "NHWC" if last else "NCHW"
    return Design(after=cut.name, layout=layout, channels=channels, width=width, strides=tuple(strides))


class Exit(nn.Module):
    """For a feature map, two 3x3 convolutions and the average. For tokens, one layer, and their mean with the first."""

    def __init__(self, design: Design, num_classes: int) -> None:
        super().__init__()
        self.design, channels, width = design, design.channels, design.width
        self.neck = nn.Sequential()
        if design.layout == "NLC":
            self.neck.extend([nn.LayerNorm(channels), nn.Linear(channels, width), nn.GELU()])
        for stride in design.strides:
            self.neck.extend([nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()])
            channels = width
        self.classifier = nn.Linear(2 * width if design.layout == "NLC" else width, num_classes)
        # A fresh exit is then sure of nothing, whatever the scale of its features, and no image leaves by it.
        nn.init.normal_(self.classifier.weight, std=1e-3)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.neck(x.permute(0, 3, 1, 2) if self.design.layout == "NHWC" else x)
        return self.classifier(torch.cat([x[:, 0], x.mean(1)], 1) if self.design.layout == "NLC" else x.mean((2, 3)))

    def extra_repr(self) -> str:
        return f"after={self.design.after!r}"
