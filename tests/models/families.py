"""A tiny model of each family that has a stochastic-depth rule."""

from dataclasses import replace

import pytest
import timm
import timm.models as tm
import torchvision.models as tv
from timm.layers import DropPath
from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig
from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

RESNET = {"layers": [2, 2, 1, 1], "channels": (32, 32, 64, 64)}
VIT = {"img_size": 64, "depth": 3, "embed_dim": 32, "num_heads": 2}
SWIN = {"img_size": 64, "depths": (2, 2), "embed_dim": 16, "num_heads": (2, 2), "window_size": 4}
WIDTHS = (16, 16, 32, 32)
HIERA = {"img_size": (64, 64), "embed_dim": 8, "stages": (2, 1, 2, 1)}
COMMON = {"num_classes": 5, "drop_path_rate": 0.2}
TIMM = {
    "test_resnet": {"layers": [2, 2, 2, 1]},
    "resnetv2_18": RESNET,
    "resnetv2_50": RESNET,
    "resnetv2_50d": RESNET | {"preact": False},
    "res2net50_26w_4s": RESNET,
    "skresnet18": RESNET,
    "skresnet50": RESNET,
    "resnest14d": RESNET | {"drop_path_rate": 0},
    "legacy_seresnet18": {"layers": [2, 1, 1, 1], "drop_path_rate": None, "drop_rate": 0},
    "legacy_seresnet50": {"layers": [2, 1, 1, 1], "drop_path_rate": None, "drop_rate": 0},
    "tresnet_m": {"layers": [2, 1, 2, 1], "width_factor": 0.25},
    "test_byobnet": {},
    "lambda_resnet26t": {},
    "regnetx_002": {},
    "regnetz_005": {},
    "regnetv_040": {"depth": 13, "w0": 24, "wa": 36.44, "wm": 2.49, "group_size": 8},
    "test_convnext": {},
    "test_efficientnet": {"depth_multiplier": 2},
    "efficientnet_cc_b0_4e": {},
    "mobilenetv3_large_075": {},
    "mobilenetv4_hybrid_medium_075": {},
    "deit_tiny_distilled_patch16_224": VIT,
    "vit_base_patch16_rpn_224": VIT,
    "vit_small_patch16_18x2_224": VIT,
    "vit_base_patch16_xp_224": VIT,
    "vit_dpwee_patch16_reg1_gap_256": VIT,
    "vit_relpos_small_patch16_224": VIT,
    "vit_relpos_base_patch16_rpn_224": VIT,
    "samvit_base_patch16_224": VIT,
    "beit_base_patch16_224": VIT,
    "eva02_tiny_patch14_224": VIT | {"patch_size": 16},
    "eva02_enormous_patch14_clip_224": VIT | {"patch_size": 16},
    "swin_tiny_patch4_window7_224": SWIN,
    "swinv2_tiny_window8_256": SWIN,
    "swinv2_cr_tiny_ns_224": SWIN,
    "cait_xxs24_224": VIT,
    "convit_tiny": VIT | {"embed_dim": 8, "num_heads": 4, "local_up_to_layer": 2},
    "davit_tiny": {"depths": (1, 1), "embed_dims": (16, 32), "num_heads": (2, 2)},
    "edgenext_xx_small": {"depths": (2, 2, 2, 2), "dims": WIDTHS, "downsample_block": True},
    "efficientformer_l1": {"depths": (2, 1, 1, 2), "embed_dims": WIDTHS},
    "efficientformerv2_s0": {"img_size": 64, "depths": (1, 1, 2, 2), "embed_dims": WIDTHS, "num_vit": 1},
    "fasternet_t0": {"embed_dim": 8, "depths": (2, 1, 1, 1)},
    "fastvit_sa12": {"layers": (2, 1, 1, 1), "embed_dims": (8, 16, 16, 32)},
    "hiera_tiny_224": HIERA,
    "hiera_small_abswin_256": HIERA,
    "hieradet_small": {"embed_dim": 8, "stages": (2, 1, 2, 1), "global_att_blocks": (4,), "window_spec": (8, 4, 4, 2)},
    "inception_next_atto": {"depths": (2, 1, 1, 1), "dims": WIDTHS},
    "mambaout_femto": {"depths": (2, 1, 1, 1), "dims": WIDTHS},
    "pvt_v2_b0": {"depths": (2, 1, 1, 1), "embed_dims": WIDTHS, "num_heads": (1, 2, 2, 2)},
    "tiny_vit_5m_224": {"embed_dims": WIDTHS, "depths": (2, 1, 1, 1), "num_heads": (2,) * 4, "window_sizes": (4,) * 4},
    "twins_svt_small": {"img_size": 64, "embed_dims": WIDTHS, "depths": (2, 1, 1, 1), "num_heads": (2,) * 4},
    "visformer_tiny": {"img_size": 64, "embed_dim": 48, "depth": (2, 1, 1)},
    "xcit_nano_12_p16_224": VIT,
    "starnet_s050": {"base_dim": 8},
    "rexnet_100": {"width_mult": 0.25, "depth_mult": 0.6},
    "mobilevitv2_050": {},
}


