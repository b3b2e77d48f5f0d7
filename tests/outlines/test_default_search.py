"""The default search and the race, from the data to a finished run."""

import json
import os
import signal

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import zoo
from tests.training.jobs import before_step, summary, train_here, weights
from zoo.cli import main
from zoo.outlines import trials
from zoo.runs.config import open_config, requested
from zoo.supernets import pricing
from zoo.training import muon, world

SIDE = 16
SHORT = {"epochs": 1, "finetune_epochs": 17, "batch_size": 16, "workers": 0, "device": "cpu"}


def flags(**settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]


def position(random, label):
    """Like dots all over. One of them is always at a certain place, on the left or on the right."""
    image = random.normal(100, 12, (2 * SIDE, 2 * SIDE))
    for row, column in [(15, (11, 19)[label]), *random.integers(2 * SIDE - 2, size=(8, 2))]:
        image[row : row + 2, column : column + 2] += 60
    return image


def texture(random, label):
    """A small patch of faint stripes, across or down, anywhere in much noise."""
    image, (row, column) = random.normal(128, 25, (2 * SIDE, 2 * SIDE)), random.integers(2 * SIDE - 4, size=2)
    stripes = np.tile([32, -32], (4, 2))
    image[row : row + 4, column : column + 4] += stripes.T if label else stripes
    return image


def short_trials(patch=setattr):
    patch(trials, "LEAST_STEPS", 1)


def stop_at_a_step():
    short_trials()
    before_step(12, lambda: os.kill(os.getpid(), signal.SIGTERM))


def round_differently():
    exact, here = muon.orthogonalise, world.hardware
    muon.orthogonalise = lambda x: exact(x) * (1 + 1e-5 * torch.distributed.get_rank())
    world.hardware = lambda setup: here(setup) | {"cpu": os.environ["RANK"]}


def written(folder, draw, train=640, test=200):
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("test", test)):
        for index in range(count):
            (folder / split / str(index % 2)).mkdir(parents=True, exist_ok=True)
            pixels = draw(random, index % 2).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / split / str(index % 2) / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    return written(tmp_path_factory.mktemp("textures"), texture)


@pytest.fixture(scope="module")
def by_texture(textures, tmp_path_factory):
    return zoo.search(data=textures, target_macs=0.4, output=tmp_path_factory.mktemp("run"), quiet=True, **SHORT)


def test_position_and_texture_get_different_outlines_each_right_for_its_data(by_texture, tmp_path):
    data = written(tmp_path / "data", position)
    placed = zoo.search(data=data, target_macs=0.4, output=tmp_path / "run", quiet=True, **SHORT).summary
    textured = by_texture.summary
    assert placed["outline"] != textured["outline"]
    assert (placed["flip"], textured["flip"], placed["decided_by"]) == (False, True, "data")
    assert (placed["turn"], textured["turn"]) == (False, False)  # A turn makes the one kind of stripes the other.
    assert min(placed["accuracy"], textured["accuracy"]) > 0.85
    assert "flatten head" not in textured["outline"]
    # Pooling all the way loses the position. A flatten head keeps it, and strides can count it from the padding.
    usual, winner = placed["trials"][0], next(row for row in placed["trials"] if row["won"])
    assert usual["rounds"][-1]["score"] + 0.1 < winner["rounds"][-1]["score"]


