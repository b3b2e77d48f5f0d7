"""A tiny model of each family: the largest route is the original, and an export is the supernet on its route."""

import copy
import warnings

import pytest
import timm
import torch
import torchvision.models as tv
from torch import nn
from torchvision.models.efficientnet import FusedMBConvConfig, MBConvConfig
from torchvision.models.mobilenetv3 import InvertedResidualConfig

import router
import zoo
from tests.models.helpers import cost_of, predict, rows_of, stir
from zoo.models.macs import count_macs

RESNET = {"layers": [2, 1, 1, 1], "channels": (32, 32, 32, 64)}
VIT = {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 32, "num_heads": 4}


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options)


def _mobilenet_v3():
    rows = [(16, 3, 16, 16, False, "RE", 1), (16, 3, 48, 24, True, "HS", 2), (24, 5, 72, 24, True, "HS", 1)]
    return tv.MobileNetV3([InvertedResidualConfig(*row, 1, 1) for row in rows], 16, num_classes=5)


MODELS = {
    "resnet": from_timm("resnet18", **RESNET),
    "bottleneck": from_timm("resnet50", **RESNET),
    "resnext": from_timm("seresnext50_32x4d", **RESNET, cardinality=8, base_width=8),
    "blurred": from_timm("resnetblur18", **RESNET),
    "mobilenetv2": from_timm("mobilenetv2_035", depth_multiplier=0.4),
    "mobilenetv3": from_timm("tf_mobilenetv3_small_075"),
    "mobilenetv4": from_timm("mobilenetv4_conv_small_035"),
    "efficientnet": from_timm("test_efficientnet", depth_multiplier=2),
    "convnext": from_timm("convnext_tiny", depths=(1, 2, 1, 1), dims=(16, 16, 32, 32)),
    "convnextv2": from_timm("convnextv2_atto", depths=(1, 2, 1, 1), dims=(16, 16, 32, 32)),
    "vit": from_timm("vit_tiny_patch16_224", **VIT),
    "vit_normed": from_timm("vit_tiny_patch16_224", **VIT, qk_norm=True, scale_attn_norm=True, scale_mlp_norm=True),
    "tv_resnet": lambda: tv.ResNet(tv.resnet.BasicBlock, [2, 1, 1, 1], 5),
    "tv_resnext": lambda: tv.ResNet(tv.resnet.Bottleneck, [2, 1, 1, 1], 5, groups=8, width_per_group=4),
    "tv_mobilenetv2": lambda: tv.MobileNetV2(5, 0.25, [[1, 32, 1, 1], [6, 32, 2, 2]]),
    "tv_mobilenetv3": _mobilenet_v3,
    "tv_efficientnet": lambda: tv.EfficientNet(
        [FusedMBConvConfig(4, 3, 1, 8, 8, 2), MBConvConfig(4, 3, 2, 8, 16, 2)], 0, 0, num_classes=5
    ),
    "tv_convnext": lambda: tv.ConvNeXt([tv.convnext.CNBlockConfig(16, None, 2)], 0, num_classes=5),
    "tv_vit": lambda: tv.VisionTransformer(32, 8, 2, 4, 32, 64, num_classes=5),
}


def trained(name):
    """With no weight at zero and no dropout, in float64."""
    model = stir(MODELS[name]()).double()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    for weight in model.parameters():
        if not weight.any():
            nn.init.normal_(weight, std=0.1)
    return model