def _maxxvit(name, **changes):
    cfg = timm.models.maxxvit.model_cfgs[name]
    attention = replace(cfg.transformer_cfg, dim_head=8, **changes)
    cfg = replace(cfg, embed_dim=(16,) * 4, depths=(2, 1, 1, 1), stem_width=(8, 16), transformer_cfg=attention)
    return timm.models.MaxxVit(cfg, img_size=64, **COMMON)


def _cspnet():
    stages = tm.cspnet.CspStagesCfg(
        depth=(2, 1, 1), out_chs=(16,) * 3, block_type=("bottle", "dark", "edge"), stage_type="dark", stride=1
    )
    return tm.CspNet(tm.cspnet.CspModelCfg(tm.cspnet.CspStemCfg(8, stride=4), stages), **COMMON)


def _vitamin():
    cfg = tm.vitamin.VitCfg(embed_dim=(8, 16, 32), depths=(2, 1, 1), stem_width=8, conv_cfg=tm.vitamin.VitConvCfg())
    stages = tm.vitamin.MbConvStages(cfg, img_size=64)
    for block in stages.modules():
        if isinstance(block, tm.vitamin.MbConvLNBlock):
            block.drop_path = DropPath(0.1)
    return stages


def _mixer(block, **options):
    return tm.MlpMixer(img_size=64, num_blocks=3, embed_dim=16, block_layer=block, **options, **COMMON)


def _nfnet():
    cfg = tm.nfnet.model_cfgs["dm_nfnet_f0"]
    cfg = replace(cfg, depths=(2, 1, 1, 1), channels=(32,) * 4, stem_chs=32, group_size=8, num_features=32)
    return tm.NormFreeNet(cfg, **COMMON)


# Those whose sizes timm's names fix.
CLASSES = {
    "maxvit": lambda: _maxxvit("maxvit_tiny_tf"),
    "maxvit_parallel": lambda: _maxxvit("maxvit_tiny_pm"),
    "maxxvit_nchw": lambda: _maxxvit("maxxvit_rmlp_nano_rw", use_nchw_attn=True),
    "coatnet": lambda: _maxxvit("coatnet_0_rw"),
    "cspnet": _cspnet,
    "vitamin": _vitamin,
    "nfnet": _nfnet,
    "mixer": lambda: _mixer(tm.mlp_mixer.MixerBlock),
    "resmlp": lambda: _mixer(tm.mlp_mixer.ResBlock, mlp_ratio=2),
    "gmlp": lambda: _mixer(tm.mlp_mixer.SpatialGatingBlock, mlp_ratio=2, mlp_layer=timm.layers.GatedMlp),
    "focalnet": lambda: tm.FocalNet(embed_dim=8, depths=(2, 1, 1, 1), **COMMON),
    "gcvit": lambda: tm.GlobalContextVit(
        img_size=64, embed_dim=8, depths=(2, 2, 1, 1), num_heads=(2,) * 4, window_ratio=(32, 32, 16, 32), **COMMON
    ),
    "metaformer": lambda: tm.MetaFormer(depths=(2, 1, 1, 1), dims=WIDTHS, layer_scale_init_values=0.5, **COMMON),
    "nest": lambda: tm.Nest(img_size=64, embed_dims=(8, 16, 16), num_heads=(2, 2, 2), depths=(2, 1, 1), **COMMON),
}
TV_SWIN = {"patch_size": [4, 4], "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": [4, 4]}
TORCHVISION = {
    "resnet": lambda: tv.ResNet(tv.resnet.BasicBlock, [2, 1, 1, 1]),
    "resnext": lambda: tv.ResNet(tv.resnet.Bottleneck, [2, 1, 1, 1], groups=4, width_per_group=4),
    "convnext": lambda: tv.ConvNeXt([tv.convnext.CNBlockConfig(16, None, 3)], 0.2),
    "efficientnet": lambda: EfficientNet([FusedMBConvConfig(2, 3, 1, 8, 8, 2), MBConvConfig(2, 3, 2, 8, 16, 3)], 0),
    "swin": lambda: tv.SwinTransformer(**TV_SWIN),
    "swin_v2": lambda: tv.SwinTransformer(**TV_SWIN, block=SwinTransformerBlockV2, downsample_layer=PatchMergingV2),
}


NAMES = [*TIMM, *CLASSES, *TORCHVISION]


def stock_model(name):
    if build := (TORCHVISION | CLASSES).get(name):
        return build()
    if not timm.is_model(name):
        pytest.skip(f"timm {timm.__version__} has no {name}")
    return timm.create_model(name, **COMMON | TIMM[name])
