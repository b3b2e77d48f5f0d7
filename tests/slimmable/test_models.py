import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import zoo
from router.gate_base import named_gates
from tests.slimmable.reference import WIDTHS, filled, keys_at, plain, unsettled
from zoo.deploy.writers import to_onnx

NAMES = ["slim_resnet20", "slim_mobilenetv2", "slim_fashion", "slim_resnet50"]


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", NAMES)
def test_each_width_computes_what_a_plain_network_does_and_no_more(name):
    torch.manual_seed(0)
    widths = WIDTHS[:2] if name in ("slim_resnet50", "slim_mobilenetv2") else WIDTHS
    model = unsettled(zoo.create_model(name, num_classes=3, in_chans=3, widths=widths)).double().eval()
    x, state = torch.randn(2, 3, 28, 28, dtype=torch.float64), model.state_dict()
    for pick, width in enumerate(widths):
        filled(reference := plain(name, width).eval(), state, keys_at(state, pick))
        network = zoo.extract(model, model.route(width=width))
        with model.router.replay(model.route(width)):
            torch.testing.assert_close([model(x), network(x)], [expected := reference(x)] * 2)
            assert width > 0.25 or flops(model, x) == flops(reference, x)
        assert not named_gates(network) and not hasattr(network, "router")
        assert [p.shape for p in network.parameters()] == [p.shape for p in reference.parameters()]
    torch.testing.assert_close(model(x), expected)  # Eval mode runs the widest.


def test_the_widest_resnet50_is_the_usual_one():
    with torch.device("meta"):
        model = zoo.create_model("slim_resnet50")
    assert sum(p.numel() for p in zoo.extract(model, model.route(1)).parameters()) == 25_557_032


@pytest.mark.parametrize("name", [NAMES[0], NAMES[2], pytest.param(NAMES[1], marks=pytest.mark.sweep)])
def test_a_width_saves_opens_and_runs_in_onnx(name, tmp_path):
    model = unsettled(zoo.create_model(name, num_classes=3, in_chans=3, image_size=20, widths=[0.5, 0.25])).eval()
    network, x = zoo.extract(model, model.route(0.25)), torch.randn(3, 3, 20, 20)
    opened = zoo.create_model(zoo.save_model(network, tmp_path / "narrow")).eval()
    whole = zoo.create_model(zoo.save_model(model, tmp_path / "whole")).eval()
    assert whole.widths == (0.25, 0.5) and torch.equal(whole(x), model(x)) and torch.equal(opened(x), network(x))
    (logits,) = onnxruntime.InferenceSession(to_onnx(opened, (3, 20, 20))).run(None, {"input": x.numpy()})
    with torch.no_grad(), model.router.replay(model.route(0.25)):
        np.testing.assert_allclose(logits, model(x), atol=1e-4)


def test_a_step_at_one_width_moves_only_its_own_statistics():
    model = zoo.create_model("slim_resnet20")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with model.router.replay(model.route(0.5)):
        model(torch.randn(2, 3, 8, 8))
    moved = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert {key.split(".norms.")[1][0] for key in moved - {"router.stream"}} == {"1"}


def test_the_narrowest_width_trains_in_channels_last():
    """With a strided 1x1 convolution of its 4 channels, the process would abort."""
    model = zoo.create_model("slim_resnet20").to(memory_format=torch.channels_last)
    with model.router.replay(model.route(0.25)):
        for _ in range(3):
            model(torch.randn(128, 16, 16, 3).permute(0, 3, 1, 2)).sum().backward()
    assert model.stem.conv.weight.grad[:4].all() and not model.stem.conv.weight.grad[4:].any()


def test_it_is_priced_pickled_checkpointed_and_gives_features():
    model, x = zoo.create_model("slim_resnet20", seed=1), torch.randn(2, 3, 8, 8)
    costs, twin = zoo.price(model, x[:1]), pickle.loads(pickle.dumps(model))
    assert costs(model.route(0.25)) < costs(model.route(1)) / 15
    twin.set_grad_checkpointing()
    for each in (model, twin) * 3:
        each(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])
    features = zoo.create_model("slim_resnet20", features_only=True).eval()
    with features.router.replay(dict.fromkeys(features.router.gates, 1)):
        assert [each.shape[1] for each in features(x)] == [8, 16, 32]


@pytest.mark.parametrize("width", [0.3, 50, "0.5", None, True, float("nan")])
def test_a_wrong_width_is_named(width):
    with pytest.raises(zoo.InputError, match=rf"has no width {width!r}: its widths are 0.25, 0.5, 0.75, 1$"):
        zoo.create_model("slim_fashion").route(width=width)


@pytest.mark.parametrize(
    ("widths", "message"),
    [([], "at least 1"), ([0.5, 0], r"widths\[1\] must .* not 0"), ([1, 1.0], "twice"), ("half", "not 'half'")],
)
def test_wrong_widths_are_named(widths, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model("slim_resnet20", widths=widths)


@pytest.mark.parametrize("name", ["slim_fashion", "proxyless_fashion_supernet"])
def test_images_of_another_shape_are_refused_though_a_slice_would_fit_them(name):
    model = zoo.create_model(name, in_chans=3).eval()
    for route in model.router.sandwich(0):
        for shape, message in (((1, 28), "3 channels, not 1"), ((3, 24), "28 px"), ((3, 56), "28 px")):
            with model.router.replay(route), pytest.raises(zoo.InputError, match=message):
                model(torch.zeros(1, *shape, shape[-1]))
