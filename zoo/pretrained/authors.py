"""The ProxylessNAS authors' `net.config` and their state-dict keys, in both directions."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from zoo.errors import InputError
from zoo.models import architecture as limits
from zoo.models.architecture import MAX_WIDTH, Architecture, Block, odd_kernel
from zoo.models.mbconv import BN_EPS, BN_MOMENTUM
from zoo.models.network import Network
from zoo.pretrained.build import NETWORK
from zoo.pretrained.config import Config
from zoo.util.checks import MAX_CLASSES, MAX_IN_CHANS, number, rate, whole
from zoo.util.fields import Fields, listed, one_of

CONFIG_NAME = "net.config"
WEIGHTS_NAMES = ("net.pth", "init")  # The authors' search writes the second.

_ORDER = {"ops_order": "weight_bn_act"}
_CONV = {"dilation": 1, "groups": 1, "bias": False, "has_shuffle": False, "use_bn": True, "act_func": "relu6"}
_CONV_LAYER = {"name": "ConvLayer", **_CONV, "dropout_rate": 0, **_ORDER}
_LINEAR_LAYER = {"name": "LinearLayer", "bias": True, "use_bn": False, "act_func": None, **_ORDER}
_IDENTITY_LAYER = {"name": "IdentityLayer", "use_bn": False, "act_func": None, "dropout_rate": 0, **_ORDER}
_BLOCK_NAME = "MobileInvertedResidualBlock"
_PREFIXES = {"stem.": "first_conv.", "head.": "feature_mix_layer.", "classifier.": "classifier.linear."}
_PARTS = {"expand": "inverted_bottleneck", "depthwise": "depth_conv", "project": "point_linear"}


def is_authors_config(values: dict[str, Any]) -> bool:
    if values.get("name") == "ProxylessNASNets":
        return True
    return "architecture" not in values and ("first_conv" in values or "blocks" in values)


def _read_block(fields: Fields, in_width: int) -> Block | None:
    fields.expect(name=_BLOCK_NAME)
    layer = fields.child("mobile_inverted_conv")
    if "shortcut" not in fields.values:
        raise InputError(f"{fields.name('shortcut')} is missing; it is null for a block without one")
    if residual := fields.values["shortcut"] is not None:
        fields.child("shortcut").expect(**_IDENTITY_LAYER)
    if layer.get("name", one_of, "MBInvertedConvLayer", "ZeroLayer") == "ZeroLayer":
        layer.expect(stride=1)
        return None
    layer.expect(in_channels=in_width)
    expansion = layer.get("expand_ratio", number, 1, limits.MAX_EXPANSION)
    mid = layer.get("mid_channels", whole, 1, MAX_WIDTH * limits.MAX_EXPANSION, default=None)
    if expansion == 1 and mid is not None:
        layer.expect(mid_channels=in_width)
    block = Block(
        layer.get("kernel_size", odd_kernel),
        expansion,
        layer.get("out_channels", whole, 1, MAX_WIDTH),
        layer.get("stride", whole, 1, limits.MAX_STRIDE),
        mid if expansion > 1 else None,
    )
    if residual and not block.keeps_shape(in_width):
        raise InputError(f"{fields.name('shortcut')} must be null, as the block's stride or width changes the shape")
    return replace(block, residual=residual or not block.keeps_shape(in_width))


def parse_authors_config(values: dict[str, Any]) -> Config:
    fields = Fields(values)
    fields.expect(name="ProxylessNASNets")
    stem, head, classifier = map(fields.child, ("first_conv", "feature_mix_layer", "classifier"))
    stem.expect(**_CONV_LAYER)
    stem_width = stem.get("out_channels", whole, 1, MAX_WIDTH)
    blocks: list[Block] = []
    zeros, width = [], stem_width
    for place, entry in enumerate(fields.get("blocks", listed, 1, limits.MAX_BLOCKS)):
        if block := _read_block(Fields(entry, f"blocks[{place}]"), width):
            blocks.append(block)
            width = block.width
        else:
            zeros.append(place)
    head.expect(**_CONV_LAYER, kernel_size=1, stride=1, in_channels=width)
    head_width = head.get("out_channels", whole, 1, MAX_WIDTH)
    classifier.expect(**_LINEAR_LAYER, in_features=head_width)
    stride, kernel = stem.get("stride", whole, 1, limits.MAX_STRIDE), stem.get("kernel_size", odd_kernel)
    bn = fields.child("bn", required=False)
    options = {
        "architecture": str(Architecture(stem_width, tuple(blocks), head_width, stride, kernel, tuple(zeros))),
        "dropout": classifier.get("dropout_rate", rate, default=0.0),
        "bn_eps": bn.get("eps", number, 1e-12, 1, default=BN_EPS),
        "bn_momentum": bn.get("momentum", number, 0, 1, default=BN_MOMENTUM),
    }
    num_classes = classifier.get("out_features", whole, 1, MAX_CLASSES)
    return Config(NETWORK, num_classes, stem.get("in_channels", whole, 1, MAX_IN_CHANS), options)


def _write_block(block: Block | None, in_width: int) -> dict[str, Any]:
    layer: dict[str, Any] = {"name": "ZeroLayer", "stride": 1}
    if block:
        layer = {"name": "MBInvertedConvLayer", "in_channels": in_width, "out_channels": block.width}
        layer.update(kernel_size=block.kernel, stride=block.stride, expand_ratio=block.expansion)
        if block.mid:
            layer["mid_channels"] = block.mid
    residual = block is None or (block.residual and block.keeps_shape(in_width))
    shortcut = {**_IDENTITY_LAYER, "in_channels": in_width, "out_channels": in_width} if residual else None
    return {"name": _BLOCK_NAME, "mobile_inverted_conv": layer, "shortcut": shortcut}


def _write_conv(in_width: int, width: int, kernel: int, stride: int) -> dict[str, Any]:
    return {**_CONV_LAYER, "in_channels": in_width, "out_channels": width, "kernel_size": kernel, "stride": stride}


def authors_config(model: Network) -> dict[str, Any]:
    net, blocks, width = model.architecture, [], model.architecture.stem
    for block in net.places():
        blocks.append(_write_block(block, width))
        width = block.width if block else width
    sizes = {"in_features": net.head, "out_features": model.num_classes}
    return {
        "name": "ProxylessNASNets",
        "bn": {"momentum": model.bn_momentum, "eps": model.bn_eps},
        "first_conv": _write_conv(model.in_chans, net.stem, net.stem_kernel, net.stem_stride),
        "blocks": blocks,
        "feature_mix_layer": _write_conv(width, net.head, 1, 1),
        "classifier": {**_LINEAR_LAYER, **sizes, "dropout_rate": model.dropout.p},
    }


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
