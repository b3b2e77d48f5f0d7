"""The ProxylessNAS authors' `net.config`, in both directions.

MCUNet and Once-for-All extend that format. A layer's unknown field is refused, as it may change the network.
"""

import json
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, model_validator

from zoo.errors import InputError
from zoo.models.architecture import MAX_BLOCKS, Architecture, Block, Expansion, Kernel, MidWidth, Stride, Width
from zoo.models.mbconv import BN_EPS, BN_MOMENTUM
from zoo.models.network import Network
from zoo.pretrained.config import Channels, Config, Side
from zoo.registry import NETWORK
from zoo.util.checks import MAX_CLASSES, short_repr, suggest
from zoo.util.schema import Float, Int, Rate, entries, validate, within

CONFIG_NAME = "net.config"
WEIGHTS_NAMES = ("net.pth", "init")  # The authors' search writes the second.

RUN_CONFIG_NAME = "run.config"  # Once-for-All states the resolution here.
_REMARK = re.compile(r"[_#/].*|(note|comment|description|remark)s?", re.IGNORECASE)
_Act = Literal["relu6", "relu", "h_swish", "h_sigmoid", "sigmoid", "tanh"]


class _Strict(BaseModel, defer_build=True, extra="allow"):
    """Part of a network. A field with one allowed value is one for which we build no other."""

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any) -> Any:
        for key, value in values.items() if isinstance(values, dict) else ():
            if key not in cls.model_fields and value is not None and not _REMARK.fullmatch(key):
                problem = f"{key:.80} is {short_repr(value)}, and we build no layer with that field"
                raise InputError(problem + suggest(key, cls.model_fields))
        return values


class _Layer(_Strict):
    dropout_rate: Literal[0] = 0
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
    use_se: Literal[False] = Field(default=False, exclude=True)
    use_bn: StrictBool = True
    act_func: _Act = "relu6"


class _Identity(_Layer):
    name: Literal["IdentityLayer"] = "IdentityLayer"
    in_channels: Any = None
    out_channels: Any = None
    use_bn: Literal[False] = False
    act_func: None = None


class _Linear(_Strict):
    name: Literal["LinearLayer"] = "LinearLayer"
    in_features: Width
    out_features: Annotated[Int, within(1, MAX_CLASSES)]
    bias: Literal[True] = True
    use_bn: Literal[False] = False
    act_func: None = None
    dropout_rate: Rate = 0.0
    ops_order: Literal["weight_bn_act"] = "weight_bn_act"


class _Inverted(_Strict):
    name: Literal["MBInvertedConvLayer", "MBConvLayer"] = "MBInvertedConvLayer"
    in_channels: Width | None = None
    out_channels: Width
    kernel_size: Kernel
    stride: Stride
    expand_ratio: Expansion
    mid_channels: MidWidth | None = None
    act_func: _Act = "relu6"
    use_se: StrictBool = False


class _Place(_Strict):
    name: Literal["MobileInvertedResidualBlock", "ResidualBlock"] = "MobileInvertedResidualBlock"
    mobile_inverted_conv: dict[str, Any] | None = None
    conv: dict[str, Any] | None = Field(default=None, exclude=True)  # Its later name.
    shortcut: _Identity | None


class _BatchNorm(_Strict):
    momentum: Annotated[Float, within(0, 1)] = BN_MOMENTUM
    eps: Annotated[Float, within(1e-12, 1)] = BN_EPS


class _Net(BaseModel, defer_build=True):
    name: Literal["ProxylessNASNets", "MobileNetV3"] = "ProxylessNASNets"
    bn: _BatchNorm | None = None
    first_conv: _Conv
    blocks: Annotated[list[_Place], entries(1, MAX_BLOCKS)]
    final_expand_layer: _Conv | None = None
    feature_mix_layer: _Conv | None
    classifier: _Linear
    resolution: Side | None = None


def is_authors_config(values: dict[str, Any]) -> bool:
    return "architecture" not in values and ("first_conv" in values or "blocks" in values)


def _expect(name: str, layer: object, **wanted: object) -> None:
    for key, value in wanted.items():
        if (found := getattr(layer, key)) is not None and found != value:
            raise InputError(f"{name}.{key} must be {json.dumps(value)}, not {json.dumps(found)}")


def _our_act(layer: _Conv | _Inverted | None) -> Any:
    return layer.act_func.replace("_", "") if layer else "relu6"


def _their_act(act: str) -> Any:
    return re.sub("^h", "h_", act)


def _read_block(place: _Place, name: str, in_width: int) -> Block | None:
    if not (keys := place.model_fields_set & {"mobile_inverted_conv", "conv"}) or len(keys) > 1:
        raise InputError(f"{name} must have one of mobile_inverted_conv and conv")
    inner, values = f"{name}.{keys.pop()}", place.mobile_inverted_conv or place.conv
    if values is None or values.get("name") == "ZeroLayer":
        validate(Literal[1], (values or {}).get("stride", 1), f"{inner}.stride")
        return None
    layer = validate(_Inverted, values, inner)
    _expect(inner, layer, in_channels=in_width, **({"mid_channels": in_width} if layer.expand_ratio == 1 else {}))
    sizes = layer.kernel_size, layer.expand_ratio, layer.out_channels, layer.stride
    block = Block(*sizes, layer.mid_channels if layer.expand_ratio > 1 else None, True, _our_act(layer), layer.use_se)
    if place.shortcut and not block.keeps_shape(in_width):
        raise InputError(f"{name}.shortcut must be null, as the block's stride or width changes the shape")
    return replace(block, residual=bool(place.shortcut) or not block.keeps_shape(in_width))


