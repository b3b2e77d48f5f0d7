"""The layers of the ProxylessNAS networks."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torchvision.ops import SqueezeExcitation

from router.gate_base import named_gates
from zoo.errors import InputError
from zoo.models.architecture import CANDIDATES, Activation, Block
from zoo.models.depthwise import with_fast_depthwise
from zoo.models.layers import Layer

BN_EPS = 1e-3
BN_MOMENTUM = 0.1
_ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "relu6": nn.ReLU6,  # In place, autograd would copy its input first.
    "relu": partial(nn.ReLU, inplace=True),
    "hswish": nn.Hardswish,
    "hsigmoid": nn.Hardsigmoid,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}


def conv_bn(
    in_width: int, width: int, kernel: int, stride: int = 1, groups: int = 1, act: Activation | None = "relu6"
) -> nn.Sequential:
    """`conv` without bias, `bn` and `act`. He's initialisation by fan-out, as in the paper."""
    conv = nn.Conv2d(in_width, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    layers = OrderedDict[str, nn.Module](conv=conv, bn=nn.BatchNorm2d(width, BN_EPS, BN_MOMENTUM))
    if act:
        layers["act"] = _ACTIVATIONS[act]()
    return nn.Sequential(layers)


class MBConv(nn.Module):
    """Expand, depthwise, project. `residual` overrides the block's own rule, and changes no state-dict key."""

    def __init__(self, in_width: int, block: Block, residual: bool | None = None) -> None:
        super().__init__()
        if residual and not block.keeps_shape(in_width):
            raise InputError(f"{block} changes the shape of its {in_width}-channel input, so it cannot be residual")
        self.residual = block.residual and block.keeps_shape(in_width) if residual is None else residual
        mid = block.mid_width(in_width)
        self.expand = conv_bn(in_width, mid, 1, act=block.act) if block.expansion > 1 else nn.Identity()
        self.depthwise = conv_bn(mid, mid, block.kernel, block.stride, groups=mid, act=block.act)
        if block.se:
            self.depthwise.se = SqueezeExcitation(mid, block.se_width(in_width), scale_activation=nn.Hardsigmoid)
        self.project = conv_bn(mid, block.width, 1, act=None)

    def forward(self, x: Tensor) -> Tensor:
        y = self.expand(x)
        y = self.depthwise(y) if torch.jit.is_scripting() else with_fast_depthwise(self.depthwise, y)
        y = self.project(y)
        return x + y if self.residual else y

    def extra_repr(self) -> str:
        return f"residual={self.residual}"


class Mix(nn.Module):
    """MobileNetV3's last layer before the classifier: a 1x1 convolution of the pooled features, with no BatchNorm."""

    def __init__(self, in_width: int, width: int, act: Activation) -> None:
        super().__init__()
        self.conv, self.act = nn.Conv2d(in_width, width, 1, bias=False), _ACTIVATIONS[act]()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.conv(x) if x.dim() == 4 else self.conv(x.reshape(-1, x.shape[1], 1, 1)).flatten(1))


def build_block(in_width: int, block: Block) -> nn.Module:
    if block.name is None:
        return MBConv(in_width, block)
    if not isinstance(module := CANDIDATES[block.name](in_width, block.width, block.stride), nn.Module):
        raise InputError(f"the factory of candidate {block.name!r} must give an nn.Module, not {type(module).__name__}")
    if named_gates(module):
        raise InputError(f"candidate {block.name!r} holds a gate. Search such a model with zoo.search or zoo.Searcher")
    return module


def build_layer(layer: Layer) -> nn.Module:
    """One layer of a network on its own, with fresh weights."""
    if layer.block is not None:
        return build_block(layer.in_width, layer.block)
    if layer.kind == "classifier":
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(layer.in_width, layer.width))
    return conv_bn(layer.in_width, layer.width, layer.kernel, layer.stride)