def elastic(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return zoo.make_elastic(model, image_size=32, **options)


def route_of(supernet, path):
    return dict(zip(supernet.gates(), path, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_the_largest_route_is_the_original_and_an_export_is_the_supernet_on_its_route(name):
    stock, x = trained(name), torch.randn(3, 3, 32, 32).double()
    before = copy.deepcopy(stock.state_dict())
    supernet = elastic(stock)
    torch.testing.assert_close(stock.state_dict(), before, rtol=0, atol=0)
    counts = [len(row) for row in rows_of(supernet)]
    assert max(counts) >= 4 and all(list(row) == sorted(set(row)) for row in rows_of(supernet))
    torch.testing.assert_close(predict(supernet, x), predict(stock, x), rtol=1e-9, atol=1e-9)
    with supernet.router.replay(route_of(supernet, [count - 1 for count in counts])):
        torch.testing.assert_close(supernet.train()(x).logits, stock.train()(x))

    for offset in (0, 1, 2):
        path = [(2 * index + offset) % count for index, count in enumerate(counts)]
        network = supernet.subnet(path)
        assert type(network) is type(stock) and not hasattr(network, "router")
        assert not any(isinstance(module, router.Choice) for module in network.modules())
        assert sum(p.numel() for p in network.parameters()) < sum(p.numel() for p in stock.parameters())
        with supernet.router.replay(route_of(supernet, path)):
            torch.testing.assert_close(supernet.train()(x).logits, network.train()(x))
            torch.testing.assert_close(predict(supernet, x), predict(network, x))  # With the statistics just moved.
    network.train()(x).sum().backward()
    assert count_macs(network.float(), (3, 32, 32)) / 1e6 == pytest.approx(cost_of(supernet, path))


def test_the_channels_that_matter_are_kept():
    """Every other channel or head is silenced, so half the width loses nothing."""
    resnet, vit, x = trained("resnet"), trained("vit"), torch.randn(2, 3, 32, 32).double()
    with torch.no_grad():
        for index, block in enumerate(block for block in resnet.modules() if hasattr(block, "bn2")):
            if index % 2:
                block.conv2.weight[:, ::2] = 0
            else:
                block.bn1.bias[::2] = -100
        for block in vit.blocks:
            block.mlp.fc2.weight[:, ::2] = 0
            block.attn.proj.weight.unflatten(1, (4, 8))[:, ::2] = 0
    for stock in (resnet, vit):
        supernet = elastic(stock, widths=[0.5])
        torch.testing.assert_close(predict(supernet.subnet([1] * len(supernet.gates())), x), predict(stock, x))


def test_widths_are_multiples_and_only_a_block_with_a_shortcut_can_be_dropped():
    assert elastic(trained("vit")).labels()["blocks.0"] == ["drop", "1h/32", "2h/64", "3h/96", "4h/128"]
    assert list(elastic(trained("tv_mobilenetv3")).labels().values()) == [
        ["drop", "keep"],
        ["16", "24", "40", "48"],
        ["drop", "16", "32", "48", "72"],
    ]


def test_other_blocks_stay_fixed_with_a_notice():
    with pytest.warns(UserWarning, match="stay fixed: 1 torchvision.models.mobilenetv2.InvertedResidual"):
        zoo.make_elastic(tv.MobileNetV2(5, 0.25, [[1, 64, 1, 1], [6, 32, 2, 2]]), image_size=32)
    with pytest.warns(UserWarning, match="dropped, but not narrowed: 5 timm.models.resnet.BasicBlock"):
        supernet = zoo.make_elastic(timm.create_model("resnet18", **RESNET, norm_layer="groupnorm"), image_size=32)
    assert supernet.labels()["layer1.0"] == ["drop", "keep"]


@pytest.mark.parametrize(
    ("create", "options", "message"),
    [
        (from_timm("test_nfnet"), {}, "nothing to search.*NormFreeBlock"),
        (lambda: nn.Linear(2, 2), {}, "nothing to search"),
        (lambda: zoo.create_model("timm/test_resnet", drop_rate=0.1), {}, "without a drop_rate"),
        (MODELS["vit"], {"image_size": 64}, "cannot take 3x64x64 images"),
        (MODELS["resnet"], {"widths": [0.5, 2]}, "each of widths"),
        (from_timm("test_resnet", features_only=True), {"image_size": 32}, "returns one tensor"),
    ],
)
def test_what_cannot_be_searched_is_refused(create, options, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.make_elastic(create(), **options)


def test_an_export_from_inside_a_users_module_holds_nothing_of_the_router():
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block = nn.Conv2d(3, 16, 1), tv.resnet.BasicBlock(16, 16)

        def forward(self, x):
            return self.block(self.stem(x)).mean((2, 3))

    supernet, x = elastic(Mine()), torch.randn(2, 3, 32, 32)
    network = supernet.export().eval()
    assert not any("forward" in vars(module) for module in network.modules())
    torch.testing.assert_close(torch.jit.script(network)(x), predict(supernet, x))
