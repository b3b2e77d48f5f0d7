import copy

import pytest
import timm
import torch
import torchvision
from timm.layers import DropPath
from torch import nn

import router
import zoo
from scripts.count_timm_models import refusal
from scripts.meta_device import meta_device
from tests.models.helpers import macs, predict, stir


def test_macs_fall_as_the_schedule_predicts():
    stock, x = timm.create_model("test_vit", img_size=32, depth=8), torch.randn(1, 3, 32, 32)
    full, block = macs(stock, x), macs(stock.blocks[0], torch.randn(1, 5, 64))
    model = zoo.add_stochastic_depth(stock, 0.5, seed=0)
    for _ in range(5):
        assert macs(model, x) == full - block * list(model.router.route.values()).count(0)
    dropped = torch.tensor([list(model.router.sample().values()) for _ in range(4000)]).eq(0).double().mean(0)
    assert dropped.tolist() == pytest.approx([0.5 * n / 8 for n in range(1, 9)], abs=0.03)


def test_a_dropped_block_moves_no_statistic():
    model = zoo.add_stochastic_depth(timm.create_model("test_resnet"), 0.5)
    with model.router.replay(dict.fromkeys(model.router.sample(), 0)):
        model(torch.randn(2, 3, 32, 32))
    block = model.layer2[0]
    assert (block.bn1.num_batches_tracked, block.downsample[-1].num_batches_tracked) == (0, 1)


def test_an_existing_drop_path_is_replaced_and_so_is_an_earlier_conversion():
    plain = stir(timm.create_model("test_convnext"))
    masked = timm.create_model("test_convnext", drop_path_rate=0.9)
    masked.load_state_dict(plain.state_dict())
    zoo.add_stochastic_depth(zoo.add_stochastic_depth(masked, 0.8), 0.3, seed=1)
    zoo.add_stochastic_depth(plain, 0.3, seed=1)
    x = torch.randn(8, 3, 32, 32)
    assert not any(isinstance(module, DropPath) for module in masked.modules())
    assert all(torch.equal(masked(x), plain(x)) for _ in range(3))


def test_weights_move_both_ways_between_a_stock_model_and_a_converted_one():
    stock, x = stir(timm.create_model("test_resnet")), torch.randn(1, 3, 32, 32)
    model, other = zoo.add_stochastic_depth(timm.create_model("test_resnet"), 0.5), timm.create_model("test_resnet")
    model.load_state_dict(stock.state_dict())
    other.load_state_dict(router.strip(model.state_dict()))
    assert torch.equal(predict(other, x), predict(stock, x))


def test_a_model_in_eval_mode_stays_in_it():
    stock, x = stir(timm.create_model("test_convnext")).eval(), torch.randn(1, 3, 32, 32)
    assert torch.equal(zoo.add_stochastic_depth(copy.deepcopy(stock), 0.9)(x), stock(x))


def test_a_copy_runs_its_own_blocks():
    model, x = zoo.add_stochastic_depth(stir(timm.create_model("test_convnext")), 0.5), torch.randn(1, 3, 32, 32)
    twin, expected = copy.deepcopy(model), predict(model, x)
    stir(model)
    assert torch.equal(predict(twin, x), expected)


@pytest.mark.parametrize(
    "name",
    [name for name in torchvision.models.list_models(torchvision.models) if name.startswith(("res", "wide", "convn"))]
    + ["efficientnet_b0", "efficientnet_v2_s", "swin_t", "swin_v2_t"],
)
def test_torchvisions_named_models_convert(name):
    with meta_device():
        model = torchvision.models.get_model(name)
    assert len(zoo.add_stochastic_depth(model, 0.1).router.sample()) >= 8


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: timm.create_model("repvgg_a0"), "timm.models.byobnet.RepVggBlock"),
        (lambda: timm.create_model("densenet121"), "timm.models.densenet.DenseLayer"),
        (lambda: timm.create_model("mobilenetv1_100"), "no .*DepthwiseSeparableConv of this model has a shortcut"),
        (torchvision.models.mobilenet_v2, "torchvision.models.mobilenetv2.InvertedResidual"),
        (lambda: nn.Linear(2, 2), "Linear"),
    ],
)
def test_an_unsupported_model_is_refused_by_its_block_type_and_left_alone(create, message):
    with torch.device("meta"):
        model = create()
    before = repr(model)
    with pytest.raises(zoo.InputError, match=message):
        zoo.add_stochastic_depth(model, 0.1)
    assert repr(model) == before and not hasattr(model, "router")


def test_a_subclass_with_its_own_forward_is_refused():
    class Doubled(torchvision.models.resnet.BasicBlock):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(zoo.InputError, match="Doubled"):
        zoo.add_stochastic_depth(nn.Sequential(Doubled(4, 4)), 0.1)


@pytest.mark.parametrize("how", ["drop_paths", "kept"])
def test_a_users_block_is_registered_in_one_call(how):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.mask = nn.Linear(3, 3), nn.Identity()

        def forward(self, x):
            return x + self.mask(self.body(x))

    model, x = nn.Sequential(Mine(), Mine()), torch.randn(2, 3)
    rule = {"drop_paths": ["mask"], "kept": lambda block, x, scale: x + scale * block.body(x)}
    zoo.register_block(Mine, **{how: rule[how]})
    zoo.add_stochastic_depth(model, 0.5)
    with model.router.replay({"0.skip_gate": 1, "1.skip_gate": 0}):
        torch.testing.assert_close(model(x), x + model[0].body(x) / 0.75)


@pytest.mark.parametrize("drop_rate", [-0.1, 1, "0.1", None])
def test_a_bad_drop_rate_is_refused(drop_rate):
    with pytest.raises(zoo.InputError, match="drop_rate"):
        zoo.add_stochastic_depth(timm.create_model("test_resnet"), drop_rate)


def test_the_counting_script_tells_supported_from_refused():
    assert refusal("test_vit") is None
    assert "RepVggBlock" in refusal("repvgg_a0")


def test_images_too_small_for_a_models_strides_are_padded_also_after_saving(tmp_path):
    model = zoo.create_model("timm/test_convnext", image_size=28, drop_rate=0.3)
    stock, x = timm.create_model("test_convnext"), torch.randn(2, 3, 28, 28)
    stock.load_state_dict(router.strip(model.state_dict()))
    with pytest.raises(RuntimeError, match="Kernel size"):
        stock(x)
    expected = predict(stock, nn.functional.pad(x, (2, 2, 2, 2)))
    assert torch.equal(predict(model, x), expected)
    assert torch.equal(predict(zoo.create_model(zoo.save_model(model, tmp_path)), x), expected)
