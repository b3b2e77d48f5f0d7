"""Nothing here asserts a real time: how well a table predicts is `benchmarks/latency_prediction.py`."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import zoo
from tests.costs.test_files import SPACE, TIMES, costs
from zoo.cli import main
from zoo.costs import Setup, measure, open_table
from zoo.costs.calibration import calibrate
from zoo.costs.layers import key_of
from zoo.costs.setups import batch_for
from zoo.costs.timing import WARM_RUNS, interleave, summarise, waits_for_host
from zoo.models.layers import layers_of
from zoo.models.space import open_space
from zoo.supernets.proxyless import calibration_paths

PROFILE = ["profile", "--space", json.dumps(SPACE), "--image-size", "16", "--num-classes", "5", "--seconds", "0.05"]
SETUPS = [("cpu", "torch"), ("cpu", "onnxruntime")]


def supernet(space=SPACE):
    return zoo.create_model("proxyless", num_classes=5, space=space, image_size=16)


@pytest.mark.parametrize(("device", "runtime"), SETUPS)
def test_profile_records_every_layer_with_its_spread_setup_and_hardware(device, runtime, tmp_path):
    path = tmp_path / "table.json"
    flags = ["--device", device, "--runtime", runtime, "--batch-size", "3", "--threads", "1"]
    assert main([*PROFILE, *flags, "--output", str(path)]) == 0
    stored = json.loads(path.read_text())
    assert stored["layers"].keys() == TIMES.keys()
    assert len(set(stored["layers"].values())) > 1
    assert stored["setup"] == {"device": device, "runtime": runtime, "batch_size": 3, "threads": 1}
    assert {"cpu", runtime} <= stored["hardware"].keys()
    assert stored["error"] >= 0 and stored["spread"] >= 0
    assert open_table(path).to_dict() == stored
    assert [len(row) for row in costs(path)[1]] == [2, 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "exists"),
        (["--force", "--device", "cuda:99"], "cannot time on cuda:99"),
        (["--force", "--threads", "0"], "threads"),
        (["--force", "--runtime", "onnxruntime", "--device", "cuda"], "CPU only"),
    ],
)
def test_a_refused_profile_keeps_the_table_that_was_there(flags, message, tmp_path, capsys):
    (path := tmp_path / "table.json").write_text("mine")
    assert main([*PROFILE, "--output", str(path), *flags]) == 2
    assert message in capsys.readouterr().err
    assert path.read_text() == "mine"


def test_timing_leaves_the_process_and_the_model_as_they_were():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    priced, state, threads = supernet(), torch.get_rng_state(), torch.get_num_threads()
    priced.price(Setup(), seconds=0)
    seen = set()
    interleave(
        lambda _: [(None, [("step", lambda _: seen.add(torch.get_num_threads()))])], Setup(threads=threads + 1), 0
    )
    assert seen == {threads + 1}
    assert measure(model, (3, 8, 8), seconds=0) > 0
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
    assert model.training
    assert model[1].num_batches_tracked == 0


def test_repeats_follow_a_warm_up_and_come_in_changing_orders():
    calls = []
    chains = [(None, [(name, lambda _, name=name: calls.append(name))]) for name in "abcde"]
    names = [name for name, _ in interleave(lambda _: chains, Setup(), 0)]
    rounds = [tuple(names[at : at + 5]) for at in range(0, len(names), 5)]
    assert all(sorted(one) == list("abcde") for one in rounds)
    assert len(set(rounds)) > 1
    assert calls[:5] == list("abcde")
    assert len(calls) == 5 + (WARM_RUNS + 1) * len(names)


def test_a_long_network_is_warmed_only_once(monkeypatch):
    runs = []
    monkeypatch.setattr("zoo.costs.timing._times", lambda chain, _: runs.append(1) or [50.0])
    samples = interleave(lambda _: [(None, [("long", None)])], Setup(), 0)
    assert len(runs) == 1 + 2 * len(samples)


def test_slow_spells_of_the_machine_bias_no_candidate():
    truth, draws, samples = {name: 1 + name / 4 for name in range(12)}, random.Random(0), []
    for _ in range(30):
        for name in draws.sample(list(truth), len(truth)):
            slow = len(samples) // 25 % 2
            samples.append((name, truth[name] * (1 + slow) * draws.uniform(1, 1.01)))
    found = summarise(samples)
    assert {name: entry.ms for name, entry in found.items()} == pytest.approx(truth, rel=0.02)
    medians = {name: np.median([ms for who, ms in samples if who == name]) for name in truth}
    assert medians != pytest.approx(truth, rel=0.2)  # The plain statistic is fooled by the same samples.


def test_calibration_predicts_networks_that_it_did_not_see():
    draws = random.Random(0)
    networks = [[draws.uniform(0.1, 2) for _ in range(draws.randint(4, 20))] for _ in range(40)]
    wholes = [0.8 * sum(times) + 0.1 * len(times) + 2 for times in networks]
    fit = calibrate(networks[:16], wholes[:16])
    predicted = [fit.scale * sum(times) + fit.per_layer * len(times) + fit.overhead for times in networks[16:]]
    assert predicted == pytest.approx(wholes[16:], rel=0.02)
    assert fit.error < 0.01


def test_each_layer_gets_its_own_time_from_a_scripted_clock(monkeypatch):
    model = supernet()
    networks = [layers_of(model.space.architecture(path), 16, 3, 5) for path in calibration_paths(model.space)]
    times = TIMES | {at: sum(TIMES[key_of(layer)] for layer in layers) for at, layers in enumerate(networks)}
    monkeypatch.setattr("zoo.costs.timing._times", lambda chain, _: [times[name] for name, _ in chain[1]])
    model.price(Setup(), seconds=0)
    assert model.cost_table.layers == pytest.approx(TIMES, rel=1e-4) and model.cost_table.spread == 0


def test_a_gpu_is_timed_on_more_images_the_smaller_they_are():
    assert [batch_for("cuda", size) for size in (512, 224, 112, 64, 28)] == [64, 64, 256, 512, 1024]
    assert batch_for("cpu", 28) == 1


def test_kernels_are_chosen_as_in_training(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    seen = set()
    interleave(lambda _: [(None, [("step", lambda _: seen.add(torch.backends.cudnn.benchmark))])], Setup(), 0)
    assert (seen, torch.backends.cudnn.benchmark) == ({True}, False)


@pytest.mark.parametrize(("kernel_ms", "waits"), [(0.2, True), (3, False)])
def test_a_gpu_that_outruns_its_launches_is_noticed(kernel_ms, waits, monkeypatch):
    clock = {"host": 0.0, "gpu": 0.0}

    def launch(_):
        clock["host"] += 1e-3
        clock["gpu"] = max(clock.values()) + kernel_ms * 1e-3

    monkeypatch.setattr("zoo.costs.timing.time", SimpleNamespace(perf_counter=lambda: clock["host"]))
    monkeypatch.setattr("zoo.costs.timing.usable_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: clock.update(host=max(clock.values())))
    assert waits_for_host((None, [(index, launch) for index in range(10)]), Setup()) == waits


def test_no_term_of_a_fit_is_negative_where_deep_networks_are_slower_than_their_sum():
    draws = random.Random(0)
    networks = [[draws.uniform(0.05, 0.2) for _ in range(depth)] for depth in range(6, 22)]
    totals = [sum(times) ** 1.3 for times in networks]
    features = np.array([[sum(times), len(times), 1] for times in networks])
    assert np.linalg.lstsq(features, np.array(totals), rcond=None)[0].min() < 0  # As a free fit would have it.
    fit = calibrate(networks, totals)
    assert fit.scale > 0 and fit.per_layer >= 0 and fit.overhead >= 0


def test_the_cost_of_timing_a_layer_alone_is_taken_out_and_the_cheapest_network_is_priced_right(monkeypatch):
    space = open_space(SPACE | {"depths": [6], "kernels": [3, 5, 7]})
    fitted = [layers_of(space.architecture(path), 16, 3, 5) for path in calibration_paths(space)]
    truth = {key_of(layer): 0.01 + layer.macs / 1e5 for layers in fitted for layer in layers}
    cheapest = layers_of(space.architecture([0, 3, 3, 3, 3, 3]), 16, 3, 5)
    assert cheapest in fitted

    def seconds(name):
        return sum(truth[key_of(layer)] for layer in fitted[name]) if isinstance(name, int) else truth[name] + 0.02

    monkeypatch.setattr("zoo.costs.timing._times", lambda chain, _: [seconds(name) for name, _ in chain[1]])
    (model := supernet(space)).price(Setup(), seconds=0)
    assert model.cost_table.fixed >= 0 and min(model.cost_table.layers.values()) > 0
    assert model.cost_range()[0] == pytest.approx(sum(truth[key_of(layer)] for layer in cheapest), rel=0.02)


def test_networks_that_outgrow_the_caches_are_not_underpriced():
    draws = random.Random(0)
    networks = [[draws.uniform(0.01, 0.05) * size for _ in range(9)] for size in range(1, 16)]
    fit = calibrate(networks, totals := [sum(times) ** 1.2 for times in networks])
    predicted = [(fit.scale * sum(times) + fit.per_layer * 9 + fit.overhead) ** fit.power for times in networks]
    assert predicted == pytest.approx(totals, rel=0.01)
    table = zoo.CostTable.additive("ms", {"a": [0, 1, 2], "b": [0, 1]}, 1, power=2)
    assert table.range() == (1, 16) and table.best({"a": [0, 1, 2], "b": [0, 0.5]}, 9) == {"a": 2, "b": 0}
    assert (
        table.expected({"a": torch.eye(3)[1], "b": torch.eye(2)[1]}) == 9 == table.mean({"a": [0, 1, 0], "b": [0, 1]})
    )
