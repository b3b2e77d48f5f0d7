"""The supernet, its costs and losses, and the networks that it exports."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import router
import zoo
from tests.models.helpers import cost_of, rows_of
from tests.ranks import run_ranks

SPACE = zoo.Space(widths=[8, 12], depths=[2, 2], strides=[1, 2], kernels=[3, 5], expansions=[2, 3], stem=8, head=16)


def supernet(**options):
    torch.manual_seed(0)
    model = zoo.create_model("proxyless", num_classes=5, space=SPACE, image_size=16, **options).double()
    with torch.no_grad():
        for choice in model.gates().values():
            choice.logits.normal_()
    return model


def paths(model):
    return [list(path) for path in itertools.product(*(range(len(row)) for row in rows_of(model)))]


def probability(model, path):
    choices = model.gates().values()
    return math.prod(float(c.logits.detach().softmax(0)[way]) for c, way in zip(choices, path, strict=True))


@pytest.fixture
def images():
    return torch.randn(4, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def test_the_papers_space_has_its_choices_candidates_and_weights():
    with torch.device("meta"):
        model = zoo.create_model("proxyless")
    labels = list(model.labels().values())
    assert len(labels) == 21
    assert labels[1] == ["k3e3", "k3e6", "k5e3", "k5e6", "k7e3", "k7e6", "zero"]
    assert labels[0] == labels[1][:6]
    assert sum(p.numel() for name, p in model.named_parameters() if not name.endswith("logits")) == 16_034_168


def test_the_small_space_has_at_least_eight_choices_of_the_same_seven_candidates():
    labels = list(zoo.create_model("proxyless", space="small").labels().values())
    assert labels.count(["k3e3", "k3e6", "k5e3", "k5e6", "k7e3", "k7e6", "zero"]) >= 8


def test_a_paths_cost_is_the_macs_that_pytorch_counts(images):
    model = supernet()
    for path in random.Random(0).sample(paths(model), 5):
        with FlopCounterMode(display=False) as counter:
            model.subnet(path).eval()(images[:1])
        assert cost_of(model, path) == pytest.approx(counter.get_total_flops() / 2e6)
    by_formula = rows_of(model), model.cost_range()
    model.price(None)
    assert (rows_of(model), model.cost_range()) == by_formula


def test_latency_is_the_mean_cost_over_all_paths(images):
    model = supernet()
    output = model(images)
    mean = sum(probability(model, path) * cost_of(model, path) for path in paths(model))
    assert output._fields == ("logits", "latency", "latency_loss")
    assert (model.cost_unit, float(output.latency_loss.detach())) == ("MMACs", 0)
    assert float(output.latency.detach()) == pytest.approx(mean)


@pytest.mark.parametrize("loss", ["budget", "linear", "log"])
def test_the_latency_gradient_matches_finite_differences(loss, images):
    model = supernet()
    model.cost_table = replace(model.cost_table, fixed=2e6)  # The log loss needs costs above 1.
    model.steer(model.cost_range()[0] * 1.001, loss)
    with model.router.phase("architecture"):
        model(images).latency_loss.backward()
    for choice in model.gates().values():
        for way in range(len(choice.logits)):
            values = []
            for shift in (1e-5, -2e-5, 1e-5):
                with torch.no_grad():
                    choice.logits[way] += shift
                    values.append(float(model(images).latency_loss))
            assert float(choice.logits.grad[way]) == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-3, abs=1e-9)
        assert choice.logits.grad.abs().max() > 1e-7


def test_the_papers_two_losses_follow_their_formulas(images):
    model, task = supernet(), torch.tensor(1.7)
    model.cost_table = replace(model.cost_table, fixed=2e6)
    with torch.no_grad():
        model.steer(3, "linear")
        cost = float(model(images).latency)
        assert float(model.total_loss(task, model(images))) == pytest.approx(1.7 + 0.1 * (cost - 3) / 3)
        model.steer(3, "log")
        wanted = 0.2 * 1.7 * (math.log(cost) / math.log(3)) ** 0.3
        assert float(model.total_loss(task, model(images))) == pytest.approx(wanted)


def test_an_architecture_step_computes_no_weight_gradient(images):
    model = supernet(target_ms=0.15)
    with model.router.phase("architecture"):
        output = model(images)
        (output.logits.square().mean() + output.latency_loss).backward()
    assert all((p.grad is not None) == name.endswith("logits") for name, p in model.named_parameters())


def test_export_finds_the_best_route_within_each_budget():
    model = supernet()
    every = [(probability(model, path), cost_of(model, path), path) for path in paths(model)]
    for budget in sorted({cost for _, cost, _ in every})[::7]:  # Each is met exactly by some network.
        wanted = max(entry for entry in every if entry[1] <= budget)[2]
        assert list(model.best_route(budget).values()) == wanted
    assert model.export(budget).architecture == SPACE.architecture(wanted)
    assert model.export().architecture == SPACE.architecture(max(every)[2])


def test_an_export_is_plain_and_gives_the_supernets_logits_on_its_path(images):
    model = supernet()
    for _ in range(10):  # Moves the BatchNorm statistics.
        model(images)
    budget = sum(model.cost_range()) / 2.5
    network = model.export(budget).eval()
    with model.router.replay(model.best_route(budget)):
        assert torch.equal(network(images), model.eval()(images).logits)
    assert not hasattr(network, "router")
    assert not any(isinstance(module, router.Choice) for module in network.modules())
    assert not {p.data_ptr() for p in network.parameters()} & {p.data_ptr() for p in model.parameters()}


@pytest.mark.parametrize("budget", [1e-6, 0, -1, math.nan, "2"])
def test_a_budget_that_no_network_meets_is_refused(budget):
    with pytest.raises(zoo.InputError, match=r"below the cheapest|positive number"):
        supernet().export(budget)


def test_all_paths_of_an_aligned_supernet_start_as_one_function_and_can_learn(images):
    model = supernet()
    model.init_paths_equal()
    outputs = [model(images).logits for _ in range(12)]
    for output in outputs[1:]:
        torch.testing.assert_close(output, outputs[0])
    network = model.subnet([3] * 4)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        network(images).square().mean().backward()
        optimizer.step()
    assert all(p.grad.ne(0).double().mean() > 0.9 for p in network.parameters() if p.ndim == 4)


def test_a_space_reads_from_a_file_as_people_save_it(tmp_path):
    text = "\ufeffWidths: [8, 12]\ndepths: [2, 2]\nstrides: [1, 2]  # two stages\nkernels: [3, 5]\nexpansions: [2, 3]\n"
    (tmp_path / "space.yaml").write_bytes((text + "stem: 8\nhead: 16\n").replace("\n", "\r\n").encode())
    assert zoo.create_model("proxyless", space=tmp_path / "space.yaml").space == SPACE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depths": [10**6, 1]}, "depths"),
        ({"kernels": [4]}, "odd"),
        ({"strides": [1]}, "one entry for each stage"),
        ({"kernals": [3]}, "kernels"),
        ({"widths": None}, "widths is missing"),
        ({"version": 3}, "upgrade"),
    ],
)
def test_a_wrong_space_is_refused_naming_the_field(change, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model("proxyless", space=SPACE.to_dict() | change)


def reads_in_stock_weight_steps():
    model = supernet()
    wrapped, reads = torch.nn.parallel.DistributedDataParallel(model, static_graph=True), []
    for _ in range(3):
        model.zero_grad()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            wrapped(torch.randn(4, 3, 16, 16).double()).logits.sum().backward()
        reads.append({event.name for event in profiler.events()} & {"aten::any", "aten::zeros_like"})
    return reads


def test_under_stock_ddp_a_loss_that_ignores_the_latency_neither_makes_nor_reads_idle_gradients():
    assert run_ranks(reads_in_stock_weight_steps) == [[{"aten::zeros_like"}, set(), set()]] * 2


def test_a_network_that_starts_small_has_silent_branches_and_3x3_kernels_that_can_grow(images):
    network = supernet().subnet([2] * 4)
    network.start_small()
    x, block = torch.randn(2, 8, 4, 4, dtype=torch.float64), network.blocks[2]
    assert torch.equal(block(x), x)
    kernel = network.blocks[1].depthwise.conv.weight
    assert kernel[0, 0].ne(0).sum(1).tolist() == [0, 3, 3, 3, 0]
    network(images).square().mean().backward()
    assert kernel.grad[:, 0, 0, 0].any()


def test_softening_keeps_the_best_route_of_every_budget():
    torch.manual_seed(0)
    model = zoo.create_model("proxyless", space="small", num_classes=10)
    for choice in model.gates().values():
        choice.logits.data.normal_(std=300)
    budgets = torch.linspace(*model.cost_range(), 10)[1:-1].tolist()
    before = [model.best_route(budget) for budget in budgets]
    model.start_search(trained=True)
    assert [model.best_route(budget) for budget in budgets] == before
    assert all(choice.logits.softmax(0).min() > 0.05 for choice in model.gates().values())
