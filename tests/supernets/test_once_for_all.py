"""The Once-for-All supernets, against the authors' figures and against a reference that really skips."""

import copy
import json
import pickle
import re
import runpy
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.distributed as dist
from torch import nn

import router
import zoo
from tests.models.helpers import macs
from tests.ranks import run_cases
from tests.supernets import ofa_reference as reference
from zoo.costs.onnx_graph import direct_onnx
from zoo.pretrained.authors_keys import from_authors_keys
from zoo.pretrained.weights import load_weights

SHARED = Path(__file__).parents[3] / "shared"
# The authors' counts: the supernet's parameters, and the MACs of its smallest and largest network at 224 px.
SIZES = {
    "ofa_mbv3_w10": (7_678_880, 121_278_672, 566_170_656),
    "ofa_mbv3_w12": (10_715_752, 193_078_200, 843_101_040),
    "ofa_proxyless_w13": (7_956_882, 265_526_256, 1_004_908_032),
}


def tiny(**options):
    options = {"architecture": reference.ARCHITECTURE, "depths": reference.DEPTHS, "image_size": 16} | options
    return zoo.create_model("once_for_all", num_classes=3, seed=0, **options)


def loaded():
    load_weights(model := tiny().double(), reference.weights(), "the reference")
    return model


def images(seed=0):
    return torch.randn(4, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def on_route(model, route, x):
    with model.router.replay(route), torch.no_grad():
        return model(x).logits


@pytest.mark.parametrize("name", SIZES)
def test_a_published_supernet_has_the_authors_sizes(name):
    with torch.device("meta"):
        model = zoo.create_model(name)
    assert (sum(map(torch.numel, model.parameters())), *model.cost_table.range()) == SIZES[name]


@pytest.mark.skipif(not (SHARED / "once-for-all").is_dir(), reason="the authors' figures are not in this repository")
@pytest.mark.parametrize("name", SIZES)
def test_each_subnet_gives_the_authors_logits_parameters_and_macs(name, tmp_path):
    expected = json.loads((SHARED / "once-for-all" / f"{name}.expected.json").read_text())
    fill = runpy.run_path(SHARED / "proxylessnas" / "fill.py")
    torch.save({"state_dict": fill["weights"](expected["shapes"])}, tmp_path / "theirs")
    model, x = zoo.create_model(name, weights=tmp_path / "theirs").eval(), fill["images"]()
    (tmp_path / "theirs").unlink()
    for subnet in expected["subnets"]:
        route = model.route(kernels=subnet["kernels"], expansions=subnet["expansions"], depths=subnet["depths"])
        torch.testing.assert_close(on_route(model, route, x)[:, :16], torch.tensor(subnet["logits"]), rtol=0, atol=2e-5)
        assert model.cost_table(route) == subnet["macs"]
    network = zoo.extract(model, route)
    torch.testing.assert_close(network(x)[:, :16], torch.tensor(subnet["logits"]), rtol=0, atol=2e-5)
    assert sum(map(torch.numel, network.parameters())) == subnet["parameters"]


@pytest.mark.parametrize("training", [False, True])
def test_any_route_and_its_extracted_network_equal_the_reference(training):
    model, weights = loaded().train(training), reference.weights()
    storages = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    for route in model.router.sandwich(random=3):
        expected = reference.logits(weights, images(), *reference.lists_of(route), training)
        assert route == model.route(*reference.lists_of(route))
        torch.testing.assert_close(on_route(model, route, images()), expected)
        torch.testing.assert_close((network := zoo.extract(model, route))(images()), expected)
        assert not storages & {tensor.untyped_storage().data_ptr() for tensor in network.state_dict().values()}


@pytest.mark.parametrize(
    ("pattern", "spelling"),
    [
        (r"^(blocks\.\d)\.conv\.", r"\1.mobile_inverted_conv."),
        (r"\.bn\.bn\.", ".bn."),
        (r"\.conv\.conv\.weight", ".conv.weight"),
        (r"(?<!\.bn)\.(bn|linear)\.(\w+)$", r".\1.\1.\2"),
        (r"(?<!\.conv)\.conv\.weight", ".conv.conv.weight"),
        (r"^", "module."),
    ],
)
def test_every_spelling_of_the_authors_keys_loads_alike(pattern, spelling, tmp_path):
    state = {re.sub(pattern, spelling, key): value for key, value in reference.weights().items()}
    assert state.keys() != reference.weights().keys()
    torch.save({"state_dict": state}, tmp_path / "theirs")
    torch.testing.assert_close(tiny(weights=tmp_path / "theirs").state_dict(), loaded().float().state_dict())


def train(wrapper, checkpointing, sandwich):
    model, theirs = loaded(), reference.weights()
    model.set_grad_checkpointing(checkpointing)
    stock = partial(nn.parallel.DistributedDataParallel, static_graph=wrapper == "static graph")
    ddp = (router.distribute if wrapper == "distribute" else stock)(model)
    ours = dict(model.named_parameters())
    twins = {key: p.requires_grad_() for key, p in from_authors_keys(theirs, model).items() if key in ours}
    optimizers = [torch.optim.SGD(w.values(), lr=0.02, momentum=0.9, weight_decay=0.1) for w in (ours, twins)]
    taken, idle = [], set()
    for step in range(2 if sandwich else 4):
        batches = [images(2 * step + rank)[:2, :, :12, :12] for rank in range(2)]
        routes = model.router.sandwich(random=1) if sandwich else [{}]
        for at, route in enumerate(routes, 1):
            with ddp.no_sync() if at < len(routes) else nullcontext(), model.router.replay(route, partial=True):
                ddp(batches[dist.get_rank()]).logits.sin().mean().backward()
            taken.append(lists := reference.lists_of(model.router.route))
            (sum(reference.logits(theirs, batch, *lists, True).sin().mean() for batch in batches) / 2).backward()
        idle |= (now := {key for key in ours if ours[key].grad is None})
        assert now == {key for key in ours if twins[key].grad is None}
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return taken, idle, max(float((ours[key] - twins[key]).detach().abs().max()) for key in ours)


def test_training_on_two_ranks_is_exact_under_both_backends():
    ways = [(w, *way) for w in ("distribute", "static graph") for way in ((True, False), (False, True))]
    cases = {way: partial(train, *way) for way in [*ways, ("stock", False, False)]}
    results = run_cases(cases)
    for case in cases:
        (taken, idle, error), (other_taken, _, other_error) = results[case]
        assert taken == other_taken and len(set(map(str, taken))) == 4
        assert case[2] or {"blocks.3.largest.expand.conv.weight", "blocks.1.transforms.5to3"} <= idle
        assert max(error, other_error) < 1e-9, case


def test_a_route_computes_only_its_own_network_and_its_kernels():
    model, x = loaded().eval(), images()[:1]
    for route in model.router.sandwich(random=3):
        (kernels, expansions, depths), transforms = reference.lists_of(route), 0
        for at in [*range(depths[0]), *range(3, 3 + depths[1])]:
            transforms += (16 if at > 3 else 8) * expansions[at] * {7: 0, 5: 25**2, 3: 25**2 + 9**2}[kernels[at]]
        assert macs(zoo.extract(model, route), x) == model.cost_table(route)
        assert macs(partial(on_route, model, route), x) == model.cost_table(route) + transforms
    assert model.cost_table.range() == tuple(map(model.cost_table, reversed(model.router.sandwich(random=0))))


def test_price_counts_its_networks_at_any_size_and_batch():
    model, x = tiny().eval(), torch.zeros(3, 3, 21, 21)
    counted, parameters = zoo.price(model, x), zoo.price(model, x, "parameters")
    for route in model.router.sandwich(random=1):
        network = zoo.extract(model, route)
        assert (counted(route), parameters(route)) == (macs(network, x), sum(map(torch.numel, network.parameters())))
    assert model.input_size == (3, 16, 16)


def test_it_survives_saving_and_copying_and_its_network_opens_as_a_plain_one(tmp_path):
    model, x = loaded().float().eval(), images().float()
    model.merits = {gate: [0.5, 2.0, -1.0] for gate in model.gates()}
    opened = zoo.create_model(zoo.save_model(model, tmp_path / "supernet")).eval()
    route = opened.best_route()
    assert route == model.route(5, 4, 2) and opened.merits == model.merits
    for other in (opened, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(on_route(other, route, x), on_route(model, route, x))
    for save in (zoo.save_model, zoo.save_proxylessnas):
        network = zoo.create_model(save(zoo.extract(model, route), tmp_path / save.__name__)).eval()
        torch.testing.assert_close(network(x), on_route(model, route, x))


def test_a_stored_supernet_opens_with_its_logits():
    folder = Path(__file__).with_name("once_for_all_v1")
    model, expected = zoo.create_model(folder).eval(), json.loads((folder / "logits.json").read_text())
    x = torch.linspace(-2, 2, 3 * 8 * 8).view(1, 3, 8, 8)
    found = [on_route(model, route, x)[0] for route in model.router.sandwich(random=0)]
    torch.testing.assert_close(torch.stack(found), torch.tensor(expected))


def test_a_network_is_written_to_onnx_without_the_slow_exporter():
    model, x = loaded().float().eval(), images().float()
    route = model.route([3, 5, 7, 5, 3, 7], [6, 3, 4, 3, 4, 6], [3, 2])
    session = onnxruntime.InferenceSession(direct_onnx(zoo.extract(model, route), [x[:1]], any_batch=True))
    (found,) = session.run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), on_route(model, route, x))


