"""The benchmarks run, on toy sizes. No time is asserted."""

import json
import re
import subprocess
import sys

import pytest
import torch

import zoo
from benchmarks import checkpoint_memory, elastic, latency_prediction, nas_bench_macro, search_quality, stochastic_depth
from benchmarks.speed import trainer
from tests.training.jobs import ROOT, SPACE, write_shapes


def run(*words):
    return subprocess.check_output([sys.executable, "-m", *map(str, words)], cwd=ROOT, text=True, timeout=280)


def test_the_speed_benchmark_runs_every_contender(tmp_path):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=localhost", "--nproc-per-node=2"]
    sizes = ["--tiny", "--steps", 2, "--batch-size", 2, "--image-size", 32]
    printed = run(*launcher, "-m", "benchmarks.speed", *sizes, "--json", tmp_path / "ratios.json")
    ratios = json.loads((tmp_path / "ratios.json").read_text())
    assert printed.count("###") - 1 == len(ratios) == 12
    assert len(ratios["weights"]) == 7
    assert f"take {ratios['trainer']:.1%} of its steps" in printed


def test_the_trainers_share_leaves_out_validation_and_saving_and_needs_every_timer():
    seconds = {"run": 20, "_validate": 7, "save": 3, "accumulate": 5, "_compare": 1, "step": 2}
    assert trainer.useful_share(seconds) == 0.8
    del seconds["step"]
    with pytest.raises(KeyError):
        trainer.useful_share(seconds)


def test_the_search_benchmark_gives_three_kinds_equal_steps(tmp_path, capsys):
    flags = ["--data", write_shapes(tmp_path), "--per-class", 20, "--test-data", tmp_path, "--space", SPACE]
    flags += ["--batch-size", 12, "--epochs", 2, 1, "--shares", 0.5, "--seeds", 0]
    search_quality.main([str(flag) for flag in flags])
    runs = re.findall(r"(\w+), seed 0: .* after (\d+) steps .*, (stem.*)", capsys.readouterr().out)
    assert [(kind, steps) for kind, steps, _ in runs] == [(kind, "12") for kind in search_quality.KINDS]
    assert "k5" not in runs[1][2]


def test_nas_bench_macro_is_rebuilt_with_its_published_sizes():
    model, costs, fixed = nas_bench_macro.build(0)
    assert [round(1e6 * (fixed + sum(row[pick] for row in costs))) for pick in range(3)] == [
        7713280,
        53246464,
        105660928,
    ]
    unused = sum(p.numel() for choice in model[1:-1] for p in [choice.logits, *choice.candidates[::2].parameters()])
    assert sum(parameter.numel() for parameter in model.parameters()) - unused == 1588874


def test_the_latency_benchmark_compares_fresh_networks(capsys):
    latency_prediction.main(["--space", SPACE, "--image-size", "12", "--networks", "6", "--seconds", "0"])
    pattern = r"random: 6 networks.*cheapest: 1 .*found: 2 .*alone: bias [-+]\d.*mean error \d.*rank correlation"
    assert re.search(pattern, capsys.readouterr().out, re.DOTALL)


def test_the_memory_and_depth_benchmarks_measure_each_way():
    plain, *checkpointed = checkpoint_memory.measure("sd_resnet20", 8, 32, "weights", torch.device("cpu"))
    assert 0 < max(checkpointed) < plain
    assert stochastic_depth.step_times("test_resnet", {}, (2, 3, 32, 32), 1).keys() == {*stochastic_depth.WAYS}


def test_the_elastic_benchmark_keeps_each_rival_within_the_budget(tmp_path, capsys):
    model = zoo.create_model("timm/test_resnet", num_classes=3, in_chans=1, image_size=36)
    budget = 0.6 * elastic.mmacs(model, 36)
    flags = [write_shapes(tmp_path / "data"), "--model", zoo.save_model(model, tmp_path / "model"), "--per-class", 20]
    flags += ["--image-size", 36, "--budget", budget, "--seeds", 0, "--rivals", "even", "resolution"]
    elastic.main([*map(str, flags), "--batch-size=12", "--epochs=1", "--finetune-epochs=1"])
    costs = re.findall(r"seed 0, (\w+): .* at ([\d.]+) MMACs", capsys.readouterr().out)
    assert [kind for kind, cost in costs if budget / 2 < float(cost) <= budget] == ["searched", "even", "resolution"]
