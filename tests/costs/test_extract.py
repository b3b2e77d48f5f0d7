"""`zoo.extract` and `zoo.recalibrate`, against the routed model under `replay`."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, TensorDataset

import router
import zoo
from router.gate_base import named_gates
from tests.costs.models import MODELS, call, every_route
from tests.models.helpers import stir

SPACE = {"widths": [4, 8], "depths": [2, 2], "strides": [1, 2], "kernels": [3, 5], "expansions": [2], "head": 8}
SPACE |= {"stem": 4, "first": 4, "image_size": 16}
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
ZOO = {
    "cifar": lambda: zoo.create_model("sd_resnet20"),
    "resnet": lambda: zoo.create_model("timm/test_resnet", drop_rate=0.5),
    "vit": lambda: zoo.create_model("timm/test_vit", drop_rate=0.5, image_size=32),
    "resnet backbone": lambda: zoo.create_model("timm/test_resnet", drop_rate=0.5, features_only=True),
    "backbone": lambda: zoo.create_model("proxyless", space=SPACE, features_only=True),
    "sliced backbone": lambda: zoo.create_model("proxyless", space=SPACE, share_weights=True, features_only=True),
}


def replayed(model, route, example):
    with torch.no_grad(), model.router.replay(route):
        return call(model.eval(), example)


def is_plain(network):
    torch.save(network, saved := io.BytesIO())
    return not named_gates(network) and not hasattr(network, "router") and b"router.engine" not in saved.getvalue()


@pytest.mark.parametrize("name", MODELS)
def test_every_route_is_the_model_under_replay_with_weights_of_its_own(name):
    model, example = MODELS[name]()
    keys = list(stir(router.attach(model)).state_dict())
    for route in every_route(model)[:: 3 if name == "transformer" else 1]:
        network = zoo.extract(model, route).eval()
        torch.testing.assert_close(call(network, example), replayed(model, route, example), rtol=0, atol=0)
        assert is_plain(network) and not any("stream" in key or "logits" in key for key in network.state_dict())
        assert not {p.data_ptr() for p in network.parameters() if p.numel()} & {
            p.data_ptr() for p in model.parameters()
        }
        network.load_state_dict(network.state_dict())
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("name", ZOO)
def test_a_zoo_model_scripts_and_keeps_its_feature_levels(name):
    model = stir(ZOO[name]())
    route = {gate: (-1 - at) % each.num_branches for at, (gate, each) in enumerate(model.router.gates.items())}
    network, wanted = zoo.extract(model, route).eval(), replayed(model, route, IMAGES)
    assert is_plain(network) and sum(map(torch.numel, network.parameters())) < sum(map(torch.numel, model.parameters()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for form in (network, pickle.loads(pickle.dumps(network)), torch.jit.script(network)):
            torch.testing.assert_close(form(IMAGES), wanted)
    if "backbone" in name:
        assert network.feature_info.channels() == [level.shape[1] for level in wanted]


def test_a_network_scripts_exports_and_quantizes():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, x = MODELS["nested"]()
    route = {"1": 1, "1.candidates.0.1": 0, "1.candidates.1": 1, "2": 0}
    network, wanted = zoo.extract(stir(router.attach(model)), route).eval(), replayed(model, route, x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(torch.jit.script(network)(x), wanted)
        torch.testing.assert_close(torch.export.export(network, (x,)).module()(x), wanted)
        observed = quantize_fx.prepare_fx(network, get_default_qconfig_mapping(), (x,))
        observed(x)
        quantized = quantize_fx.convert_fx(observed)
    assert any("quantized" in type(module).__module__ for module in quantized.modules())
    torch.testing.assert_close(quantized(x), wanted, rtol=0, atol=0.1 * float(wanted.abs().max()))


def to_gelu(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.ReLU | nn.ReLU6):
                setattr(parent, name, nn.GELU())
    return model


@pytest.mark.parametrize("share_weights", [False, True])
def test_edits_and_hooks_of_a_supernet_survive(share_weights):
    model = to_gelu(stir(zoo.create_model("proxyless", space=SPACE, share_weights=share_weights)))
    model.blocks[2].register_forward_hook(lambda *call: call[-1] * 2)
    model.head.bn.eps = 0.5
    route = dict.fromkeys(model.router.gates, 0)
    for network in (zoo.extract(model, route), model.export()):
        torch.testing.assert_close(network.eval()(IMAGES), replayed(model, route, IMAGES).logits)


def test_a_wrapper_is_looked_through_and_a_wrong_route_is_named():
    model, _ = MODELS["strided"]()
    wrapped = torch.optim.swa_utils.AveragedModel(router.attach(model))
    assert type(zoo.extract(wrapped, {"0": 2, "1": 2, "2": 2})[0]) is nn.AvgPool1d
    for route, message in [({"0": 0}, "no entry for gate '1'"), ({"7": 0}, "'7', which is no gate"), ([0], "maps")]:
        with pytest.raises(zoo.InputError, match=message):
            zoo.extract(model, route)
    with pytest.raises(zoo.InputError, match="takes 0 to 2, not 3"):
        zoo.extract(model, {"0": 3, "1": 0, "2": 0})


def test_a_gate_with_a_forward_of_its_own_is_refused():
    class Doubled(router.Choice):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(zoo.InputError, match="forward of its own"):
        zoo.extract(nn.Sequential(Doubled([nn.ReLU()])), {"0": 0})


def test_recalibration_takes_any_form_of_batches_and_changes_only_the_statistics():
    network = stir(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4), nn.BatchNorm1d(4)))
    x, wanted = torch.randn(12, 4), copy.deepcopy(network)
    update_bn(x.split(4), wanted)
    loader = DataLoader(TensorDataset(x, torch.zeros(12)), 4)
    for inputs in (x.split(4), loader, [{"input": part} for part in x.split(4)], ((part, 0) for part in x.split(4))):
        zoo.recalibrate(twin := copy.deepcopy(network).eval(), inputs)
        for at in (1, 4):
            torch.testing.assert_close(twin[at].running_mean, wanted[at].running_mean)
            torch.testing.assert_close(twin[at].running_var, wanted[at].running_var)
        assert not any(module.training for module in twin.modules()) and twin[1].momentum == 0.1
    for inputs in (x, x.split(10)):  # A short last batch counts for less.
        zoo.recalibrate(network, inputs)
        torch.testing.assert_close(network[1].running_mean, network[0](x).mean(0))


def test_recalibration_under_replay_leaves_idle_layers_alone_and_a_failure_leaves_all():
    model, x = MODELS["strided"]()
    before, route = copy.deepcopy(stir(router.attach(model)).state_dict()), {"0": 1, "1": 2, "2": 0}
    for inputs, error in (([], zoo.InputError), ([x, x[:, :1]], RuntimeError)):
        with pytest.raises(error):
            zoo.recalibrate(model, inputs)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    zoo.recalibrate(network := zoo.extract(model, route), x)
    with model.router.replay(route):
        zoo.recalibrate(model, x)
    torch.testing.assert_close(zoo.extract(model, route).state_dict(), network.state_dict())
    assert torch.equal(model[0].candidates[0][1].running_var, before["0.candidates.0.1.running_var"])
