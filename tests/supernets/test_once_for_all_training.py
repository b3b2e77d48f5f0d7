"""Progressive shrinking, and Once-for-All on the command line."""

import copy
import os
import signal
from functools import cache, partial

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import zoo
from tests.supernets import ofa_reference as reference
from tests.supernets.test_once_for_all import images, loaded, on_route, tiny
from tests.training import jobs
from zoo.cli import main
from zoo.costs import open_table
from zoo.training.muon import ConvMuon


@pytest.mark.parametrize(
    ("done", "count", "kernels", "expansions", "depths"),
    [
        (0.0, 1, {7}, {6}, {3}),
        (0.2, 2, {5, 7}, {6}, {3}),
        (0.3, 2, {3, 5, 7}, {6}, {3}),
        (0.35, 3, {3, 5, 7}, {6}, {2, 3}),
        (0.5, 3, {3, 5, 7}, {6}, {1, 2, 3}),
        (0.55, 5, {3, 5, 7}, {4, 6}, {1, 2, 3}),
        (1.0, 5, {3, 5, 7}, {3, 4, 6}, {1, 2, 3}),
    ],
)
def test_kernels_shrink_first_then_depths_then_expansions(done, count, kernels, expansions, depths):
    model = tiny()
    steps = [model.shrinking_routes(done) for _ in range(10)]
    assert all(len(routes) == count and routes[0] == model.route() for routes in steps)
    lists = zip(*(reference.lists_of(route) for routes in steps for route in routes), strict=True)
    assert [{value for values in each for value in values} for each in lists] == [kernels, expansions, depths]


def _step(model, optimizer, route):
    with model.router.replay(route):
        model(images()).logits.sin().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _importance(model):
    return model.blocks[5].largest.project.conv.weight.abs().sum((0, 2, 3))


@pytest.mark.parametrize(("previous", "done", "trained"), [(0.54, 0.55, 6), (0.59, 0.6, 4)])
def test_a_new_expansion_gets_the_most_important_channels_and_larger_networks_train_on_unchanged(
    previous, done, trained
):
    model = loaded()
    twin, optimizers = copy.deepcopy(model), []
    for each in (model, twin):
        optimizers.append(torch.optim.AdamW(each.parameters(), lr=0.01))
        _step(each, optimizers[-1], each.route(5))
    model.before_shrinking_step(done, done + 0.01, optimizers[0])
    assert torch.equal(_importance(model), _importance(twin))
    model.before_shrinking_step(previous, done, optimizers[0])
    torch.testing.assert_close(_importance(model)[: 16 * trained], -(-_importance(twin)[: 16 * trained]).sort().values)
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        _step(each, optimizer, each.route(3, trained))
    for route in (model.route(), model.route(3, trained, 2)):
        torch.testing.assert_close(on_route(model.eval(), route, images()), on_route(twin.eval(), route, images()))
    assert not torch.allclose(*(on_route(each, model.route(7, 3), images()) for each in (model, twin)))


