"""The stochastic-depth rules for timm's convolutional blocks, and for torchvision's blocks."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torchvision.models
from torch import Tensor, nn

from zoo.depth.rules import add_rules
from zoo.depth.transformer_families import register_transformers

_ONE = ["drop_path"]


def _through(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)


def _post_activation(shortcut: str, act: str, optional: bool = False) -> dict[str, Any]:
    """The rule for `act(shortcut(x) + branch(x))`. With `optional`, a shortcut of None means that there is none."""

    def dropped(block: nn.Module, x: Tensor) -> Tensor:
        y = _through(getattr(block, shortcut), x)
        # The activation is usually in place, and the layer before may have saved x for its backward.
        return getattr(block, act)(y.clone() if y is x else y)

    when = _has(shortcut) if optional else None
    return {"dropped": dropped, "shared": [shortcut, act], "when": when, "starts": "conv1 conv1_kxk conv1_1x1"}


def _has(name: str) -> Callable[[nn.Module], bool]:
    return lambda block: getattr(block, name) is not None


def _scaled_after(name: str) -> Callable[..., Tensor]:
    """A `kept` function for a branch that ends in the layer `name`, and passes through no drop path."""

    def kept(block: nn.Module, x: Tensor, scale: float) -> Tensor:
        with block.get_submodule(name).register_forward_hook(lambda _layer, _inputs, y: y * scale):
            return type(block).forward(block, x)

    return kept


def _timm_resnets() -> None:
    add_rules("resnet.BasicBlock", drop_paths=_ONE, **_post_activation("downsample", "act2"))
    add_rules("resnet.Bottleneck resnetv2.Bottleneck", drop_paths=_ONE, **_post_activation("downsample", "act3"))
    add_rules("res2net.Bottle2neck", drop_paths=_ONE, **_post_activation("downsample", "relu"))
    add_rules(
        "senet.Bottleneck senet.SEResNetBlock",
        kept=_scaled_after("se_module"),
        ends="se_module",
        **_post_activation("downsample", "relu"),
    )
    # ResNeSt's own drop path is on the shortcut's side, so it is only taken out.
    rule = _post_activation("downsample", "act3")
    add_rules("resnest.ResNestBottleneck", drop_paths=_ONE, kept=_scaled_after("bn3"), ends="bn3", **rule)
    add_rules(
        "sknet.SelectiveKernelBasic sknet.SelectiveKernelBottleneck tresnet.BasicBlock tresnet.Bottleneck",
        drop_paths=_ONE,
        **_post_activation("downsample", "act"),
    )
    add_rules(
        "resnetv2.PreActBasic resnetv2.PreActBottleneck",
        drop_paths=_ONE,
        # norm1 feeds the shortcut only where there is a projection; elsewhere it belongs to the branch.
        dropped=lambda block, x: x if block.downsample is None else block.downsample(block.norm1(x)),
        shared=lambda block: [] if block.downsample is None else ["norm1", "downsample"],
        starts="conv1",
    )
    add_rules(
        "byobnet.BasicBlock byobnet.BottleneckBlock byobnet.DarkBlock byobnet.EdgeBlock byobnet.SelfAttnBlock",
        drop_paths=_ONE,
        **_post_activation("shortcut", "act", optional=True),
    )
    add_rules("regnet.Bottleneck", drop_paths=_ONE, **_post_activation("downsample", "act3", optional=True))
    add_rules(
        "regnet.PreBottleneck",
        drop_paths=_ONE,
        dropped=lambda block, x: block.downsample(block.norm1(x)),
        shared=["norm1", "downsample"],
        when=_has("downsample"),
        starts="conv1",
    )


def _timm_convnets() -> None:
    add_rules(
        "convnext.ConvNeXtBlock", drop_paths=_ONE, dropped=lambda block, x: block.shortcut(x), shared=["shortcut"]
    )
    has_skip = attrgetter("has_skip")
    for name in (
        "ConvBnAct",
        "DepthwiseSeparableConv",
        "InvertedResidual",
        "CondConvResidual",
        "EdgeResidual",
        "UniversalInvertedResidual",
    ):
        add_rules(f"_efficientnet_blocks.{name}", drop_paths=_ONE, when=has_skip)
    add_rules(
        "_efficientnet_blocks.MobileAttention",
        drop_paths=_ONE,
        dropped=lambda block, x: x if block.conv_cpe_dw is None else x + block.conv_cpe_dw(x),
        shared=["conv_cpe_dw"],
        when=has_skip,
    )


def _timm_other_convnets() -> None:
    add_rules(
        "cspnet.DarkBlock cspnet.EdgeBlock edgenext.SplitTransposeBlock fasternet.MLPBlock "
        "inception_next.MetaNeXtBlock mambaout.GatedConvBlock starnet.Block",
        drop_paths=_ONE,
    )
    add_rules(
        "cspnet.BottleneckBlock tiny_vit.MBConv",
        drop_paths=_ONE,
        dropped=lambda block, x: block.act3(x.clone()),
        shared=["act3"],
    )
    add_rules(
        "maxxvit.MbConvBlock maxxvit.ConvNeXtBlock vitamin.MbConvLNBlock",
        drop_paths=_ONE,
        dropped=lambda block, x: block.shortcut(x),
        shared=["shortcut"],
    )
    add_rules(
        "nfnet.NormFreeBlock",
        drop_paths=_ONE,
        dropped=lambda block, x: x if block.downsample is None else block.downsample(block.act1(x) * block.beta),
        shared=lambda block: [] if block.downsample is None else ["act1", "downsample"],
        starts="conv1",
    )
    add_rules(
        "edgenext.ConvBlock",
        drop_paths=_ONE,
        dropped=lambda block, x: block.conv_dw(x) if block.shortcut_after_dw else x,
        shared=lambda block: ["conv_dw"] if block.shortcut_after_dw else [],
    )
    add_rules(
        "fastvit.RepMixerBlock",
        drop_paths=_ONE,
        dropped=lambda block, x: block.token_mixer(x),
        shared=["token_mixer"],
        starts="mlp",
    )
    add_rules(
        "rexnet.LinearBottleneck",
        drop_paths=_ONE,
        dropped=lambda block, x: nn.functional.pad(x, (0, 0, 0, 0, 0, block.out_channels - block.in_channels)),
        when=attrgetter("use_shortcut"),
    )


def _torchvision_resnet_block(block: Any, x: Tensor, scale: float) -> Tensor:
    """The `kept` function of torchvision's ResNet blocks, which have no drop path."""
    y = block.bn2(block.conv2(block.relu(block.bn1(block.conv1(x)))))
    if isinstance(block, torchvision.models.resnet.Bottleneck):
        y = block.bn3(block.conv3(block.relu(y)))
    return block.relu(_through(block.downsample, x).add(y, alpha=scale))


def _torchvision() -> None:
    models, own = torchvision.models, ["stochastic_depth"]
    rule = _post_activation("downsample", "relu")
    add_rules("resnet.BasicBlock", models, kept=_torchvision_resnet_block, ends="bn2", **rule)
    add_rules("resnet.Bottleneck", models, kept=_torchvision_resnet_block, ends="bn3", **rule)
    add_rules("convnext.CNBlock", models, drop_paths=own)
    add_rules(
        "efficientnet.MBConv efficientnet.FusedMBConv", models, drop_paths=own, when=attrgetter("use_res_connect")
    )
    add_rules("swin_transformer.SwinTransformerBlock", models, drop_paths=own, starts="norm1 norm2")
    add_rules("swin_transformer.SwinTransformerBlockV2", models, drop_paths=own, starts="attn mlp")


def register_families() -> None:
    _timm_resnets()
    _timm_convnets()
    _timm_other_convnets()
    register_transformers()
    _torchvision()
