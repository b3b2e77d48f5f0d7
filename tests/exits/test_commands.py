"""`zoo train --early-exits`, and the commands that take its result."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import zoo
from benchmarks import early_exits
from tests.training.jobs import SMALL, rows, snapshot, summary, train_here, write_shapes
from zoo.cli import main
from zoo.costs.measuring import measure
from zoo.exits.costs import ExitCosts

from .nets import by_hand


def command(*words):
    return main(list(map(str, words)))


def printed_json(capsys, *words):
    capsys.readouterr()
    assert command(*words, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Of a run whose exits are weak enough that a threshold sends images to several."""
    folder = tmp_path_factory.mktemp("inputs")
    data = write_shapes(folder / "data", (("train", 30), ("val", 20), ("test", 10)))
    zoo.save_model(zoo.create_model("sd_resnet20", blocks=1, image_size=12), folder / "net")
    return [*SMALL, "--model", folder / "net", "--scratch", "--data", data, "--epochs", 2]


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert train_here(*flags, "--early-exits", 2, "--exit-loss", 5, "--output", folder) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def plainly(folder, split):
    """The accuracy with the exits and without, and each exit's share, with none of the library's image code."""
    model, files = zoo.create_model(folder).eval(), sorted(split.glob("*/*"))
    pixels = torch.tensor(np.stack([np.array(Image.open(file)) for file in files]))[:, None] / 255
    images = (pixels - model.pretrained_cfg["mean"][0]) / model.pretrained_cfg["std"][0]
    labels = torch.tensor([model.pretrained_cfg["label_names"].index(file.parent.name) for file in files])
    logits, exits = by_hand(model, images)
    accuracies = [float((each.argmax(1) == labels).double().mean()) for each in (logits, model.model(images))]
    return *accuracies, [exits.count(at) / len(files) for at in range(3)]


def check_summary(folder, data):
    found = summary(folder)
    exits, (accuracy, whole, shares) = found["exits"], plainly(folder / "model", data / "test")
    assert (found["accuracy"], exits["accuracies"][-1], *exits["shares"]) == pytest.approx((accuracy, whole, *shares))
    assert exits["mean_ms"] == pytest.approx(np.dot(shares, exits["ms"]))
    assert (found["val_accuracy"], exits["val_whole_accuracy"]) == pytest.approx(
        plainly(folder / "model", data / "val")[:2]
    )
    assert found["val_accuracy"] >= exits["val_whole_accuracy"] - 0.05
    assert exits["mean_macs"] < exits["whole_macs"]


def data_of(flags):
    return flags[flags.index("--data") + 1]


def test_a_run_sets_its_threshold_and_reports_what_the_saved_model_does(finished, flags):
    check_summary(finished, data_of(flags))
    assert min(summary(finished)["exits"]["accuracies"]) > 0.6  # Every exit has learnt. Guessing gives a third.
    page = (finished / "report.html").read_text()
    assert "Validation accuracy against mean latency" in page and "after blocks.0" in page


def test_two_ranks_count_each_image_once(jobs, flags, tmp_path):
    options = ["--early-exits", 2, "--exit-loss", 5, "--accumulate", 2, "--ema-decay", 0.5, "--checkpoint-activations"]
    assert "Mean latency: " in jobs.run(*flags, *options, "--output", tmp_path / "run")
    check_summary(tmp_path / "run", data_of(flags))


def test_a_finished_run_stays_as_it_is(run, capsys):
    before = snapshot(run)
    assert train_here("--resume", "--output", run) == 0
    assert snapshot(run) == before and "Early exits, at a threshold" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "exits"),
    [(["--exit-ms", 1000, "--runtime", "torch"], 2), (["--early-exits", 1], 1), (["--early-exits", 0], 0)],
)
def test_a_saved_model_trains_on_with_its_exits_or_others(finished, tmp_path, more, exits):
    assert train_here(*SMALL, "--model", finished / "model", "--epochs", 0.2, *more, "--output", tmp_path) == 0
    assert len(getattr(model := zoo.create_model(tmp_path / "model"), "exits", ())) == exits
    if "--exit-ms" in more:
        assert model.threshold > 1 and "The exits are off" in (tmp_path / "report.html").read_text()


