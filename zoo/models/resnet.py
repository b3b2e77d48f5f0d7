"""ResNet-20 and ResNet-50 (He et al., 2016) with a width multiplier: one width of a slimmable ResNet."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from zoo.errors import InputError
from zoo.models.base import BlockNetwork
from zoo.util.checks import channel_count, check_number, short_repr

WIDTH_LIMITS = 0.05, 4
# By depth: the block, and each stage's channels and number of blocks.
_STAGES: dict[int, tuple[Any, tuple[tuple[int, int], ...]]] = {
    20: (BasicBlock, ((16, 3), (32, 3), (64, 3))),
    50: (Bottleneck, ((64, 3), (128, 4), (256, 6), (512, 3))),
}


def scaled(channels: int, width: float) -> int:
    return max(1, round(channels * width))


def _conv_bn(inputs: int, outputs: int, kernel: int, stride: int, **after: nn.Module) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), **after))


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    """Computes what a strided 1x1 convolution does. On the CPU, that one's backward pass corrupts the heap if it is
    channels-last and has under 8 input channels (oneDNN, in torch 2.14).
    """
    subsample = {"subsample": nn.MaxPool2d(1, stride)} if stride > 1 else {}
    return nn.Sequential(OrderedDict(**subsample, **dict(_conv_bn(inputs, outputs, 1, 1).named_children())))


class ResNet(BlockNetwork):
    """A plain network of torchvision's blocks, with `width` times the usual channels. Depth 20 is for small images."""

    registered_as = "scaled_resnet"

    def __init__(
        self, num_classes: int = 1000, in_chans: int = 3, *, depth: int = 50, width: float = 1.0, dropout: float = 0.0
    ) -> None:
        if not isinstance(depth, int) or depth not in _STAGES:
            raise InputError(f"depth must be 20 or 50, not {short_repr(depth)}")
        (kind, stages), width = _STAGES[depth], check_number("width", width, *WIDTH_LIMITS)
        inputs, in_chans = scaled(stages[0][0], width), channel_count(in_chans)
        if depth == 20:
            stem = _conv_bn(in_chans, inputs, 3, 1, act=nn.ReLU(inplace=True))
        else:
            stem = _conv_bn(in_chans, inputs, 7, 2, act=nn.ReLU(inplace=True), pool=nn.MaxPool2d(3, 2, 1))
        blocks, shapes = [], []
        for stage, (channels, count) in enumerate(stages):
            for index in range(count):
                planes, stride = scaled(channels, width), 2 if stage and not index else 1
                outputs = planes * kind.expansion
                shortcut = _shortcut(inputs, outputs, stride) if (inputs, 1) != (outputs, stride) else None
                blocks.append(kind(inputs, planes, stride, shortcut))
                shapes.append((inputs := outputs, stride))
        super().__init__(
            stem,
            blocks,
            nn.Identity(),
            shapes=shapes,
            stem_stride=1 if depth == 20 else 4,
            width=inputs,
            num_classes=num_classes,
            in_chans=in_chans,
            dropout=dropout,
        )
        self.depth, self.width = depth, width
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:  # With its type, for TorchScript.
        return self.forward_head(self.forward_features(x))

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this network again."""
        return {"depth": self.depth, "width": self.width, "dropout": self.dropout.p}