@pytest.mark.sweep
def test_every_size_of_every_block_is_compiled():
    model, used = tiny(architecture="stem4 k7e6c4s2 k7e6c4 k7e6c4 head4", depths=3), set()

    def backend(graph, _):
        return lambda *inputs: used.update(map(id, inputs)) or graph(*inputs)

    torch.compiler.reset()
    compiled, x = torch.compile(model, backend=backend), images().float()
    for size in ((7, 6), (7, 4), (7, 3), (3, 3)):  # More than the compiler keeps for one function.
        used.clear()
        torch.testing.assert_close(on_route(compiled, route := model.route(*size), x), on_route(model, route, x))
        assert {id(block.largest.project.conv.weight) for block in model.blocks} <= used


def test_timms_interface_works():
    model, x = loaded().eval(), images()
    assert torch.equal(model.forward_head(model.forward_features(x)), on_route(model, model.route(), x))
    backbone = tiny(features_only=True).double()
    assert [y.shape[1:] for y in backbone(x)] == [(8, 8, 8), (16, 4, 4)] and len(backbone.router.route) == 14
    before = model.cost_table.range()[1]
    model.reset_classifier(5)
    assert model(x).logits.shape == (4, 5) and model.cost_table.range()[1] == before + 2 * 12


def test_the_searcher_finds_a_planted_network_and_ignores_idle_blocks():
    model, planted = tiny(), ([5, 3, 3, 7, 3, 3], [3, 6, 3, 4, 3, 3], [2, 1])
    searcher = zoo.Searcher(model, model.cost_table, model.cost_table.range()[1], 60, prior=False)

    def loss():
        kernels, expansions, depths = reference.lists_of(searcher.route)
        running = [at for at in (0, 1, 3) if at % 3 < depths[at // 3]]
        wrong = sum((kernels[at] != planted[0][at]) + (expansions[at] != planted[1][at]) for at in running)
        return torch.tensor(1.0 + wrong + 2 * sum(a != b for a, b in zip(depths, planted[2], strict=True)))

    for _ in range(60):
        searcher.step(loss)
    assert zoo.extract(model, searcher.best()).architecture == zoo.extract(model, model.route(*planted)).architecture


def test_with_no_evidence_a_middling_budget_buys_depth_as_well_as_width():
    with torch.device("meta"):
        model = zoo.create_model("ofa_mbv3_w10")

    def blocks(prior):
        route = zoo.Searcher(model, model.cost_table, 300e6, 0, prior=prior).best()
        return sum(2 + pick for name, pick in route.items() if name.endswith("depth"))

    assert blocks(True) < 15 <= blocks(model.sizes()) < 20  # Of 10 to 20. The budget is 40% of the way up.
    assert sum(2 + pick for name, pick in model.best_route(300).items() if "depth" in name) == blocks(model.sizes())


def test_lists_may_be_arrays_and_a_short_stage_runs_all_its_blocks():
    with torch.device("meta"):
        model = zoo.create_model("ofa_proxyless_w13")
    assert model.route() == model.router.likeliest()
    assert model.route(np.full(21, 5), torch.full((21,), 4), (3, 3, 3, 3, 3, 1)) == model.route(5, 4, 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kernels": 4}, r"kernels\[0\] is 4, and must be one of 3, 5, 7"),
        ({"kernels": [3, 3, 3, 3, 9, 3]}, r"kernels\[4\] is 9"),
        ({"kernels": "357"}, r"kernels\[0\] is '357'"),
        ({"kernels": [3] * 5}, "kernels must be one value, or one for each of the 6 blocks; not 5"),
        ({"expansions": 5}, r"expansions\[0\] is 5, and must be one of 3, 4, 6"),
        ({"depths": [2, 4]}, r"depths\[1\] is 4, and must be one of 1, 2, 3"),
        ({"depths": [2, True]}, r"depths\[1\] is True"),
        ({"depths": [2, 2, 2]}, "depths must be one value, or one for each of the 2 stages"),
    ],
)
def test_a_wrong_kernel_expansion_or_depth_is_named(given, message):
    with pytest.raises(zoo.InputError, match=message):
        tiny().route(**given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": [3, 4]}, r"kernels\[1\] must be odd"),
        ({"kernels": []}, "kernels must have at least 1"),
        ({"expansions": [1, 3]}, "expansions must be above 1"),
        ({"depths": [0, 2]}, r"depths\[0\] must be"),
        ({"architecture": "stem8 k3e1c8 head8"}, "architecture: it has no block with an expansion ratio above 1"),
        ({"architecture": "stem8 k3e3c8 k3e1c8 head8"}, "k3e1c8s1 cannot be elastic"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(zoo.InputError, match=message):
        tiny(**options)


def test_a_wrong_weight_file_is_named_with_the_supernet_that_it_is_for(tmp_path):
    state = reference.weights()
    del state["blocks.2.conv.depth_conv.conv.5to3_matrix"]
    torch.save(state, tmp_path / "partial.pth")
    with pytest.raises(zoo.InputError, match=r"partial\.pth do not fit the model: blocks\.2\.transforms\.5to3 is miss"):
        tiny(weights=tmp_path / "partial.pth")
    torch.save(state | {"first_conv.conv.weight": torch.zeros(24, 3, 3, 3)}, tmp_path / "wider.pth")
    with pytest.raises(zoo.InputError, match=r"wider\.pth do not fit .* like those of the supernet ofa_mbv3_w12"):
        tiny(weights=tmp_path / "wider.pth")