def test_a_latency_aim_replaces_the_configs_and_is_timed_in_the_runtime_asked_for(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.job.exits.time_exits", lambda _, __, runtime: ExitCosts([1, 2, 3.2], 3, runtime))
    aim = ["--exit-ms", 2, "--runtime", "torch", "--epochs", 1]
    assert train_here("--config", finished / "config.yaml", "--workers", 0, *aim, "--output", tmp_path) == 0
    exits = summary(tmp_path)["exits"]
    assert 1.5 < exits["val_mean_ms"] <= 2 and exits["measured_with"] == "torch" and "accuracy_loss" not in exits
    assert command("evaluate", tmp_path) == 0


def test_a_model_with_exits_is_neither_searched_nor_timed_on_a_random_image(finished, tmp_path, capsys):
    assert train_here("--model", finished / "model", "--target-ms", 1, "--output", tmp_path / "run") == 2
    assert "cannot be searched" in capsys.readouterr().err
    model = zoo.create_model(finished / "model")
    with pytest.raises(zoo.InputError, match="network 0 of the race has early exits"):
        zoo.search([model, model.model], "sample", output=tmp_path / "race")
    with pytest.raises(zoo.InputError, match="latency depends on the images"):
        measure(model, (1, 12, 12))


def test_trained_weights_get_exits_and_a_fitted_head(flags, tmp_path):
    zoo.save_model(zoo.create_model("timm/test_resnet", image_size=12), tmp_path / "net")
    start = ["--model", "timm/test_resnet", "--weights", tmp_path / "net", "--data", data_of(flags)]
    assert train_here(*SMALL, *start, "--early-exits", 1, "--epochs", 0.2, "--output", tmp_path / "run") == 0
    assert len(zoo.create_model(tmp_path / "run" / "model").exits) == 1
    assert next(row for row in rows(tmp_path / "run") if "val_accuracy" in row)["val_accuracy"] > 0.6


@pytest.mark.parametrize("keep", [[], ["--keep", "best"]])
def test_exits_on_a_trained_model_are_kept_trained_though_its_own_head_gains_nothing(keep, flags, tmp_path):
    assert train_here(*flags, "--epochs", 6, "--output", tmp_path / "plain") == 0
    again = [*SMALL, "--model", tmp_path / "plain" / "model", "--early-exits", 1, "--epochs", 3, *keep]
    assert train_here(*again, "--output", run := tmp_path / "run") == 0
    assert summary(tmp_path / "plain")["val_accuracy"] == 1 and summary(run)["best_step"] > 0
    assert keep or summary(run)["exits"]["accuracies"][0] > 0.8


def test_the_model_and_its_onnx_file_score_label_and_cost_alike(run, flags, capsys):
    model = zoo.create_model(run / "model")
    model.threshold = sorted(row[0] for row in summary(run)["exits"]["val_tradeoff"])[12]
    zoo.save_model(model, run / "model")
    accuracy, _, shares = plainly(run / "model", data_of(flags) / "test")
    assert sum(share > 0 for share in shares) > 1
    assert command("export", run, "--onnx") == 0
    forms = run, run / "model" / "model.onnx"
    for runtime in ("torch", "onnxruntime"):
        for row in printed_json(capsys, "evaluate", *forms, "--runtime", runtime)["models"]:
            assert (row["top1"], *row["exit_shares"]) == pytest.approx((accuracy, *shares))
            assert row["macs"] == round(np.dot(shares, summary(run)["exits"]["macs"])) and row["ms"] > 0
    assert command("evaluate", run) == 0 and "Images that left by each exit" in capsys.readouterr().out
    for form in forms:
        images = printed_json(capsys, "predict", form, data_of(flags) / "test")["images"]
        assert np.mean([f"/{each['top'][0]['label']}/" in each["path"] for each in images]) == pytest.approx(accuracy)


def test_export_sets_thresholds_for_other_aims_and_leaves_the_runs_model(run, flags, tmp_path, capsys):
    before = snapshot(run / "model")
    assert command("export", run, "--exit-loss", 5, 100, "--onnx") == 0
    assert zoo.create_model(run / "exports" / "5pt").threshold == summary(run)["exits"]["threshold"]
    assert printed_json(capsys, "evaluate", run / "exports" / "100pt" / "model.onnx")["exit_shares"] == [1, 0, 0]
    assert snapshot(run / "model") == before
    assert command("export", run, "--exit-loss", 5) == 2 and "--force" in capsys.readouterr().err
    alone, data = shutil.copytree(run / "model", tmp_path / "alone"), data_of(flags)
    assert command("export", alone, "--exit-ms", 1000, "--runtime", "torch", "--data", data, "--output", tmp_path) == 0
    assert zoo.create_model(tmp_path / "1000ms").threshold > 1
    assert command("evaluate", tmp_path / "1000ms", "--data", data / "train") == 2
    assert "was trained on all" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--exit-ms", 1e-9], "--exit-ms: no threshold gives a mean of 1e-09 ms"),
        (["--exit-loss", 101], "--exit-loss must be"),
        (["--exit-loss", 1, "--target-ms", 1], "give one of them"),
        (["--exit-loss", 1, "--torch-export"], "--torch-export cannot write"),
        (["--target-ms", 1], "--exit-ms"),
        (["--int8"], "--int8 cannot write"),
    ],
)
def test_a_wrong_export_is_refused_and_writes_nothing(run, words, message, capsys):
    before = snapshot(run)
    assert command("export", run, *words) == 2
    assert message in capsys.readouterr().err and snapshot(run) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--early-exits", 9], "--early-exits must be"),
        (["--early-exits", 8], "--early-exits, on .*: this model has room for"),
        (["--exit-loss", 1], "--exit-loss needs a model with early exits"),
        (["--early-exits", 1, "--exit-loss", 1, "--exit-ms", 1], "one aim"),
        (["--early-exits", 1, "--exit-ms", 1e-9], "--exit-ms: no threshold gives"),
        (["--early-exits", 1, "--model", "proxyless"], "needs a fixed network.*--model RUN/model"),
    ],
)
def test_wrong_flags_are_refused_before_any_step(flags, words, message, tmp_path, capsys):
    assert train_here(*flags, *words, "--output", tmp_path / "run") == 2
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "run").exists()


def test_the_benchmark_puts_a_network_of_the_same_cost_beside_the_exits(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(early_exits, "MODEL", "sd_resnet20")
    monkeypatch.setattr(early_exits, "POINTS", 100)
    data = write_shapes(tmp_path / "data", (("train", 4), ("val", 2), ("test", 2)))
    early_exits.main(["train", str(tmp_path), "--data", str(data), "--epochs", "1"])
    early_exits.main(["time", str(tmp_path)])
    found = re.findall(r"(?m)^\| (.+?) \| [\d.]+% \| .+? \| ([\d.]+) \| [\d.]+ ms", capsys.readouterr().out)
    assert [name for name, _ in found] == ["whole", "early exits", "ResNet-8"]
