"""Configs in the ProxylessNAS format as MCUNet and Once-for-All extend it, and TorchScript."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import zoo
from tests.models.helpers import edit, macs, predict, stir
from zoo.models.layers import layers_of
from zoo.models.network import Network

THEIR_FILES = Path(__file__).parents[3] / "shared" / "cases" / "files"
ACTIVATIONS = {"relu": F.relu, "relu6": F.relu6, "h_swish": lambda x: x * F.relu6(x + 3) / 6}


def conv(in_channels, out_channels, kernel_size=1, stride=1, **more):
    return {"name": "ConvLayer", "act_func": "relu6", "use_bn": True} | locals() | more | {"more": None}


def block(in_channels, out_channels, stride, mid_channels, **more):
    layer = {"name": "MBInvertedConvLayer", "kernel_size": 5, "expand_ratio": 3} | locals() | more | {"more": None}
    shortcut = {"name": "IdentityLayer", "in_channels": [in_channels]} if stride == 1 else None
    return {"mobile_inverted_conv": layer, "shortcut": shortcut}


def network(kind):
    blocks = [block(8, 16, 2, 24, act_func="relu", use_se=True), block(16, 16, 1, 72, act_func="h_swish", use_se=True)]
    config = {"name": "ProxylessNASNets", "bn": {"eps": 1e-4, "ws_eps": None}, "first_conv": conv(3, 8, 3, 2)}
    config |= {"blocks": blocks, "feature_mix_layer": None, "classifier": {"in_features": 16, "out_features": 4}}
    if kind == "no head":
        return config | {"resolution": 48}
    config |= {"first_conv": conv(3, 8, 3, 2, act_func="h_swish"), "final_expand_layer": conv(16, 24, act_func="relu")}
    config |= {"name": "MobileNetV3", "feature_mix_layer": conv(24, 16, act_func="h_swish", use_bn=False)}
    return config


def reference(config, state, x):
    """The network, from its config and a state dict in the authors' keys. Tensors are made on first use."""

    def tensor(key, *shape, low=-1.0):
        return state.setdefault(key, torch.empty(shape).uniform_(low, 1) * (0.5 if len(shape) > 1 else 1))

    def layer(x, name, width, kernel=1, stride=1, groups=1, act=None, bn=True):
        weight = tensor(f"{name}.conv.weight", width, x.shape[1] // groups, kernel, kernel)
        x = F.conv2d(x, weight, None, stride, kernel // 2, groups=groups)
        if bn:
            mean, bias = (tensor(f"{name}.bn.{key}", width) for key in ("running_mean", "bias"))
            variance, scale = (tensor(f"{name}.bn.{key}", width, low=0.5) for key in ("running_var", "weight"))
            x = F.batch_norm(x, mean, variance, scale, bias, eps=config["bn"]["eps"])
        return ACTIVATIONS[act](x) if act else x

    def plain(x, name):
        own = config[name]
        return layer(x, name, own["out_channels"], own["kernel_size"], own["stride"], 1, own["act_func"], own["use_bn"])

    def biased(x, name, width):
        return F.conv2d(x, tensor(f"{name}.weight", width, x.shape[1], 1, 1), tensor(f"{name}.bias", width))

    x = plain(x, "first_conv")
    for index, place in enumerate(config["blocks"]):
        own, name = place["mobile_inverted_conv"], f"blocks.{index}.mobile_inverted_conv"
        mid, act = own["mid_channels"], own["act_func"]
        y = layer(x, f"{name}.inverted_bottleneck", mid, act=act)
        y = layer(y, f"{name}.depth_conv", mid, own["kernel_size"], own["stride"], mid, act)
        squeezed = biased(y.mean((2, 3), keepdim=True), f"{name}.depth_conv.se.fc.reduce", {24: 8, 72: 24}[mid])
        y = y * F.relu6(biased(squeezed.relu(), f"{name}.depth_conv.se.fc.expand", mid) + 3) / 6
        y = layer(y, f"{name}.point_linear", own["out_channels"])
        x = x + y if place["shortcut"] else y
    if "final_expand_layer" in config:
        x = plain(plain(x, "final_expand_layer").mean((2, 3), keepdim=True), "feature_mix_layer")
    return F.linear(x.mean((2, 3)), tensor("classifier.linear.weight", 4, 16), tensor("classifier.linear.bias", 4))


def write(folder, config):
    (folder / "net.config").write_text(json.dumps(config))
    return folder / "net.config"


@pytest.mark.parametrize(("kind", "side", "mean"), [("no head", 48, 0.5), ("MobileNetV3", 40, 0.485)])
def test_activations_excitation_and_heads_give_the_references_logits_also_after_saving(kind, side, mean, tmp_path):
    config, state, x = network(kind), {}, torch.randn(2, 3, 16, 16)
    expected = reference(config, state, x)
    write(tmp_path, config)
    (tmp_path / "run.config").write_text('{"image_size": 40}')
    torch.save({"state_dict": state}, tmp_path / "init")
    model = zoo.create_model(tmp_path)
    assert (model.pretrained_cfg["input_size"], model.pretrained_cfg["mean"][0]) == ((3, side, side), mean)
    copies = [
        zoo.create_model(save(model, tmp_path / save.__name__)) for save in (zoo.save_model, zoo.save_proxylessnas)
    ]
    for each in (model, *copies):
        torch.testing.assert_close(predict(each, x), expected, rtol=1e-4, atol=1e-4)
    assert sum(layer.macs for layer in layers_of(model.architecture, 16, 3, 4)) == macs(model, x[:1])
    model.train()(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert zoo.create_model(tmp_path, num_classes=7)(x).shape == (2, 7)


def test_once_for_alls_later_names_read_alike(tmp_path):
    config, state, x = network("MobileNetV3"), {}, torch.randn(2, 3, 16, 16)
    expected = reference(config, state, x)
    for place in config["blocks"]:
        place |= {"name": "ResidualBlock", "conv": place.pop("mobile_inverted_conv") | {"name": "MBConvLayer"}}
    torch.save({key.replace("mobile_inverted_", ""): value for key, value in state.items()}, tmp_path / "w.pth")
    model = zoo.create_model(write(tmp_path, config), weights=tmp_path / "w.pth")
    torch.testing.assert_close(predict(model, x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("first_conv.num_bits", 8),
        ("first_conv.kernel_size", [5, 11]),
        ("first_conv.act_func", None),
        ("first_conv.use_bn", False),
        ("first_conv.use_se", True),
        ("blocks.0.mobile_inverted_conv.groups", 2),
        ("blocks.0.mobile_inverted_conv.act_func", "mish"),
        ("blocks.0.drop_connect_rate", 0.2),
        ("blocks.1.shortcut.use_bn", True),
        ("feature_mix_layer.use_bn", True),
        ("classifier.bias", False),
        ("bn.ws_eps", 1e-5),
        ("bn.gn_channel_per_group", 8),
        ("final_expand_layer", None),
        ("neck", {"name": "ConvLayer"}),
    ],
)
def test_a_field_that_we_do_not_build_is_refused_by_name(tmp_path, field, value):
    edit(path := write(tmp_path, network("MobileNetV3")), field, value)
    with pytest.raises(zoo.InputError, match=rf"net\.config: .*{field.rpartition('.')[2]}"):
        zoo.create_model(path)


@pytest.mark.skipif(not THEIR_FILES.exists(), reason="other projects' configs are not in this repository")
def test_the_published_configs_of_mcunet_and_once_for_all_open_at_their_resolution():
    sides = {path: json.loads(path.read_text())["resolution"] for path in THEIR_FILES.glob("mcunet/*.json")}
    for path in THEIR_FILES.glob("ofa/*/run.config"):
        sides[path.with_name("net.config")] = json.loads(path.read_text())["image_size"]
    assert len(sides) == 30
    for path, side in sides.items():
        with torch.device("meta"):
            assert zoo.create_model(path).pretrained_cfg["input_size"] == (3, side, side)


FIXED = {
    "named": lambda: zoo.create_model("proxyless_fashion", in_chans=3),
    "every layer": lambda: Network("stem4-relu k3e1c4 k5e2c8s2-hswish-se head8 mix6-hswish", 3),
    "exported": lambda: zoo.create_model("proxyless", space="small", num_classes=3).export(),
    "a backbone": lambda: zoo.create_model("proxyless_fashion", in_chans=3, features_only=True),
    "padded": lambda: zoo.create_model("timm/test_convnext", image_size=28),
    "timm's": lambda: zoo.create_model("timm/test_resnet"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_network_passes_torchscript(name, tmp_path):
    model, x = stir(FIXED[name]()).eval(), torch.randn(2, 3, 28, 28)
    torch.jit.script(model).save(tmp_path / "model.pt")
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.pt")(x), model(x))
