import copy
import pickle

import pytest
import timm
import torch
from timm.data import resolve_data_config

import zoo
from tests.models.helpers import logits, macs, predict, same_weights
from zoo import registry
from zoo.models.macs import count_macs
from zoo.models.own_names import PACKAGED

# Parameters, and the MACs of one image in eval mode. The untrained supernet then takes k3e3 everywhere.
SIZES = {
    "sd_resnet20": (269_722, 40_551_040),
    "sd_resnet56": (853_018, 125_485_696),
    "sd_resnet110": (1_727_962, 252_887_680),
    "sd_resnet1202": (19_421_274, 2_829_238_912),
    "sd_resnet18": (11_689_512, 1_814_073_344),
    "sd_resnet34": (21_797_672, 3_663_761_408),
    "sd_resnet50": (25_557_032, 4_089_184_256),
    "sd_resnet101": (44_549_160, 7_801_405_440),
    "sd_resnet152": (60_192_808, 11_513_626_624),
    "proxyless": (16_034_168 + 21 * 6 + 15, 257_422_208),
    "proxyless_mobile": (4_080_512, 320_427_584),
    "proxyless_mobile_14": (6_857_568, 580_883_408),
    "proxyless_cpu": (4_361_648, 439_243_864),
    "proxyless_gpu": (7_119_848, 465_260_160),
    "proxyless_fashion": (181_306, 6_343_824),
}


# Each of the others is one of these with more blocks.
_ONE_OF_EACH = ("sd_resnet20", "sd_resnet18", "proxyless", "proxyless_mobile", "proxyless_fashion")


def test_every_model_has_its_parameters():
    with torch.device("meta"):
        counts = {
            name: sum(map(torch.numel, zoo.create_model(name).parameters())) for name in SIZES if "1202" not in name
        }
    assert counts == {name: SIZES[name][0] for name in counts}


@pytest.mark.parametrize(
    "name",
    [name if name in _ONE_OF_EACH else pytest.param(name, marks=pytest.mark.sweep) for name in SIZES],
)
def test_every_model_has_its_size_trains_saves_and_copies(name, tmp_path):
    model = timm.create_model(name)
    assert model.training
    size = resolve_data_config(model=model)["input_size"]
    assert size == tuple(timm.get_pretrained_cfg(name).input_size)
    counted = macs(model.eval(), torch.zeros(1, *size))
    assert (sum(p.numel() for p in model.parameters()), counted) == SIZES[name]
    assert count_macs(model, size) == counted

    x = torch.randn(4, model.in_chans, 32, 32)
    out = logits(model.train()(x))
    assert out.shape == (4, model.num_classes)
    torch.nn.functional.cross_entropy(out, torch.arange(4)).backward()
    first = next(model.get_submodule(model.pretrained_cfg["first_conv"]).parameters())
    before = first.detach().clone()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    assert first.isfinite().all() and not torch.equal(first, before)
    assert any(p.grad is None for p in model.parameters()) == hasattr(model, "router")
    model.zero_grad()

    expected = predict(model, x[:1])
    assert expected.isfinite().all()
    assert torch.equal(model.forward_head(model.forward_features(x[:1])), expected)
    for twin in (copy.deepcopy(model), zoo.create_model(zoo.save_model(model, tmp_path / "model"))):
        assert same_weights(twin, model) and hasattr(twin, "router") == hasattr(model, "router")
        assert torch.equal(predict(twin, x[:1]), expected)
    (tmp_path / "model" / "model.safetensors").unlink()  # The registry's would add up to 900 MB.


KINDS = {"sd_resnet20": {}, "sd_resnet18": {}, "proxyless": {"space": "small"}, "proxyless_mobile": {}}


