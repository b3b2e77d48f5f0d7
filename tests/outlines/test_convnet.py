"""ConvNets from a layout, and the supernet around one."""

import random

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import zoo
from zoo.costs import Setup
from zoo.deploy import write_onnx
from zoo.models.convnet import FAMILIES
from zoo.outlines.outline import Outline
from zoo.outlines.scaling import Scaler

LAYOUTS = ["hc8p c16s c16r flat", "c8p d16p d16r max", "c8s f16p f16r c24k1 avg", "c8p m16s m16r c24k1 flat"]
SHAPE = {"num_classes": 5, "in_chans": 3, "image_size": 27}


def counted_macs(network):
    with FlopCounterMode(display=False) as counter:
        network.eval()(torch.zeros(1, 3, 27, 27))
    return counter.get_total_flops() // 2


def routes(supernet, count):
    draw = random.Random(0)
    return [{name: draw.randrange(gate.num_branches) for name, gate in supernet.gates().items()} for _ in range(count)]


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_route_is_a_plain_network_with_the_same_logits_and_the_priced_macs(layout):
    supernet = with_statistics(zoo.create_model("convnet_supernet", layout=layout, **SHAPE))
    x = torch.randn(2, 3, 27, 27)
    assert str(supernet.subnet(supernet.shortlist()[0]).architecture) == layout
    for route in routes(supernet, 8):
        network = zoo.extract(supernet, route)
        with supernet.router.replay(route):
            torch.testing.assert_close(network(x), supernet(x).logits, atol=1e-4, rtol=1e-4)
        assert counted_macs(network) == supernet.cost_table(route)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_a_fresh_supernet_what_is_wider_or_deeper_changes_nothing(layout):
    supernet = zoo.create_model("convnet_supernet", layout=layout, **SHAPE)
    supernet.start_search(trained=False)
    nn.init.normal_(supernet.classifier.weight[:, : supernet.layout.features(27)], std=0.1)
    x, own = torch.randn(4, 3, 27, 27), supernet.shortlist()[0]
    expected, tried = supernet.subnet(own)(x), 0
    for name, (stage, *others) in zip(own, supernet.rows, strict=True):
        for pick, other in enumerate(others, 1):
            if len(other) >= len(stage) and other[0].width >= stage[0].width:
                torch.testing.assert_close(supernet.subnet(own | {name: pick})(x), expected, atol=1e-4, rtol=1e-4)
                tried += 1
    assert tried >= 2 * len(own) - 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_supernet_and_its_network_open_again_and_the_network_exports(layout, tmp_path):
    supernet, x = (
        with_statistics(zoo.create_model("convnet_supernet", layout=layout, **SHAPE)),
        torch.randn(2, 3, 27, 27),
    )
    (route,) = routes(supernet, 1)
    network = supernet.subnet(route)
    assert torch.equal(zoo.create_model(zoo.save_model(supernet, tmp_path / "all")).eval().subnet(route)(x), network(x))
    assert torch.equal(zoo.create_model(zoo.save_model(network, tmp_path / "one")).eval()(x), network(x))
    torch.testing.assert_close(torch.jit.script(network)(x), network(x))
    assert write_onnx(network, (3, 27, 27), tmp_path / "model.onnx").stat().st_size  # It is run before it is kept.


def test_a_timed_table_rises_with_the_networks_size():
    # It has a block to drop: a narrower one need not be faster, as ONNX Runtime pads channels to multiples of 16.
    supernet = zoo.create_model("convnet_supernet", layout="c16p c64 c64r max", **SHAPE)
    supernet.price(Setup(runtime="onnxruntime"), seconds=0.1)
    least, most = supernet.cost_table.range()
    assert 0 < least < supernet.cost_table(supernet.shortlist()[0]) < most


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("c16p", "and then max, avg or flat"),
        ("c16p x32 max", "'x32' is no block"),
        ("c16p c32r max", "residual block c32r must keep the width"),
        ("c9999 " * 30 + "max", "the limit is"),
        (7, "a layout is"),
    ],
)
def test_a_wrong_layout_is_refused_by_name(layout, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model("convnet", layout=layout, **SHAPE)


@pytest.mark.parametrize("side", [1, 8, 28, 224])
def test_every_outline_is_scaled_to_just_within_a_budget(side):
    scaler, usual = Scaler(3, side, 10, images=10**6, setup=None), Outline.usual(side)
    outlines, budget = [usual, *usual.neighbours(side)], scaler.cost(usual, 20)
    assert side < 28 or {outline.family for outline in outlines} == {*FAMILIES}
    assert len({outline.describe(side) for outline in outlines}) == len(outlines)
    for outline, scale in (fitted := scaler.fit(outlines, budget)).items():
        larger = [other for other in scaler.ladder(outline) if other > scale]
        assert scaler.cost(outline, scale) <= budget
        assert not larger or scaler.cost(outline, larger[0]) > budget
        assert scaler.network(outline.layout(side, scale, 0.5)).eval()(torch.zeros(1, 3, side, side)).shape == (1, 10)
    assert fitted.keys() == {*outlines}
