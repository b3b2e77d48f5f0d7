"""The stochastic-depth rules for timm's transformers and their relatives, whose blocks hold several branches."""

from typing import Any

import torch
from torch import Tensor

from zoo.depth.rules import add_rules

_ONE, _TWO = ["drop_path"], ["drop_path1", "drop_path2"]
_PRE_NORM, _POST_NORM = "norm1 norm2", "attn mlp"  # Where the two branches start.


def _plain_blocks() -> None:
    """Blocks that return their input when dropped."""
    add_rules(
        "vision_transformer.Block vision_transformer_relpos.RelPosBlock beit.Block eva.EvaBlock "
        "swin_transformer.SwinTransformerBlock efficientformer.MetaBlock1d focalnet.FocalNetBlock "
        "gcvit.GlobalContextVitBlock maxxvit.PartitionAttentionCl maxxvit.PartitionAttention2d "
        "maxxvit.ParallelPartitionAttention mobilevit.LinearTransformerBlock nest.TransformerLayer pvt_v2.Block "
        "twins.Block",
        drop_paths=_TWO,
        starts=_PRE_NORM,
    )
    add_rules(
        "cait.LayerScaleBlock convit.Block mlp_mixer.MixerBlock mlp_mixer.ResBlock visformer.Block",
        drop_paths=_ONE,
        starts=_PRE_NORM,
    )
    add_rules(
        "vision_transformer.ResPostBlock vision_transformer_relpos.ResPostRelPosBlock eva.EvaBlockPostNorm",
        drop_paths=_TWO,
        starts=_POST_NORM,
    )
    add_rules("vision_transformer_sam.Block", drop_paths=_TWO, starts="attn norm2")
    add_rules("swin_transformer_v2.SwinTransformerV2Block", drop_paths=_TWO, starts="_attn mlp")
    add_rules("efficientformer.MetaBlock2d", drop_paths=_TWO, starts="token_mixer mlp")
    add_rules("efficientformer_v2.EfficientFormerV2Block", drop_paths=_TWO, starts="token_mixer mlp")
    add_rules("fastvit.AttentionBlock", drop_paths=_TWO, starts="norm mlp")
    add_rules("xcit.XCABlock", drop_paths=[*_TWO, "drop_path3"], starts="norm1 norm2 norm3")
    add_rules(
        "vision_transformer.ParallelScalingBlock vision_transformer.DiffParallelScalingBlock "
        "mlp_mixer.SpatialGatingBlock",
        drop_paths=_ONE,
    )
    add_rules("vision_transformer.ParallelThingsBlock", drop_paths=["attns.*.drop_path", "ffns.*.drop_path"])
    # Class attention is all that tells the class token about the image. timm never drops it either.
    add_rules("cait.LayerScaleBlockClassAttn", drop_paths=_ONE, when=lambda _: False)
    add_rules("xcit.ClassAttentionBlock", drop_paths=_TWO, when=lambda _: False)


def _hiera_shortcut(block: Any, x: Tensor) -> Tensor:
    if not block.do_expand:
        return x
    if block.proj is not None:
        return block.proj(block.norm1(x)).unflatten(1, (block.attn.q_stride, -1)).amax(1)
    groups = x.unflatten(1, (block.attn.q_stride, -1))
    return torch.cat([groups.amax(1), groups.mean(1)], -1)


def _sam2_shortcut(block: Any, x: Tensor) -> Tensor:
    if block.dim == block.dim_out:
        return x
    x = block.proj(block.norm1(x))
    return x if block.pool is None else block.pool(x.movedim(-1, 1)).movedim(1, -1)


def _blocks_with_shared_layers() -> None:
    """Blocks that run some of their layers even when dropped."""
    add_rules(
        "swin_transformer_v2_cr.SwinTransformerV2CrBlock",
        drop_paths=_TWO,
        dropped=lambda block, x: block.norm3(x),
        shared=["norm3"],
        starts="_shifted_window_attn mlp",
    )
    add_rules(
        "maxxvit.TransformerBlock2d",
        drop_paths=_TWO,
        dropped=lambda block, x: block.shortcut(x),
        shared=["shortcut"],
        starts=_PRE_NORM,
    )
    add_rules(
        "metaformer.MetaFormerBlock",
        drop_paths=_TWO,
        dropped=lambda block, x: block.res_scale2(block.res_scale1(x)),
        shared=["res_scale1", "res_scale2"],
        starts=_PRE_NORM,
    )
    add_rules(
        "hiera.HieraBlock",
        drop_paths=_TWO,
        dropped=_hiera_shortcut,
        shared=lambda block: [] if block.proj is None else ["norm1", "proj"],
        starts="attn norm2",
    )
    # The rest undo their windows for the whole batch, so the subset must end with the attention itself.
    windowed: dict[str, Any] = {"drop_paths": _TWO, "ends": "attn drop_path2"}
    add_rules(
        "hieradet_sam2.MultiScaleBlock",
        dropped=_sam2_shortcut,
        shared=lambda block: [] if block.dim == block.dim_out else ["norm1", "proj"],
        starts="attn norm2",
        **windowed,
    )
    add_rules(
        "davit.SpatialBlock davit.ChannelBlock",
        dropped=lambda block, x: block.cpe2(block.cpe1(x)),
        shared=["cpe1", "cpe2"],
        starts="attn norm2",
        **windowed,
    )
    add_rules(
        "tiny_vit.TinyVitBlock",
        dropped=lambda block, x: block.local_conv(x.movedim(-1, 1)).movedim(1, -1),
        shared=["local_conv"],
        starts=_POST_NORM,
        **windowed,
    )


def register_transformers() -> None:
    _plain_blocks()
    _blocks_with_shared_layers()
