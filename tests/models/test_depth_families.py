"""Each block rule against the library's own block, with its random mask replaced by a chosen factor."""

import copy
from collections import defaultdict

import pytest
import timm
import torch
from timm.layers import DropPath
from torchvision.ops import StochasticDepth

import router
import zoo
from scripts.meta_device import meta_device
from tests.models.families import NAMES, TIMM, stock_model
from tests.models.helpers import predict, stir
from zoo.depth import per_sample, rules

# These cannot give each of their branches a subset of its own.
ONE_SUBSET = ("ParallelThingsBlock", "SplitTransposeBlock")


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


@pytest.mark.parametrize("name", NAMES)
def test_skipping_equals_the_librarys_masking(name, monkeypatch):
    side = 224 if name == "efficientformer_l1" else 64  # Its attention has a fixed size.
    stock, x = stir(stock_model(name)).double(), torch.randn(2, 3, side, side).double()
    for layer in stock.modules():
        if isinstance(layer, torch.nn.Dropout):  # Some position encodings always have one.
            layer.p = 0
        if isinstance(layer, DropPath):  # MobileViTv2 also masks blocks that have no shortcut.
            layer.drop_prob = 0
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
    _check_per_sample(model, stock, torch.cat([x, x[:1].flip(-1)]), masks, monkeypatch)


def _check_per_sample(model, stock, x, masks, monkeypatch):
    """The library's masks are made to keep the samples that we drew. BatchNorm is frozen, since ours sees fewer."""
    draw, subsets, running, calls = per_sample.draw_subset, defaultdict(list), [], defaultdict(int)

    def recorded(*args):
        kept, others = draw(*args)
        subsets[running[-1]].append(kept)
        return kept, others

    def masked(gate, mask, inputs, y):
        y = inputs[0] if isinstance(mask, DropPath | StochasticDepth) else y
        kept = subsets[gate][min(calls[gate], len(subsets[gate]) - 1)]
        calls[gate] += 1
        factors = torch.zeros(len(x)).double().index_fill(0, kept, 1 / 0.7).repeat_interleave(len(y) // len(x))
        return y * factors.view(-1, *[1] * (y.ndim - 1))

    model.load_state_dict(stock.state_dict())  # Skipping has left its running statistics behind.
    monkeypatch.setattr(per_sample, "draw_subset", recorded)
    zoo.add_stochastic_depth(model, [0.3 * bool(found) for found in masks.values()], per_sample=True)
    for gate, found in masks.items():
        model.get_submodule(gate).register_forward_hook(lambda *_, gate=gate: running.append(gate))
        for mask in found:
            mask.register_forward_hook(lambda *args, gate=gate: masked(gate, *args))
    for layer in [*model.modules(), *stock.modules()]:
        if hasattr(layer, "running_mean"):
            layer.train, layer.training = lambda _mode: None, False
    torch.testing.assert_close(_step(model, x), _step(stock, x))
    for (key, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert ours.grad is theirs.grad is None or torch.allclose(ours.grad, theirs.grad, rtol=1e-6, atol=1e-8), key
    for gate, count in calls.items():
        block = type(model.get_submodule(gate.rpartition(".")[0])).__name__
        assert len(subsets[gate]) == (1 if block in ONE_SUBSET else count), gate


def _parameters(part):
    return part.parameters() if isinstance(part, torch.nn.Module) else [part]


def test_a_block_from_an_older_timm_is_refused_with_advice_to_upgrade():
    model = stock_model("res2net50_26w_4s")
    vars(model.layer1[0]).pop("drop_path", None)
    with pytest.raises(zoo.InputError, match=r"Bottle2neck has no attribute drop_path.*upgrade timm"):
        zoo.add_stochastic_depth(model, 0.1)


def test_the_models_above_hold_every_block_type_that_has_a_rule():
    names = [name for name in NAMES if name not in TIMM or timm.is_model(name)]
    models = [stock_model(name) for name in names if name.startswith("regnet")]  # Older ones need real tensors.
    with meta_device():
        models += [stock_model(name) for name in names if not name.startswith("regnet")]
    converted = [zoo.add_stochastic_depth(model, 0.1) for model in models]
    blocks = [module for model in converted for module in model.modules() if hasattr(module, "skip_gate")]
    never_dropped = (timm.models.cait.LayerScaleBlockClassAttn, timm.models.xcit.ClassAttentionBlock)
    tested = {next(cls for cls in type(block).__mro__ if cls in rules._RULES) for block in blocks}
    ruled = {cls for cls in rules._RULES if cls.__module__.startswith(("timm.", "torchvision."))}
    assert ruled - tested == set(never_dropped)
