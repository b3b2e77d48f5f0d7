"""`zoo.price`, against PyTorch's own counter on every route."""

import copy
import math
import pickle
import time

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import router
import zoo
from tests.costs.models import MODELS, call, every_route
from tests.models.helpers import macs
from zoo.costs import calibration, pricing, timing


def counted(model, example, route):
    model.eval().requires_grad_(False)
    with model.router.replay(route), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call(model, example)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("name", MODELS)
def test_macs_are_pytorchs_count_on_every_route_also_from_the_file(name):
    model, example = MODELS[name]()
    state, randomness = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    table = zoo.price(model, example)  # Not attached yet.
    assert model.training and torch.equal(randomness, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    routes, stored = every_route(router.attach(model)), zoo.CostTable.from_dict(table.to_dict())
    truth = [counted(model, example, route) for route in routes]
    assert [stored(route) for route in routes] == truth
    assert table(routes[-2]) == truth[-2] and table.range() == (min(truth), max(truth))
    even = {gate: torch.full((count,), 1 / count) for gate, count in table.options.items()}
    assert float(table.expected(even)) == pytest.approx(sum(truth) / len(truth))
    assert pickle.loads(pickle.dumps(table)) == table


def test_a_layer_that_depends_on_too_many_gates_is_still_right_for_the_route_returned(monkeypatch):
    monkeypatch.setattr(pricing, "MAX_COUNTED", 4)
    model, example = MODELS["transformer"]()
    table = zoo.price(router.attach(model), example)
    stored, merits = zoo.CostTable.from_dict(table.to_dict()), {g: range(n) for g, n in table.options.items()}
    truth = [counted(model, example, route) for route in every_route(model)]
    assert [stored(route) for route in every_route(model)] != truth  # The terms alone only approximate.
    assert table.range() == (min(truth), max(truth))
    for budget in sorted(set(truth))[::5]:
        best = table.best(merits, budget)
        assert table(best) == counted(model, example, best) <= budget
        larger = [best | {gate: best[gate] + 1} for gate in best if best[gate] + 1 < table.options[gate]]
        assert all(counted(model, example, route) > budget for route in larger)
    monkeypatch.setattr(pricing, "MAX_TIMED", 4)
    with pytest.raises(zoo.InputError, match=r"depends on the gates .*width.*macs"):
        zoo.price(model, example, "ms")


@pytest.mark.parametrize("name", ["nested", "gated"])
def test_parameters_are_those_of_the_extracted_network(name):
    model, example = MODELS[name]()
    table = zoo.CostTable.from_dict(zoo.price(router.attach(model), example, "parameters").to_dict())
    for route in every_route(model):
        assert table(route) == sum(weight.numel() for weight in zoo.extract(model, route).parameters())


def test_a_value_counts_only_the_parameters_that_it_uses():
    model, example = MODELS["transformer"]()
    table = zoo.price(model, example, "parameters")
    assert table.range()[1] == sum(weight.numel() for weight in model.parameters())
    # The embedding is sliced only after its lookup. Then one layer of width 4 with 6 hidden, and the head.
    assert table.range()[0] == 20 * 12 + 12 * 4 + 2 * 6 * 4 + 3 * 4 + 3


@pytest.mark.parametrize(("unit", "batch"), [("macs", 1), ("macs", 2), ("parameters", 1)])
def test_a_zoo_supernet_costs_what_its_extracted_networks_do(unit, batch):
    """This one pads every candidate's output to the widest, so it computes more than they do."""
    model = zoo.create_model("convnet_supernet", num_classes=3, layout="c8p c16 avg", image_size=8, seed=0)
    table = zoo.price(model, x := torch.zeros(batch, 3, 8, 8), unit)
    for route in [model.router.sample() for _ in range(4)]:
        network = zoo.extract(model, route).eval()
        assert table(route) == (macs(network, x) if unit == "macs" else sum(map(torch.numel, network.parameters())))


def test_recurrent_and_attention_layers_are_counted():
    class First(nn.Module):
        def __init__(self, layer, copies):
            super().__init__()
            self.layer, self.copies = layer, copies

        def forward(self, x):
            return self.layer(*[x] * self.copies)[0]

    choice = router.Choice([First(nn.LSTM(8, 8), 1), First(nn.MultiheadAttention(8, 2), 3)])
    table = zoo.price(choice, torch.randn(5, 1, 8))
    assert [table({"": pick}) for pick in (0, 1)] == [5 * 4 * 8 * 16, 5 * 4 * 64 + 2 * 25 * 8]


def test_a_model_whose_costs_add_up_takes_few_forwards():
    model = nn.Sequential(*(router.Choice([nn.Linear(2, 2) for _ in range(4)]) for _ in range(20)))
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    zoo.price(model, torch.randn(1, 2))
    assert len(calls) <= 4 + 4


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
@pytest.mark.parametrize("name", MODELS)
def test_times_follow_the_work_of_each_piece(name, runtime, monkeypatch):
    """The steps really run, but the clock is scripted: a piece takes as long as it has MACs."""
    model, example = MODELS[name]()
    real_step, real_times, work = calibration._step, timing._times, {}

    def step(piece, setup, chained):
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            piece[0](*(x.clone() for x in piece[1]))
        work[made := real_step(piece, setup, chained)] = 1e-3 + counter.get_total_flops() / 2
        return made

    monkeypatch.setattr(calibration, "_step", step)
    monkeypatch.setattr(
        timing, "_times", lambda chain, device: real_times(chain, device) and [work[s] for _, s in chain[1]]
    )
    table = zoo.price(router.attach(model), example, "ms", runtime, seconds=0)
    assert (table.unit, table.setup.runtime) == ("ms", runtime)
    routes = every_route(model)
    assert [table(r) for r in routes] == pytest.approx([counted(model, example, r) for r in routes], rel=0.01, abs=0.1)


def test_a_candidate_that_is_slow_without_any_macs_is_priced_as_slow():
    class Slow(nn.Module):
        def forward(self, x):
            time.sleep(0.003)
            return x

    model = nn.Sequential(nn.Linear(4, 4), router.Choice([nn.Linear(4, 4), Slow()]))
    table = zoo.price(model, torch.randn(1, 4), "ms", seconds=0.03)
    assert table({"1": 1}) > 5 * table({"1": 0}) and math.isfinite(table.error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "flops"}, "unit must be one of macs, parameters, ms"),
        ({"runtime": "tensorrt"}, "runtime must be"),
        ({"example": torch.zeros(1, 3, 16)}, r"cannot take the example \(1x3x16\)"),
        ({"model": "resnet"}, "must be an nn.Module"),
    ],
)
def test_bad_input_is_named(options, message):
    model, example = MODELS["nested"]()
    with pytest.raises(zoo.InputError, match=message):
        zoo.price(**{"model": model, "example": example} | options)
