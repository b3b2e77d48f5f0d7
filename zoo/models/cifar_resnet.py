"""The CIFAR ResNets of "Deep Networks with Stochastic Depth" (Huang et al., 2016)."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional as F

import router
from zoo.models.base import BlockNetwork
from zoo.util.checks import channel_count, check_int, survivals

WIDTHS = (16, 32, 64)


class PoolAndPad(nn.Module):
    """The paper's shortcut where the shape changes: average pooling, then zeros for the new channels."""

    def __init__(self, new_channels: int) -> None:
        super().__init__()
        self.new_channels = new_channels

    def forward(self, x: Tensor) -> Tensor:
        # The strided convolution beside it rounds an odd size up.
        return F.pad(F.avg_pool2d(x, 2, ceil_mode=True), (0, 0, 0, 0, 0, self.new_channels))


class Residual(nn.Module):
    def __init__(self, skip: router.Skip) -> None:
        super().__init__()
        self.skip, self.follows_block = skip, True

    def forward(self, x: Tensor) -> Tensor:
        y = self.skip(x)
        # Another block's output has passed a ReLU already. Not in place: under stock DDP, y may share x's memory.
        return y if y is x and self.follows_block else y.relu()


def _conv(in_width: int, width: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_width, width, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _block(in_width: int, width: int, stride: int, survival: float) -> Residual:
    branch = _chain(
        conv1=_conv(in_width, width, stride),
        bn1=nn.BatchNorm2d(width),
        act=nn.ReLU(inplace=True),
        conv2=_conv(width, width),
        bn2=nn.BatchNorm2d(width),
    )
    shortcut = PoolAndPad(width - in_width) if stride > 1 else None
    return Residual(router.Skip(branch, survival, shortcut=shortcut, paper_scaling=True))


class CifarResNet(BlockNetwork):
    """`depth` is 6n + 2: three groups of n basic blocks. A branch is scaled by its survival in eval mode only."""

    def __init__(self, depth: int, num_classes: int, in_chans: int, drop_rate: float, dropout: float) -> None:
        per_group = (depth - 2) // 6
        shapes = [(w, 2 if index == 0 and w != WIDTHS[0] else 1) for w in WIDTHS for index in range(per_group)]
        in_widths = [WIDTHS[0], *(width for width, _ in shapes[:-1])]
        rows = zip(in_widths, shapes, survivals(drop_rate, len(shapes)), strict=True)
        stem = _chain(conv=_conv(channel_count(in_chans), WIDTHS[0]), bn=nn.BatchNorm2d(WIDTHS[0]), act=nn.ReLU(True))
        blocks = [_block(in_width, width, stride, survival) for in_width, (width, stride), survival in rows]
        blocks[0].follows_block = False
        super().__init__(
            stem,
            blocks,
            nn.Identity(),
            shapes=shapes,
            stem_stride=1,
            width=WIDTHS[-1],
            num_classes=num_classes,
            in_chans=in_chans,
            dropout=dropout,
        )


def cifar_resnet(
    depth: int,
    num_classes: int = 10,
    in_chans: int = 3,
    *,
    blocks: int | None = None,
    drop_rate: float = 0.5,
    dropout: float = 0.0,
    seed: int | None = None,
) -> nn.Module:
    """`blocks`, the number in each of the three groups, gives another depth than the name's."""
    depth = depth if blocks is None else 6 * check_int("blocks", blocks, 1, 200) + 2
    return router.attach(CifarResNet(depth, num_classes, in_chans, drop_rate, dropout), seed=seed)