@pytest.mark.parametrize(("name", "options"), [*KINDS.items(), ("timm/test_convnext", {"drop_rate": 0.5})])
def test_every_kind_takes_the_shape_of_the_data_and_survives_pickling(name, options):
    model = zoo.create_model(name, num_classes=5, in_chans=1, image_size=28, seed=3, **options)
    cfg = model.pretrained_cfg
    assert (model.num_classes, model.in_chans, cfg["input_size"], len(cfg["mean"])) == (5, 1, (1, 28, 28), 1)
    twin, x = pickle.loads(pickle.dumps(model)), torch.randn(2, 1, 28, 28)
    assert torch.equal(logits(twin(x)), logits(model(x)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("features_only", [False, True])
@pytest.mark.parametrize(("name", "options"), [("sd_resnet20", {}), ("timm/test_resnet", {"drop_rate": 0.5})])
def test_checkpointing_recomputes_and_changes_no_gradient_or_statistic(name, options, features_only, reentrant):
    plain = zoo.create_model(name, features_only=features_only, seed=1, **options)
    model, x, calls = copy.deepcopy(plain), torch.randn(2, 3, 32, 32), []
    model.set_grad_checkpointing(True, reentrant=reentrant)
    for each in (plain, model):
        calls.append(0)
        for layer in each.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_pre_hook(lambda *_: calls.append(calls.pop() + 1))
        for _ in range(2):
            sum(y.square().mean() for y in each(x)).backward()
    assert calls[1] > 1.5 * calls[0] and same_weights(plain, model)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_seed_decides_the_routes():
    routes = [zoo.create_model("sd_resnet56", seed=seed).router.sample() for seed in (1, 1, 2)]
    assert routes[0] == routes[1] != routes[2]


def test_list_models_takes_a_pattern_or_a_word():
    assert set(zoo.list_models()) >= set(SIZES)
    assert zoo.list_models("sd_resnet1?") == ["sd_resnet18"]
    assert zoo.list_models("less_mobile") == ["proxyless_mobile", "proxyless_mobile_14"]
    with_weights = [name for name in zoo.list_models() if timm.is_model_pretrained(name)]
    assert zoo.list_models(pretrained=True) == with_weights and len(set(with_weights) - set(PACKAGED)) == 69
    assert zoo.list_models("sd_resnet?0", pretrained=True) == ["sd_resnet50"]


def test_one_entry_registers_a_fixed_network(monkeypatch):
    monkeypatch.setitem(registry.REGISTRY, "mine", registry.fixed("stem4 k3e1c4 head8", 10, (1, 28, 28)))
    model = zoo.create_model("mine")
    assert model(torch.randn(2, *model.pretrained_cfg["input_size"])).shape == (2, 10)
    assert model.pretrained_cfg["input_size"] == (1, 28, 28)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sd_resnet_20", {}, r"did you mean sd_resnet20\?"),
        ("resnet18", {}, r"did you mean timm/resnet18\?"),
        ("timm/convnext_ato", {}, r"did you mean timm/convnext_atto\?"),
        ("timm/resnet18.no_tag", {}, "no_tag"),
        ("runs/absent/model", {}, "nothing at that path"),
        ("", {}, "no model"),
        (None, {}, "string or a path"),
        ("sd_resnet20", {"drop_rat": 0.1}, r"no option drop_rat \(did you mean drop_rate"),
        ("proxyless_mobile", {"target_ms": 3}, "proxyless_mobile has no option target_ms"),
        ("proxyless", {"drop_rate": 0.1}, "proxyless has no option drop_rate"),
        ("timm/test_resnet", {"space": "small"}, "no option space"),
        ("sd_resnet20", {"drop_rate": 1}, "drop_rate must be"),
        ("sd_resnet18", {"drop_rate": float("nan")}, "drop_rate must be"),
        ("sd_resnet20", {"num_classes": -1}, "num_classes must be"),
        ("sd_resnet20", {"in_chans": 0}, "in_chans must be"),
        ("sd_resnet20", {"image_size": (1, 2, 3)}, "image_size must be"),
        ("timm/test_vit", {"image_size": 8}, "image_size of 8x8"),
        ("sd_resnet20", {"pretrained": True}, "has no pretrained weights"),
        ("sd_resnet20", {"pretrained": "weights.pth"}, "goes in weights="),
        ("sd_resnet18", {"pretrained": True, "scratch": True}, "scratch"),
        ("sd_resnet20", {"out_indices": [0]}, "needs features_only"),
        ("sd_resnet20", {"features_only": True, "out_indices": [3]}, "out_indices"),
        ("sd_resnet20", {"global_pool": "median"}, "global_pool"),
    ],
)
def test_a_bad_name_or_option_is_named(name, options, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(name, **options)
