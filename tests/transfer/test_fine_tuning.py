"""`zoo train` from trained weights: the outline, the image size and the head that it starts from."""

import json
import os
import signal
from functools import partial

import numpy as np
import onnx
import pytest
import torch
import yaml

import zoo
from tests.elastic.test_families import VIT
from tests.models.helpers import macs, predict, stir
from tests.training.jobs import Jobs, before_step, rows, summary, train_here, weights
from zoo.cli import main
from zoo.factory import truncated
from zoo.models.truncated import Truncation
from zoo.runs.collapse import collapse_warning, export_collapse_warning

SHORT = ["--batch-size", 12, "--workers", 0, "--device", "cpu"]
NAME, BUDGET = "timm/test_resnet", 1.5


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The flags for a model whose weights are said to be for 160 px and other classes."""
    torch.manual_seed(0)
    folder = zoo.save_model(stir(zoo.create_model(NAME, num_classes=7)), tmp_path_factory.mktemp("weights"))
    return ["--model", NAME, "--weights", folder / "model.safetensors"]


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """Noisy images with a bright spot on the left or on the right: only its place tells, and a flip changes that."""
    random, labels = np.random.default_rng(0), np.arange(160) % 2
    images = random.normal(100, 20, (160, 16, 16))
    for image, label, row in zip(images, labels, random.integers(3, 11, 160), strict=True):
        image[row : row + 3, 4 + 5 * label : 7 + 5 * label] += 90
    path = tmp_path_factory.mktemp("data") / "sides.npz"
    np.savez(path, x_train=images.clip(0, 255).astype(np.uint8), y_train=labels)
    return path


@pytest.fixture(scope="module")
def raced(start, sides, tmp_path_factory):
    """The flags of a run on two ranks that is long enough for trials, and its folder."""
    flags = [*SHORT, *start, "--data", sides, "--target-macs", BUDGET, "--finetune-epochs", 2]
    jobs = Jobs(place := tmp_path_factory.mktemp("raced"))
    try:
        jobs.run(*flags, "--output", "run", patch=_short_trials)
    finally:
        jobs.kill_all()
    return flags, place / "run"


def _short_trials():
    from zoo.job import transfer
    from zoo.transfer import choosing

    transfer.LEAST_STEPS, choosing._HOPELESS = 1, 10


def _stop_at(step):
    _short_trials()
    before_step(step, lambda: os.kill(os.getpid(), signal.SIGTERM))


def config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_budget_is_met_by_an_outline_that_probes_and_trials_chose(raced):
    found, model = summary(raced[1]), zoo.create_model(raced[1] / "model").eval()
    size = model.pretrained_cfg["input_size"]
    assert macs(model, torch.zeros(1, *size)) / 1e6 == pytest.approx(found["predicted_macs"])
    assert found["predicted_macs"] <= BUDGET and all(row["cost"] <= BUDGET for row in found["trials"])
    assert type(model).__name__ == "ResNet" and not hasattr(model, "router") and found["accuracy"] > 0.9
    tried = [row for row in found["trials"] if len(row["rounds"]) == 2]
    assert len(tried) == 3 and any("pruned" not in row["name"] for row in tried)
    assert any("pruned" in row["name"] for row in found["trials"])
    assert [row["name"] for row in tried if row["won"]] == [found["outline"]] and f"{size[-1]} px" in found["outline"]
    dims = onnx.load(raced[1] / "model" / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims[1:]] == list(size)
    assert found["flip"] is False and config(raced[1])["flip"] is False


def test_a_stopped_run_resumes_to_the_same_bytes_with_no_second_race(raced, jobs):
    jobs.run(*raced[0], "--output", "run", patch=partial(_stop_at, 9), code=128 + signal.SIGTERM)
    assert "Probing" not in jobs.run(*raced[0], "--resume", "--output", "run")
    assert weights(jobs.folder / "run") == weights(raced[1])


def test_a_runs_config_repeats_its_outline_unless_the_budget_changes(raced, tmp_path, capsys):
    flags = ["--config", raced[1] / "config.yaml", "--finetune-epochs", 0.1]
    assert train_here(*flags, "--output", tmp_path / "same") == 0
    assert "Probing" not in capsys.readouterr().out
    assert summary(tmp_path / "same")["outline"] == summary(raced[1])["outline"]
    assert train_here(*flags, "--target-macs", 3, "--output", tmp_path / "more") == 0
    assert summary(tmp_path / "more")["predicted_macs"] <= 3
    assert len({row["name"].split(" px")[0][-2:] for row in summary(tmp_path / "more")["trials"]}) > 1  # Sizes.


def test_a_supernet_gives_its_weights_to_a_name_and_a_collapse_is_said(raced, sides, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("zoo.runs.collapse._KEPT", 2)  # Which no model keeps.
    supernet = zoo.create_model(folder := raced[1] / "supernet")
    plain, x = zoo.create_model(NAME, weights=folder), torch.randn(2, *supernet.input_size)
    with supernet.router.replay(supernet.largest()):
        torch.testing.assert_close(predict(plain, x), predict(supernet, x))
    flags = [*SHORT, "--weights", folder, "--data", sides, "--epochs", 0.3, "--finetune-epochs", 0.1]
    assert train_here(*flags, "--target-macs", BUDGET, "--output", tmp_path / "again") == 0
    assert summary(tmp_path / "again")["candidates"] == summary(raced[1])["candidates"]
    assert "on val images, and the run that it comes from" in capsys.readouterr().err
    assert main(["export", str(tmp_path / "again"), "--target-macs", str(BUDGET), "--device", "cpu"]) == 0
    assert "it has collapsed, to" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"name": "convnet_supernet"}, {"name": "proxyless", "share_weights": True}])
def test_the_default_search_starts_from_any_searchs_supernet(options, tmp_path):
    space = {"space": "small"} if options["name"] == "proxyless" else {}
    saved = stir(zoo.create_model(**options, **space, num_classes=3, image_size=16))
    opened, x = zoo.create_model("proxyless", weights=zoo.save_model(saved, tmp_path)), torch.randn(2, 3, 16, 16)
    assert torch.equal(predict(opened, x), predict(saved, x))


def test_with_no_budget_the_whole_model_starts_from_a_fitted_head_and_is_only_timed(start, shapes, tmp_path, capsys):
    flags = [*SHORT, *start, "--data", shapes, "--epochs", 0.2, "--runtime", "torch"]
    assert train_here(*flags, "--output", tmp_path) == 0
    found, saved = summary(tmp_path), json.loads((tmp_path / "model" / "config.json").read_text())
    assert "elastic" not in saved and found["measured_ms"] > 0 and "no effect" not in capsys.readouterr().err
    assert [row["phase"] for row in rows(tmp_path)] == ["train"] * 2 and rows(tmp_path)[0]["loss"] < 0.9
    checkpoint = torch.load(max(tmp_path.glob("checkpoints/*.pt")))
    body, *_, head = checkpoint["learner"]["weights"]["optimizer"]["param_groups"]
    assert len(head["params"]) == 2 and head["lr"] == pytest.approx(0.03 * body["lr"])
    assert [row["name"].rpartition(", ")[2] for row in found["trials"]] == ["12 px", "64 px", "96 px"]


def test_an_explicit_size_is_obeyed_and_an_enlarged_image_is_used_whole(start, sides, tmp_path, capsys):
    flags = [*SHORT, *start, "--data", sides, "--epochs", 0.5, "--image-size", 72]
    assert train_here(*flags, "--output", tmp_path) == 0
    cfg = zoo.create_model(tmp_path / "model").pretrained_cfg
    assert (cfg["input_size"], cfg["crop_pct"], config(tmp_path)["flip"]) == ((1, 72, 72), 1, False)
    assert np.mean([row["loss"] for row in rows(tmp_path)]) < 0.55  # Random crops would lose the spot's place.
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path), "--json", "--device", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out)["top1"] == summary(tmp_path)["accuracy"]


def test_a_truncated_result_trains_on_with_small_steps_for_its_wide_head(sides, tmp_path):
    torch.manual_seed(0)
    saved = zoo.save_model(
        truncated(stir(zoo.create_model("timm/resnet18", image_size=32)), Truncation(2, "4x4")), tmp_path
    )
    flags = [*SHORT, "--data", sides, "--epochs", 1, "--no-flip"]
    assert train_here(*flags, "--model", saved, "--output", tmp_path / "first") == 0
    assert train_here(*flags, "--model", tmp_path / "first" / "model", "--output", tmp_path / "second") == 0
    checkpoint = torch.load(max(tmp_path.glob("second/checkpoints/*.pt")))
    body, *_, head = checkpoint["learner"]["weights"]["optimizer"]["param_groups"]
    assert head["lr"] == pytest.approx(0.03 * body["lr"]) and config(tmp_path / "second")["lr"] <= 0.005


def test_weights_from_a_run_bring_its_data(raced, tmp_path):
    flags = [*SHORT, "--weights", raced[1] / "supernet", "--epochs", 0.2, "--finetune-epochs", 0.1]
    assert train_here(*flags, "--target-macs", BUDGET, "--output", tmp_path) == 0
    assert summary(tmp_path)["classes"] == summary(raced[1])["classes"]


def test_a_model_that_cannot_be_truncated_or_pruned_is_resized_and_trains_as_long_as_asked(shapes, tmp_path):
    saved = zoo.save_model(stir(zoo.create_model(name := "timm/hgnetv2_b0")), tmp_path / "weights")
    flags = [*SHORT, "--model", name, "--weights", saved, "--data", shapes, "--output", tmp_path / "run"]
    assert train_here(*flags, "--target-macs", 10, "--finetune-epochs", 0.2) == 0
    assert summary(tmp_path / "run")["steps"] == 2 and summary(tmp_path / "run")["predicted_macs"] <= 10


def test_a_flag_of_the_papers_estimator_gets_a_whole_search(start, shapes, tmp_path):
    flags = [*SHORT, *start, "--data", shapes, "--target-macs", BUDGET, "--finetune-epochs", 0.1]
    assert train_here(*flags, "--arch-lr", 0.01, "--output", tmp_path) == 0
    assert config(tmp_path)["estimator"] == "full" and (tmp_path / "whole").is_dir()


def test_the_better_of_several_backbones_wins(shapes, tmp_path):
    blind = stir(zoo.create_model(NAME, image_size=16))
    torch.nn.init.zeros_(blind.conv1[0].weight)
    models = {"blind": blind, "vit": stir(zoo.create_model("timm/vit_tiny_patch16_224", image_size=32, **VIT))}
    folders = [zoo.save_model(model, tmp_path / name) for name, model in models.items()]
    flags = [*SHORT, "--model", *folders, "--data", shapes, "--resume", "--output", tmp_path / "run"]
    assert train_here(*flags, "--target-macs", 0.6, "--finetune-epochs", 0.5) == 0
    found, model = summary(tmp_path / "run"), zoo.create_model(tmp_path / "run" / "model")
    assert (found["winner"], found["model"], type(model).__name__) == (1, "vit", "VisionTransformer")
    assert {row["name"].split()[0].strip(",") for row in found["trials"]} == {"blind", "vit"}
    assert train_here(*flags) == 0


def test_published_backbones_are_raced_by_trials_and_the_winner_keeps_its_weights(sides, tmp_path, monkeypatch):
    published = {}

    def download(model, pretrained_cfg, **_):
        """The same weights each time. The ConvNeXt's see nothing, and get no gradient to learn from."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for name, weight in model.named_parameters():
                weight.data.normal_(float(weight.ndim == 1 and "weight" in name), 0.1)
                weight.data *= pretrained_cfg["architecture"] != "test_convnext"
        published[pretrained_cfg["architecture"]] = next(model.parameters()).detach().clone()

    monkeypatch.setattr("timm.models._builder.load_pretrained", download)
    monkeypatch.setattr("zoo.job.transfer.LEAST_STEPS", 1)
    monkeypatch.setattr("zoo.transfer.choosing._HOPELESS", 1000)
    monkeypatch.setattr("zoo.transfer.choosing._FINALISTS", 5)  # More than the ResNet has depths.
    flags = [*SHORT, "--model", "timm/test_convnext", NAME, "--pretrained", "--data", sides, "--image-size", 32]
    assert train_here(*flags, "--finetune-epochs", 1, "--target-macs", 20, "--output", tmp_path) == 0
    found = summary(tmp_path)
    raced = {row["name"].split()[0].strip(",") for row in found["trials"] if len(row["rounds"]) == 2}
    assert raced == {"timm/test_convnext", NAME} and (found["winner"], found["model"]) == (1, NAME)
    stem = next(zoo.create_model(tmp_path / "model").parameters()).detach()
    assert found["accuracy"] > 0.9
    assert torch.cosine_similarity(stem.flatten(), published["test_resnet"].flatten(), dim=0) > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", NAME, "timm/test_vit"], "has no weights. Give --pretrained"),
        (["--model", NAME, "proxyless", "--pretrained"], "proxyless is a supernet"),
        (["--model", NAME, "timm/test_vit", "--weights", "w"], "--weights belongs to one model"),
        (["--model", NAME, "--runtime", "torch"], "--runtime needs a supernet"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(shapes, tmp_path, capsys, flags, message):
    assert train_here(*flags, "--data", shapes, "--output", tmp_path / "run") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_collapse_is_told_from_a_loss_and_from_noise():
    run = {"classes": list("abcdefghij"), "val_images": 200, "val_accuracy": 0.8, "probe_accuracy": 0.7, "path": []}
    assert "collapsed: it has 15.00%" in collapse_warning(run | {"val_accuracy": 0.15})
    assert not collapse_warning(run | {"val_accuracy": 0.5})
    assert not collapse_warning(run | {"val_accuracy": 0.25, "val_images": 8})
    assert "collapsed, to 12.00%" in export_collapse_warning(run, 0.12, 200)
    assert not export_collapse_warning(run, 0.6, 200)


def test_the_benchmarks_rival_keeps_within_the_budget(start, shapes, capsys):
    from benchmarks import pretrained

    flags = [shapes, *start, "--budgets", 1, "--seeds", 0, "--methods", "by-hand", "--rival-levels", 2]
    flags[flags.index("--weights") + 1] = (
        zoo.save_model(zoo.create_model(NAME), start[-1].parent / "b") / start[-1].name
    )
    pretrained.main([*map(str, flags), "--rival-epochs=1"])
    assert 0 < float(capsys.readouterr().out.split(" at ")[1].split()[0]) <= 1.02