def _read_architecture(net: _Net) -> Architecture:
    stem, blocks, zeros, width = net.first_conv, [], [], net.first_conv.out_channels
    _expect("first_conv", stem, use_bn=True)
    for index, place in enumerate(net.blocks):
        if block := _read_block(place, f"blocks[{index}]", width):
            blocks.append(block)
            width = block.width
        else:
            zeros.append(index)
    if (net.name == "MobileNetV3") != bool(net.final_expand_layer):
        raise InputError("a MobileNetV3 must have a final_expand_layer, and no other network may")
    # In a MobileNetV3 the feature_mix_layer comes after the pooling.
    names = ("final_expand_layer", "feature_mix_layer") if net.final_expand_layer else ("feature_mix_layer", "")
    head, mix = (getattr(net, name, None) for name in names)
    for name, layer in zip(names, (head, mix), strict=True):
        if layer:
            _expect(name, layer, kernel_size=1, stride=1, in_channels=width, use_bn=layer is head)
            width = layer.out_channels
    _expect("classifier", net.classifier, in_features=width)
    head_width, mix_width = (layer.out_channels if layer else 0 for layer in (head, mix))
    sizes = stem.out_channels, tuple(blocks), head_width, stem.stride, stem.kernel_size, tuple(zeros)
    return Architecture(*sizes, _our_act(stem), _our_act(head), mix_width, _our_act(mix))


def parse_authors_config(values: dict[str, Any], run: dict[str, Any] | None = None) -> Config:
    """`run` is a `run.config` beside the file, which may give the image size and the normalisation."""
    run = run or {}
    net = validate(_Net, values)
    for key in (
        key for key, value in values.items() if key not in _Net.model_fields and isinstance(value, dict | list)
    ):
        if "Layer" in str(values[key]):
            raise InputError(f"{key:.80} is a layer that we do not build")
    bn = net.bn or _BatchNorm(eps=1e-5 if net.final_expand_layer else BN_EPS)
    options = {"architecture": str(_read_architecture(net)), "dropout": net.classifier.dropout_rate}
    options |= {"bn_eps": bn.eps, "bn_momentum": bn.momentum}
    channels = validate(Channels, net.first_conv.in_channels, "first_conv.in_channels")
    size = run.get("image_size")  # Training at several resolutions lists them, and scores at the largest.
    image_size = size[-1] if size and isinstance(size, list) else size
    side = net.resolution or validate(
        Side, 224 if image_size is None else image_size, f"{RUN_CONFIG_NAME}'s image_size"
    )
    cfg: dict[str, Any] = {"input_size": (channels, side, side)}
    if net.resolution:  # Only MCUNet writes this field, and its weights take pixels from -1 to 1.
        cfg |= {"mean": (0.5,) * channels, "std": (0.5,) * channels}
    for key, least in (("mean", -1e6), ("std", 1e-12)):
        if key in run:
            each: Any = Annotated[tuple[Annotated[Float, within(least, 1e6)], ...], entries(channels, channels)]
            cfg[key] = validate(each, run[key], f"{RUN_CONFIG_NAME}'s {key}")
    return Config(NETWORK, net.classifier.out_features, channels, options, cfg)


def _write_block(block: Block | None, in_width: int) -> _Place:
    layer: dict[str, Any] = {"name": "ZeroLayer", "stride": 1}
    if block:
        sizes = {"kernel_size": block.kernel, "stride": block.stride, "expand_ratio": block.expansion}
        layer = {"name": "MBInvertedConvLayer", "in_channels": in_width, "out_channels": block.width, **sizes}
        layer |= {"mid_channels": block.mid} if block.mid else {}
        if block.se or block.act != "relu6":  # Only where needed: ProxylessNAS's own code takes neither.
            layer |= {"act_func": _their_act(block.act), "use_se": block.se}
    residual = block is None or (block.residual and block.keeps_shape(in_width))
    shortcut = _Identity(in_channels=in_width, out_channels=in_width) if residual else None
    return _Place(mobile_inverted_conv=layer, shortcut=shortcut)


def _write_conv(in_width: int, width: int, act: str, kernel: int = 1, stride: int = 1, bn: bool = True) -> _Conv:
    shape = {"in_channels": in_width, "out_channels": width, "kernel_size": kernel, "stride": stride}
    return validate(_Conv, shape | {"use_bn": bn, "act_func": _their_act(act)})


def authors_config(model: Network) -> dict[str, Any]:
    net, blocks, width = model.architecture, [], model.architecture.stem
    if net.mix and not net.head:
        raise InputError("the authors' format has no network with a mix layer and no head")
    for block in net.places():
        blocks.append(_write_block(block, width))
        width = block.width if block else width
    head = _write_conv(width, net.head, net.head_act) if net.head else None
    return _Net(
        name="MobileNetV3" if net.mix else "ProxylessNASNets",
        bn=_BatchNorm(momentum=model.bn_momentum, eps=model.bn_eps),
        first_conv=_write_conv(model.in_chans, net.stem, net.stem_act, net.stem_kernel, net.stem_stride),
        blocks=blocks,
        final_expand_layer=head if net.mix else None,
        feature_mix_layer=_write_conv(net.head, net.mix, net.mix_act, bn=False) if net.mix else head,
        classifier=_Linear(
            in_features=model.head_hidden_size, out_features=model.num_classes, dropout_rate=model.dropout.p
        ),
    ).model_dump(exclude={"resolution"} if net.mix else {"resolution", "final_expand_layer"})