def test_sorting_restarts_flattened_momentum_and_leaves_a_trained_supernet_alone():
    model = loaded()
    optimizer = ConvMuon([{"params": [*model.parameters()]}], 0.01, 0.6, 0)
    _step(model, optimizer, model.route())
    model.start_search(trained=True)
    before = _importance(model)
    model.before_shrinking_step(0.5, 0.55, optimizer)
    assert torch.equal(_importance(model), before)
    model.start_search(trained=False)
    model.before_shrinking_step(0.5, 0.55, optimizer)
    assert model.blocks[5].largest.project.conv.weight not in optimizer.state
    assert model.classifier.weight in optimizer.state
    _step(model, optimizer, model.route())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Images, a supernet's folder, and weights for it in the authors' layout."""
    folder = tmp_path_factory.mktemp("once_for_all")
    jobs.write_shapes(folder / "images")
    zoo.save_model(tiny(image_size=12), folder / "supernet")
    torch.save({"state_dict": reference.weights()}, folder / "theirs")
    return folder


def _train(files, output, *flags):
    common = ["--model", files / "supernet", "--data", files / "images", "--output", output, *jobs.SMALL]
    assert jobs.train_here(*common, *flags) == 0
    return jobs.summary(output)


@pytest.fixture(scope="module")
def trained(files):
    """Gives the folder of a supernet that was trained from scratch with those `--routes`."""

    @cache
    def folder(routes):
        flags = ["--scratch", "--routes", routes, "--latency-table", "macs", "--estimator", "random", "--epochs", 4]
        _train(files, files / routes, *flags, "--population", 2, "--generations", 1, "--finetune-epochs", 0)
        return files / routes / "supernet"

    return folder


def test_a_trained_supernet_is_specialised_to_a_measured_budget_and_exported(files, trained, tmp_path):
    table = tmp_path / "latency.json"
    profile = ["--model", files / "supernet", "--data", files / "images", "--output", table, "--seconds", 0]
    assert main(["profile", *map(str, profile)]) == 0
    budget = round(sum(open_table(table).range()) / 2, 4)
    flags = ["--weights", trained("sandwich"), "--latency-table", table, "--target-ms", budget]
    summary = _train(files, run := tmp_path / "run", *flags, "--epochs", 1, "--finetune-epochs", 2)
    supernet, network = zoo.create_model(run / "supernet"), zoo.create_model(run / "model").eval()
    assert supernet.cost_table(supernet.checked(summary["path"])) <= budget
    assert network.architecture == supernet.subnet(summary["path"]).architecture and summary["val_accuracy"] > 0.8
    assert onnxruntime.InferenceSession(run / "model" / "model.onnx").get_outputs()[0].shape[-1] == 3


@pytest.mark.parametrize("routes", ["sandwich", "shrinking"])
def test_a_fresh_supernet_trains_its_largest_and_smallest_network(routes, files, trained):
    supernet = zoo.create_model(trained(routes))
    assert not torch.equal(supernet.blocks[1].transforms["5to3"], torch.eye(9))
    found = [(path, path.parent.name) for path in (files / "images" / "train").glob("*/*.png")]
    cfg, pixels = supernet.pretrained_cfg, np.stack([np.array(Image.open(path)) for path, _ in found])
    x = (torch.from_numpy(pixels)[:, None] / 255 - cfg["mean"][0]) / cfg["std"][0]
    x, labels = x.expand(-1, supernet.in_chans, -1, -1), torch.tensor([cfg["label_names"].index(y) for _, y in found])
    for route in supernet.router.sandwich(random=0):
        zoo.recalibrate(network := zoo.extract(supernet, route).eval(), x)
        assert (network(x).argmax(1) == labels).float().mean() > 0.8


def _stop():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.sweep
def test_shrinking_on_two_ranks_resumes_exactly_between_its_sorts_but_not_with_other_epochs(files, tmp_path):
    folder = zoo.save_model(tiny(architecture="stem4 k7e6c4s2-se k7e6c4 head4", image_size=12), tmp_path / "supernet")
    flags = ["--model", folder, "--scratch", "--data", files / "images", *jobs.SMALL, "--routes", "shrinking"]
    flags += ["--latency-table", "macs", "--population", 2, "--generations", 1, "--finetune-epochs", 0, "--resume"]
    run, launcher = [*flags, "--epochs", 1, "--output"], jobs.Jobs(tmp_path)
    try:
        launcher.run(*run, "whole")
        launcher.run(*run, "stopped", code=128 + signal.SIGTERM, patch=partial(jobs.before_step, 4, _stop))
        assert jobs.saved_steps(tmp_path / "stopped")[-1] == 5  # Of 7 steps, the fifth and the sixth sort.
        assert "progressive shrinking" in launcher.run(*flags, "--epochs", 2, "--output", "stopped", code=2)
        launcher.run(*run, "stopped")
    finally:
        launcher.kill_all()
    whole, stopped = (
        (tmp_path / name / "supernet" / "model.safetensors").read_bytes() for name in ("whole", "stopped")
    )
    assert whole == stopped


def test_a_template_for_another_device_is_filled_in_and_prices_every_route(files, tmp_path):
    sheet = tmp_path / "phone.csv"
    assert main(["profile", "--model", str(files / "supernet"), "--output", str(sheet)]) == 0
    sheet.write_text(sheet.read_text().replace(",,layers", ",0.5,layers"))
    assert tiny(image_size=12, latency_table=sheet).cost_range() == (0.5 * 7, 0.5 * 11)
    with torch.device("meta"), pytest.raises(zoo.InputError, match="zoo profile --model ofa_mbv3_w12 --image-size 224"):
        zoo.create_model("ofa_mbv3_w12", latency_table=sheet)


def test_profile_refuses_a_model_that_has_no_layer_table(capsys):
    assert main(["profile", "--model", "sd_resnet20"]) == 2
    assert "must be proxyless or a Once-for-All supernet" in capsys.readouterr().err


def test_stored_statistics_that_fit_no_network_stay_out_of_the_weights(files, tmp_path):
    flags = ["--weights", files / "theirs", "--latency-table", "macs", "--epochs", 0, "--finetune-epochs", 0]
    _train(files, tmp_path, *flags)
    norm = zoo.create_model(tmp_path / "supernet").blocks[4].largest.expand.bn
    for name, found in norm.named_parameters():
        assert torch.equal(found, reference.weights()[f"blocks.4.conv.inverted_bottleneck.bn.bn.{name}"].float())


def test_export_takes_a_network_from_the_authors_weights_with_no_training(files, tmp_path):
    saved = zoo.save_model(supernet := loaded(), tmp_path / "supernet")
    budget = round(sum(supernet.cost_range()) / 2, 3)
    flags = ["--target-macs", budget, "--data", files / "images", "--output", tmp_path / "net"]
    assert main(["export", *map(str, [saved, *flags])]) == 0
    network = zoo.create_model(tmp_path / "net").eval()
    assert network.architecture == supernet.export(budget).architecture
    x = torch.randn(2, *network.pretrained_cfg["input_size"])
    (logits,) = onnxruntime.InferenceSession(tmp_path / "net" / "model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), network(x), atol=1e-4, rtol=1e-4)


def test_minutes_score_fewer_networks_to_leave_time_for_shrinking(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("zoo.job.minutes._seconds_left", lambda job: job.settings.minutes * 60)
    monkeypatch.setattr("zoo.job.minutes._step_seconds", lambda *_: 0.1)
    flags = ["--scratch", "--routes", "shrinking", "--latency-table", "macs"]
    _train(files, run := tmp_path / "run", *flags, "--minutes", 0.4)
    phases = [row["phase"] for row in jobs.rows(run)]
    assert phases.count("warmup") > 40 and phases.count("evolve") == 2
    flags += ["--model", files / "supernet", "--data", files / "images", "--output", tmp_path / "none", *jobs.SMALL]
    assert jobs.train_here(*flags, "--minutes", 0.4, "--generations", 6, "--population", 16) == 2
    assert "scoring 96 networks" in capsys.readouterr().err
