"""A fixed MBConv network: a published one, or what a search exports."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import naming
from zoo.models.architecture import Architecture
from zoo.models.base import BlockNetwork
from zoo.models.mbconv import BN_EPS, BN_MOMENTUM, MBConv, Mix, build_block, conv_bn
from zoo.util.checks import channel_count, check_number


class MBConvNetwork(BlockNetwork):
    """The stem, head and classifier of `outline` around the given block modules, one for each of its blocks.

    Only the widths and strides of the outline's blocks are read, so a supernet can pass any one of its paths.
    """

    def __init__(
        self,
        outline: Architecture,
        blocks: Sequence[nn.Module],
        num_classes: int = 1000,
        in_chans: int = 3,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(
            conv_bn(
                channel_count(in_chans), outline.stem, outline.stem_kernel, outline.stem_stride, act=outline.stem_act
            ),
            blocks,
            conv_bn(outline.blocks[-1].width, outline.head, 1, act=outline.head_act) if outline.head else nn.Identity(),
            shapes=[(block.width, block.stride) for block, _ in zip(outline.blocks, blocks, strict=True)],
            stem_stride=outline.stem_stride,
            width=outline.features,
            mix=(Mix(outline.features, outline.mix, outline.mix_act), outline.mix) if outline.mix else None,
            num_classes=num_classes,
            in_chans=in_chans,
            dropout=dropout,
        )


class Network(MBConvNetwork):
    """A fixed MBConv network: plain modules, with no router. `architecture` may be given in its text form."""

    registered_as = "mbconv_network"

    def __init__(
        self,
        architecture: Architecture | str,
        num_classes: int = 1000,
        in_chans: int = 3,
        *,
        dropout: float = 0.0,
        bn_eps: float = BN_EPS,
        bn_momentum: float = BN_MOMENTUM,
    ) -> None:
        if not isinstance(architecture, Architecture):
            with naming("architecture"):
                architecture = Architecture.parse(architecture)
        bn_eps, bn_momentum = check_number("bn_eps", bn_eps, 1e-12, 1), check_number("bn_momentum", bn_momentum, 0, 1)
        blocks = [build_block(in_width, block) for in_width, block in architecture.with_inputs()]
        super().__init__(architecture, blocks, num_classes, in_chans, dropout)
        self.architecture, self.bn_eps, self.bn_momentum = architecture, bn_eps, bn_momentum
        named = {
            part for own, block in zip(blocks, architecture.blocks, strict=True) if block.name for part in own.modules()
        }
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and module not in named:
                module.eps, module.momentum = bn_eps, bn_momentum

    def forward(self, x: Tensor) -> Tensor:  # With its type, for TorchScript.
        return self.forward_head(self.forward_features(x))

    @torch.no_grad()
    def start_small(self) -> None:
        """Silences residual branches and cuts kernels to 3x3, so that a retraining starts much as its search did."""
        for block in (block for block in self.blocks if isinstance(block, MBConv)):
            if block.residual:
                block.get_parameter("project.bn.weight").zero_()
            kernel = block.get_parameter("depthwise.conv.weight")
            if (margin := (kernel.shape[-1] - 3) // 2) > 0:
                centre = kernel[..., margin:-margin, margin:-margin] * kernel.shape[-1] / 3
                kernel.copy_(nn.functional.pad(centre, [margin] * 4))

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this network again."""
        return {
            "architecture": str(self.architecture),
            "dropout": self.dropout.p,
            "bn_eps": self.bn_eps,
            "bn_momentum": self.bn_momentum,
        }
