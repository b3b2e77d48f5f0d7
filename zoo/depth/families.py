"""The rules for timm's and torchvision's blocks."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import timm.models
import torchvision.models
from torch import Tensor, nn

from zoo.depth.rules import register_block

_ONE, _TWO = ["drop_path"], ["drop_path1", "drop_path2"]


def _through(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)


def _add(names: str, package: Any = timm.models, **rule: Any) -> None:
    for name in names.split():
        try:
            block_type = attrgetter(name)(package)
        except AttributeError:  # This release of timm lacks the type, so no model can hold one.
            continue
        register_block(block_type, **rule)


def _post_activation(shortcut: str, act: str, optional: bool = False) -> dict[str, Any]:
    """`act(shortcut(x) + branch(x))`. With `optional`, a shortcut of None means none at all and not the identity."""

    def dropped(block: nn.Module, x: Tensor) -> Tensor:
        y = _through(getattr(block, shortcut), x)
        # The activation is usually in place, and the layer before may have saved x for its backward.
        return getattr(block, act)(y.clone() if y is x else y)

    when = _has(shortcut) if optional else None
    return {"dropped": dropped, "shared": [shortcut, act], "when": when}


def _has(name: str) -> Callable[[nn.Module], bool]:
    return lambda block: getattr(block, name) is not None


def _scaled_after(name: str) -> Callable[..., Tensor]:
    """For a branch that ends in the layer `name`, and passes through no drop path."""

    def kept(block: nn.Module, x: Tensor, scale: float) -> Tensor:
        with block.get_submodule(name).register_forward_hook(lambda _layer, _inputs, y: y * scale):
            return type(block).forward(block, x)

    return kept


def _timm_resnets() -> None:
    _add("resnet.BasicBlock", drop_paths=_ONE, **_post_activation("downsample", "act2"))
    _add("resnet.Bottleneck resnetv2.Bottleneck", drop_paths=_ONE, **_post_activation("downsample", "act3"))
    _add("res2net.Bottle2neck", drop_paths=_ONE, **_post_activation("downsample", "relu"))
    _add(
        "senet.Bottleneck senet.SEResNetBlock",
        kept=_scaled_after("se_module"),
        **_post_activation("downsample", "relu"),
    )
    # ResNeSt's own drop path is on the shortcut's side, so it is only taken out.
    rule = _post_activation("downsample", "act3")
    _add("resnest.ResNestBottleneck", drop_paths=_ONE, kept=_scaled_after("bn3"), **rule)
    _add(
        "sknet.SelectiveKernelBasic sknet.SelectiveKernelBottleneck tresnet.BasicBlock tresnet.Bottleneck",
        drop_paths=_ONE,
        **_post_activation("downsample", "act"),
    )
    _add(
        "resnetv2.PreActBasic resnetv2.PreActBottleneck",
        drop_paths=_ONE,
        # norm1 feeds the shortcut only where there is a projection; elsewhere it belongs to the branch.
        dropped=lambda block, x: x if block.downsample is None else block.downsample(block.norm1(x)),
        shared=lambda block: [] if block.downsample is None else ["norm1", "downsample"],
    )
    _add(
        "byobnet.BasicBlock byobnet.BottleneckBlock byobnet.DarkBlock byobnet.EdgeBlock byobnet.SelfAttnBlock",
        drop_paths=_ONE,
        **_post_activation("shortcut", "act", optional=True),
    )
    _add("regnet.Bottleneck", drop_paths=_ONE, **_post_activation("downsample", "act3", optional=True))
    _add(
        "regnet.PreBottleneck",
        drop_paths=_ONE,
        dropped=lambda block, x: block.downsample(block.norm1(x)),
        shared=["norm1", "downsample"],
        when=_has("downsample"),
    )


def _timm_convnets() -> None:
    _add("convnext.ConvNeXtBlock", drop_paths=_ONE, dropped=lambda block, x: block.shortcut(x), shared=["shortcut"])
    has_skip = attrgetter("has_skip")
    for name in (
        "ConvBnAct",
        "DepthwiseSeparableConv",
        "InvertedResidual",
        "CondConvResidual",
        "EdgeResidual",
        "UniversalInvertedResidual",
    ):
        _add(f"_efficientnet_blocks.{name}", drop_paths=_ONE, when=has_skip)
    _add(
        "_efficientnet_blocks.MobileAttention",
        drop_paths=_ONE,
        dropped=lambda block, x: x if block.conv_cpe_dw is None else x + block.conv_cpe_dw(x),
        shared=["conv_cpe_dw"],
        when=has_skip,
    )


def _timm_transformers() -> None:
    _add("vision_transformer.Block vision_transformer.ResPostBlock vision_transformer_sam.Block", drop_paths=_TWO)
    _add("vision_transformer.ParallelScalingBlock vision_transformer.DiffParallelScalingBlock", drop_paths=_ONE)
    _add("vision_transformer.ParallelThingsBlock", drop_paths=["attns.*.drop_path", "ffns.*.drop_path"])
    _add("vision_transformer_relpos.RelPosBlock vision_transformer_relpos.ResPostRelPosBlock", drop_paths=_TWO)
    _add("beit.Block eva.EvaBlock eva.EvaBlockPostNorm", drop_paths=_TWO)
    _add("swin_transformer.SwinTransformerBlock swin_transformer_v2.SwinTransformerV2Block", drop_paths=_TWO)
    _add(
        "swin_transformer_v2_cr.SwinTransformerV2CrBlock",
        drop_paths=_TWO,
        dropped=lambda block, x: block.norm3(x),
        shared=["norm3"],
    )


def _torchvision_resnet_block(block: Any, x: Tensor, scale: float) -> Tensor:
    """These blocks have no drop path to scale through."""
    y = block.bn2(block.conv2(block.relu(block.bn1(block.conv1(x)))))
    if isinstance(block, torchvision.models.resnet.Bottleneck):
        y = block.bn3(block.conv3(block.relu(y)))
    return block.relu(_through(block.downsample, x).add(y, alpha=scale))


def _torchvision() -> None:
    models, own = torchvision.models, ["stochastic_depth"]
    rule = _post_activation("downsample", "relu")
    _add("resnet.BasicBlock resnet.Bottleneck", models, kept=_torchvision_resnet_block, **rule)
    _add("convnext.CNBlock", models, drop_paths=own)
    _add("efficientnet.MBConv efficientnet.FusedMBConv", models, drop_paths=own, when=attrgetter("use_res_connect"))
    _add("swin_transformer.SwinTransformerBlock swin_transformer.SwinTransformerBlockV2", models, drop_paths=own)


def register_families() -> None:
    _timm_resnets()
    _timm_convnets()
    _timm_transformers()
    _torchvision()