def test_a_search_says_what_it_tried_and_leaves_an_onnx_file_of_its_network(by_texture):
    found, folder = by_texture.summary, by_texture.folder
    assert [row["name"] for row in found["trials"] if row["won"]] == [found["outline"]]
    assert len(found["trials"]) >= 8
    assert all(row["cost"] <= 0.4 for row in found["trials"])
    assert 0.3 < found["predicted_macs"] <= 0.4
    page = (folder / "report.html").read_text()
    assert all(row["name"] in page for row in found["trials"])
    x = torch.randn(3, 1, 2 * SIDE, 2 * SIDE)
    (logits,) = onnxruntime.InferenceSession(folder / "model" / "model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), by_texture.model(x), atol=1e-4, rtol=1e-4)


def test_its_run_exports_for_other_budgets_and_in_int8(by_texture):
    low, high = zoo.create_model(by_texture.folder / "supernet").cost_range()
    assert main(["export", str(by_texture.folder), "--target-macs", f"{low * 1.01:.4g}", f"{high * 1.01:.4g}"]) == 0
    small, large = (row["predicted"] for row in json.loads((by_texture.folder / "front.json").read_text())["exports"])
    assert small < by_texture.summary["predicted_macs"] < large
    assert main(["export", str(by_texture.folder / "model"), "--onnx", "--int8"]) == 0
    assert (by_texture.folder / "model" / "model.int8.onnx").is_file()


def test_with_labels_that_mean_nothing_it_says_that_the_prior_chose(tmp_path, capsys):
    data = written(
        tmp_path / "data", lambda random, _: texture(random, random.integers(2))[:12, :12], train=320, test=20
    )
    found = zoo.search(data=data, target_macs=0.05, output=tmp_path / "run", **SHORT | {"finetune_epochs": 15}).summary
    assert (found["decided_by"], found["flip"]) == ("prior", None)
    assert "no trial did better than guessing" in capsys.readouterr().err


def test_with_no_budget_it_takes_the_knee_and_its_network_meets_that_in_onnx_runtime(
    shapes, tmp_path, capsys, monkeypatch
):
    short_trials(monkeypatch.setattr)
    result = zoo.search(data=shapes, output=tmp_path, **SHORT | {"finetune_epochs": 6})
    found = result.summary
    (knee,) = [size for size in found["sizes"] if size["won"]]
    assert (len(found["sizes"]), knee["name"]) == (3, found["outline_network"])
    assert f"so it is {found['target_ms']:g} ms: the knee" in capsys.readouterr().out
    assert found["measured_with"].startswith("onnxruntime")
    assert found["predicted_ms"] <= found["target_ms"] < 1.2 * knee["cost"]


def test_two_ranks_choose_as_one_does_and_a_stopped_run_resumes_to_the_same_bytes(jobs, shapes, monkeypatch):
    given = ["--data", shapes, *flags(target_macs=0.05, **SHORT | {"epochs": 4, "finetune_epochs": 4})]
    short_trials(monkeypatch.setattr)
    jobs.run(*given, "--output", "whole", patch=short_trials)
    jobs.run(*given, "--output", "stopped", patch=stop_at_a_step, code=143)
    assert "Trying" not in jobs.run("--resume", "--output", "stopped")
    assert weights(jobs.folder / "stopped") == weights(jobs.folder / "whole")
    assert train_here(*given, "--output", jobs.folder / "alone") == 0
    assert summary(jobs.folder / "alone")["trials"] == summary(jobs.folder / "whole")["trials"] != []


def test_ranks_on_unlike_processors_keep_one_set_of_weights(jobs, shapes):
    # Every checkpoint checks that the ranks' weights are equal.
    jobs.run("--data", shapes, *flags(target_macs=0.05, **SHORT | {"finetune_epochs": 1}), patch=round_differently)


def test_at_a_large_size_the_papers_space_is_one_of_the_outlines(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.outlines.trials.LEAST_STEPS", 0)
    monkeypatch.setattr("zoo.outlines.outline.Outline.neighbours", lambda *_: [])
    data = written(tmp_path / "data", texture, train=20, test=2)
    short = {"image_size": 72, "epochs": 1, "finetune_epochs": 1, "batch_size": 4}
    found = zoo.search(data=data, target_macs=20, output=tmp_path / "run", quiet=True, **SHORT | short).summary
    assert "paper's" in found["trials"][-1]["name"]
    assert found["trials"][-1]["cost"] <= 20


@pytest.mark.parametrize(("machine", "network"), [(2, 1), (1, 1.3)])
def test_a_network_is_trimmed_if_it_is_slower_than_predicted_and_not_if_the_machine_is(
    shapes, tmp_path, monkeypatch, capsys, machine, network
):
    def timed(pieces, *_, **__):
        """The first is the network found. A unit of time is a million MACs."""
        costs = [machine * zoo.price(module, inputs[0]).range()[0] / 1e6 for module, inputs in pieces]
        return [costs[0] * network, *costs[1:]]

    def table(supernet, setup, _):
        terms = [(gates, costs / 1e6) for gates, costs in supernet.cost_table.terms]
        return zoo.CostTable("ms", supernet.cost_table.options, terms, setup=setup, hardware=pricing.hardware(setup))

    monkeypatch.setattr(pricing, "measure_modules", timed)
    monkeypatch.setattr("zoo.supernets.proxyless.Proxyless.time_costs", table)
    found = zoo.search("small", shapes, target_ms=1.2, output=tmp_path, **SHORT | {"finetune_epochs": 0}).summary
    assert ("so it is trimmed" in capsys.readouterr().out) == (network > 1)
    assert 1 < found["predicted_ms"] * network <= 1.2


def test_a_runs_time_includes_its_planning(shapes, tmp_path, monkeypatch):
    from zoo.job import run

    def an_hour_long(job, plan=run.make_plan):
        plan(job)
        job.began -= 3600

    monkeypatch.setattr(run, "make_plan", an_hour_long)
    found = zoo.search(data=shapes, target_macs=0.05, output=tmp_path, quiet=True, **SHORT | {"finetune_epochs": 0})
    assert 3600 < found.summary["seconds"] < 3900


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_macs": 1e-5}, "below the cheapest network, which needs about"),
        ({"minutes": 3, "epochs": 2}, "cannot go with --epochs"),
        ({"space": "auto", "latency_table": "mobile"}, "--latency-table needs a fixed space"),
        ({"space": []}, "a race takes 1 to"),
        ({"space": [nn.Flatten(), "sd_resnet20"]}, "network 1 of the race is 'sd_resnet20'"),
        ({"space": [nn.Linear(5, 3)]}, "network 0: the model cannot take 1x12x12 images"),
        ({"space": [nn.Sequential(nn.Flatten(), nn.Linear(144, 3))], "target_macs": 1e-5}, "below the cheapest"),
    ],
)
def test_what_cannot_be_searched_is_refused_by_its_cause(shapes, tmp_path, settings, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.search(data=shapes, output=tmp_path, quiet=True, **settings)


def test_a_supernet_of_the_zoo_is_refused_with_the_way_to_search_it(shapes, tmp_path):
    supernet = zoo.create_model("convnet_supernet", False, 3, 1, layout="c16p c32p max", image_size=12)
    with pytest.raises(zoo.InputError, match="zoo train --model FOLDER"):
        zoo.search(supernet, shapes, output=tmp_path)


def network(width, pool):
    body = nn.Conv2d(1, width, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU()
    return nn.Sequential(*body, pool, nn.Flatten(), nn.Linear(width, 2))


def test_a_race_trains_the_best_network_within_the_budget_and_leaves_the_users_alone(textures, tmp_path):
    torch.manual_seed(0)
    blind = nn.Sequential(nn.AvgPool2d(2), *network(24, nn.AdaptiveMaxPool2d(1)))  # The stripes average out.
    models = [blind, network(4, nn.AdaptiveMaxPool2d(1)), network(64, nn.AdaptiveMaxPool2d(1))]
    before = models[1][0].weight.clone()
    result = zoo.search(models, textures, target_macs=0.1, epochs=15, batch_size=16, output=tmp_path, quiet=True)
    assert (result.summary["winner"], result.summary["decided_by"]) == (1, "data")
    assert [len(row["rounds"]) for row in result.summary["trials"]] == [2, 2, 0]
    assert result.summary["accuracy"] > 0.9
    assert torch.equal(models[1][0].weight, before)
    x = torch.randn(2, 1, 2 * SIDE, 2 * SIDE)
    torch.testing.assert_close(zoo.create_model(tmp_path, model=models[1]).eval()(x), result.model(x))


def test_a_race_takes_stochastic_depth_and_a_zoo_model_that_was_edited(shapes, tmp_path, monkeypatch, capsys):
    short_trials(monkeypatch.setattr)
    deep, edited = zoo.create_model("sd_resnet20", False, 3, 1), zoo.create_model("convnet", False, 3, 1, image_size=12)
    edited.stem.act = nn.SiLU()
    edited(torch.randn(4, 1, 12, 12))  # A shape check does not make it trained.
    for name, models in {"both": [edited, deep], "edited": [edited]}.items():
        result = zoo.search(models, shapes, epochs=4, batch_size=16, output=tmp_path / name)
    assert "trained weights" not in capsys.readouterr().out
    assert isinstance(zoo.create_model(result.folder, model=edited).stem.act, nn.SiLU)


def test_its_config_repeats_it_and_training_on_keeps_its_verdict_on_flips(shapes, tmp_path, monkeypatch, capsys):
    short_trials(monkeypatch.setattr)
    monkeypatch.setattr("zoo.outlines.halving.Standings.symmetric", lambda _: False)
    first, given = tmp_path / "first", flags(target_macs=0.05, **SHORT | {"finetune_epochs": 3})
    assert train_here("--data", shapes, *given, "--output", first) == 0
    capsys.readouterr()
    assert train_here("--config", first / "config.yaml", "--output", tmp_path / "again") == 0
    assert "Trying" not in capsys.readouterr().out
    assert weights(tmp_path / "again") == weights(first)
    assert train_here("--model", first / "model", "--scratch", "--epochs", 1, "--output", tmp_path / "on") == 0
    assert open_config(tmp_path / "on" / "config.yaml").flip is False
    assert train_here("--resume", "--epochs", 2, "--patience", 3, "--output", tmp_path / "on") == 0
    other = requested({"config": str(first / "config.yaml"), "data": "sample"})
    assert (other.flip, other.shift) == (None, None)
