"""Each block rule against the library's own block, with its random mask replaced by a chosen factor."""

import copy

import pytest
import timm
import torch
import torchvision.models as tv
from timm.layers import DropPath
from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig
from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2
from torchvision.ops import StochasticDepth

import router
import zoo
from tests.models.helpers import predict, stir
from zoo.depth import rules

RESNET = {"layers": [2, 2, 1, 1], "channels": (32, 32, 64, 64)}
VIT = {"img_size": 64, "depth": 3, "embed_dim": 32, "num_heads": 2}
SWIN = {"img_size": 64, "depths": (2, 2), "embed_dim": 16, "num_heads": (2, 2), "window_size": 4}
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


def _stock(name):
    if name in TORCHVISION:
        return TORCHVISION[name]()
    if not timm.is_model(name):
        pytest.skip(f"timm {timm.__version__} has no {name}")
    return timm.create_model(name, **{"num_classes": 5, "drop_path_rate": 0.2} | TIMM[name])


def _masks(block):
    """The modules after which the stock block's branches can be scaled."""
    if type(block).__module__ == "timm.models.senet":
        return [block.se_module]
    if type(block).__module__ in ("torchvision.models.resnet", "timm.models.resnest"):
        return [block.bn3 if hasattr(block, "bn3") else block.bn2]
    return [module for module in block.modules() if isinstance(module, DropPath | StochasticDepth)]


def _force(mask, factor):
    if not isinstance(mask, DropPath | StochasticDepth):
        return mask.register_forward_hook(lambda _layer, _inputs, y: y * factor)
    return mask.register_forward_hook(lambda _layer, inputs, _y: inputs[0] * factor)


def _step(model, x):
    model.zero_grad()
    output = model.train()(x)
    output.square().mean().backward()
    return output


@pytest.mark.parametrize("name", [*TIMM, *TORCHVISION])
def test_skipping_equals_the_librarys_masking(name):
    stock, x = stir(_stock(name)).double(), torch.randn(2, 3, 64, 64).double()
    for layer in stock.modules():
        if isinstance(layer, torch.nn.Dropout):  # Some position encodings always have one.
            layer.p = 0
    model = zoo.add_stochastic_depth(copy.deepcopy(stock), 0.4)
    assert list(router.strip(model.state_dict())) == list(stock.state_dict())
    assert torch.equal(predict(model, x), predict(stock, x))

    gates = list(model.router.sample())
    masks = {gate: _masks(stock.get_submodule(gate.rpartition(".")[0])) for gate in gates}
    for gate in gates:
        if not masks[gate]:  # timm gives its first block no mask.
            model.get_submodule(gate).survival = 1
    assert sum(map(bool, masks.values())) >= 2
    for parity in (0, 1):  # So that every block is dropped once, and kept once.
        route = {gate: int(index % 2 == parity or not masks[gate]) for index, gate in enumerate(gates)}
        factors = {gate: route[gate] / (1 - 0.4 * rank / len(gates)) for rank, gate in enumerate(gates, 1)}
        hooks = [_force(mask, factors[gate]) for gate in gates for mask in masks[gate]]
        with model.router.replay(route):
            torch.testing.assert_close(_step(model, x), _step(stock, x))
        for (key, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
            if ours.grad is None:
                assert theirs.grad is None or not theirs.grad.any(), key
            else:
                assert torch.allclose(ours.grad, theirs.grad, rtol=1e-6, atol=1e-8), key
        for gate in gates:  # What a gate owns is exactly what a dropped block leaves idle.
            block = model.get_submodule(gate.rpartition(".")[0])
            owned = {p for part in model.get_submodule(gate).branches()[1] for p in _parameters(part)}
            assert {p for p in block.parameters() if p.grad is None} == (set() if route[gate] else owned), gate
        for hook in hooks:
            hook.remove()


def _parameters(part):
    return part.parameters() if isinstance(part, torch.nn.Module) else [part]


def test_the_models_above_hold_every_block_type_that_has_a_rule():
    with torch.device("meta"):
        models = [_stock(name) for name in [*filter(timm.is_model, TIMM), *TORCHVISION]]
    converted = [zoo.add_stochastic_depth(model, 0.1) for model in models]
    blocks = [module for model in converted for module in model.modules() if hasattr(module, "skip_gate")]
    tested = {next(cls for cls in type(block).__mro__ if cls in rules._RULES) for block in blocks}
    assert {cls for cls in rules._RULES if cls.__module__.startswith(("timm.", "torchvision."))} - tested == set()
