"""The benchmarks run, on toy sizes. No time is asserted."""

import json
import re
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

import zoo
import zoo.cli
from benchmarks import checkpoint_memory, latency_prediction, nas_bench_macro, race, search_quality, stochastic_depth
from benchmarks.speed import trainer
from tests.scripts import torchrun
from tests.training.jobs import SPACE, write_shapes

# After `unfreeze`, each collection would walk all that the fork server imported: as long as the benchmark itself.
SPEED = """
import gc
from benchmarks.speed import __main__ as speed, sharded
gc.unfreeze, sharded.LAYERS = lambda: None, 3
speed.main()
"""


def test_the_speed_benchmark_runs_every_contender(tmp_path):
    sizes = ["--tiny", "--steps", 2, "--batch-size", 2, "--image-size", 32]
    printed = torchrun("-c", SPEED, *sizes, "--json", tmp_path / "ratios.json", timeout=280).stdout
    ratios = json.loads((tmp_path / "ratios.json").read_text())
    assert printed.count("###") - 1 == len(ratios) == 12
    assert len(ratios["weights"]) == 6
    assert f"take {ratios['trainer']:.1%} of its steps" in printed


def test_the_trainers_share_leaves_out_validation_and_saving_and_needs_every_timer():
    seconds = {"run": 20, "_validate": 7, "save": 3, "accumulate": 5, "losses": 1, "step": 2}
    assert trainer.useful_share(seconds) == 0.8
    del seconds["step"]
    with pytest.raises(KeyError):
        trainer.useful_share(seconds)


def test_the_search_benchmark_sets_its_budget_by_the_best_rival(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("zoo.job.recipe._MOST_EPOCHS", 2)
    monkeypatch.setattr(search_quality.subprocess, "run", lambda command, **_: zoo.cli.main(command[3:]))
    flags = [write_shapes(tmp_path), "--per-class", 25, "--rivals", "16p 32 max", "--latency", 3, "--seeds", 0]
    search_quality.main([str(flag) for flag in [*flags, "--flags", "--nproc", 1, "--workers", 0]])
    printed = capsys.readouterr().out
    assert re.search(r"Rival: 16p 32 max, with(out)? flips. Budget: [\d.]+ ms", printed)
    assert re.findall(r"(?m)^(\w+): [\d.]+%$", printed) == list(search_quality.KINDS)


def test_the_race_benchmark_trains_every_network_for_the_truth(tmp_path, capsys):
    race.main([str(write_shapes(tmp_path)), "--networks", "2", "--epochs", "1"])
    assert len(re.findall(r"(pick|best|largest): \d.* (max|avg|flat), [\d.]+%", capsys.readouterr().out)) == 3


def test_nas_bench_macro_is_rebuilt_with_its_published_sizes():
    costs = zoo.price(model := nas_bench_macro.build(0), torch.zeros(1, 3, 32, 32))
    assert [costs(dict.fromkeys(costs.options, pick)) for pick in range(3)] == [7713280, 53246464, 105660928]
    unused = sum(p.numel() for choice in model[1:-1] for p in [choice.logits, *choice.candidates[::2].parameters()])
    assert sum(parameter.numel() for parameter in model.parameters()) - unused == 1588874


def test_nas_bench_macro_judges_a_search_by_the_table(tmp_path, capsys):
    costs = zoo.price(nas_bench_macro.build(0), torch.zeros(1, 3, 32, 32))
    routes = {
        "".join(picks): dict(zip(costs.options, map(int, picks), strict=True)) for picks in product("012", repeat=8)
    }
    table = {name: {"flops": costs(route), "mean_acc": 90 - name.count("0")} for name, route in routes.items()}
    (tmp_path / "table.json").write_text(json.dumps(table))
    pixels = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        (folder := tmp_path / "data" / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    flags = [tmp_path / "table.json", tmp_path / "data", "--estimators", "full", "--budgets", 20, "--seeds", 0]
    nas_bench_macro.main([*map(str, flags), "--epochs=1", "--batch-size=2"])
    found, gap = re.search(r"full, 20 MMACs, seed 0: (\d{8}), (\S+) below", printed := capsys.readouterr().out).groups()
    best = max(row["mean_acc"] for row in table.values() if row["flops"] <= 20e6)
    assert float(gap) == best - table[found]["mean_acc"] and f"full | {gap} | {gap}" in printed


def test_the_latency_benchmark_compares_fresh_networks(capsys):
    latency_prediction.main(["--space", SPACE, "--image-size", "12", "--networks", "6", "--seconds", "0"])
    pattern = r"random: 6 networks.*cheapest: 1 .*found: 2 .*alone: bias [-+]\d.*mean error \d.*rank correlation"
    assert re.search(pattern, capsys.readouterr().out, re.DOTALL)


def test_the_memory_and_depth_benchmarks_measure_each_way():
    plain, *checkpointed = checkpoint_memory.measure("sd_resnet20", 8, 32, "weights", torch.device("cpu"))
    assert 0 < max(checkpointed) < plain
    assert stochastic_depth.step_times("test_resnet", {}, (2, 3, 32, 32), 1).keys() == {*stochastic_depth.WAYS}
