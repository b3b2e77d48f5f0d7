"""Which block types can be narrowed or dropped, and where their inner layers are."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import timm.models
import torch
import torchvision.models
from timm.layers import Attention
from torch import Tensor, nn

from zoo.depth.rules import entry_for, library_types, rule_for


@dataclass(frozen=True)
class ElasticRule:
    """`chain` names the layers through which the inner channels pass, in order. `attention` names the heads' module.

    `residual(block)` says whether the block has a shortcut. It is for types that have no stochastic-depth rule.
    """

    chain: str = ""
    attention: str = ""
    residual: Callable[[Any], bool] | None = None


def _rules() -> dict[type, ElasticRule]:
    basic, bottleneck = "conv1 bn1 act1 aa conv2 bn2", "conv1 bn1 act1 conv2 bn2 act2 aa conv3 bn3"
    connected = attrgetter("use_res_connect")
    of_timm = {
        "resnet.BasicBlock": ElasticRule(basic),
        "resnet.Bottleneck": ElasticRule(bottleneck),
        "_efficientnet_blocks.InvertedResidual": ElasticRule("conv_pw bn1 conv_dw bn2 aa se conv_pwl bn3"),
        "_efficientnet_blocks.EdgeResidual": ElasticRule("conv_exp bn1 aa se conv_pwl bn2"),
        "_efficientnet_blocks.UniversalInvertedResidual": ElasticRule("pw_exp dw_mid se pw_proj"),
        "_efficientnet_blocks.DepthwiseSeparableConv _efficientnet_blocks.ConvBnAct": ElasticRule(),
        "convnext.ConvNeXtBlock": ElasticRule("mlp"),
        "vision_transformer.Block": ElasticRule("mlp", "attn"),
    }
    of_torchvision = {
        "resnet.BasicBlock": ElasticRule(basic),
        "resnet.Bottleneck": ElasticRule(bottleneck),
        "mobilenetv2.InvertedResidual": ElasticRule("conv", residual=connected),
        "mobilenetv3.InvertedResidual": ElasticRule("block", residual=connected),
        "efficientnet.MBConv efficientnet.FusedMBConv convnext.CNBlock": ElasticRule("block"),
        "vision_transformer.EncoderBlock": ElasticRule("mlp", "self_attention", lambda _: True),
    }
    return {
        block_type: rule
        for package, table in ((timm.models, of_timm), (torchvision.models, of_torchvision))
        for names, rule in table.items()
        for block_type in library_types(names, package)
    }


_RULES = _rules()


def elastic_rule(module: nn.Module) -> ElasticRule | None:
    return entry_for(module, _RULES)


def shortcut_of(block: nn.Module) -> list[str] | None:
    """The layers that a dropped block still runs, in order. None if the block has no shortcut."""
    if (own := elastic_rule(block)) and own.residual:
        return [] if own.residual(block) else None
    if (rule := rule_for(block)) is None or (rule.when and not rule.when(block)):
        return None
    return [name for name in rule.shared(block) if not isinstance(getattr(block, name), nn.Identity | None)]


class SelfAttention(nn.Module):
    """Replaces torchvision's `nn.MultiheadAttention`, which cannot have fewer heads than fill its width."""

    def __init__(self, stock: nn.MultiheadAttention) -> None:
        super().__init__()
        with torch.device("meta"):
            self.heads = Attention(stock.embed_dim, stock.num_heads, qkv_bias=True, attn_drop=stock.dropout)
        self.heads.qkv.weight, self.heads.qkv.bias = stock.in_proj_weight, stock.in_proj_bias
        self.heads.proj.weight, self.heads.proj.bias = stock.out_proj.weight, stock.out_proj.bias
        self.train(stock.training)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool = False) -> tuple[Tensor, None]:
        return self.heads(query), None


def attention_of(block: nn.Module) -> str | None:
    """The path of the block's attention, if its heads can be pruned. Replaces torchvision's, in place."""
    if not (rule := elastic_rule(block)) or not (path := rule.attention):
        return None
    if type(stock := getattr(block, path)) is nn.MultiheadAttention:
        setattr(block, path, SelfAttention(stock))
    if isinstance(getattr(block, path), SelfAttention):
        path += ".heads"
    return path if type(block.get_submodule(path)) is Attention else None
