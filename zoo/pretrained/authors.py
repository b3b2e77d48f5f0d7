"""The ProxylessNAS authors' `net.config` and their state-dict keys, in both directions."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from torch import Tensor

from zoo.errors import InputError
from zoo.models.architecture import MAX_BLOCKS, Architecture, Block, Expansion, Kernel, MidWidth, Stride, Width
from zoo.models.mbconv import BN_EPS, BN_MOMENTUM
from zoo.models.network import Network
from zoo.pretrained.config import Channels, Config
from zoo.registry import NETWORK
from zoo.util.checks import MAX_CLASSES, short_repr
from zoo.util.schema import Float, Int, Rate, Schema, entries, validate, within

CONFIG_NAME = "net.config"
WEIGHTS_NAMES = ("net.pth", "init")  # The authors' search writes the second.

_PREFIXES = {"stem.": "first_conv.", "head.": "feature_mix_layer.", "classifier.": "classifier.linear."}
_PARTS = {"expand": "inverted_bottleneck", "depthwise": "depth_conv", "project": "point_linear"}


class _Layer(Schema):
    """A field with one allowed value is one for which any other would make a network that we do not build."""

    ops_order: Literal["weight_bn_act"] = "weight_bn_act"


class _Conv(_Layer):
    name: Literal["ConvLayer"] = "ConvLayer"
    in_channels: Width
    out_channels: Width
    kernel_size: Kernel
    stride: Stride
    dilation: Literal[1] = 1
    groups: Literal[1] = 1
    bias: Literal[False] = False
    has_shuffle: Literal[False] = False
    use_bn: Literal[True] = True
    act_func: Literal["relu6"] = "relu6"
    dropout_rate: Literal[0] = 0


class _Identity(_Layer):
    name: Literal["IdentityLayer"] = "IdentityLayer"
    in_channels: Any = None
    out_channels: Any = None
    use_bn: Literal[False] = False
    act_func: None = None
    dropout_rate: Literal[0] = 0


class _Linear(_Layer):
    name: Literal["LinearLayer"] = "LinearLayer"
    in_features: Width
    out_features: Annotated[Int, within(1, MAX_CLASSES)]
    bias: Literal[True] = True
    use_bn: Literal[False] = False
    act_func: None = None
    dropout_rate: Rate = 0.0


class _Inverted(Schema):
    name: Literal["MBInvertedConvLayer"] = "MBInvertedConvLayer"
    in_channels: Width | None = None
    out_channels: Width
    kernel_size: Kernel
    stride: Stride
    expand_ratio: Expansion
    mid_channels: MidWidth | None = None


class _Place(BaseModel):
    name: Literal["MobileInvertedResidualBlock"] = "MobileInvertedResidualBlock"
    mobile_inverted_conv: dict[str, Any]
    shortcut: _Identity | None  # Null is not absent here: it says that the block has no shortcut.


class _BatchNorm(Schema):
    momentum: Annotated[Float, within(0, 1)] = BN_MOMENTUM
    eps: Annotated[Float, within(1e-12, 1)] = BN_EPS


class _Net(Schema):
    name: Literal["ProxylessNASNets"] = "ProxylessNASNets"
    bn: _BatchNorm = Field(default_factory=_BatchNorm)
    first_conv: _Conv
    blocks: Annotated[list[_Place], entries(1, MAX_BLOCKS)]
    feature_mix_layer: _Conv
    classifier: _Linear


def is_authors_config(values: dict[str, Any]) -> bool:
    return "architecture" not in values and ("first_conv" in values or "blocks" in values)


def _expect(name: str, found: object, wanted: object) -> None:
    if found is not None and found != wanted:
        raise InputError(f"{name} must be {wanted}, not {short_repr(found)}")


def _read_block(place: _Place, name: str, in_width: int) -> Block | None:
    inner = f"{name}.mobile_inverted_conv"
    if place.mobile_inverted_conv.get("name") == "ZeroLayer":
        _expect(f"{inner}.stride", place.mobile_inverted_conv.get("stride"), 1)
        return None
    layer = validate(_Inverted, place.mobile_inverted_conv, inner)
    _expect(f"{inner}.in_channels", layer.in_channels, in_width)
    if layer.expand_ratio == 1:
        _expect(f"{inner}.mid_channels", layer.mid_channels, in_width)
    mid = layer.mid_channels if layer.expand_ratio > 1 else None
    block = Block(layer.kernel_size, layer.expand_ratio, layer.out_channels, layer.stride, mid)
    if place.shortcut and not block.keeps_shape(in_width):
        raise InputError(f"{name}.shortcut must be null, as the block's stride or width changes the shape")
    return replace(block, residual=bool(place.shortcut) or not block.keeps_shape(in_width))


def parse_authors_config(values: dict[str, Any]) -> Config:
    net = validate(_Net, values)
    stem, head, blocks, zeros = net.first_conv, net.feature_mix_layer, [], []
    width = stem.out_channels
    for index, place in enumerate(net.blocks):
        if block := _read_block(place, f"blocks[{index}]", width):
            blocks.append(block)
            width = block.width
        else:
            zeros.append(index)
    for key, wanted in (("kernel_size", 1), ("stride", 1), ("in_channels", width)):
        _expect(f"feature_mix_layer.{key}", getattr(head, key), wanted)
    _expect("classifier.in_features", net.classifier.in_features, head.out_channels)
    shape = Architecture(stem.out_channels, tuple(blocks), head.out_channels, stem.stride, stem.kernel_size, (*zeros,))
    options = {"architecture": str(shape), "dropout": net.classifier.dropout_rate}
    options |= {"bn_eps": net.bn.eps, "bn_momentum": net.bn.momentum}
    return Config(NETWORK, net.classifier.out_features, validate(Channels, stem.in_channels, "in_channels"), options)


def _write_block(block: Block | None, in_width: int) -> _Place:
    layer: dict[str, Any] = {"name": "ZeroLayer", "stride": 1}
    if block:
        sizes = {"kernel_size": block.kernel, "stride": block.stride, "expand_ratio": block.expansion}
        layer = {"name": "MBInvertedConvLayer", "in_channels": in_width, "out_channels": block.width, **sizes}
        layer |= {"mid_channels": block.mid} if block.mid else {}
    residual = block is None or (block.residual and block.keeps_shape(in_width))
    shortcut = _Identity(in_channels=in_width, out_channels=in_width) if residual else None
    return _Place(mobile_inverted_conv=layer, shortcut=shortcut)


def authors_config(model: Network) -> dict[str, Any]:
    net, blocks, width = model.architecture, [], model.architecture.stem
    for block in net.places():
        blocks.append(_write_block(block, width))
        width = block.width if block else width
    stem = _Conv(in_channels=model.in_chans, out_channels=net.stem, kernel_size=net.stem_kernel, stride=net.stem_stride)
    return _Net(
        bn=_BatchNorm(momentum=model.bn_momentum, eps=model.bn_eps),
        first_conv=stem,
        blocks=blocks,
        feature_mix_layer=_Conv(in_channels=width, out_channels=net.head, kernel_size=1, stride=1),
        classifier=_Linear(in_features=net.head, out_features=model.num_classes, dropout_rate=model.dropout.p),
    ).model_dump()


def _prefixes(architecture: Architecture) -> dict[str, str]:
    """Our key prefixes, and the authors' for the same layers."""
    places = [place for place, block in enumerate(architecture.places()) if block]
    return _PREFIXES | {
        f"blocks.{index}.{ours}.": f"blocks.{place}.mobile_inverted_conv.{theirs}."
        for index, place in enumerate(places)
        for ours, theirs in _PARTS.items()
    }


def _rename(state: dict[str, Tensor], prefixes: dict[str, str]) -> dict[str, Tensor]:
    pattern = re.compile("^(" + "|".join(map(re.escape, prefixes)) + ")")
    return {pattern.sub(lambda match: prefixes[match[0]], key): value for key, value in state.items()}


def to_authors_keys(state: dict[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    return _rename(state, _prefixes(architecture))


def from_authors_keys(state: dict[str, Tensor], model: object) -> dict[str, Tensor]:
    """Any other state dict comes back as it is."""
    if not isinstance(model, Network) or not any(key.startswith(("first_conv.", "feature_mix_")) for key in state):
        return state
    return _rename(state, {theirs: ours for ours, theirs in _prefixes(model.architecture).items()})
